"""Jobs that translate and score one split with one model or ensemble."""

import io
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmtlab.decoding.translate import (
    EnsembleMember,
    compute_forced_log_probabilities,
    compute_sentence_means,
    translate_tokens,
)
from mmtlab.evaluation.metrics import METRICS, References, Score
from mmtlab.evaluation.wrong_images import score_wrong_images
from mmtlab.models.translator import Translator
from mmtlab.models.weights import load_translator
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.phrase_based.model import PhraseModel
from mmtlab.storage import (
    StoragePath,
    compute_digest,
    read_record,
    write_bytes,
    write_lines,
    write_record,
)
from mmtlab.storage.code_keys import compute_code_key
from mmtlab.training.data import PreparedData, SplitFiles
from mmtlab.training.run import Run
from mmtlab.utils.hardware import configure_memory_management

_LOG_PROBABILITIES_FILE = "log-probabilities.npy"
_MAX_LOADED_MODELS = 8  # per worker


def load_run_model(run: Run) -> Translator[Any]:
    """Load a finished run's model, or reuse the one that this process loaded for another job."""
    return _load_cached_model(run, run.read_progress().epochs[-1].ended_at)


@lru_cache(_MAX_LOADED_MODELS)
def _load_cached_model(run: Run, trained_at: float) -> Translator[Any]:
    """`trained_at` is part of the key, since a run can be deleted and trained again."""
    return load_translator(
        run.spec.blueprint, run.load_tokenizer().special_tokens, run.weights_file
    )


class EvaluationJob(ABC):
    """One system's translations of one split, and their scores."""

    language: str
    cased: bool

    @property
    @abstractmethod
    def data(self) -> PreparedData: ...

    @property
    @abstractmethod
    def text_name(self) -> str:
        """The split's name in `data`."""

    @property
    @abstractmethod
    def key(self) -> tuple[object, ...]:
        """The inputs that determine the translations."""

    @abstractmethod
    def write_outputs(self) -> None: ...

    @cached_property
    def directory(self) -> StoragePath:
        code = compute_code_key("translations")
        output_directory = OutputDirectory(self.data.directory.parent)
        return output_directory.translations_directory / compute_digest(
            *self.key, self.language, self.cased, code
        )

    @property
    def hypotheses_file(self) -> StoragePath:
        return self.directory / "hypotheses.txt"

    @property
    def references_file(self) -> StoragePath:
        return self.data.get_references_file(self.text_name)

    @property
    def completion_file(self) -> StoragePath:
        return self.directory / "scores.json"

    @property
    def stored_files(self) -> tuple[StoragePath, ...]:
        """The files that `write_outputs` writes."""
        return self.hypotheses_file, self.completion_file

    def read_hypotheses(self) -> list[str]:
        return self.hypotheses_file.read_text(encoding="utf-8").splitlines()

    def read_sources(self) -> list[str]:
        return self.data.read_sources(self.text_name)

    def read_references(self) -> References:
        return References(
            self.data.read_reference_sets(self.text_name), self.language, cased=self.cased
        )

    @cached_property
    def scores(self) -> dict[str, Score]:
        records = read_record(self.completion_file)["scores"]
        return {name: Score(**fields) for name, fields in records.items()}

    def _write_scored_hypotheses(self, hypotheses: list[str], seconds: float) -> None:
        write_lines(self.hypotheses_file, hypotheses)
        references = self.read_references()
        scores = {
            name: references.create_scorer(name, ()).score_corpus(hypotheses) for name in METRICS
        }
        write_record(self.completion_file, {"scores": scores, "decoding_seconds": seconds})


@dataclass(frozen=True)
class PhraseEvaluationJob(EvaluationJob):
    model_directory: StoragePath
    output_directory: StoragePath
    files: SplitFiles
    language: str
    cased: bool = False

    @property
    def data(self) -> PreparedData:
        return PreparedData(OutputDirectory(self.output_directory).data_directory)

    @property
    def text_name(self) -> str:
        return self.files.text

    @property
    def key(self) -> tuple[object, ...]:
        return self.model_directory.name, self.text_name

    def write_outputs(self) -> None:
        start_time = time.monotonic()
        hypotheses = PhraseModel(self.model_directory).translate_normalised(self.read_sources())
        self._write_scored_hypotheses(hypotheses, time.monotonic() - start_time)


@dataclass(frozen=True)
class NeuralEvaluationJob(EvaluationJob):
    members: tuple[Run, ...]
    files: tuple[SplitFiles, ...]  # one for each member: the same text, and its own features
    beam: int
    language: str
    cased: bool = False

    @property
    def data(self) -> PreparedData:
        return self.members[0].data

    @property
    def text_name(self) -> str:
        return self.files[0].text

    @property
    def key(self) -> tuple[object, ...]:
        return [(run.name, run.weights_checksum) for run in self.members], self.files, self.beam

    @property
    def stored_files(self) -> tuple[StoragePath, ...]:
        log_probability_files = (
            [self.directory / _LOG_PROBABILITIES_FILE] if len(self.members) == 1 else []
        )
        return *super().stored_files, *log_probability_files

    def read_log_probabilities(self) -> NDArray[np.float32]:
        """Read each reference token's log-probability. An ensemble's job stores none."""
        return _read_array(self.directory / _LOG_PROBABILITIES_FILE)

    def write_outputs(self) -> None:
        configure_memory_management()
        data = self.data
        tokenizer = self.members[0].load_tokenizer()
        examples = data.load_examples(self.files[0], tokenizer)
        members = [
            EnsembleMember(load_run_model(run), data.load_features(files))
            for run, files in zip(self.members, self.files, strict=True)
        ]
        start_time = time.monotonic()
        hypotheses = tokenizer.decode(translate_tokens(members, examples.sources, self.beam))
        if len(members) == 1:
            log_probabilities = compute_forced_log_probabilities(
                members[0], examples.sources, examples.targets
            )
            _write_array(self.directory / _LOG_PROBABILITIES_FILE, log_probabilities)
        self._write_scored_hypotheses(hypotheses, time.monotonic() - start_time)


@dataclass(frozen=True)
class WrongImageJob:
    """Scores the references with one model, under each of the image `shuffles`."""

    evaluation: NeuralEvaluationJob
    shuffles: tuple[SplitFiles, ...]

    @cached_property
    def completion_file(self) -> StoragePath:
        return self.evaluation.directory / f"wrong-images-{compute_digest(self.shuffles)}.npy"

    def read_losses(self) -> NDArray[np.float64]:
        """Read each sentence's loss of mean log-probability per token, averaged over shuffles."""
        return _read_array(self.completion_file).astype(np.float64)

    def write_outputs(self) -> None:
        configure_memory_management()
        [run] = self.evaluation.members
        [true_files] = self.evaluation.files
        examples = run.data.load_examples(true_files, run.load_tokenizer())
        model = load_run_model(run)

        def score_tokens(files: SplitFiles) -> NDArray[np.float32]:
            member = EnsembleMember(model, run.data.load_features(files))
            return compute_forced_log_probabilities(member, examples.sources, examples.targets)

        scores = score_wrong_images(score_tokens(true_files), score_tokens, self.shuffles)
        sentence_losses = compute_sentence_means(scores.awareness, examples.targets)
        _write_array(self.completion_file, sentence_losses)


def _read_array(file: StoragePath) -> NDArray[np.float32]:
    values: NDArray[np.float32] = np.load(io.BytesIO(file.read_bytes()))
    return values


def _write_array(file: StoragePath, values: NDArray[np.float32]) -> None:
    np.save(buffer := io.BytesIO(), values)
    write_bytes(file, buffer.getvalue())
