"""Whether each variant beats the baseline and its wrong-image control, and uses its image."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from mmtlab.evaluation.comparison import Difference, compute_differences
from mmtlab.evaluation.metrics import METRIC_TITLES
from mmtlab.evaluation.significance import (
    MIN_SEEDS,
    POWER,
    SIGNIFICANCE_LEVEL,
    ScoreMatrix,
    correct_p_value,
    estimate_mean,
    format_p_value,
)
from mmtlab.models.fusion.registry import BASELINE
from mmtlab.studies.config.variant_spec import GUIDED_BASELINE, VariantSpec
from mmtlab.studies.scoring.learning import MIN_CHRF_MARGIN


@dataclass(frozen=True)
class Verdict:
    variant: str
    seeds: int  # the smaller of the variant's and the baseline's seed counts
    baseline: Difference | None
    control: Difference | None = None
    awareness: float | None = None  # the log-probability per token that a wrong image costs
    awareness_p_value: float = 1.0
    on_test_split: bool = True  # if not, on the validation split, which selected the models
    unlearned: tuple[str, ...] = ()  # among the variant, the baseline and the control
    control_searched: bool = False
    training_only: bool = False  # it translates without images, so it has no awareness

    @property
    def is_conclusive(self) -> bool:
        return self.on_test_split and self.seeds >= MIN_SEEDS

    @property
    def beats_baseline(self) -> bool:
        is_valid = self.is_conclusive and {self.variant, BASELINE}.isdisjoint(self.unlearned)
        return is_valid and self.baseline is not None and self.baseline.is_gain()

    @property
    def needs_control(self) -> bool:
        """For a training-only variant, the control is the only evidence that it uses the image."""
        return self.beats_baseline or (self.training_only and self.is_conclusive)

    @property
    def beats_control(self) -> bool:
        return self.control is not None and self.control.is_gain()

    @property
    def uses_image(self) -> bool:
        if self.training_only:
            return self.is_conclusive and self.beats_control and not self.unlearned
        return self.awareness_p_value < SIGNIFICANCE_LEVEL and (self.awareness or 0) > 0

    @property
    def helped(self) -> bool:
        return self.beats_baseline and self.beats_control and not self.unlearned

    def to_record(self, split: str, metric: str) -> dict[str, Any]:
        """Return the entry of `verdicts` in `results.json`."""
        flags = {name: getattr(self, name) for name in ("beats_baseline", "uses_image", "helped")}
        descriptions = {
            "headline": self.headline,
            "reasons": self.format_reasons(METRIC_TITLES[metric]),
        }
        return {"split": split, "metric": metric} | asdict(self) | flags | descriptions

    @property
    def headline(self) -> str:
        if self.unlearned:
            verb = "has" if len(self.unlearned) == 1 else "have"
            return f"Warning: {' and '.join(self.unlearned)} {verb} not learned to translate."
        if not self.is_conclusive:
            return "Inconclusive."
        if self.helped:
            return "The image helped."
        if self.beats_baseline:
            return "It beats the baseline, but the image is not shown to be why."
        return "The image is not shown to help."

    def format_reasons(self, metric: str) -> list[str]:
        if self.unlearned:
            return [
                f"The translations score less than {MIN_CHRF_MARGIN:g} chrF higher against their "
                "own references than against other sentences', so there is no verdict.",
                "Check that sources and targets are aligned, then train on more sentences, for "
                "more epochs, or with --pretrain.",
            ]
        if self.baseline is None:
            reasons = [f"The study has no {BASELINE} baseline to compare it with."]
        elif not self.on_test_split:
            reasons = [
                f"It differs from the baseline by {self.baseline.difference:+.1f} {metric} on the "
                "validation split, which selected the epochs and trials. A verdict needs a test "
                "split."
            ]
        elif self.seeds < MIN_SEEDS:
            reasons = [
                f"It differs from the baseline by {self.baseline.difference:+.1f} {metric}, and "
                f"a comparison needs {MIN_SEEDS} seeds."
            ]
        else:
            reasons = [
                format_comparison("the text-only baseline", self.baseline, metric),
                f"These images and seeds give {POWER:.0%} power for a gain of "
                f"{self.baseline.detectable:.1f}.",
            ]
        if self.control is not None and self.on_test_split:
            control_name = "its control, trained on wrong images"
            if self.variant == GUIDED_BASELINE.label:
                control_name = "its control, guided by wrong images"
            reasons.append(format_comparison(control_name, self.control, metric))
            if not self.control_searched:
                reasons.append(
                    "The control was not searched: it has no hyperparameter trials of its own."
                )
        elif self.needs_control:
            reasons.append(f"Fewer than {MIN_SEEDS} runs of its wrong-image control finished.")
        if self.training_only:
            reasons.append(
                "It reads images in training only, so its wrong-image control, not awareness, "
                "tests whether it uses them."
            )
        if self.awareness is not None:
            reasons.append(
                f"It {'uses' if self.uses_image else 'is not shown to use'} the image: a wrong one "
                f"changes the reference's log-probability by {-self.awareness:+.4f} a token "
                f"({format_p_value(self.awareness_p_value)})."
            )
        return reasons


def compute_verdicts(
    scores: Mapping[str, ScoreMatrix],
    awareness: Mapping[str, ScoreMatrix] = {},
    *,
    on_test_split: bool = True,
    unlearned_labels: Collection[str] = (),
    searched_labels: Collection[str] = (),
    training_only_labels: Collection[str] = (),
) -> list[Verdict]:
    """Compute a verdict for each image variant in `scores`.

    `scores` has each label's contributions to the corpus score, and `awareness` its losses of
    log-probability from wrong images. Both are (seeds, images).
    """
    specs = [VariantSpec.parse(label) for label in scores if label != BASELINE]
    control_labels = {spec.label: spec.control.label for spec in specs if not spec.is_control}
    variants = list(control_labels)
    baseline_scores = scores.get(BASELINE, np.empty((0, 0)))
    gains = compute_differences(
        {label: (scores[label], baseline_scores) for label in variants if len(baseline_scores)}
    )
    control_pairs = {
        label: (scores[label], scores[control_labels[label]])
        for label in variants
        if len(scores.get(control_labels[label], ())) >= MIN_SEEDS
    }
    controls = compute_differences(control_pairs, family_size=len(variants))
    losses = {label: estimate_mean(matrix) for label, matrix in awareness.items()}
    p_values = {label: correct_p_value(loss.p_value, len(losses)) for label, loss in losses.items()}
    return [
        Verdict(
            label,
            min(len(scores[label]), len(baseline_scores)),
            gains.get(label),
            controls.get(label),
            losses[label].value if label in losses else None,
            p_values.get(label, 1.0),
            on_test_split,
            tuple(
                name
                for name in (label, BASELINE, control_labels[label])
                if name in unlearned_labels
            ),
            control_labels[label] in searched_labels,
            label in training_only_labels,
        )
        for label in variants
    ]


def format_comparison(
    control_name: str, difference: Difference, metric: str, lower_is_better: bool = False
) -> str:
    verb = "is not shown to beat"
    if difference.p_value < SIGNIFICANCE_LEVEL:
        verb = "beats" if (difference.difference > 0) != lower_is_better else "is worse than"
    return (
        f"It {verb} {control_name}: {difference.difference:+.1f} {metric} "
        f"({difference.low:+.1f} to {difference.high:+.1f}, {format_p_value(difference.p_value)})."
    )
