"""What a reader must know to interpret an evaluation's scores."""

from collections.abc import Sequence

from mmtlab.evaluation.outputs import is_tokenised
from mmtlab.studies.harness.requests import ShuffleSettings, SystemTraits
from mmtlab.studies.harness.test_sets import EvaluationSet


def create_notes(
    systems: Sequence[SystemTraits],
    test_sets: Sequence[EvaluationSet],
    settings: ShuffleSettings,
    cased: bool,
) -> list[str]:
    notes = []
    if not cased and not all(system.is_tokenised for system in systems):
        notes.append("Every system's output is lowercased and tokenised before it is scored.")
    for test_set in (x for x in test_sets if not x.edit_of):
        name, line_count = test_set.name, test_set.lines.line_count
        if test_set.note:
            notes.append(f"{name}: {test_set.note}")
        if len(test_set) < line_count:
            notes.append(
                f"{name}: {len(test_set):,} of {line_count:,} rows are used, so the scores are not "
                "comparable with those on the whole set."
            )
        if cased and is_tokenised(test_set.text.targets):
            notes.append(f"{name}: the references appear to be tokenised. Use --case lower.")
        reads_raw_text = not all(system.is_tokenised for system in systems)
        if reads_raw_text and test_set.lexical and test_set.text != test_set.tokenised_text:
            notes.append(f"{name}: the sources are lowercased. Systems read them detokenised.")
        needs_derangement = settings.shuffles and any(system.reads_images for system in systems)
        if needs_derangement and test_set.images and not test_set.create_derangements(1, 0):
            notes.append(f"{name}: one image has most rows, so no wrong images were read.")
    return notes
