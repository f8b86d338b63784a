"""Selects each ensemble's members and its text-only control from the final runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from mmtlab.models.fusion.registry import BASELINE
from mmtlab.phrase_based.model import PhraseModel
from mmtlab.studies.config.variant_spec import VariantSpec
from mmtlab.studies.scoring.jobs import EvaluationJob, NeuralEvaluationJob
from mmtlab.training.run import Run

# Table 3.3 of the thesis adds these members in order. Each is a variant and a seed index.
_THESIS_MEMBERS = (("img_d", 0), ("img_e", 0), ("img_2w", 0), ("img_d", 1))
_THESIS_ROWS = {2: "img_d+img_e", 3: "img_d+img_e+img_2w", 4: "ensemble"}
_CONTROLS = {2: "text_x2", 3: "text_x3", 4: "text_ensemble"}
_MAX_MEMBERS = len(_THESIS_MEMBERS)
_MAX_POOL_SIZE = 12  # of greedy selection, unless there are more variants or seeds

LogProbabilities = NDArray[np.float32]
FinalRuns = Mapping[str, Sequence[Run]]  # by variant
ValidationScorer = Callable[[Sequence[Run]], Mapping[Run, LogProbabilities]]


@dataclass(frozen=True)
class NeuralSystem:
    name: str
    members: tuple[Run, ...]
    seed: int | None = None  # an ensemble has none
    control: str | None = None

    @property
    def label(self) -> str:
        return self.name if self.seed is None else f"{self.name}-seed{self.seed}"

    @property
    def is_wrong_image_control(self) -> bool:
        return VariantSpec.parse(self.name).is_control


@dataclass(frozen=True)
class PhraseSystem:
    name: str
    seed: int
    model: PhraseModel

    @property
    def label(self) -> str:
        return f"{self.name}-seed{self.seed}"


SystemEvaluations = Mapping[NeuralSystem, Mapping[str, NeuralEvaluationJob]]
PhraseBasedOutputs = Mapping[PhraseSystem, Mapping[str, EvaluationJob]]


def count_final_runs(variants: Sequence[str], seeds: int, controls: bool) -> dict[str, int]:
    """Count `seeds` runs per variant, or more if an ensemble or a control's pool needs them."""
    run_counts = dict.fromkeys(variants, seeds)
    if all(variant in variants for variant, _ in _THESIS_MEMBERS):
        run_counts["img_d"] = max(seeds, 2)
    if controls and BASELINE in run_counts:
        counts = [
            count
            for label, count in run_counts.items()
            if label != BASELINE and not VariantSpec.parse(label).is_control
        ]
        run_counts[BASELINE] = max(seeds, min(sum(counts), max(_MAX_POOL_SIZE, len(counts))))
    return run_counts


def create_thesis_ensembles(final_runs: FinalRuns) -> list[NeuralSystem]:
    """Create the ensembles of Table 3.3 whose members exist, from the first seeds."""
    systems = []
    text_runs = final_runs.get(BASELINE, ())
    for size, name in _THESIS_ROWS.items():
        member_specs = _THESIS_MEMBERS[:size]
        if all(len(final_runs.get(variant, ())) > index for variant, index in member_specs):
            members = tuple(final_runs[variant][index] for variant, index in member_specs)
            systems += _pair_with_control(name, members, _CONTROLS[size], text_runs[:size])
    return systems


def create_greedy_ensembles(
    final_runs: FinalRuns, score_validation: ValidationScorer
) -> list[NeuralSystem]:
    """Select the image models that best predict the validation references, and their control.

    Both are selected from pools of equal size, filled with each variant's first seeds.
    """

    def select_members(pool: Sequence[Run], min_size: int, max_size: int) -> tuple[Run, ...]:
        selected = select_members_greedily(
            [log_probabilities[run] for run in pool], min_size, max_size
        )
        return tuple(pool[index] for index in selected)

    by_seed = zip_longest(*(runs for variant, runs in final_runs.items() if variant != BASELINE))
    image_pool = [run for runs in by_seed for run in runs if run is not None]
    if len(image_pool) < 2:
        return []
    text_pool = final_runs.get(BASELINE, ())[: len(image_pool)]
    if len(text_pool) >= 2:
        image_pool = image_pool[: len(text_pool)]
    log_probabilities = score_validation([*text_pool, *image_pool])
    members = select_members(image_pool, 2, _MAX_MEMBERS)
    control = select_members(text_pool, len(members), len(members))
    return _pair_with_control("greedy_ensemble", members, "text_greedy_ensemble", control)


def select_members_greedily(
    candidates: Sequence[LogProbabilities], min_size: int, max_size: int
) -> list[int]:
    """Repeatedly add the candidate that most raises the mixture's likelihood, until none does.

    Likelihood, unlike BLEU, needs no decoding per candidate and is not noisy on a small split.
    """

    def compute_log_likelihood(indices: list[int]) -> float:
        mixture = np.logaddexp.reduce([candidates[index] for index in indices], axis=0)
        return float(mixture.mean(dtype=np.float64) - np.log(len(indices)))

    selected: list[int] = []
    while len(selected) < min(max_size, len(candidates)):
        extensions = (
            [*selected, index] for index in range(len(candidates)) if index not in selected
        )
        best = max(extensions, key=compute_log_likelihood)
        if len(selected) >= min_size and compute_log_likelihood(best) <= compute_log_likelihood(
            selected
        ):
            break
        selected = best
    return selected


def _pair_with_control(
    name: str, members: tuple[Run, ...], control_name: str, control: Sequence[Run]
) -> list[NeuralSystem]:
    if len(control) < len(members):
        return [NeuralSystem(name, members)]
    return [
        NeuralSystem(name, members, control=control_name),
        NeuralSystem(control_name, tuple(control)),
    ]
