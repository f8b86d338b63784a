"""Loads the systems of `mmtlab compare` from files and output directories, and tests them."""

import glob
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import numpy as np

from mmtlab.corpus.image_names import strip_caption_number
from mmtlab.corpus.parallel import TRAIN, VALIDATION
from mmtlab.evaluation.clusters import Clusters, compute_clusters, compute_pseudo_values
from mmtlab.evaluation.comparison import Difference, compute_differences
from mmtlab.evaluation.metrics import Scorer
from mmtlab.evaluation.outputs import LineSource, read_line_sources, read_outputs
from mmtlab.evaluation.sentence_scores import (
    SentenceScores,
    check_same_sentences,
    read_sentence_scores,
)
from mmtlab.evaluation.significance import MIN_SEEDS, ScoreMatrix, compute_contributions
from mmtlab.outputs.directory import OutputDirectory, check_single_study
from mmtlab.outputs.results import StudyResults
from mmtlab.storage import StoragePath, parse_storage_path
from mmtlab.studies.config.variant_spec import VariantSpec
from mmtlab.text.languages import canonicalise_language, parse_language_code
from mmtlab.utils.errors import InputError, create_unknown_name_error

_BASELINE = "text"  # as results files spell it
_TOO_FEW_SYSTEMS_MESSAGE = (
    "A comparison needs two systems. Name them before --ref, which takes several files."
)


class MetricComparison(TypedDict):
    """One system's scores by one metric. Only a system with a control has `Difference`'s keys."""

    score: float  # the mean of `scores`
    scores: list[float]  # one per seed
    difference: NotRequired[float]
    low: NotRequired[float]
    high: NotRequired[float]
    p_value: NotRequired[float]
    detectable: NotRequired[float]


class ComparedSystem(TypedDict):
    name: str
    seeds: int
    control: str | None
    few_seeds: bool  # the system or its control has fewer than MIN_SEEDS
    metrics: dict[str, MetricComparison]


@dataclass(frozen=True)
class ExternalMetric:
    """A metric whose sentence scores were computed elsewhere. A system's score is their mean."""

    name: str
    scores: Mapping[str, Sequence[SentenceScores]]  # by system, for each seed
    is_lower_better: bool = False

    @property
    def decimals(self) -> int:
        """The decimal places that suit the scale, which may be 0 to 1, 1 to 5 or 0 to 100."""
        scale = max(abs(np.mean(x.values)) for seeds in self.scores.values() for x in seeds)
        return 4 if scale <= 1 else 2 if scale <= 10 else 1


