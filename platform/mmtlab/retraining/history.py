"""The stored outcome of each retraining and rollback."""

import time
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Self

from mmtlab.outputs.directory import OutputDirectory
from mmtlab.storage import StoragePath, is_absent, read_record, write_record


class Outcome(StrEnum):
    UNCHANGED = "unchanged"
    PROMOTED = "promoted"
    REFUSED = "refused"
    ROLLED_BACK = "rolled_back"
    FAILED = "failed"


@dataclass(frozen=True)
class RetrainingEvent:
    outcome: Outcome
    message: str
    fingerprint: str = ""  # of the data and settings that the decision was made on
    champion: int | None = None  # the version that has the alias afterwards
    gate_bleu: dict[str, float] = field(default_factory=dict)  # of the candidate and the champion
    at: float = field(default_factory=time.time)


@dataclass(frozen=True)
class RetrainingHistory:
    latest: RetrainingEvent | None = None
    decisions: tuple[RetrainingEvent, ...] = ()  # the events that have a `champion`

    @classmethod
    def read(cls, output_directory: StoragePath) -> Self:
        if is_absent(OutputDirectory(output_directory).retraining_file):
            return cls()
        record = read_record(OutputDirectory(output_directory).retraining_file)
        latest, *decisions = (
            RetrainingEvent(**fields | {"outcome": Outcome(fields["outcome"])})
            for fields in (record["latest"], *record["decisions"])
        )
        return cls(latest, tuple(decisions))

    def append_event(self, event: RetrainingEvent, output_directory: StoragePath) -> None:
        is_decision = event.champion is not None
        decisions = (*self.decisions, event) if is_decision else self.decisions
        write_record(
            OutputDirectory(output_directory).retraining_file,
            vars(replace(self, latest=event, decisions=decisions)),
        )

    @property
    def fingerprint(self) -> str | None:
        """The fingerprint of the latest decision that has one."""
        return next(
            (event.fingerprint for event in reversed(self.decisions) if event.fingerprint), None
        )
