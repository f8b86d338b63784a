"""A training run: the spec that determines its weights, and the directory that it keys."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from mmtlab.models.spec import ModelSettings, ModelSpec
from mmtlab.models.variant_keys import compute_variant_key
from mmtlab.models.weights import verify_weights
from mmtlab.storage import StoragePath, compute_digest, read_record, remove_files, write_record
from mmtlab.storage.checksums import read_checksum
from mmtlab.storage.code_keys import compute_code_key
from mmtlab.storage.records import get_keyed_fields
from mmtlab.text.tokenizer import Tokenizer
from mmtlab.training.data import PreparedData, SplitFiles
from mmtlab.training.progress import SPEC_FILE, Progress, RunState
from mmtlab.training.run_files import RUN_FILES
from mmtlab.training.run_files import WEIGHTS_FILE as WEIGHTS_FILE
from mmtlab.training.settings import TrainingSettings
from mmtlab.utils.hardware import Precision
from mmtlab.utils.settings import NonNegativeInt, PositiveInt, validated_dataclass


def compute_training_code_key(variant: str, model: ModelSettings) -> str:
    """Return a key of the source code that determines the weights of a `variant` model."""
    pretrained_keys = [compute_code_key("pretrained")] if model.architecture == "pretrained" else []
    return compute_digest(
        compute_code_key("training"), compute_variant_key(variant), *pretrained_keys
    )


@validated_dataclass
class RunSpec:
    blueprint: ModelSpec
    training: TrainingSettings
    subwords: str
    train: SplitFiles
    validation: SplitFiles
    precision: Precision
    workers: PositiveInt
    code: str  # from `compute_training_code_key`
    seed: NonNegativeInt = 0
    rivals: tuple[str, ...] = ()  # the peer runs whose median BLEU can prune this one
    label: str = ""  # in its study, where that is not the variant's name
    start_from: str | None = None  # the text-only run whose weights initialise it
    bleu_tokeniser: str = "none"


@dataclass(frozen=True)
class Run:
    runs_directory: StoragePath
    data_directory: StoragePath  # has the files that the spec names
    spec: RunSpec
    _final_progress: list[Progress] = field(
        default_factory=list, init=False, compare=False, repr=False
    )

    @classmethod
    def from_directory(cls, directory: StoragePath, data_directory: StoragePath) -> Self:
        run = cls(directory.parent, data_directory, RunSpec(**read_record(directory / SPEC_FILE)))
        vars(run)["name"] = directory.name  # another release may compute another digest
        return run

    @cached_property
    def name(self) -> str:
        return f"{self.spec.blueprint.variant}-{compute_digest(self.spec)}"

    @property
    def label(self) -> str:
        return self.spec.label or self.spec.blueprint.variant

    @cached_property
    def directory(self) -> StoragePath:
        return self.runs_directory / self.name

    @property
    def weights_file(self) -> StoragePath:
        return self.directory / WEIGHTS_FILE

    @cached_property
    def weights_checksum(self) -> tuple[int, str | None] | None:
        """The checksum of the final weights, which can differ between kinds of hardware."""
        return read_checksum(self.weights_file)

    @property
    def data(self) -> PreparedData:
        return PreparedData(self.data_directory)

    def load_tokenizer(self) -> Tokenizer:
        return self.data.load_tokenizer(self.spec.subwords)

    def read_progress(self) -> Progress:
        if self._final_progress:
            return self._final_progress[0]
        if (progress := Progress.read(self.directory)).state.is_final:
            self._final_progress.append(progress)
        return progress

    def enqueue(self) -> None:
        """Write the spec that `from_directory` reads, and set the state to waiting."""
        # Cleanup recognises a run's directory by the digest of this record.
        write_record(self.directory / SPEC_FILE, get_keyed_fields(self.spec))
        Progress(epochs=self.read_progress().epochs).write(self.directory)

    def reset_if_weights_invalid(self) -> None:
        """Delete a finished run whose weights are missing or damaged, so that it is retrained."""
        is_finished = self.read_progress().state is RunState.FINISHED
        if is_finished and not verify_weights(self.weights_file):
            self.delete_files()

    def delete_files(self) -> None:
        self._final_progress.clear()
        remove_files(self.runs_directory, [f"{self.name}/{name}" for name in RUN_FILES])
