"""The score tables and caveats that the terminal and the report derive from `StudyResults`."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from mmtlab.corpus.parallel import TRAIN
from mmtlab.evaluation.metrics import METRIC_TITLES
from mmtlab.evaluation.significance import MIN_SEEDS, format_p_value
from mmtlab.evaluation.tables import format_mean_and_deviation
from mmtlab.outputs.results import ComparisonEntry, DataSummary, StudyResults, SystemEntry


@dataclass(frozen=True)
class ScoreRow:
    """One system on one split, over its seeds."""

    name: str
    members: list[str]  # empty for a single model
    scores: dict[str, list[float]]  # by metric, a score per seed
    comparison: ComparisonEntry | None
    image_use: dict[str, float]  # means over the seeds

    @property
    def size_text(self) -> str:
        if self.members:
            return f"{len(self.members)} models"
        seed_count = len(self.scores["bleu"])
        return f"{seed_count} seed{'s' * (seed_count != 1)}"

    @property
    def cells(self) -> dict[str, str]:
        """The formatted mean and standard deviation of each metric, by its title."""
        return {
            title: format_mean_and_deviation(self.scores[metric])
            for metric, title in METRIC_TITLES.items()
            if metric in self.scores
        }

    @property
    def comparison_text(self) -> str:
        if self.comparison is None:
            return ""
        return f"{self.comparison.bleu_difference:+.1f}, {format_p_value(self.comparison.p_value)}"


def create_score_tables(results: StudyResults) -> dict[str, list[ScoreRow]]:
    """Return a row per system, by split."""
    groups: dict[str, dict[str, list[SystemEntry]]] = defaultdict(lambda: defaultdict(list))
    for entry in results.systems:
        groups[entry.split][entry.name].append(entry)
    comparisons = {(entry.split, entry.system): entry for entry in results.comparisons}
    return {
        split: [
            _create_score_row(entries, comparisons.get((split, name)))
            for name, entries in entries_by_name.items()
        ]
        for split, entries_by_name in groups.items()
    }


def _create_score_row(entries: list[SystemEntry], comparison: ComparisonEntry | None) -> ScoreRow:
    first = entries[0]
    return ScoreRow(
        first.name,
        first.member_names if first.seed is None else [],
        {metric: [entry.scores[metric] for entry in entries] for metric in first.scores},
        comparison,
        {metric: fmean(entry.image_use[metric] for entry in entries) for metric in first.image_use},
    )


def list_caveats(results: StudyResults) -> list[str]:
    """Return the warnings and failures that limit the interpretation of the score tables."""
    data = results.data
    caveats = _list_corpus_caveats(data)
    if mask := results.settings.get("mask"):
        caveats.append(f"Source words were masked in every split ({mask}), so scores are low.")
    if any("meteor_derived" in entry.scores for entry in results.systems):
        caveats.append(
            "Meteor (derived) takes its function words from the training text, and is not "
            "comparable with published scores. To get Meteor's own, run: mmtlab data fetch meteor"
        )
    if sentence_count := data.pretraining_sentences:
        caveats.append(
            f"Every neural system was first trained on {sentence_count:,} sentences of text alone."
        )
    caveats += [f"{name} was skipped: {reason}." for name, reason in data.skipped.items()]
    rows = next(iter(create_score_tables(results).values()), [])
    seed_counts = [len(row.scores["bleu"]) for row in rows if not row.members]
    if len(seed_counts) > 1 and min(seed_counts) < MIN_SEEDS:
        caveats.append(
            f"With fewer than {MIN_SEEDS} seeds, the comparison of variants is inconclusive."
        )
    return caveats + (results.evaluation.notes if results.evaluation else []) + results.failures


def _list_corpus_caveats(data: DataSummary) -> list[str]:
    caveats = list(data.doubts)
    if data.generated:
        caveats.append(
            "This corpus is generated: its target captions name colours that only the image "
            "shows. The scores verify that the models use images, and say nothing about real data."
        )
    if subsets := [
        f"{name} {split.sentences:,} of {split.sentences + split.left_out:,}"
        for name, split in data.splits.items()
        if split.left_out > split.leaked + split.too_long
    ]:
        caveats.append(
            f"Sentences with no image or no text were left out, leaving {', '.join(subsets)}. "
            "Scores on a subset are not comparable with published ones."
        )
    if blank_counts := [
        f"{name} {split.blank:,} of {split.sentences:,}"
        for name, split in data.splits.items()
        if split.blank
    ]:
        caveats.append(
            f"Sentences were read with a blank in place of an image: {', '.join(blank_counts)}."
        )
    if random_splits := [name for name, split in data.splits.items() if split.drawn]:
        caveats.append(
            f"The corpus had no {' or '.join(random_splits)} split, so rows were held out at "
            "random. Scores are not comparable with those on another split."
        )
    if (train := data.splits.get(TRAIN)) and train.synthetic:
        caveats.append(
            f"Of {train.sentences:,} training sentences, {train.synthetic:,} are synthetic."
        )
    return caveats
