"""The training loop, as an object that advances by one step or one epoch at a time."""

import math
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmtlab.decoding.translate import (
    EnsembleMember,
    compute_forced_log_probabilities,
    translate_tokens,
)
from mmtlab.evaluation.bleu import create_bleu_metric
from mmtlab.models.architectures.factory import build_translator
from mmtlab.models.translator import Translator
from mmtlab.models.weights import read_weights, save_weights
from mmtlab.storage import StoragePath, remove_path
from mmtlab.training.batches import Examples
from mmtlab.training.checkpoint import remove_checkpoints, restore_checkpoint, save_checkpoint
from mmtlab.training.image_use import measure_image_use
from mmtlab.training.memory import check_training_memory
from mmtlab.training.process_group import SINGLE_PROCESS, ProcessGroup
from mmtlab.training.progress import ERROR_LOG_FILE, Epoch, Progress, RunState
from mmtlab.training.random_state import RandomState
from mmtlab.training.run import Run
from mmtlab.training.run_files import WEIGHTS_FILE
from mmtlab.training.stopping import compute_next_state
from mmtlab.training.train_state import TrainState
from mmtlab.utils.hardware import (
    configure_memory_management,
    get_device_name,
    get_spare_gpu_memory,
    select_device,
)

EpochCallback = Callable[[Progress], None]

_CALIBRATION_VECTORS = 8192
_STEPS_PER_DIVERGENCE_CHECK = 50  # each check synchronises the host with the GPU


class DivergedError(Exception):
    """The loss or a parameter is NaN or infinite."""


@dataclass
class _EpochState:
    examples: Examples  # masked and resegmented for this epoch
    batches: list[list[int]]
    start_time: float
    initial_learning_rate: float
    step_count: int = 0
    summed_loss: float = 0.0
    unchecked_losses: list[Tensor] = field(default_factory=list)  # still on the device


