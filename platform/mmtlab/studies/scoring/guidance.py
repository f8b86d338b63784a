"""The text-only baseline under visual guidance, and its control, which gets wrong images."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from mmtlab.corpus.parallel import VALIDATION
from mmtlab.decoding.alternatives import Alternative, search_alternatives
from mmtlab.decoding.translate import EnsembleMember
from mmtlab.evaluation.wrong_images import SHUFFLE_COUNT, create_derangement, score_wrong_images
from mmtlab.models.fusion.registry import BASELINE
from mmtlab.storage import StoragePath, compute_digest, read_record, write_record
from mmtlab.storage.code_keys import compute_code_key
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_spec import GUIDED_BASELINE
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.studies.scoring.ensembles import NeuralSystem
from mmtlab.studies.scoring.jobs import EvaluationJob, NeuralEvaluationJob, load_run_model
from mmtlab.systems.candidates import Candidate, rank_candidates
from mmtlab.systems.guided import add_image_logits, create_candidates
from mmtlab.training.data import PreparedData
from mmtlab.utils.errors import InputError
from mmtlab.utils.hardware import configure_memory_management
from mmtlab.vision.feature_spec import FeatureSpec
from mmtlab.vision.image_text import load_image_text_model, resolve_image_text_spec
from mmtlab.vision.images import ImageFile

_WEIGHTS = (0.0, 0.5, 1.0, 2.0, 4.0)


@dataclass(frozen=True)
class GuidedBaseline:
    """One seed of the guided baseline, or of its control."""

    name: str
    base: NeuralSystem
    weight: float

    @property
    def label(self) -> str:
        return f"{self.name}-seed{self.base.seed}"


@dataclass(frozen=True)
class CandidateJob:
    """Searches one split's candidates, and scores them with the true and with wrong images."""

    evaluation: NeuralEvaluationJob  # of a text-only model
    model: FeatureSpec
    images: tuple[ImageFile | None, ...]

    @property
    def image_digests(self) -> list[str]:
        return [image.digest if image else "" for image in self.images]

    @cached_property
    def completion_file(self) -> StoragePath:
        model = self.model.weights_digest, self.model.preprocessing
        key = compute_digest(model, self.image_digests, compute_code_key("guidance"))
        return self.evaluation.directory / f"guidance-{key}.json"

    def select_translations(self, weight: float, is_control: bool) -> list[str]:
        rows = read_record(self.completion_file)["wrong" if is_control else "true"]
        ranked = (rank_candidates([Candidate(*x) for x in row], weight) for row in rows)
        return [candidates[0].text if candidates else "" for candidates in ranked]

    def read_losses(self, weight: float) -> NDArray[np.float64]:
        """Read each reference's loss of score per token from wrong images."""
        return weight * np.array(read_record(self.completion_file)["awareness"], np.float64)

    def write_outputs(self) -> None:
        configure_memory_management()
        [run], [files] = self.evaluation.members, self.evaluation.files
        tokenizer, scorer = run.load_tokenizer(), load_image_text_model(self.model)
        examples = run.data.load_examples(files, tokenizer)
        alternatives = search_alternatives(
            [EnsembleMember(load_run_model(run), None)],
            examples.sources,
            self.evaluation.beam,
            tokenizer.decode,
            tokenizer.encode_targets,
        )
        sources = self.evaluation.read_sources()
        paths = [image.path if image else None for image in self.images]
        shuffles = [
            [paths[row] for row in create_derangement(self.image_digests, seed)]
            for seed in range(SHUFFLE_COUNT)
        ]
        references = [[Alternative(text, 0.0)] for text in run.data.read_references(files.text)]

        def score_references(images: Sequence[StoragePath | None]) -> list[float]:
            rows = zip(add_image_logits(scorer, references, images), examples.targets, strict=True)
            return [reference.image_logit / (len(tokens) + 1) for [reference], tokens in rows]

        def list_candidates(images: Sequence[StoragePath | None]) -> list[list[list[object]]]:
            rows = create_candidates(scorer, sources, alternatives, images)
            return [list(map(list, candidates)) for candidates in rows]

        record = {
            "true": list_candidates(paths),
            "wrong": list_candidates(shuffles[0]),
            "awareness": score_wrong_images(
                score_references(paths), score_references, shuffles
            ).awareness.tolist(),
        }
        write_record(self.completion_file, record)


@dataclass(frozen=True)
class GuidedEvaluationJob(EvaluationJob):
    candidates: CandidateJob
    weight: float
    is_control: bool
    language: str
    cased: bool

    @property
    def data(self) -> PreparedData:
        return self.candidates.evaluation.data

    @property
    def text_name(self) -> str:
        return self.candidates.evaluation.text_name

    @property
    def key(self) -> tuple[object, ...]:
        candidates_file = self.candidates.completion_file
        return candidates_file.parent.name, candidates_file.name, self.weight, self.is_control

    def write_outputs(self) -> None:
        start_time = time.monotonic()
        hypotheses = self.candidates.select_translations(self.weight, self.is_control)
        self._write_scored_hypotheses(hypotheses, time.monotonic() - start_time)


CandidateJobs = Mapping[NeuralSystem, Mapping[str, CandidateJob]]  # by split
GuidedOutputs = Mapping[GuidedBaseline, Mapping[str, GuidedEvaluationJob]]


def resolve_guidance_model(settings: StudySettings, inputs: StudyInputs) -> FeatureSpec | None:
    """Check that the study can apply `settings.guidance`, and return its model, if any."""
    if settings.guidance.model is None:
        if settings.guidance.weight is not None:
            raise InputError("--guidance-weight needs --guidance, the image-text model.")
        return None
    if BASELINE not in settings.variants:
        raise InputError(f"--guidance guides the variant {BASELINE}. Add it to --variants.")
    if settings.features or not inputs.images:
        raise InputError("--guidance reads image files. Give --images, and not --features.")
    return resolve_image_text_spec(settings.guidance.model)


def plan_guided_evaluations(jobs: CandidateJobs, fixed_weight: float | None) -> GuidedOutputs:
    """Plan the guided baseline and its control. Each selects its weight on validation BLEU."""
    outputs = {}
    for variant in (GUIDED_BASELINE, GUIDED_BASELINE.control) if jobs else ():
        weight = fixed_weight
        if weight is None:
            weight = _select_weight([x[VALIDATION] for x in jobs.values()], variant.is_control)
        for system, by_split in jobs.items():
            outputs[GuidedBaseline(variant.label, system, weight)] = {
                split: GuidedEvaluationJob(
                    job, weight, variant.is_control, job.evaluation.language, job.evaluation.cased
                )
                for split, job in by_split.items()
            }
    return outputs


def _select_weight(seeds: Sequence[CandidateJob], is_control: bool) -> float:
    """Return the smallest weight that has the best mean BLEU over `seeds`."""
    scorer = seeds[0].evaluation.read_references().create_scorer("bleu", ())

    def compute_mean_bleu(weight: float) -> float:
        translations = (job.select_translations(weight, is_control) for job in seeds)
        return fmean(scorer.score_corpus(lines).score for lines in translations)

    return max(_WEIGHTS, key=compute_mean_bleu)
