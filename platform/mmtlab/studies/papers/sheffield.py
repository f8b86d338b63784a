"""The study of Madhyastha et al. (2017): three fusions by two feature layers, per language pair."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import mmtlab
from mmtlab.corpus.parallel import VALIDATION
from mmtlab.outputs.default_directory import get_default_output_directory
from mmtlab.outputs.directory import (
    MULTI_PAIR_COMMAND,
    OutputDirectory,
    lock_output_directory,
)
from mmtlab.outputs.history import stage_publication
from mmtlab.outputs.results import StudyResults
from mmtlab.outputs.score_tables import ScoreRow, create_score_tables, list_caveats
from mmtlab.outputs.status import ProgressListener
from mmtlab.reporting.content import Overview, ReportContent, ReportSection, Table
from mmtlab.reporting.report import write_report
from mmtlab.storage import StoragePath
from mmtlab.studies.ambiguity import read_ambiguity_sets
from mmtlab.studies.config.loader import build_settings, merge_user_settings
from mmtlab.studies.config.presets import SHEFFIELD_VARIANTS
from mmtlab.studies.config.settings import PRETRAIN_ON_IMAGELESS_ROWS, StudySettings
from mmtlab.studies.config.variant_spec import VariantSpec
from mmtlab.studies.data.reading import read_inputs
from mmtlab.studies.runner import run_study
from mmtlab.studies.study_types import StudyType
from mmtlab.utils.errors import InputError

SHEFFIELD = StudyType("sweep")  # of each language pair
_PAIRS = ("en-de", "en-fr")
# BLEU in the paper's Tables 1 and 2, in the order of SHEFFIELD_VARIANTS.
_PUBLISHED_BLEU = {
    ("test_2017_flickr", "en-de"): (24.4, None, 23.5, 24.6, 24.2, 23.3, 25.0),
    ("test_2017_flickr", "en-fr"): (44.2, None, 43.5, 43.4, 43.6, 43.3, 45.0),
    ("test_2017_mscoco", "en-de"): (20.7, None, 20.4, 20.4, 21.0, 18.8, 21.4),
    ("test_2017_mscoco", "en-fr"): (37.2, None, 36.5, 36.9, 36.8, 35.5, 37.2),
}
_DEMO_DEFAULTS = {"model.architecture": "lstm", "subwords.kind": "words", "decoding.beam": 1}
_logger = logging.getLogger(__name__)


class SheffieldRow(NamedTuple):
    pair: str
    features: str
    fusion: str
    scores: ScoreRow
    published_bleu: float | None


def load_settings_by_pair(
    overrides: Mapping[str, Any], config_file: StoragePath | None
) -> dict[str, StudySettings]:
    """Return the settings of each pair's sweep, in a subdirectory of the study's directory."""
    user_settings = merge_user_settings(overrides, config_file)
    defaults: dict[str, Any] = (
        {"preset": "sheffield"} if user_settings.get("data") else _DEMO_DEFAULTS
    )
    settings = build_settings(
        overrides, config_file, defaults | {"variants": SHEFFIELD_VARIANTS, "trials": 0}
    )
    if (
        settings.pretrain != PRETRAIN_ON_IMAGELESS_ROWS
        and settings.pretrain
        and "pair" not in user_settings
    ):
        raise InputError("The text for --pretrain is in one language pair. Give its --pair.")
    output_path = (
        settings.output_directory
        if settings.out
        else get_default_output_directory(settings.data, "sheffield")
    )
    pairs = [settings.pair] if "pair" in user_settings else _PAIRS
    return {pair: replace(settings, pair=pair, out=output_path / pair) for pair in pairs}


def get_output_path(settings_by_pair: Mapping[str, StudySettings]) -> StoragePath:
    """Return the study's output directory, which is the parent of each pair's."""
    directories = {settings.output_directory.parent for settings in settings_by_pair.values()}
    if len(directories) != 1:
        raise InputError("The pairs' output directories must have one common parent directory.")
    return directories.pop()


def run_sheffield(
    settings_by_pair: Mapping[str, StudySettings], listener: ProgressListener
) -> dict[str, StudyResults]:
    """Run each pair's sweep, publish their overview, and return their results by pair."""
    output_path, sweeps = get_output_path(settings_by_pair), settings_by_pair.values()
    for settings in sweeps:  # validate every pair before the first is trained
        read_ambiguity_sets(settings, read_inputs(settings).corpus)
    with lock_output_directory(output_path, MULTI_PAIR_COMMAND):
        results_by_pair = {}
        for settings in sweeps:
            _logger.info("starting %s", settings.pair)
            results_by_pair[settings.pair] = run_study(settings, listener, SHEFFIELD)
        with stage_publication(output_path) as staging_path:
            staging_directory = OutputDirectory(staging_path)
            _merge_results(results_by_pair).write(staging_directory.results_file)
            write_report(staging_directory, _create_report_content(results_by_pair))
    return results_by_pair


