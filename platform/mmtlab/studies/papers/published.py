"""Chapter 3 of Dutta Chowdhury (2019): its published scores, as a section of a sweep's report."""

from dataclasses import replace

from mmtlab.outputs.results import StudyResults
from mmtlab.reporting.content import ReportSection, Table
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.studies.study_types import StudyType

_TABLE_3_3 = [
    ["System", "BLEU", "TER"],
    ["img_d", "37.3", "42.8"],
    ["img_d+img_e", "40.1", "40.7"],
    ["img_d+img_e+img_2w", "41.0", "39.7"],
    ["ensemble", "41.3", "39.5"],
]
_NOTE = (
    "Evaluated on all 1,000 sentences of Multi30k's en-de test 2016, after training on all 29,000 "
    "with GRU 620/1024, VGG19 features and a vocabulary of about 80,000. That table has no "
    "text-only control."
)


def add_published_scores(study_type: StudyType) -> StudyType:
    """Return `study_type` with Table 3.3 in the report of any comparable study.

    A study is comparable if it trains img_d on lowercased en-de Multi30k.
    """

    def create_report_sections(results: StudyResults, inputs: StudyInputs) -> list[ReportSection]:
        sections, corpus = study_type.create_report_sections(results, inputs), inputs.corpus
        is_lowercased_multi30k = not (corpus.generated or corpus.has_custom_layout or corpus.cased)
        if not (
            is_lowercased_multi30k and str(corpus.pair) == "en-de" and "img_d" in results.search
        ):
            return sections
        table = Table(title="Dutta Chowdhury (2019), Table 3.3", note=_NOTE, rows=_TABLE_3_3)
        return [
            *sections,
            ReportSection(title="Published scores", tables=[table], is_appendix=True),
        ]

    return replace(study_type, create_report_sections=create_report_sections)
