"""A Hugging Face encoder-decoder that is tuned with adapters, with LoRA or in full."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mmtlab.models.architectures.adapters import (
    add_bottleneck_adapters,
    add_lora,
    create_view_without_adapters,
)
from mmtlab.models.architectures.hugging_face import EncodedSource, HuggingFaceTranslator
from mmtlab.models.architectures.pretrained_t5 import FusedT5Stack, is_fusable_t5
from mmtlab.models.base_model import load_base_network, load_base_tokenizer
from mmtlab.models.generation import MAX_RELATIVE_POSITIONS
from mmtlab.models.ops.dropout import apply_dropout
from mmtlab.models.spec import ModelSettings, ModelSpec
from mmtlab.models.translator import Translator, copy_sharing_parameters
from mmtlab.text.tokenizer import SpecialTokens
from mmtlab.utils.errors import InputError

_FUSION_POSITIONS = 2  # the most that a built-in fusion adds to a source
_DROPOUT_ATTRIBUTES = ("dropout", "activation_dropout", "attention_dropout")


class PretrainedTranslator(HuggingFaceTranslator):
    """Without a fusion, it translates exactly as its base model does until it is trained."""

    supports_cuda_graphs = False  # the library's attention masks synchronise with the GPU

    def __init__(self, spec: ModelSpec, special_tokens: SpecialTokens) -> None:
        base_model = spec.base_model
        assert base_model is not None
        network = create_tunable_network(load_base_network(base_model), spec.settings)
        output_layer = network.get_output_embeddings()
        spec = replace(
            spec,
            settings=replace(spec.settings, embedding=output_layer.in_features),
            target_vocabulary=output_layer.out_features,
        )
        self._forced_first_id = load_base_tokenizer(base_model).forced_first_id
        super().__init__(spec, special_tokens, network, self._forced_first_id)
        # By device. In a dictionary, it is not a submodule.
        self._base_translators: dict[str, HuggingFaceTranslator] = {}
        self._is_fusable = spec.settings.tuning == "adapters" and is_fusable_t5(network)
        self._fused_stacks: dict[nn.Module, FusedT5Stack] = {}

    def _initialise_layers(self) -> None:
        """Initialise the fusion as the Transformer does. Adapters and LoRA start as identities."""
        for name, weight in self.fusion.named_parameters():
            if weight.ndim == 2:
                nn.init.xavier_uniform_(weight)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    def run_encoder(self, source: Tensor, features: Tensor | None) -> EncodedSource:
        check_token_count(self.network, source.shape[1], "A source sentence")
        return super().run_encoder(source, features)

    def forward(self, source: Tensor, features: Tensor | None, previous: Tensor) -> Tensor:
        check_token_count(self.network, previous.shape[1], "A translation")
        return super().forward(source, features, previous)

    def _run_encoder_stack(self, embedded: Tensor, mask: Tensor, source: Tensor | None) -> Tensor:
        if stack := self._get_fused_stack(self.network.get_encoder(), embedded):
            return stack.compute_states(embedded, mask)
        return super()._run_encoder_stack(embedded, mask, source)

    def _run_decoder_stack(self, embedded: Tensor, mask: Tensor, annotations: Tensor) -> Tensor:
        if stack := self._get_fused_stack(self.network.get_decoder(), embedded):
            return stack.compute_states(embedded, mask, annotations)
        return super()._run_decoder_stack(embedded, mask, annotations)

    def _get_fused_stack(self, stack: nn.Module, embedded: Tensor) -> FusedT5Stack | None:
        """Return None without gradients, so that inference rounds as the base model does."""
        is_cpu_float32 = embedded.is_cpu and embedded.dtype == torch.float32
        if not (self._is_fusable and is_cpu_float32 and torch.is_grad_enabled()):
            return None
        if stack not in self._fused_stacks or self._fused_stacks[stack].is_stale():
            self._fused_stacks[stack] = FusedT5Stack(stack)
        return self._fused_stacks[stack]

    def list_unstored_keys(self) -> set[str]:
        """List the base model's frozen tensors, and the aliases of tied parameters."""
        trained = {name for name, x in self.network.named_parameters() if x.requires_grad}
        return {f"network.{name}" for name in self.network.state_dict().keys() - trained}

    def get_base_translator(self) -> Translator[Any]:
        if self.settings.tuning == "full":
            return super().get_base_translator()
        if (device := str(self.device)) not in self._base_translators:
            self._base_translators[device] = HuggingFaceTranslator.from_network(
                create_view_without_adapters(self.network),
                self.special_tokens,
                self._forced_first_id,
            )
        return self._base_translators[device]


def check_token_count(network: Any, token_count: int, subject: str) -> None:
    """Raise `InputError` if `network` has too few positions for `token_count`."""
    position_count = getattr(network.config, "max_position_embeddings", None)
    limit = position_count - _FUSION_POSITIONS if position_count else MAX_RELATIVE_POSITIONS
    if token_count > limit:
        raise InputError(
            f"{subject} has {token_count} tokens, and the pretrained model's limit is {limit}. "
            "Split it into shorter sentences."
        )


def create_tunable_network(base_network: Any, settings: ModelSettings) -> Any:
    """Return a copy to train with `settings.tuning`. Frozen tensors are shared, not copied."""
    if settings.tuning == "full":
        network = copy.deepcopy(base_network)
    else:
        network = copy_sharing_parameters(base_network, base_network.parameters())
    _set_dropout_rate(network, settings.dropout)
    if settings.tuning == "adapters":
        add_bottleneck_adapters(network, settings.adapter_reduction)
    elif settings.tuning == "lora":
        add_lora(network, settings.lora_rank)
    return network


class _Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return apply_dropout(input, self.p * self.training)


def _set_dropout_rate(network: nn.Module, rate: float) -> None:
    """Replace each nonzero dropout rate of `network` by `rate`, and disable LayerDrop."""
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.Dropout) and module.p:
            network.set_submodule(name, _Dropout(rate))
        attributes = vars(module)
        attributes.update({x: rate for x in _DROPOUT_ATTRIBUTES if attributes.get(x)})
        if "layerdrop" in attributes:
            attributes["layerdrop"] = 0.0