class Trainer:
    """Trains `run` from its latest checkpoint, and stores its progress and final weights.

    It has its own random state, so other code, or another trainer, may run between its steps.
    Every rank of `process_group` must make the same calls. Rank 0 calls `on_epoch_end` with the
    progress once an epoch's files are written.
    """

    def __init__(
        self,
        run: Run,
        process_group: ProcessGroup = SINGLE_PROCESS,
        on_epoch_end: EpochCallback | None = None,
    ) -> None:
        configure_memory_management()
        self._run, self._process_group, self._on_epoch_end = run, process_group, on_epoch_end
        spec, device = run.spec, select_device()
        self._settings = settings = spec.training
        self._tokenizer = tokenizer = run.load_tokenizer()
        self._piece_splits = tokenizer.compute_piece_splits() if settings.subword_sampling else {}
        examples = run.data.load_examples(spec.train, tokenizer)
        self._validation = run.data.load_examples(spec.validation, tokenizer)
        references = run.data.read_reference_sets(spec.validation.text)
        self._bleu_metric = create_bleu_metric(references, spec.bleu_tokeniser)

        self._random_state = RandomState(device)
        with self._random_state.activate_generators():
            model = _create_model(run, examples).to(device)
        process_group.broadcast_tensors(list(model.state_dict().values()))
        steps_per_epoch = len(examples.plan_batches(settings, [0]))
        self.state = TrainState(model, settings, spec.precision, steps_per_epoch, process_group)
        self._examples = examples.cache_features_on(device, get_spare_gpu_memory(device))
        self._epoch: _EpochState | None = None

        self._best_weights, progress = restore_checkpoint(run.directory, self.state)
        self.progress = replace(
            progress,
            hosts=process_group.all_gather_names(socket.gethostname()),
            device=", ".join(dict.fromkeys(process_group.all_gather_names(get_device_name()))),
            precision=spec.precision,
        )
        # These runs have all ended, so their progress is read once.
        self._peers = [Progress.read(run.directory.with_name(name)) for name in spec.rivals]
        if process_group.is_leader:
            self._write_progress()

    @property
    def has_ended(self) -> bool:
        return self.progress.state.has_ended

    def train_step(self) -> None:
        """Make one update. After the last one of an epoch, also validate and save a checkpoint."""
        with self._random_state.activate_generators():
            self._run_step()

    def train_epoch(self) -> None:
        """Make the remaining updates of the current epoch."""
        with self._random_state.activate_generators():
            self._run_step()
            while self._epoch:
                self._run_step()

    def train_until_ended(self) -> None:
        while not self.has_ended:
            self.train_epoch()

    def _run_step(self) -> None:
        if self.has_ended:
            raise RuntimeError(f"The run {self._run.name} has ended as {self.progress.state}.")
        epoch = self._epoch = self._epoch or self._start_epoch()
        rows = epoch.batches[epoch.step_count]
        epoch.unchecked_losses.append(self.state.train_step(epoch.examples, rows))
        epoch.step_count += 1
        is_last_step = epoch.step_count == len(epoch.batches)
        if is_last_step or epoch.step_count % _STEPS_PER_DIVERGENCE_CHECK == 0:
            self._check_divergence(epoch)
        if is_last_step:
            self._epoch = None
            self._end_epoch(epoch)

    def _start_epoch(self) -> _EpochState:
        """Seed dropout and batch order from the epoch's number, so that no state need be stored."""
        start_time, settings = time.monotonic(), self._settings
        seed = [self._run.spec.seed, len(self.progress.epochs) + 1]
        rank_seed = np.random.SeedSequence([*seed, self._process_group.rank])
        torch.manual_seed(rank_seed.generate_state(1)[0])
        examples = self._examples.mask_sources(settings, seed)
        examples = examples.resegment_sources(self._piece_splits, settings, seed)
        batches = examples.plan_batches(settings, seed)
        return _EpochState(examples, batches, start_time, self.state.learning_rate)

    def _check_divergence(self, epoch: _EpochState) -> None:
        loss = epoch.unchecked_losses[0].new_empty(1)
        self._process_group.all_reduce_sum([torch.stack(epoch.unchecked_losses).sum()], loss)
        epoch.summed_loss += float(loss)
        epoch.unchecked_losses.clear()
        if not (math.isfinite(epoch.summed_loss) and self.state.is_finite()):
            raise DivergedError(
                f"The loss or a parameter became NaN or infinite by step {self.state.step_count}. "
                "Lower training.learning_rate."
            )

    def _end_epoch(self, epoch: _EpochState) -> None:
        self.state.end_epoch()
        if self._process_group.is_leader:
            epochs = (*self.progress.epochs, self._validate_epoch(epoch))
            progress = replace(self.progress, epochs=epochs)
            if progress.epochs_since_best == 0:
                self._best_weights = self.state.copy_averaged_weights()
            next_state = compute_next_state(progress, self._settings, self._peers)
            self.progress = replace(progress, state=next_state)
            save_checkpoint(self._run.directory, self.state, self._best_weights, self.progress)
            self._write_progress()
            if self._on_epoch_end:
                self._on_epoch_end(self.progress)
        self.progress = self._process_group.broadcast_object(self.progress)

    def _validate_epoch(self, epoch: _EpochState) -> Epoch:
        training_seconds = time.monotonic() - epoch.start_time
        sources, targets = self._validation.sources, self._validation.targets
        member = EnsembleMember(self.state.prepare_validation_model(), self._validation.features)
        hypotheses = self._tokenizer.decode(translate_tokens([member], sources, 1))
        validation_loss = None
        if self._settings.stop_on == "loss":
            log_probabilities = compute_forced_log_probabilities(member, sources, targets)
            validation_loss = -float(log_probabilities.mean())
        return Epoch(
            loss=epoch.summed_loss / sum(map(epoch.examples.count_target_tokens, epoch.batches)),
            bleu=float(self._bleu_metric.corpus_score(hypotheses, None).score),
            validation_loss=validation_loss,
            image_use=measure_image_use(member.model, self._validation),
            learning_rate=epoch.initial_learning_rate,
            sentences_per_second=sum(map(len, epoch.batches)) / training_seconds,
            seconds=time.monotonic() - epoch.start_time,
            ended_at=time.time(),
        )

    def _write_progress(self) -> None:
        """Store a finished run's weights first: readers take that state to mean that they exist."""
        directory = self._run.directory
        if self.progress.state is RunState.FINISHED:
            self.state.load_weights(self._best_weights)
            save_weights(self.state.model, self._run.weights_file)
        self.progress.write(directory)
        if self.has_ended:
            remove_checkpoints(directory)
            remove_path(directory / ERROR_LOG_FILE)


def _create_model(run: Run, examples: Examples) -> Translator[Any]:
    spec = run.spec
    if base_model := spec.blueprint.base_model:  # a cluster's driver cannot check this host
        check_training_memory(base_model, spec.blueprint.settings, spec.training, spec.workers)
    torch.manual_seed(spec.seed)
    model = build_translator(spec.blueprint, examples.special_tokens)
    model.initialise_weights()
    frequencies = examples.compute_target_frequencies(spec.blueprint.target_vocabulary)
    model.initialise_output_bias(frequencies)
    if spec.start_from:
        pretraining_directory = run.directory.with_name(spec.start_from)
        model.load_pretrained_weights(_read_pretrained_weights(pretraining_directory))
    if examples.features is not None:
        model.fit_feature_statistics(examples.sample_image_features(_CALIBRATION_VECTORS))
    return model


def _read_pretrained_weights(run_directory: StoragePath) -> dict[str, Tensor]:
    if (progress := Progress.read(run_directory)).state is not RunState.FINISHED:
        raise RuntimeError(f"The pretraining run ended as {progress.state}. {progress.cause}")
    return read_weights(run_directory / WEIGHTS_FILE)
