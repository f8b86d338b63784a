"""Derives test sets whose sources a text adversary or a mask has edited."""

from collections.abc import Sequence
from dataclasses import replace

from mmtlab.probes.raw_text import apply_edit
from mmtlab.probes.selection import select_source_edits
from mmtlab.probes.suite import ORIGINAL, create_conditions
from mmtlab.storage import StoragePath
from mmtlab.studies.harness.test_sets import EvaluationSet
from mmtlab.text.normalise import normalise_lines
from mmtlab.utils.errors import InputError


def create_edited_sets(
    test_sets: Sequence[EvaluationSet],
    names: Sequence[str],
    language: str,
    seed: int,
    concreteness: StoragePath | None,
) -> list[EvaluationSet]:
    """Return `SET+NAME` for each parallel set and each of `names`, with the original references."""
    if not (names := select_source_edits(names, language)):
        return []
    if not (originals := [test_set for test_set in test_sets if test_set.kind == "parallel"]):
        raise InputError("--probes edits the sources of --data or --input. Give one of them.")
    edited_sets = []
    for test_set in originals:
        text, tokenised_text = test_set.text, test_set.tokenised_text
        tokenised = normalise_lines(text.sources, language)
        for name, edited in create_conditions(tokenised, names, seed, concreteness).items():
            if name == ORIGINAL:
                continue
            rows = zip(text.sources, tokenised, edited, strict=True)
            edited_sets.append(
                replace(
                    test_set,
                    name=f"{test_set.name}+{name}",
                    text=text._replace(sources=[apply_edit(*row, language) for row in rows]),
                    tokenised_text=tokenised_text and tokenised_text._replace(sources=edited),
                    edit_of=test_set.name,
                )
            )
    return edited_sets
