"""Chapter 5 of Dutta Chowdhury (2019): the conditions of its Tables 5.3 to 5.5, and the tables."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from mmtlab.corpus.parallel import Pair
from mmtlab.evaluation.metrics import METEOR, METRIC_TITLES
from mmtlab.evaluation.tables import format_mean_and_deviation
from mmtlab.models.fusion.registry import BASELINE
from mmtlab.outputs.results import StudyResults
from mmtlab.probes.adversaries import ADVERSARY_KINDS, AdversaryGenerator
from mmtlab.probes.suite import ORIGINAL
from mmtlab.reporting.content import ReportSection, Table
from mmtlab.storage import StoragePath
from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.config.settings import StudySettings, add_output_suffix
from mmtlab.studies.data.conditions import UNMODIFIED, WRONG_IMAGES, InputCondition
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.studies.study_types import StudyType
from mmtlab.text import english
from mmtlab.utils.errors import InputError

VARIANTS = (BASELINE, "decinit", "trgmul", "hierattn", "explicit")
_VISUAL, _ORACLE = "visual", "noun, oracle"
_HEADINGS = {"noun": "Noun", "num": "Num", "np": "NP", "prep": "Prep"}


def load_adversarial_settings(
    overrides: Mapping[str, Any], config_file: StoragePath | None
) -> StudySettings:
    settings = build_settings(overrides, config_file, {"variants": VARIANTS, "trials": 0})
    english.check_english(Pair.parse(settings.pair).source, "This study")
    if settings.case == "keep":
        raise InputError("Text adversaries work on tokenised text, so this needs --case lower.")
    english.require_resource(english.WORDNET)
    return add_output_suffix(settings, "adversarial")


def create_conditions(settings: StudySettings, inputs: StudyInputs) -> dict[str, InputCondition]:
    sources = inputs.corpus.splits[inputs.resolve_verdict_split(settings.verdict.split)].sources
    adversaries = AdversaryGenerator(sources, settings.concreteness)
    text_conditions = {
        kind: InputCondition(adversaries.generate_sentences(kind)) for kind in ADVERSARY_KINDS
    }
    oracle = InputCondition(text_conditions["noun"].sources, oracle=True)
    return {ORIGINAL: UNMODIFIED, **text_conditions, _VISUAL: WRONG_IMAGES, _ORACLE: oracle}


def create_adversarial_sections(results: StudyResults) -> list[ReportSection]:
    if not (entries := results.conditions):
        return []
    [metric] = (name for name in entries[0].scores if name.startswith(METEOR))
    scores, changed_counts = defaultdict(list), {}
    for entry in entries:
        scores[entry.name, entry.condition].append(entry.scores[metric])
        changed_counts[entry.condition] = entry.sources_changed
    names, split = list(dict.fromkeys(name for name, _ in scores)), entries[0].split

    def create_row(title: str, *cells: tuple[str, str]) -> list[str]:
        """Each of `cells` is a system name and a condition."""
        return [title, *(format_mean_and_deviation(scores[cell]) for cell in cells)]

    compared_names = [name for name in (BASELINE, "hierattn") if name in names]
    adversary_rows = [
        create_row(_HEADINGS[kind], *((name, kind) for name in compared_names))
        for kind in ADVERSARY_KINDS
    ]
    conditions = (ORIGINAL, *ADVERSARY_KINDS, _VISUAL)
    model_rows = [
        create_row(name, *((name, condition) for condition in conditions)) for name in names
    ]
    alignment_rows = [
        create_row(name, (name, ORIGINAL), (name, "noun"))
        for name in ("hierattn", "explicit")
        if name in names
    ]
    if "explicit" in names:
        cells = ("explicit", ORIGINAL), ("explicit", _ORACLE)
        alignment_rows.append(create_row("explicit, oracle", *cells))
    counts = ", ".join(f"{_HEADINGS[kind]} {changed_counts[kind]:,}" for kind in ADVERSARY_KINDS)
    score_name = f"{METRIC_TITLES[metric]} on {split}"
    sentence_count = results.data.splits[split].sentences
    tables = [
        Table(
            title="Table 5.3: text adversaries, without and with the image",
            note=f"{score_name}, against the original references.",
            rows=[["Type", *compared_names], *adversary_rows] if compared_names else [],
        ),
        Table(
            title="Table 5.4: text adversaries and wrong images",
            note=f"{score_name}. Of {sentence_count:,} sentences, the adversaries changed: "
            f"{counts}.",
            rows=[["Model", "Original", *_HEADINGS.values(), "Visual"], *model_rows],
        ),
        Table(
            title="Table 5.5: explicit alignments under the Noun adversary",
            note=f"{score_name}. The oracle keeps the original sentence's alignment, which leaks "
            "the replaced noun.",
            rows=[["Model", "Original", "Noun"], *alignment_rows],
        ),
    ]
    tables = [table for table in tables if len(table.rows) > 1]
    return [ReportSection(title="Adversarial evaluation", tables=tables)]


ADVERSARIAL = StudyType(
    "adversarial",
    create_conditions=create_conditions,
    create_report_sections=lambda results, _: create_adversarial_sections(results),
)
