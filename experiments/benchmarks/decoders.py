"""Each system's beam search, as `beam.py` runs it: SYSTEM DIRECTORY."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import timeit

from step_timer import StepTimer

BEAM, PEER_BATCHES = 5, (16, 32, 64, 128)  # the peer uses its fastest batch size
Decoder = Callable[[], list[list[int]]]


def create_mmtlab_decoder(job: dict, _: Path) -> Decoder:
    import torch

    from mmtlab.decoding import search_rules
    from mmtlab.decoding.translate import EnsembleMember, translate_tokens
    from mmtlab.models.spec import ModelSpec
    from mmtlab.models.weights import load_translator
    from mmtlab.text.tokenizer import SpecialTokens
    from mmtlab.utils.hardware import configure_memory_management

    configure_memory_management()
    special_tokens = SpecialTokens(*job["special_tokens"])
    model = load_translator(ModelSpec(**job["blueprint"]), special_tokens, Path(job["weights"]))
    if steps := job["steps"]:  # the last step emits the end token
        model.output.bias.data[special_tokens.end_id] = -1e4
        search_rules.compute_length_limit = lambda lengths: torch.full_like(lengths, steps - 1)
    return lambda: translate_tokens([EnsembleMember(model, None)], job["sources"], BEAM)


def create_ctranslate2_decoder(job: dict, directory: Path, compute_type: str) -> Decoder:
    from ctranslate2 import Translator

    (model := directory / compute_type).mkdir(exist_ok=True)
    vocabulary = convert_weights(job, model)
    core_count = len(os.sched_getaffinity(0))
    translator = Translator(
        str(model), compute_type=compute_type, inter_threads=core_count, intra_threads=1
    )
    sources = [[vocabulary[n] for n in source] for source in job["sources"]]
    ids = {word: n for n, word in enumerate(vocabulary)}
    lengths = dict.fromkeys(("min_decoding_length", "max_decoding_length"), job["steps"])

    def decode_sources(batch_size: int) -> list[list[int]]:
        results = translator.translate_batch(
            sources, beam_size=BEAM, max_batch_size=batch_size, **lengths if job["steps"] else {}
        )
        return [[ids[word] for word in result.hypotheses[0]] for result in results]

    decoders = [partial(decode_sources, batch_size) for batch_size in PEER_BATCHES]
    decoders[0]()  # warms up
    return min(decoders, key=lambda decoder: timeit(decoder, number=1))


def convert_weights(job: dict, directory: Path) -> list[str]:
    """Writes mmtlab's weights in CTranslate2's format, and returns the vocabulary."""
    import numpy as np
    from ctranslate2.specs import TransformerSpec
    from safetensors.numpy import load_file

    weights, model_spec = load_file(job["weights"]), job["blueprint"]
    settings, target_vocabulary_size = model_spec["settings"], model_spec["target_vocabulary"]
    is_pre_norm = settings["norm"] == "before"
    spec = TransformerSpec.from_config(settings["layers"], settings["heads"], pre_norm=is_pre_norm)

    def set_linear_weights(module, *names: str) -> None:
        module.weight, module.bias = (
            np.concatenate([weights[f"{name}.{kind}"] for name in names])
            for kind in ("weight", "bias")
        )

    def set_norm_weights(module, name: str) -> None:
        module.gamma, module.beta = weights[f"{name}.weight"], weights[f"{name}.bias"]

    half, table = settings["embedding"] // 2, weights["embedding.weight"]
    angles = np.arange(1024)[:, None] * 10_000 ** -(np.arange(half) / half)
    for side, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        stack.position_encodings.encodings = np.hstack([np.sin(angles), np.cos(angles)]).astype("f")
        if is_pre_norm:
            set_norm_weights(stack.layer_norm, f"{side}_norm")
        for index, layer in enumerate(stack.layer):
            prefix, self_attention = f"{side}.{index}", layer.self_attention
            set_linear_weights(
                self_attention.linear[0],
                f"{prefix}.attention.query",
                f"{prefix}.attention.key_value",
            )
            set_linear_weights(self_attention.linear[1], f"{prefix}.attention.output")
            set_norm_weights(self_attention.layer_norm, f"{prefix}.attending.norm")
            set_linear_weights(layer.ffn.linear_0, f"{prefix}.feed_forward.0")
            set_linear_weights(layer.ffn.linear_1, f"{prefix}.feed_forward.2")
            set_norm_weights(layer.ffn.layer_norm, f"{prefix}.feeding.norm")
            if side == "decoder":
                names = ("query", "key_value", "output")
                for module, name in zip(layer.attention.linear, names, strict=True):
                    set_linear_weights(module, f"{prefix}.source_attention.{name}")
                set_norm_weights(layer.attention.layer_norm, f"{prefix}.reading.norm")
    spec.encoder.embeddings[0].weight, spec.decoder.embeddings.weight = (
        table,
        table[:target_vocabulary_size],
    )
    spec.decoder.projection.weight = weights.get("output.weight", table[:target_vocabulary_size])
    spec.decoder.projection.bias = weights["output.bias"]

    vocabulary = ["<blank>", "<unk>", "<s>", "</s>", *map(str, range(4, len(table)))]
    spec.register_source_vocabulary(vocabulary)
    spec.register_target_vocabulary(vocabulary[:target_vocabulary_size])
    spec.validate()
    spec.optimize()
    spec.save(str(directory))
    return vocabulary


if __name__ == "__main__":
    system, directory = sys.argv[1], Path(sys.argv[2])
    name, *settings = system.split()
    create_decoder = {"mmtlab": create_mmtlab_decoder, "ctranslate2": create_ctranslate2_decoder}[
        name
    ]
    decode_sources = create_decoder(
        json.loads((directory / "job.json").read_text()), directory, *settings
    )
    (directory / f"{system}.json").write_text(json.dumps(translations := decode_sources()))
    timer = StepTimer(steps_per_round=1, warm_up_steps=1)
    while True:
        timer(len(translations), sum(map(len, translations)))
        translations = decode_sources()
