"""Refuses a pretrained model whose training cannot fit in this host's memory."""

from typing import Any

from mmtlab.models.architectures.pretrained import create_tunable_network
from mmtlab.models.base_model import find_base_directory
from mmtlab.models.hugging_face_loading import create_empty_network
from mmtlab.models.spec import BaseModelSpec, ModelSettings
from mmtlab.training.settings import TrainingSettings
from mmtlab.utils.errors import InputError
from mmtlab.utils.gpus import get_usable_gpus
from mmtlab.utils.hardware import get_memory_limit

_FLOAT_BYTES = 4
# The master, compute and best weights, two gradients, and AdamW's two moments.
_COPIES_PER_TRAINED_WEIGHT = 7
_ACTIVATIONS_PER_WIDTH = 16  # the values that a layer keeps per token, divided by the model's width
_TOKENS_PER_SENTENCE = 16


def estimate_training_bytes(network: Any, training: TrainingSettings, worker_count: int) -> int:
    """Return a lower estimate of one worker's memory, for the tunable `network`."""
    weight_count = sum(
        weight.numel() * (_COPIES_PER_TRAINED_WEIGHT if weight.requires_grad else 1)
        for weight in network.parameters()
    )
    token_count = training.batch_size * training.forward_pass_count // worker_count
    if training.batch_unit == "sentences":
        token_count *= _TOKENS_PER_SENTENCE
    layer_count = 2 * getattr(network.config, "num_hidden_layers", 1)  # encoder and decoder
    width = network.get_output_embeddings().in_features
    activation_count = token_count * layer_count * width * _ACTIVATIONS_PER_WIDTH
    return int(_FLOAT_BYTES * (weight_count + activation_count))


def check_training_memory(
    base_model: BaseModelSpec,
    model: ModelSettings,
    training: TrainingSettings,
    worker_count: int,
    host_worker_count: int = 1,
) -> None:
    """Raise `InputError` if `host_worker_count` concurrent workers exceed this host's memory.

    `worker_count` workers share each batch. On a GPU host, each has a whole GPU. No weight is read.
    """
    network = create_tunable_network(create_empty_network(find_base_directory(base_model)), model)
    required_bytes = estimate_training_bytes(network, training, worker_count)
    gpu_bytes = [gpu.memory_bytes for gpu in get_usable_gpus() if not gpu.is_nominal]
    limit = min(gpu_bytes) if gpu_bytes else get_memory_limit()
    summary = (
        f"model.pretrained={base_model.name} with model.tuning={model.tuning} needs at least "
        f"{required_bytes / 1e9:.1f} GB per worker, and the {'GPU' if gpu_bytes else 'host'} has "
        f"{limit / 1e9:.1f} GB."
    )
    if required_bytes > limit:
        alternative = "model.tuning=adapters, " * (model.tuning == "full")
        raise InputError(
            f"{summary} Use {alternative}a smaller training.batch_size or a smaller model."
        )
    if not gpu_bytes and required_bytes * host_worker_count > limit:
        raise InputError(f"{summary} Use --max-workers {limit // required_bytes}.")
