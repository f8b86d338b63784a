"""Times every variant's training at `cpu` size, on one core as in a sweep, against `text`.

They run interleaved on the same batches of Multi30k. Features are random, in ResNet-50's shapes.
"""

import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from harness import Rows, main

from mmtlab.corpus.multi30k import read_multi30k
from mmtlab.corpus.parallel import TRAIN, Pair
from mmtlab.models.architectures.factory import build_translator
from mmtlab.models.spec import ModelSpec
from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.config.variant_settings import resolve_variants
from mmtlab.text.subwords import SentencePieceTokenizer
from mmtlab.training.batches import Examples
from mmtlab.training.process_group import SINGLE_PROCESS
from mmtlab.training.train_state import TrainState
from mmtlab.utils.hardware import configure_memory_management, select_device, select_precision

SENTENCE_COUNT, STEPS_PER_ROUND = 3200, 5
SHAPES = {"res4f": (196, 1024), "grid": (49, 2048)}
POOLED = (2048,)  # also for the variants that read 1,000 posteriors by default


def run_benchmark(options: Namespace, scratch_directory: Path) -> Rows:
    configure_memory_management()
    torch.set_num_threads(1)
    settings = build_settings({"preset": "cpu", "variants": "all"})
    train = read_multi30k(options.data, Pair("en", "de"), test_splits=[]).splits[TRAIN]
    tokenizer = SentencePieceTokenizer.from_corpus(train.sources, train.targets, settings.subwords)
    text = Examples(
        tokenizer.encode(train.sources),
        tokenizer.encode(train.targets),
        None,
        tokenizer.special_tokens,
    )
    text = Examples(
        text.sources[:SENTENCE_COUNT], text.targets[:SENTENCE_COUNT], None, tokenizer.special_tokens
    )
    batches = text.plan_batches(settings.training, [0])
    features = {shape: create_random_features(shape) for shape in (POOLED, *SHAPES.values())}

    trainers = {}
    for variant in resolve_variants(settings):
        name, feature_source = variant.spec.label, variant.feature_source
        shape = (
            SHAPES.get(feature_source.network.partition(":")[2], POOLED) if feature_source else ()
        )
        sizes = (len(tokenizer), text.target_vocabulary_size, shape)
        model = build_translator(
            ModelSpec(name, variant.hyperparameters.model, *sizes), tokenizer.special_tokens
        )
        model.initialise_weights()
        examples = Examples(
            text.sources, text.targets, features.get(shape), tokenizer.special_tokens
        )
        if shape:
            model.fit_feature_statistics(examples.sample_image_features(1000))
        train_state = TrainState(
            model.to(select_device()), settings.training, select_precision(), 100, SINGLE_PROCESS
        )
        train_state.train_step(examples, batches[0])  # warms up
        trainers[name] = train_state, examples

    seconds = dict.fromkeys(trainers, 0.0)
    for start in range(0, len(batches), STEPS_PER_ROUND):
        for name, (train_state, examples) in trainers.items():
            start_time = time.perf_counter()
            float(
                sum(
                    train_state.train_step(examples, rows)
                    for rows in batches[start : start + STEPS_PER_ROUND]
                )
            )
            seconds[name] += time.perf_counter() - start_time
    for name, elapsed_seconds in seconds.items():
        yield (
            name,
            {
                "sentences/s": SENTENCE_COUNT / elapsed_seconds,
                "× the time of text": elapsed_seconds / seconds["text"],
            },
        )


def create_random_features(shape: tuple[int, ...]) -> np.ndarray:
    block = np.random.default_rng(0).random((100, *shape), np.float32).astype(np.float16)
    return np.concatenate([block] * (SENTENCE_COUNT // len(block)))


if __name__ == "__main__":
    main(__doc__, variants=run_benchmark)
