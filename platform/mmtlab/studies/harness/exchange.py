"""Exports requests as line-aligned text files, and imports an outside system's answers."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from mmtlab.evaluation.outputs import is_tokenised
from mmtlab.storage import StoragePath, write_lines
from mmtlab.studies.harness.requests import (
    TRANSLATION,
    Answer,
    Request,
    ShuffleSettings,
    SystemOutputs,
    SystemRun,
    SystemTraits,
    collect_outputs,
    list_distinct_requests,
    plan_requests,
)
from mmtlab.studies.harness.test_sets import EvaluationSet
from mmtlab.text.lines import read_aligned_lines, read_lines
from mmtlab.utils.errors import InputError

_TRANSLATE, _SCORE = "translate", "score"
_logger = logging.getLogger(__name__)


def export_requests(
    test_sets: Sequence[EvaluationSet],
    settings: ShuffleSettings,
    directory: StoragePath,
    text_only: bool,
) -> dict[str, int]:
    """Write each distinct request once, and return the number of requests of each task."""
    traits = SystemTraits(name="", description="", reads_images=not text_only, can_score=True)
    requests = list_distinct_requests(
        plan_requests(traits, x, x.image_names, settings) for x in test_sets
    )
    by_task = {
        _SCORE: [request for request in requests if request.target is not None],
        _TRANSLATE: [request for request in requests if request.target is None],
    }
    for task, rows in by_task.items():
        columns = {
            "image": [x.image_key for x in rows],
            "image-path": [str((x.image and x.image.source) or "") for x in rows],
            "target": [x.target or "" for x in rows],
            "source": [x.source for x in rows],
        }
        for column, lines in columns.items():
            if any(lines):
                write_lines(_get_file(directory, task, column), lines)
    return {task: len(rows) for task, rows in reversed(by_task.items()) if rows}


@dataclass(frozen=True)
class AnsweredRequests:
    """An exported directory, to which the user has added the output of one task or both."""

    directory: StoragePath
    answers: Mapping[Request, Answer]

    @classmethod
    def from_directory(cls, directory: StoragePath) -> Self:
        if not _get_file(directory, _TRANSLATE, "source").is_file():
            raise InputError(f"{directory} was not written by `mmtlab evaluate --export`.")
        outputs = {task: _get_file(directory, task, "output") for task in (_TRANSLATE, _SCORE)}
        if not (tasks := [task for task, file in outputs.items() if file.is_file()]):
            raise InputError(
                f"{directory} has no answers. Write a line per request to "
                f"{' or '.join(file.name for file in outputs.values())}."
            )
        return cls(directory, dict(x for task in tasks for x in _read_answers(directory, task)))

    @property
    def translations(self) -> list[str]:
        return [answer for answer in self.answers.values() if isinstance(answer, str)]

    def create_run(
        self,
        name: str,
        seed: int | None,
        test_sets: Sequence[EvaluationSet],
        settings: ShuffleSettings,
    ) -> SystemRun:
        traits = SystemTraits(
            name=name,
            description=f"imported from {self.directory.name}",
            seed=seed,
            reads_images=any(request.image_key for request in self.answers),
            can_score=any(request.target is not None for request in self.answers),
        )
        outputs, can_translate = {}, bool(self.translations)
        for test_set in test_sets:
            plan = plan_requests(traits, test_set, test_set.image_names, settings)
            plan = {x: rows for x, rows in plan.items() if can_translate or x.task != _TRANSLATE}
            for request in list_distinct_requests([plan]):
                if request not in self.answers:
                    raise InputError(
                        f"{self.directory} lacks a request of {test_set.name}, whose source is "
                        f"{request.source[:60]!r}. Give the data options, --probes, --shuffles and "
                        "--seed with which it was exported."
                    )
            if plan:
                outputs[test_set.name] = collect_outputs(plan, self.answers)
        if not outputs:
            raise InputError(f"{self.directory} has only scores, which these test sets do not use.")
        return SystemRun(traits, outputs)


def is_lowercased_and_tokenised(translations: Sequence[str]) -> bool:
    return is_tokenised(translations) and all(line == line.lower() for line in translations)


def select_translated_rows(
    lines: Sequence[str], file: StoragePath, test_set: EvaluationSet
) -> SystemOutputs:
    """`lines` has a translation per row of `test_set`, or per line of its files."""
    used_count = max((number for number, line in enumerate(lines, 1) if line), default=0)
    indices, line_count = test_set.lines
    skipped = sorted({*range(min(used_count, max(indices, default=0)))} - {*indices})
    # Blank lines at the skipped indices identify a file with a translation per line.
    keeps_skipped_lines = bool(skipped) and not any(lines[index] for index in skipped)
    if 0 < used_count <= len(test_set) <= len(lines) and not keeps_skipped_lines:
        if skipped:
            _logger.warning(
                f"{file} has {len(test_set):,} lines, and not {line_count:,}. It is read as the "
                f"translations of only the used rows, which omit line {skipped[0] + 1:,}."
            )
        return {TRANSLATION: lines[: len(test_set)]}
    if indices and 0 < used_count <= line_count <= len(lines):
        return {TRANSLATION: [lines[index] for index in indices]}
    if keeps_skipped_lines:
        raise InputError(
            f"{file} has {len(lines):,} lines, and the files of {test_set.name} have "
            f"{line_count:,}. Give one translation per line, in order, with no title."
        )
    alternative = f", of the {line_count:,} in its files" * (line_count > len(indices) > 0)
    raise InputError(
        f"{file} has {used_count:,} translations, and {test_set.name} has {len(test_set):,} "
        f"rows{alternative}. Give one translation per line, in order, with no title."
    )


def _get_file(directory: StoragePath, task: str, column: str) -> StoragePath:
    return directory / f"{task}.{column}.txt"


def _read_answers(directory: StoragePath, task: str) -> list[tuple[Request, Answer]]:
    source_file, output_file, image_file, target_file = (
        _get_file(directory, task, column) for column in ("source", "output", "image", "target")
    )
    files = [source_file, output_file, *[target_file] * (task == _SCORE)]
    files += [image_file] * image_file.is_file()
    columns = dict(zip(files, read_aligned_lines(files, blank_ends=True), strict=True))
    if len(columns[source_file]) > len(read_lines(source_file)) or not any(columns[output_file]):
        raise InputError(f"{output_file} needs one answer for each line of {source_file.name}.")
    answers: list[tuple[Request, Answer]] = []
    for row, (source, line) in enumerate(
        zip(columns[source_file], columns[output_file], strict=True)
    ):
        image = columns[image_file][row] if image_file in columns else ""
        if task == _SCORE:
            score = _parse_score(line, f"{output_file}, line {row + 1}")
            answers.append((Request(source, columns[target_file][row], image), score))
        else:
            answers.append((Request(source, None, image), line))
    return answers


def _parse_score(text: str, location: str) -> float:
    try:
        score = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        score = math.nan
    if not math.isfinite(score) or score > 0:  # a perplexity or a loss would invert every result
        raise InputError(
            f"{location}: {text[:40]!r} is not a finite log-probability, at most 0. Give the "
            "target's mean log-probability per token: negate a loss, or the log of a perplexity."
        )
    return score
