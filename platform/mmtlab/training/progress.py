"""A run's `progress.json`, which displays, tracking and pruning all read."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Self

from mmtlab.storage import StoragePath, read_record, write_record, write_text

SPEC_FILE = "spec.json"
PROGRESS_FILE, ERROR_LOG_FILE = "progress.json", "error.log"


class RunState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    FINISHED = "finished"
    PRUNED = "pruned"
    DIVERGED = "diverged"
    CRASHED = "crashed"  # unlike divergence this may not recur, so the next command retries

    @property
    def has_ended(self) -> bool:
        return self not in (RunState.WAITING, RunState.RUNNING)

    @property
    def is_final(self) -> bool:
        """Whether no later command will change this state."""
        return self.has_ended and self is not RunState.CRASHED

    @property
    def has_failed(self) -> bool:
        return self in (RunState.DIVERGED, RunState.CRASHED)


@dataclass(frozen=True)
class Epoch:
    loss: float  # per target token, label smoothing included
    bleu: float  # on validation, decoded greedily
    learning_rate: float
    sentences_per_second: float
    seconds: float
    ended_at: float
    image_use: dict[str, float] = field(default_factory=dict, hash=False)
    validation_loss: float | None = None  # per token, if `stop_on` is "loss"

    @property
    def validation_score(self) -> float:
        return self.bleu if self.validation_loss is None else -self.validation_loss


@dataclass(frozen=True)
class Progress:
    state: RunState = RunState.WAITING
    epochs: tuple[Epoch, ...] = ()
    cause: str = ""
    hosts: tuple[str, ...] = ()  # of its latest workers
    device: str = ""  # of those workers; this and `precision` are empty until the run starts
    precision: str = ""

    @classmethod
    def read(cls, run_directory: StoragePath) -> Self:
        try:
            record = read_record(run_directory / PROGRESS_FILE)
        except FileNotFoundError:
            return cls()
        return cls(
            RunState(record["state"]),
            tuple(Epoch(**epoch) for epoch in record["epochs"]),
            record["cause"],
            tuple(record.get("hosts", ())),
            record.get("device", ""),
            record.get("precision", ""),
        )

    def write(self, run_directory: StoragePath) -> None:
        write_record(run_directory / PROGRESS_FILE, vars(self))

    def get_best_bleu(self, within_epochs: int | None = None) -> float:
        """Return the BLEU of the best epoch, among the first `within_epochs` if given."""
        epochs = self.epochs[:within_epochs]
        return max(epochs, key=lambda epoch: epoch.validation_score).bleu if epochs else 0.0

    @property
    def best_epoch(self) -> Epoch:
        return self.epochs[-1 - self.epochs_since_best]

    @property
    def epochs_since_best(self) -> int:
        """The epochs since the best validation score. The earliest epoch wins a tie."""
        scores = [epoch.validation_score for epoch in self.epochs]
        return len(scores) - 1 - scores.index(max(scores))


def record_failure(run_directory: StoragePath, state: RunState, cause: str, log: str) -> None:
    write_text(run_directory / ERROR_LOG_FILE, log)
    replace(Progress.read(run_directory), state=state, cause=cause).write(run_directory)
