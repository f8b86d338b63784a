"""Selects the sentence probes that a system and its data support."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence

from mmtlab.evaluation.wrong_images import can_derange
from mmtlab.probes.adversaries import ADVERSARY_KINDS
from mmtlab.probes.data import ProbeData
from mmtlab.systems.protocols import TranslationSystem, reads_images
from mmtlab.text import english
from mmtlab.text.masking import MASK_KIND_PATTERN, needs_english, needs_parser, normalise_mask_kind
from mmtlab.utils.errors import InputError, create_unknown_name_error

AWARENESS = "awareness"
_PROGRESSIVE = "progressive"
_PROGRESSIVE_MASKS = tuple(f"after_{word_count}" for word_count in (0, 4, 8, 12, 16))
_ALL_PROBES = (AWARENESS, *ADVERSARY_KINDS, "colours", "people", "entities", _PROGRESSIVE)
_logger = logging.getLogger(__name__)


def select_probes(
    system: TranslationSystem, data: ProbeData, requested_names: Sequence[str] | None
) -> list[str]:
    """Expand `requested_names`, and raise `InputError` if one of them cannot run.

    Without `requested_names`, select every probe that can run, and log the others.
    """
    names, skipped_by_reason = list[str](), defaultdict(list)
    for name in map(normalise_mask_kind, requested_names or _ALL_PROBES):
        _check_name(name)
        try:
            _check_requirements(name, system, data)
            names += _PROGRESSIVE_MASKS if name == _PROGRESSIVE else [name]
        except InputError as error:
            if requested_names:
                raise InputError(f"{name}: {error}") from None
            skipped_by_reason[str(error)].append(name)
    for reason, skipped_names in skipped_by_reason.items():
        log_skipped_probe(", ".join(skipped_names), reason)
    return list(dict.fromkeys(names))


def select_source_edits(requested_names: Sequence[str], language: str) -> list[str]:
    """Expand `requested_names` to the adversaries and masks of tokenised text in `language`."""
    names = list[str]()
    for name in map(normalise_mask_kind, requested_names):
        _check_name(name)
        if name != AWARENESS:
            _check_language(name, language)
            names += _PROGRESSIVE_MASKS if name == _PROGRESSIVE else [name]
    return list(dict.fromkeys(names))


def log_skipped_probe(name: str, reason: str) -> None:
    _logger.warning("Skipping %s. %s", name, reason)


def _check_requirements(name: str, system: TranslationSystem, data: ProbeData) -> None:
    if name == AWARENESS:
        if not reads_images(system, default=data.images is not None):
            raise InputError("This model reads no image, so it has no awareness.")
        if not can_derange(data.image_names):
            raise InputError("One image has most of the sentences, so they cannot be shuffled.")
    else:
        _check_language(name, data.pair.source)


def _check_name(name: str) -> None:
    if name not in _ALL_PROBES and not re.fullmatch(MASK_KIND_PATTERN, name):
        raise create_unknown_name_error("probe", name, [*_ALL_PROBES, "after_K"])


def _needs_english(name: str) -> bool:
    return name != _PROGRESSIVE and needs_english(name)


def _check_language(name: str, language: str) -> None:
    if _needs_english(name):
        english.check_english(language, "This probe")
    if name in ADVERSARY_KINDS or needs_parser(name):
        english.require_resource(english.WORDNET)
