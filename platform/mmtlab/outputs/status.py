"""`status.json`: a study's progress, for the live display, `mmtlab status` and the metrics."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from heapq import nlargest
from statistics import fmean
from typing import Any, Protocol, Self

from mmtlab.outputs.directory import OutputDirectory
from mmtlab.storage import StoragePath, is_absent, read_record, write_record
from mmtlab.training.progress import Progress
from mmtlab.utils.errors import InputError

_RECENT_EPOCH_COUNT = 10


@dataclass(frozen=True)
class RunStatus:
    label: str  # such as "trial 3" or "seed 1"
    directory: StoragePath
    epoch_limit: int
    progress: Progress


@dataclass(frozen=True)
class VariantStatus:
    name: str
    planned_trials: int
    planned_finals: int
    epoch_limit: int
    trials: list[RunStatus]
    finals: list[RunStatus]

    @property
    def runs(self) -> list[RunStatus]:
        return self.trials + self.finals

    @property
    def best_bleu(self) -> float | None:
        return max(
            (run.progress.get_best_bleu() for run in self.runs if run.progress.epochs), default=None
        )

    @property
    def seconds_per_epoch(self) -> float | None:
        """The mean over recent epochs only, since load varies and a sweep may change hosts."""
        epochs = (epoch for run in self.runs for epoch in run.progress.epochs)
        latest = nlargest(_RECENT_EPOCH_COUNT, epochs, key=lambda epoch: epoch.ended_at)
        return fmean(epoch.seconds for epoch in latest) if latest else None


@dataclass(frozen=True)
class Status:
    """Its field names, and those of `VariantStatus`, are the stored keys."""

    stage: str
    done: int = 0  # the completed items of the stage, if it counts any
    total: int = 0
    runs_at_once: int = 1
    variants: tuple[VariantStatus, ...] = ()
    images_extracted: int = 0
    images_to_extract: int = 0
    tracking_away: bool = False

    @property
    def training_seconds_left(self) -> float | None:
        """An estimate: unfinished runs use the same fraction of `epoch_limit` as ended ones."""
        epoch_times = [variant.seconds_per_epoch for variant in self.variants]
        if not any(epoch_times):
            return None
        mean_epoch_time = fmean(filter(None, epoch_times))
        trial_fraction = _compute_epoch_fraction(variant.trials for variant in self.variants)
        final_fraction = _compute_epoch_fraction(variant.finals for variant in self.variants)
        seconds = 0.0
        for variant, epoch_time in zip(self.variants, epoch_times, strict=True):
            epoch_count = 0.0
            for runs, planned_count, fraction in (
                (variant.trials, variant.planned_trials, trial_fraction),
                (variant.finals, variant.planned_finals, final_fraction),
            ):
                epoch_count += (planned_count - len(runs)) * fraction * variant.epoch_limit
                epoch_count += sum(
                    max(1, fraction * run.epoch_limit - len(run.progress.epochs))
                    for run in runs
                    if not run.progress.state.has_ended
                )
            seconds += epoch_count * (epoch_time or mean_epoch_time)
        return seconds / self.runs_at_once

    def to_record(self) -> dict[str, Any]:
        def serialise_runs(runs: list[RunStatus]) -> list[tuple[str, str, int]]:
            return [(run.label, run.directory.name, run.epoch_limit) for run in runs]

        variants = [
            vars(variant)
            | {"trials": serialise_runs(variant.trials), "finals": serialise_runs(variant.finals)}
            for variant in self.variants
        ]
        return vars(self) | {"variants": variants}

    def write(self, path: StoragePath) -> None:
        """Write the status to the output directory `path`."""
        write_record(OutputDirectory(path).status_file, self.to_record())

    @classmethod
    def read(
        cls, path: StoragePath, read_progress: Callable[[StoragePath], Progress] = Progress.read
    ) -> Self:
        """Read the status of the output directory `path`, with each run's current progress."""
        directory = OutputDirectory(path)

        def read_run(label: str, name: str, epoch_limit: int) -> RunStatus:
            run_directory = directory.runs_directory / name
            return RunStatus(label, run_directory, epoch_limit, read_progress(run_directory))

        if is_absent(directory.status_file):
            raise InputError(f"{path} has no status.json. Give the output directory of a sweep.")
        record = read_record(directory.status_file)
        record["variants"] = tuple(
            VariantStatus(
                **entry
                | {key: [read_run(*run) for run in entry[key]] for key in ("trials", "finals")}
            )
            for entry in record["variants"]
        )
        return cls(**record)


def _compute_epoch_fraction(runs_by_variant: Iterable[list[RunStatus]]) -> float:
    """Return the mean fraction of `epoch_limit` that the ended runs trained for."""
    fractions = [
        len(run.progress.epochs) / run.epoch_limit
        for runs in runs_by_variant
        for run in runs
        if run.progress.state.has_ended
    ]
    return fmean(fractions) if fractions else 1.0


class ProgressListener(Protocol):
    def show_status(self, status: Status) -> None: ...
