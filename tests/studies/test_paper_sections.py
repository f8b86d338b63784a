"""The report sections that the papers' study types supply."""

from copy import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from mmtlab.corpus.parallel import Corpus, Pair
from mmtlab.outputs.results import ConditionEntry, StudyResults
from mmtlab.studies.papers.adversarial import ADVERSARIAL
from mmtlab.studies.papers.published import add_published_scores
from mmtlab.studies.study_types import SWEEP

RESULTS = StudyResults.read(Path(__file__).parents[1] / "stored" / "format-1" / "results.json")
MULTI30K = Corpus(Path("multi30k"), Pair("en", "de"), {})


def create_sections(study_type, results, corpus=MULTI30K):
    inputs = SimpleNamespace(corpus=corpus)
    return add_published_scores(study_type).create_report_sections(results, inputs)


@pytest.mark.parametrize(
    ("variant", "corpus_fields"),
    [
        ("img_e", {}),
        ("img_d", {"generated": True}),
        ("img_d", {"has_custom_layout": True}),
        ("img_d", {"cased": True}),
        ("img_d", {"pair": Pair("en", "fr")}),
    ],
)
def test_published_scores_are_omitted_for_an_incomparable_study(variant, corpus_fields):
    results = replace(RESULTS, search={variant: []})
    assert create_sections(SWEEP, results, replace(MULTI30K, **corpus_fields)) == []


def test_adversarial_tables_place_each_condition_and_precede_the_published_scores():
    conditions = ("original", "noun", "num", "np", "prep", "visual", "noun, oracle")
    entries = [
        ConditionEntry(
            name=name,
            seed=1,
            split="val",
            scores={"meteor": base_score + index},
            signatures={},
            hypotheses="",
            references="",
            condition=condition,
            sources_changed=index,
        )
        for name, base_score in (("text", 10), ("explicit", 20))
        for index, condition in enumerate(conditions)
    ]
    results = replace(RESULTS, conditions=entries, search={"img_d": []})
    section, appendix = create_sections(ADVERSARIAL, results)
    by_adversary, by_model, by_alignment = section.tables
    assert [" ".join(row) for row in by_adversary.rows] == [
        "Type text",
        "Noun 11.0",
        "Num 12.0",
        "NP 13.0",
        "Prep 14.0",
    ]
    assert [" ".join(row) for row in by_model.rows] == [
        "Model Original Noun Num NP Prep Visual",
        "text 10.0 11.0 12.0 13.0 14.0 15.0",
        "explicit 20.0 21.0 22.0 23.0 24.0 25.0",
    ]
    assert "Of 10 sentences, the adversaries changed: Noun 1, Num 2, NP 3, Prep 4." in by_model.note
    assert by_alignment.rows[1:] == [
        ["explicit", "20.0", "21.0"],
        ["explicit, oracle", "20.0", "26.0"],
    ]
    assert (section.is_appendix, appendix.is_appendix) == (False, True)
    assert ["img_d", "37.3", "42.8"] in appendix.tables[0].rows