def create_sheffield_rows(
    results_by_pair: Mapping[str, StudyResults],
) -> dict[str, list[SheffieldRow]]:
    """Return a row per pair and system, by split, with the test splits first."""
    rows: dict[str, list[SheffieldRow]] = {}
    for pair, results in results_by_pair.items():
        for split, score_rows in create_score_tables(results).items():
            published_scores = _PUBLISHED_BLEU.get((split, pair), ())
            bleu_by_variant = dict(zip(SHEFFIELD_VARIANTS, published_scores, strict=False))
            for scores in score_rows:
                spec = VariantSpec.parse(scores.name)
                if spec.is_control:
                    continue
                features = results.features.get(scores.name, "")
                fusion = spec.name
                layer = "posteriors" if ":posteriors" in features else "pooled"
                published_bleu = bleu_by_variant.get(f"{fusion}@{layer}" if features else fusion)
                row = SheffieldRow(pair, features, fusion, scores, published_bleu)
                rows.setdefault(split, []).append(row)
    return dict(sorted(rows.items(), key=lambda item: item[0] == VALIDATION))


def collect_caveats(results_by_pair: Mapping[str, StudyResults]) -> list[str]:
    """Return the caveats of every pair, without duplicates."""
    caveats = (caveat for results in results_by_pair.values() for caveat in list_caveats(results))
    return list(dict.fromkeys(caveats))


def _merge_results(results_by_pair: Mapping[str, StudyResults]) -> StudyResults:
    verdicts, systems, failures = [], [], []
    for pair, results in results_by_pair.items():
        verdicts += [verdict.model_copy(update={"pair": pair}) for verdict in results.verdicts]
        systems += [
            entry.prefix_paths(pair).model_copy(update={"pair": pair}) for entry in results.systems
        ]
        failures += [f"{pair}: {failure}" for failure in results.failures]
    return StudyResults(verdicts=verdicts, systems=systems, failures=failures)


def _create_report_content(results_by_pair: Mapping[str, StudyResults]) -> ReportContent:
    overview = Overview(
        title="Pooled features or class posteriors?",
        subtitle="A replication of Madhyastha, Wang and Specia (2017)",
        caveats=collect_caveats(results_by_pair),
    )
    section = ReportSection(
        title="Results",
        introduction="Scores are the mean ± standard deviation over seeds. Published scores are "
        "from training on all of Multi30k with ResNet-152. The paper has none for proj on pooled "
        "features, which did not learn.",
        tables=[
            _create_table(split, rows)
            for split, rows in create_sheffield_rows(results_by_pair).items()
        ],
    )
    return ReportContent(version=mmtlab.__version__, overview=overview, sections=[section])


def _create_table(split: str, rows: Sequence[SheffieldRow]) -> Table:
    has_published_bleu = any(row.published_bleu for row in rows)
    header = ["Pair", "Features", "Model", "Runs", *rows[0].scores.cells]
    cells = [header + ["Published BLEU"] * has_published_bleu]
    for pair, features, fusion, scores, published_bleu in rows:
        row = [pair, features, fusion, scores.size_text, *scores.cells.values()]
        cells.append(row + [str(published_bleu or "")] * has_published_bleu)
    note = "Used for model selection, so these scores are optimistically biased."
    return Table(title=split, note=note * (split == VALIDATION), rows=cells, label_column_count=4)
