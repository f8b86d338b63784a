"""Training speed of the preset `pretrained`, against `Seq2SeqTrainer` with the same adapters.

Both train on an evenly spaced sample of the batches that they make for a whole epoch of Multi30k,
with the same mean batch size, dropout and optimiser. Speeds count tokens without padding.
Each runs in its own process, and they alternate steps, so that load drift affects both equally.
"""

import argparse
import json
import pickle
import sys
import time
from collections.abc import Sequence
from functools import partial
from itertools import batched
from pathlib import Path

import harness
import torch
import transformers
from harness import Rows
from transformers.trainer_pt_utils import LengthGroupedSampler

import mmtlab
from mmtlab.corpus.parallel import TRAIN
from mmtlab.models.architectures.adapters import add_bottleneck_adapters
from mmtlab.models.architectures.factory import build_translator
from mmtlab.models.base_model import find_base_directory, load_base_tokenizer, resolve_base_model
from mmtlab.models.spec import ModelSpec
from mmtlab.studies.data.reading import read_inputs
from mmtlab.training.batches import Examples
from mmtlab.training.process_group import SINGLE_PROCESS
from mmtlab.training.settings import TrainingSettings
from mmtlab.training.train_state import TrainState
from mmtlab.utils.hardware import configure_memory_management, select_device

STEP_COUNT = 10  # timed, after one step of warm-up
CHILD_OPTION = "--run-pickled-call"
Batches = list[Sequence[int]]


class StepClock(transformers.TrainerCallback):
    """After each step, prints the speeds so far and blocks until `measure_interleaved` resumes."""

    def __init__(self, examples: Examples, batches: Batches) -> None:
        self._examples, self._batches = examples, batches
        self._step_count = 0
        self._seconds = self._cpu_seconds = self._start_time = self._start_cpu_time = 0.0

    def on_step_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._step_count += 1
        measurements = {}
        if batches := self._batches[1 : self._step_count]:
            self._seconds += time.perf_counter() - self._start_time
            self._cpu_seconds += time.process_time() - self._start_cpu_time
            token_count = sum(sum(map(sum, list_lengths(self._examples, x))) for x in batches)
            measurements = {
                "tokens/s": token_count / self._seconds,
                "tokens/CPU s": token_count / self._cpu_seconds,
                "% padding": 100 * (1 - token_count / count_padded_tokens(self._examples, batches)),
            }
        print(json.dumps(measurements), flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self._start_time, self._start_cpu_time = time.perf_counter(), time.process_time()


def list_lengths(examples: Examples, rows: Sequence[int]) -> tuple[list[int], list[int]]:
    return [len(examples.sources[x]) for x in rows], [len(examples.targets[x]) + 1 for x in rows]


def count_padded_tokens(examples: Examples, batches: Batches) -> int:
    return sum(len(rows) * sum(map(max, list_lengths(examples, rows))) for rows in batches)


def sample_batches(examples: Examples, batches: Batches) -> Batches:
    """Return a warm-up batch, then `STEP_COUNT` at evenly spaced quantiles of padded length."""
    ranked = sorted(batches, key=lambda rows: count_padded_tokens(examples, [rows]) / len(rows))
    indices = (int((step + 0.5) * len(ranked) / STEP_COUNT) for step in range(STEP_COUNT))
    return [ranked[len(ranked) // 2], *(ranked[index] for index in indices)]


def plan_library_batches(examples: Examples, batch_size: int) -> Batches:
    """Return the batches of `group_by_length`, with the length column that pads least."""
    sources, targets = list_lengths(examples, range(len(examples.sources)))
    plans = []
    for lengths in (sources, targets, list(map(sum, zip(sources, targets, strict=True)))):
        torch.manual_seed(0)
        order = LengthGroupedSampler(batch_size, lengths=lengths)
        plans.append([rows for rows in batched(order, batch_size) if len(rows) == batch_size])
    return min(plans, key=lambda plan: count_padded_tokens(examples, plan))


def time_library(
    spec: ModelSpec,
    training: TrainingSettings,
    examples: Examples,
    batches: Batches,
    output_directory: Path,
) -> None:
    directory, clock = find_base_directory(spec.base_model), StepClock(examples, batches)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        directory, dropout_rate=spec.settings.dropout, attn_implementation="sdpa"
    )
    add_bottleneck_adapters(network.requires_grad_(False), spec.settings.adapter_reduction)
    end_id = examples.special_tokens.end_id
    arguments = transformers.Seq2SeqTrainingArguments(
        str(output_directory),
        per_device_train_batch_size=len(batches[0]),
        num_train_epochs=1,
        learning_rate=training.learning_rate,
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",  # `batches` are already grouped by length
        dataloader_pin_memory=torch.cuda.is_available(),
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Seq2SeqTrainer(
        network,
        arguments,
        transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(directory)),
        [
            {"input_ids": examples.sources[row], "labels": [*examples.targets[row], end_id]}
            for rows in batches
            for row in rows
        ],
        callbacks=[clock],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def time_mmtlab(
    spec: ModelSpec, training: TrainingSettings, examples: Examples, batches: Batches
) -> None:
    configure_memory_management()
    model = build_translator(spec, examples.special_tokens).to(select_device())
    clock = StepClock(examples, batches)
    state = TrainState(model, training, "float32", len(batches), SINGLE_PROCESS)
    for rows in batches:
        state.train_step(examples, list(rows))
        clock.on_step_end()


def measure_finetuning(options: argparse.Namespace, scratch_directory: Path) -> Rows:
    overrides = {"preset": "pretrained", "data": options.data, "variants": ["text"]}
    settings = mmtlab.load_settings(overrides=overrides)
    corpus, training = read_inputs(settings).corpus, settings.training
    base_model, train = resolve_base_model(settings.model, corpus.pair), corpus.splits[TRAIN]
    tokenizer = load_base_tokenizer(base_model)
    sources, targets = tokenizer.encode(train.sources), tokenizer.encode_targets(train.targets)
    examples = Examples(sources, targets, None, tokenizer.special_tokens)
    spec = ModelSpec("text", settings.model, len(tokenizer), len(tokenizer), base_model=base_model)
    batches = examples.plan_batches(training, [0])
    library_batches = plan_library_batches(examples, round(len(sources) / len(batches)))
    common = spec, training, examples
    calls = {
        "Seq2SeqTrainer": partial(
            time_library, *common, sample_batches(examples, library_batches), scratch_directory
        ),
        "mmtlab": partial(time_mmtlab, *common, sample_batches(examples, batches)),
    }
    for name, call in calls.items():
        (scratch_directory / name).write_bytes(pickle.dumps(call))
    commands = {x: [sys.executable, __file__, CHILD_OPTION, scratch_directory / x] for x in calls}
    measurements = harness.measure_interleaved(commands, STEP_COUNT)
    unit = "tokens/CPU s" if torch.get_num_threads() == 1 else "tokens/s"
    yield from harness.add_ratios(measurements, unit, ["Seq2SeqTrainer"])


if __name__ == "__main__":
    if sys.argv[1:2] == [CHILD_OPTION]:
        pickle.loads(Path(sys.argv[2]).read_bytes())()
    else:
        harness.main(__doc__, tuning=measure_finetuning)