@dataclass
class SystemComparison:
    outputs: dict[str, list[list[str]]] = field(default_factory=dict)  # by name, for each seed
    references: list[list[str]] = field(default_factory=list)
    language: str = ""
    cased: bool = False
    training_targets: list[str] = field(default_factory=list)  # for Meteor's function words
    ensembles: dict[str, str | None] = field(default_factory=dict)  # name: its control
    clusters: Clusters = ()
    lacks_clusters: bool = False  # captions share images, and the results do not say which
    test_set: str = "test"
    external_metric: ExternalMetric | None = None
    sentence_count: int = 0

    def add_study(
        self, output_directory: OutputDirectory, results: StudyResults, split: str, prefix: str = ""
    ) -> None:
        """Add the systems of `results` on `split`, with `prefix` before their names."""
        entries = [entry for entry in results.systems if entry.split == split]
        reference_files = [entries[0].references, *entries[0].further_references]
        references = list(map(output_directory.read_lines, reference_files))
        if self.references not in ([], references):
            raise InputError(
                f"{output_directory} was scored on other sentences of {split} than the first study."
            )
        self.references, self.cased = references, results.data.cased
        self.language = results.data.pair.partition("-")[2]
        self.test_set, self.sentence_count = split, len(references[0])
        self.clusters = self.clusters or (results.clusters or {}).get(split, ())
        image_count = results.data.splits[split].named_images or 0
        self.lacks_clusters |= results.clusters is None and 0 < image_count < self.sentence_count
        controls = {record.system: prefix + record.control for record in results.comparisons}
        if any(prefix + entry.name in self.outputs for entry in entries):
            raise InputError(f"{output_directory} is given twice.")
        for entry in entries:
            hypotheses = output_directory.read_lines(entry.hypotheses)
            self.outputs.setdefault(prefix + entry.name, []).append(hypotheses)
            if entry.seed is None:
                self.ensembles[prefix + entry.name] = controls.get(entry.name)

    def add_external_metric(self, metric: ExternalMetric) -> None:
        """Add `metric`, which must score every seed of the systems, if there are any yet."""
        scores = [seed for seeds in metric.scores.values() for seed in seeds]
        if not self.outputs:
            if len(metric.scores) < 2:
                raise InputError("A comparison needs the scores of two systems, as NAME=FILE.")
            self.outputs = {name: [[] for _ in seeds] for name, seeds in metric.scores.items()}
        for name in metric.scores.keys() - self.outputs.keys():
            raise create_unknown_name_error("system in --scores", name, self.outputs)
        for name, seeds in self.outputs.items():
            if (seed_count := len(metric.scores.get(name, ()))) != len(seeds):
                raise InputError(
                    f"{name} has {len(seeds)} set(s) of translations and {seed_count} of scores. "
                    f"Give --scores {name}=FILE for each, or compare the scores with no SYSTEM."
                )
        score_count = check_same_sentences(scores)
        if self.sentence_count not in (0, score_count):
            raise InputError(
                f"{scores[0].origin} has {score_count:,} scores for {self.sentence_count:,} "
                "sentences. Give one for each line that has a reference."
            )
        self.external_metric, self.sentence_count = metric, score_count

    def get_comparison_families(self, baseline: str | None) -> list[dict[str, str]]:
        """Map each system to its control, in families that are Bonferroni-corrected separately.

        Without `baseline`, the families are the variants, the wrong-image controls and the
        ensembles.
        """
        if baseline is not None and baseline not in self.outputs:
            raise create_unknown_name_error("baseline", baseline, self.outputs)
        text_baselines = (name for name in self.outputs if name.rpartition("/")[2] == _BASELINE)
        common_baseline = baseline or next(text_baselines, next(iter(self.outputs)))
        others = [name for name in self.outputs if name != common_baseline]
        if baseline:
            return [dict.fromkeys(others, common_baseline)]
        variants_by_control = {
            spec.control.label: spec.label
            for spec in map(VariantSpec.parse, self.outputs)
            if not spec.is_control
        }
        return [
            {
                name: common_baseline
                for name in others
                if name not in variants_by_control and name not in self.ensembles
            },
            {name: variants_by_control[name] for name in others if name in variants_by_control},
            {name: control for name in others if (control := self.ensembles.get(name))},
        ]

    def compute_results(
        self, baseline: str | None, scorers: Sequence[Scorer]
    ) -> list[ComparedSystem]:
        families = self.get_comparison_families(baseline)
        controls = {name: control for family in families for name, control in family.items()}
        systems: dict[str, ComparedSystem] = {}
        for name, seeds in self.outputs.items():
            min_seed_count = (
                min(len(seeds), len(self.outputs[controls[name]])) if name in controls else None
            )
            systems[name] = ComparedSystem(
                name=name,
                seeds=len(seeds),
                control=controls.get(name),
                few_seeds=bool(min_seed_count and min_seed_count < MIN_SEEDS),
                metrics={},
            )
        for metric, contributions in self._compute_contributions(scorers):
            differences: dict[str, Difference] = {}
            for index, family in enumerate(families):
                pairs = {
                    name: (contributions[name], contributions[control])
                    for name, control in family.items()
                }
                # As in a verdict: any variant could have had a control.
                differences |= compute_differences(pairs, len(families[0]) if index == 1 else 0)
            for name, matrix in contributions.items():
                scores = {"score": float(matrix.mean()), "scores": matrix.mean(1).tolist()}
                difference = asdict(differences[name]) if name in differences else {}
                systems[name]["metrics"][metric] = cast(MetricComparison, scores | difference)
        return list(systems.values())

    def _compute_contributions(
        self, scorers: Sequence[Scorer]
    ) -> Iterator[tuple[str, dict[str, ScoreMatrix]]]:
        """Yield each metric's name, and a (seeds, images) matrix per system."""
        for scorer in scorers:
            contributions = {
                name: np.stack([compute_contributions(scorer, x, self.clusters) for x in seeds])
                for name, seeds in self.outputs.items()
            }
            yield scorer.name, contributions
        if metric := self.external_metric:
            contributions = {
                name: np.stack(
                    [compute_pseudo_values(np.array(x.values), self.clusters) for x in seeds]
                )
                for name, seeds in metric.scores.items()
            }
            yield metric.name, contributions


def load_score_comparison(
    metric: ExternalMetric, image_list: LineSource | None
) -> SystemComparison:
    """Compare systems of which only the sentence scores are given."""
    comparison = SystemComparison()
    comparison.add_external_metric(metric)
    if image_list:
        [entries] = read_line_sources([image_list])
        if len(entries) != comparison.sentence_count:
            raise InputError(
                f"{image_list} has {len(entries):,} image names for {comparison.sentence_count:,} "
                "scores. Give one for each sentence."
            )
        comparison.clusters = compute_clusters(list(map(strip_caption_number, entries)))
    return comparison


def read_score_files(arguments: Sequence[str], metric: str) -> dict[str, list[SentenceScores]]:
    """Read `FILE` and `NAME=FILE` arguments. Without a NAME, a file can name its own systems."""
    scores = defaultdict(list)
    for name, files in _resolve_system_files(arguments, ()).items():
        for file in files:
            for stored_name, values in read_sentence_scores(file, metric).items():
                scores[(name in arguments and stored_name) or name].append(values)
    return scores


def list_test_splits(results: StudyResults) -> list[str]:
    """Return the scored splits but validation, unless it is the only one."""
    splits = list(dict.fromkeys(entry.split for entry in results.systems))
    return [split for split in splits if split != VALIDATION] or splits


