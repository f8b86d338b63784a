"""Selects the report's example sentences from the stored translations."""

import posixpath
import random
from collections.abc import Sequence
from difflib import SequenceMatcher

from mmtlab.outputs.directory import OutputDirectory
from mmtlab.outputs.evaluation import SystemRows, TestSetRows
from mmtlab.outputs.results import StudyResults, SystemEntry
from mmtlab.reporting.content import Example
from mmtlab.text.normalise import unescape_line

_MAX_EXAMPLES = 1100
_SHOWN_ENSEMBLES = ("ensemble", "text_ensemble")


def list_shown_systems(results: StudyResults) -> set[str]:
    """Return the names of the single models and of the main ensembles."""
    return {x.name for x in results.systems if x.seed is not None or x.name in _SHOWN_ENSEMBLES}


def read_examples(
    output_directory: OutputDirectory, results: StudyResults, split: str
) -> list[Example]:
    """Read a sample of `split`, translated by each variant's first seed and the main ensembles."""
    entries: dict[str, SystemEntry] = {}
    names = list_shown_systems(results)
    for entry in results.systems:
        if entry.split == split and entry.name in names:
            entries.setdefault(entry.name, entry)

    def read_lines(relative_path: str) -> list[str]:
        lines = output_directory.read_lines(relative_path)
        return [unescape_line(line, results.data.cased) for line in lines]

    first_entry = next(iter(entries.values()))
    sources = read_lines(f"{posixpath.dirname(first_entry.references)}/source.txt")
    references = read_lines(first_entry.references)
    further_references = [read_lines(path) for path in first_entry.further_references]
    hypotheses = {name: read_lines(entry.hypotheses) for name, entry in entries.items()}
    return [
        Example(
            index=index,
            source=sources[index],
            references=[references[index], *(x[index] for x in further_references if x[index])],
            hypotheses={name: lines[index] for name, lines in hypotheses.items()},
        )
        for index in sample_indices(range(len(sources)), _MAX_EXAMPLES)
    ]


def create_evaluation_examples(rows: TestSetRows) -> list[Example]:
    """Return a sample of `rows`, or none if no system translated them."""
    outputs = select_first_seeds(rows).items()
    translations = {name: output.translations for name, output in outputs if output.translations}
    return [
        Example(
            index=index,
            source=rows.sources[index],
            references=rows.references[index],
            hypotheses={name: lines[index] for name, lines in translations.items()},
            image_name=rows.images[index],
        )
        for index in sample_indices(range(len(rows.sources)), _MAX_EXAMPLES * bool(translations))
    ]


def select_first_seeds(rows: TestSetRows) -> dict[str, SystemRows]:
    outputs: dict[str, SystemRows] = {}
    for output in rows.outputs:
        outputs.setdefault(output.system, output)
    return outputs


def sample_indices(indices: Sequence[int], max_count: int) -> list[int]:
    """Return a sorted sample of at most `max_count` of `indices`, drawn with a fixed seed."""
    return sorted(random.Random(0).sample(indices, min(max_count, len(indices))))


def diff_words(hypothesis: str, reference: str) -> list[tuple[str, bool]]:
    """Split `hypothesis` into spans of words, each with whether it matches `reference`."""
    words = hypothesis.split()
    opcodes = SequenceMatcher(None, words, reference.split(), autojunk=False).get_opcodes()
    return [
        (" ".join(words[start:end]), tag == "equal")
        for tag, start, end, _, _ in opcodes
        if start < end
    ]
