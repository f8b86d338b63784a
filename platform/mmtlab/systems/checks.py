"""Validates what a translation system returns."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, cast

from mmtlab.systems.protocols import Image, ScoringSystem, TranslationSystem
from mmtlab.systems.specs import SystemSpec
from mmtlab.utils.errors import InputError


def check_translations(output: object, sources: Sequence[str], system_name: str) -> list[str]:
    """Return `output` as one line per source. A line break in a translation becomes a space."""
    translations = _check_count(output, sources, system_name, "translations")
    for source, translation in zip(sources, translations, strict=True):
        if not isinstance(translation, str):
            raise _create_value_error(system_name, translation, source, "a string")
    return [" ".join(translation.splitlines()) for translation in translations]


def check_scores(output: object, sources: Sequence[str], system_name: str) -> list[float]:
    """Return `output` as one score per source, which is finite unless the source is blank."""
    values = _check_count(output, sources, system_name, "scores")
    scores = list(map(_convert_to_float, values))
    for source, value, score in zip(sources, values, scores, strict=True):
        if not math.isfinite(score) and source.strip():
            raise _create_value_error(system_name, value, source, "a finite log-probability")
    return scores


def _check_count(output: object, sources: Sequence[str], system_name: str, noun: str) -> list[Any]:
    if not isinstance(output, Iterable) or isinstance(output, str | bytes | Mapping | Set):
        raise InputError(
            f"{system_name} returned a {type(output).__name__}. It must return a list of {noun}."
        )
    if len(values := list(output)) != len(sources):
        raise InputError(
            f"{system_name} returned {len(values):,} {noun} for {len(sources):,} sources. It must "
            "return one per source, in order."
        )
    return values


def _convert_to_float(value: Any) -> float:
    """Return NaN unless `value` is a number, a NumPy scalar or a one-element tensor."""
    try:
        return math.nan if isinstance(value, str | bytes | bool) else float(value)
    except TypeError, ValueError, OverflowError:
        return math.nan


def _create_value_error(system_name: str, value: object, source: str, expected: str) -> InputError:
    shown_value = "NaN" if isinstance(value, float) and math.isnan(value) else f"{value!r:.60}"
    return InputError(
        f"{system_name} returned {shown_value} for the source {source[:60]!r}. It must return "
        f"{expected}."
    )


@dataclass(frozen=True)
class CheckedSystem:
    """Validates the outputs of `system`, and forwards its optional members.

    A blank source has an empty translation and the score NaN, and is not passed to `system` unless
    it has `accepts_blank_sources`.
    """

    system: TranslationSystem
    name: str

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "system"), name)

    def translate(self, sources: Sequence[str], images: Sequence[Image] | None) -> list[str]:
        rows, selected_sources, selected_images = self._select_inputs(sources, images)
        output = self.system.translate(selected_sources, selected_images) if rows else []
        by_row = dict(
            zip(rows, check_translations(output, selected_sources, self.name), strict=True)
        )
        return [by_row.get(row, "") for row in range(len(sources))]

    def _select_inputs(
        self, sources: Sequence[str], images: Sequence[Image] | None
    ) -> tuple[list[int], list[str], list[Image] | None]:
        if images is not None and len(images) != len(sources):
            raise InputError(f"{len(sources):,} sentences came with {len(images):,} images.")
        accepts_blanks = getattr(self.system, "accepts_blank_sources", False)
        rows = [row for row, source in enumerate(sources) if accepts_blanks or source.strip()]
        selected_images = None if images is None else [images[row] for row in rows]
        return rows, [sources[row] for row in rows], selected_images


class CheckedScoringSystem(CheckedSystem):
    def score(
        self, sources: Sequence[str], targets: Sequence[str], images: Sequence[Image] | None
    ) -> list[float]:
        rows, selected_sources, selected_images = self._select_inputs(sources, images)
        system, selected_targets = cast(ScoringSystem, self.system), [targets[row] for row in rows]
        output = system.score(selected_sources, selected_targets, selected_images) if rows else []
        by_row = dict(zip(rows, check_scores(output, selected_sources, self.name), strict=True))
        return [by_row.get(row, math.nan) for row in range(len(sources))]


def add_output_checks(system: TranslationSystem, name: str) -> CheckedSystem:
    """Wrap `system`, which error messages call `name`. The result can score if `system` can."""
    wrapper = CheckedScoringSystem if isinstance(system, ScoringSystem) else CheckedSystem
    return wrapper(system, name)


def load_checked_system(spec: SystemSpec) -> CheckedSystem:
    return add_output_checks(spec.load_system(), spec.description)