def load_comparison(
    systems: Sequence[str] | Mapping[str, Sequence[LineSource]],
    references: Sequence[LineSource],
    language: str | None,
    split: str | None,
    case: str | None,
    image_list: LineSource | None = None,
) -> SystemComparison:
    if not systems:
        raise InputError(_TOO_FEW_SYSTEMS_MESSAGE)
    comparison, directories = SystemComparison(), []
    if isinstance(systems, Mapping):
        files = systems
    else:
        directories = [argument for argument in systems if parse_storage_path(argument).is_dir()]
        files = _resolve_system_files(
            [name for name in systems if name not in directories], references
        )
    if split and not directories:
        raise InputError("--split chooses among a study's splits, and no study is given.")
    has_explicit_references = bool(references)
    has_unique_names = len({parse_storage_path(argument).name for argument in directories}) == len(
        directories
    )
    for argument in directories:
        name = parse_storage_path(argument).name if has_unique_names else argument.rstrip("/")
        prefix = f"{name}/" if len(directories) > 1 else ""
        split, reference_files = _add_study_directory(
            comparison, check_single_study(parse_storage_path(argument)), prefix, split
        )
        references = references or reference_files
    language = language and parse_language_code(language)
    if language and canonicalise_language(comparison.language) not in ("", language):
        raise InputError(
            f"--lang is {language}, but the studies' target language is {comparison.language}."
        )
    if directories and case and comparison.cased != (case == "keep"):
        raise InputError(f"The studies were not trained with --case {case}.")
    comparison.cased = comparison.cased or case == "keep"
    if not (references and (language or comparison.language)):
        raise InputError("Files of translations need --ref and --lang.")
    comparison.language = comparison.language or str(language)
    if files or has_explicit_references:
        paths = [path for seeds in files.values() for path in seeds]
        outputs, reference_sets = read_outputs(
            paths, references, comparison.language, comparison.cased
        )
        if directories and len(reference_sets[0]) != len(comparison.references[0]):
            raise InputError(f"{references[0]} does not have the {split} split's number of lines.")
        comparison.references, comparison.sentence_count = reference_sets, len(reference_sets[0])
        if not directories and isinstance(references[0], StoragePath):
            comparison.test_set = references[0].name
        for name, seeds in files.items():
            if name in comparison.outputs:
                raise InputError(f"Two systems are called {name}. Rename one, as NAME=FILE.")
            comparison.outputs[name] = [outputs.pop(0) for _ in seeds]
    if len(comparison.outputs) < 2:
        raise InputError(_TOO_FEW_SYSTEMS_MESSAGE)
    if image_list:
        comparison.clusters = _read_clusters(image_list, references)
    elif comparison.lacks_clusters and not comparison.clusters:
        raise InputError(
            f"Captions of {split} share images, and results from before 0.8.0 do not record which, "
            "so the p-values would be too low. Give --image-list, with each reference's image, or "
            "run the study again."
        )
    return comparison


def _read_clusters(image_list: LineSource, references: Sequence[LineSource]) -> Clusters:
    """Group the lines by image, skipping those with no reference, which are not scored."""
    entries, *reference_sets = read_line_sources([image_list, *references])
    rows = zip(entries, *reference_sets, strict=True)
    return compute_clusters([strip_caption_number(entry) for entry, *lines in rows if any(lines)])


def _resolve_system_files(
    systems: Sequence[str], references: Sequence[LineSource]
) -> dict[str, list[StoragePath]]:
    files: dict[str, list[StoragePath]] = defaultdict(list)
    names_by_file = dict.fromkeys(references, "--ref")
    for argument in systems:
        name, separator, pattern = argument.partition("=")
        if not separator or parse_storage_path(argument).is_file():
            name = pattern = argument
        path = parse_storage_path(pattern)
        matches = sorted(glob.glob(str(path))) if separator and not path.is_file() else ()  # noqa: PTH207
        for file in map(Path, matches) if matches else [path]:
            if not file.is_file():
                raise InputError(f"{file} is neither a file nor a study's directory.")
            if file in names_by_file:
                raise InputError(
                    f"{file} is given twice: for {name}, and for {names_by_file[file]}."
                )
            names_by_file[file] = name
            files[name].append(file)
    return files


def _add_study_directory(
    comparison: SystemComparison, directory: StoragePath, prefix: str, split: str | None
) -> tuple[str, list[StoragePath]]:
    """Add the study's systems to `comparison`. Return the split used and its reference files."""
    output_directory = OutputDirectory(directory)
    results = output_directory.read_results()
    splits = list(dict.fromkeys(entry.split for entry in results.systems))
    split = split or results.settings.get("verdict.split") or list_test_splits(results)[0]
    if split not in splits:
        raise create_unknown_name_error(f"split of {directory}", split, splits)
    comparison.add_study(output_directory, results, split, prefix)
    training_file = (
        output_directory.data_directory / f"text-{results.data.splits[TRAIN].digest}" / "target.txt"
    )
    if not comparison.training_targets and training_file.is_file():
        comparison.training_targets = training_file.read_text(encoding="utf-8").splitlines()
    entry = next(entry for entry in results.systems if entry.split == split)
    return split, [directory / file for file in (entry.references, *entry.further_references)]
