"""Scores translations against references, and tests systems against a baseline."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from mmtlab.api.arguments import PathArgument, check_choice, convert_to_strings
from mmtlab.evaluation.meteor.resources import find_resources
from mmtlab.evaluation.metrics import METEOR, METRICS, Lines, References, Score, Scorer
from mmtlab.evaluation.outputs import LineSource, NamedLines, read_outputs
from mmtlab.evaluation.sentence_scores import SentenceScores, read_sentence_scores
from mmtlab.outputs.directory import OutputDirectory, check_single_study
from mmtlab.reporting.columns import ScoreColumn
from mmtlab.reporting.paper_table import format_paper_table
from mmtlab.storage import StoragePath, parse_storage_path
from mmtlab.studies.scoring.comparison import (
    ComparedSystem,
    ExternalMetric,
    SystemComparison,
    list_test_splits,
    load_comparison,
    load_score_comparison,
    read_score_files,
)
from mmtlab.studies.scoring.score_columns import create_comparison_columns
from mmtlab.text.languages import parse_language_code
from mmtlab.text.lines import check_lines
from mmtlab.utils.errors import InputError

type Sentences = Iterable[str] | PathArgument
"""A list or a pandas column of sentences, or the path of a file with one on each line."""
type Scores = Iterable[float] | PathArgument
"""A list or a pandas column with a score for each sentence, or the path of a file of them."""


@dataclass(frozen=True)
class ComparisonResults:
    """The result of `compare_systems`.

    Attributes:
        systems: Each system's scores, and its difference from its control.
        signatures: The signature of each metric, by name.
        image_count: The number of independent units in each test.
        has_shared_images: Whether any sentences were grouped by image.
        columns: The same scores and tests by metric, for tables.
    """

    systems: list[ComparedSystem]
    signatures: dict[str, str]
    image_count: int
    has_shared_images: bool
    columns: list[ScoreColumn] = field(default_factory=list, repr=False, compare=False)

    def to_latex(self, *others: ComparisonResults) -> str:
        """Format a table for a paper, as `mmtlab compare --format paper` does.

        Args:
            others: Comparisons on other test sets, whose columns follow this one's.

        Returns:
            A `table*` with its caption, which also compiles by itself.
        """
        return format_paper_table([column for x in (self, *others) for column in x.columns])

    def to_dict(self) -> dict[str, Any]:
        """Return what `mmtlab compare --format json` prints."""
        return {"systems": self.systems, "signatures": self.signatures, "images": self.image_count}


def score_translations(
    hypotheses: Sentences,
    references: Sentences | Sequence[Sentences],
    language: str,
    *,
    metrics: Sequence[str] | None = None,
    case: Literal["lower", "keep"] = "lower",
    meteor_resources: str | Path | None = None,
) -> dict[str, Score]:
    """Score translations at corpus level, as `mmtlab score` does.

    Args:
        hypotheses: The translations: a list of strings, or the path of a file.
        references: One set of references, in either form. For several sets, a list of lists or of
            `Path` objects; a list of strings is always one set.
        language: The ISO 639 code of the translations' language, such as `de`.
        metrics: Any of `bleu`, `chrf`, `ter` and `meteor`. Default: the first three, and `meteor`
            if its resources are available.
        case: `lower` lowercases and tokenises the text, as Multi30k's protocol does. `keep` scores
            it unchanged, as standard sacreBLEU does.
        meteor_resources: Meteor 1.5's release, or a directory of `LANGUAGE.words` files. Default:
            the copy that `mmtlab data fetch meteor` downloaded.

    Returns:
        Each metric's score, from 0 to 100, and signature. Without its resources, Meteor's key is
        `meteor_derived`.

    Raises:
        InputError: If the numbers of sentences differ, or a metric or `language` is unknown.
    """
    check_choice("case", case, ("lower", "keep"))
    language, cased = parse_language_code(language), case == "keep"
    sources = (
        [_convert_sentences(hypotheses, "hypotheses")],
        _convert_sets(references, "references"),
    )
    [lines], reference_sets = read_outputs(*sources, language, cased)
    resources = find_resources(Path(meteor_resources) if meteor_resources else None, language)
    scorers = _create_scorers(
        metrics, METRICS, References(reference_sets, language, resources, cased=cased), [lines]
    )
    return {scorer.name: scorer.score_corpus(lines) for scorer in scorers}


def compare_systems(
    systems: Sequence[PathArgument] | Mapping[str, Sentences | Sequence[Sentences]] = (),
    references: Sentences | Sequence[Sentences] | None = None,
    language: str | None = None,
    *,
    baseline: str | None = None,
    metrics: Sequence[str] | None = None,
    split: str | None = None,
    case: Literal["lower", "keep"] | None = None,
    image_names: Sentences | None = None,
    meteor_resources: str | Path | None = None,
    scores: Sequence[PathArgument] | Mapping[str, Scores | Sequence[Scores]] | None = None,
    score_name: str = "score",
    lower_is_better: bool = False,
) -> ComparisonResults:
    """Test each system against its control, over images and seeds, as `mmtlab compare` does.

    Intervals and p-values are corrected for the number of systems compared.

    Args:
        systems: A list of output directories, files and `NAME=FILE` patterns, as on the command
            line. Or a mapping from each system's name to its translations, with one set per seed,
            in the forms that `references` takes.
        references: As for `score_translations`. Default: those of the output directories.
        language: As for `score_translations`. Default: that of the output directories.
        baseline: The system that all others are tested against. Default: `text`, or else the first
            system, except that ensembles and wrong-image controls have their own controls.
        metrics: Any of `bleu`, `chrf`, `ter` and `meteor`. Default: the first two, and `meteor` if
            its resources are available.
        split: The split to read from output directories. Default: their first test split.
        case: As for `score_translations`. Default: that of the output directories, or `lower`.
        image_names: Each sentence's image, as a list or a file. Sentences that share an image are
            one unit of the test. Default: those of the output directories, or one per sentence.
        meteor_resources: As for `score_translations`.
        scores: A score for each sentence from elsewhere, such as COMET's or a human rating: a list
            of files and `NAME=FILE` patterns, or a mapping from each system's name to its scores,
            or to a list of them with one per seed. They need no `systems` or `references`; with
            those, they are one more metric, and every system must have them.
        score_name: The name of that metric, and of its column in a table of scores.
        lower_is_better: Whether a lower score is better, as with an error count. `to_latex` uses
            it for the best score and the significance marks.

    Returns:
        The scores and differences of every system.

    Raises:
        InputError: If there are fewer than two systems, or they differ in their sentences.
    """
    check_choice("case", case or "lower", ("lower", "keep"))
    image_list = None if image_names is None else _convert_sentences(image_names, "image_names")
    external_metric = None
    if scores is not None:
        external_metric = ExternalMetric(
            score_name, _convert_scores(scores, score_name), lower_is_better
        )
    if external_metric and not systems:
        if references is not None or metrics or split:
            raise InputError("--ref, --metric and --split need translations. Name their SYSTEMs.")
        return _compute_comparison(load_score_comparison(external_metric, image_list), baseline, [])
    comparison = load_comparison(
        {name: _convert_sets(seeds, f"systems[{name!r}]") for name, seeds in systems.items()}
        if isinstance(systems, Mapping)
        else convert_to_strings(systems),
        [] if references is None else _convert_sets(references, "references"),
        language,
        split,
        case,
        image_list,
    )
    if external_metric:
        comparison.add_external_metric(external_metric)
    reference_sets = References(
        comparison.references,
        comparison.language,
        find_resources(Path(meteor_resources) if meteor_resources else None, comparison.language),
        comparison.training_targets,
        comparison.cased,
    )
    outputs = list(chain(*comparison.outputs.values()))
    scorers = _create_scorers(metrics, ("bleu", "chrf"), reference_sets, outputs)
    return _compute_comparison(comparison, baseline, scorers)


def find_common_test_splits(systems: Sequence[str]) -> list[str]:
    """Return the test splits that all of `systems` have, or none if one is not a directory."""
    paths = list(map(parse_storage_path, systems))
    if not (paths and all(path.is_dir() for path in paths)):
        return []
    first, *others = (
        list_test_splits(OutputDirectory(check_single_study(path)).read_results()) for path in paths
    )
    return [split for split in first if all(split in splits for splits in others)]


def _compute_comparison(
    comparison: SystemComparison, baseline: str | None, scorers: Sequence[Scorer]
) -> ComparisonResults:
    signatures = {scorer.name: scorer.signature for scorer in scorers}
    if metric := comparison.external_metric:
        if metric.name in signatures or not metric.name.strip():
            raise InputError(f"--score-name {metric.name!r} is empty or in use. Choose another.")
        signatures[metric.name] = f"external|aggregate:mean|sentences:{comparison.sentence_count}"
    systems = comparison.compute_results(baseline, scorers)
    return ComparisonResults(
        systems,
        signatures,
        len(set(comparison.clusters)) or comparison.sentence_count,
        bool(comparison.clusters),
        create_comparison_columns(comparison, systems, signatures),
    )


def _convert_scores(
    scores: Sequence[PathArgument] | Mapping[str, Scores | Sequence[Scores]], metric: str
) -> dict[str, list[SentenceScores]]:
    def convert_seeds(seeds: Any, parameter: str) -> list[SentenceScores]:
        if isinstance(seeds, str | StoragePath):
            return list(read_sentence_scores(parse_storage_path(seeds), metric).values())
        if isinstance(seeds, Mapping) or not isinstance(seeds, Iterable):
            raise InputError(
                f"{parameter} must be a list of numbers or a path, not {type(seeds).__name__}."
            )
        items = seeds.tolist() if hasattr(seeds, "tolist") else list(seeds)
        if items and all(isinstance(item, Iterable | StoragePath) for item in items):
            return [y for i, x in enumerate(items) for y in convert_seeds(x, f"{parameter}[{i}]")]
        return [SentenceScores.from_values(parameter, items)]

    if isinstance(scores, Mapping) or hasattr(scores, "columns"):  # a DataFrame has `items`
        columns: Any = scores
        return {str(name): convert_seeds(x, f"scores[{name!r}]") for name, x in columns.items()}
    return read_score_files(convert_to_strings(scores), metric)


def _create_scorers(
    names: Sequence[str] | None,
    default_names: Sequence[str],
    references: References,
    outputs: Sequence[Lines],
) -> list[Scorer]:
    names = convert_to_strings(names) or [
        *default_names,
        *[METEOR] * bool(references.meteor_resources),
    ]
    return [references.create_scorer(x, outputs) for x in dict.fromkeys(map(str.lower, names))]


def _convert_sentences(sentences: Sentences, parameter: str) -> LineSource:
    if isinstance(sentences, str | StoragePath):
        return parse_storage_path(sentences)
    lines = _convert_to_rows(sentences, parameter)
    for index, line in enumerate(lines):
        if not isinstance(line, str):
            raise InputError(f"{parameter}[{index}] must be a string, not {type(line).__name__}.")
    check_lines(lines, parameter)
    return NamedLines(parameter, [line.strip() for line in lines])


def _convert_sets(sets: Sentences | Sequence[Sentences], parameter: str) -> list[LineSource]:
    """Convert one set of sentences, or a list of sets."""
    if isinstance(sets, str | StoragePath):
        return [parse_storage_path(sets)]
    rows = _convert_to_rows(sets, parameter)
    if not rows or any(isinstance(row, str) for row in rows):
        return [_convert_sentences(rows, parameter)]
    return [_convert_sentences(row, f"{parameter}[{index}]") for index, row in enumerate(rows)]


def _convert_to_rows(column: object, parameter: str) -> list[Any]:
    is_table = isinstance(column, Mapping) or hasattr(column, "columns")
    if is_table or not isinstance(column, Iterable):
        raise InputError(
            f"{parameter} must be a list of strings or a path, not {type(column).__name__}."
        )
    return list(column)
