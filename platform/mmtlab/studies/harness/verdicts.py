"""Decides whether the image helped one evaluated system on one test set."""

from mmtlab.evaluation.comparison import Difference
from mmtlab.evaluation.metrics import METRIC_TITLES
from mmtlab.evaluation.significance import MIN_SEEDS, POWER, SIGNIFICANCE_LEVEL, format_p_value
from mmtlab.outputs.evaluation import (
    ACCURACY_TITLES,
    CONTRASTIVE_ACCURACY,
    GENERATION_ACCURACY,
    EvaluatedSystem,
    EvaluationVerdict,
    MetricEntry,
)
from mmtlab.outputs.records import DifferenceEntry
from mmtlab.studies.harness.requests import SystemTraits
from mmtlab.studies.harness.test_sets import EvaluationSet
from mmtlab.studies.scoring.verdicts import format_comparison


def compute_verdict(
    system: EvaluatedSystem, traits: SystemTraits, test_set: EvaluationSet, metric: str
) -> EvaluationVerdict | None:
    """Return None unless `system` was also run with wrong images.

    Any system must score higher with true images than with wrong ones, and must beat its text-only
    counterpart if it has one. A study's variant can be retrained, so, as in its study,
    it must instead beat its counterpart and its wrong-image control, over `MIN_SEEDS` seeds.
    """
    entries = system.test_sets.get(test_set.name, {})
    if metric == CONTRASTIVE_ACCURACY and metric not in entries:
        metric = GENERATION_ACCURACY
    if metric not in entries or not (entry := entries[metric]).wrong_images:
        return None
    has_counterpart, is_variant = traits.baseline is not None, traits.is_variant
    uses_image = _is_gain(entry.wrong_images, metric)
    beats_baseline = has_counterpart and _is_gain(entry.baseline, metric)
    if is_variant:
        helped = beats_baseline and _is_gain(entry.control, metric)
    else:
        helped = uses_image and (beats_baseline or not has_counterpart)

    reasons = _format_reasons(system, entry, metric)
    if awareness := system.awareness.get(test_set.name):
        reasons.append(
            f"A wrong image changes its score of the reference by {-awareness.awareness:+.4f} "
            f"({format_p_value(awareness.p_value)})."
        )
    if metric == CONTRASTIVE_ACCURACY and (generation := entries.get(GENERATION_ACCURACY)):
        reasons.append(
            f"Its generation accuracy is {generation.score:.1f} ({generation.low:.1f} to "
            f"{generation.high:.1f}), where chance is 50."
        )
    if is_variant and not (test_set.is_test_split and len(system.seeds) >= MIN_SEEDS):
        helped, headline = False, "Inconclusive."
        reasons.append(f"A variant's verdict needs a test split and {MIN_SEEDS} seeds.")
    elif has_counterpart and system.baseline != traits.baseline:
        helped, headline = False, "Inconclusive."
        reasons.append(
            f"Its verdict needs the test against its text-only counterpart, {traits.baseline}. "
            "Omit --baseline."
        )
    elif helped:
        headline = "The image helped."
        if not is_variant:
            reasons.append("Its control is wrong images at test time, and not a retrained model.")
    elif beats_baseline:
        headline = "It beats the baseline, but the image is not shown to be why."
        if is_variant and not entry.control:
            reasons.append("The study has no wrong-image control of this variant.")
    elif uses_image:
        headline = "It uses the image, but is not shown to beat the baseline."
    else:
        headline = "The image is not shown to help."
    return EvaluationVerdict(
        system=system.name,
        test_set=test_set.name,
        metric=metric,
        helped=helped,
        headline=headline,
        reasons=reasons,
    )


def _is_gain(entry: DifferenceEntry | None, metric: str) -> bool:
    if entry is None or entry.p_value >= SIGNIFICANCE_LEVEL:
        return False
    return entry.difference < 0 if metric == "ter" else entry.difference > 0


def _format_reasons(system: EvaluatedSystem, entry: MetricEntry, metric: str) -> list[str]:
    title = METRIC_TITLES.get(metric) or f"points of {ACCURACY_TITLES[metric].lower()}"
    comparisons = {
        "itself with wrong images": entry.wrong_images,
        f"the baseline, {system.baseline}": entry.baseline,
        "its control, trained on wrong images": entry.control,
    }
    reasons = [
        format_comparison(name, Difference(**difference.model_dump()), title, metric == "ter")
        for name, difference in comparisons.items()
        if difference
    ]
    if entry.wrong_images and entry.wrong_images.low < 0 < entry.wrong_images.high:
        detectable = entry.wrong_images.detectable
        if round(detectable, 1):
            reasons.insert(1, f"That test has {POWER:.0%} power for a gain of {detectable:.1f}.")
    return reasons
