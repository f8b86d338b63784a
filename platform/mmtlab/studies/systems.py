"""Resolves `SYSTEM` arguments: stored models, studies, registered models and external systems."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mmtlab.corpus.parallel import VALIDATION
from mmtlab.models.fusion.registry import BASELINE
from mmtlab.outputs.directory import OutputDirectory, check_single_study
from mmtlab.outputs.results import StudyResults, SystemEntry
from mmtlab.storage import StoragePath, parse_storage_path
from mmtlab.studies.config.variant_spec import VariantSpec
from mmtlab.systems.guided import add_guidance
from mmtlab.systems.resolution import (
    HUB_SCHEME,
    REGISTRY_SCHEME,
    NamedSystem,
    is_bare_model_name,
    is_external_system,
    resolve_external_system,
    resolve_stored_model,
)
from mmtlab.systems.settings import SystemOptions
from mmtlab.utils.errors import InputError, create_unknown_name_error

_logger = logging.getLogger(__name__)

type StudyModel = tuple[str, int | None, str | None]  # name, seed, and an ensemble's control


class ModelLocation(NamedTuple):
    directory: StoragePath
    label: str  # safe to show to a client


class _StudySelection(NamedTuple):
    study: OutputDirectory
    results: StudyResults
    entries: list[SystemEntry]  # one per system and seed


def resolve_systems(arguments: str | Sequence[str], options: SystemOptions) -> list[NamedSystem]:
    """Return every system that `arguments` name, in order. A study gives all of its systems.

    All have one language pair: `options.pair`, or else that of the first stored model. A name that
    two studies or arguments share is prefixed with their directory.
    """
    arguments = list(dict.fromkeys([arguments] if isinstance(arguments, str) else arguments))
    resolved: dict[str, tuple[str, list[NamedSystem]]] = {}
    for argument in sorted(arguments, key=is_external_system):
        resolved[argument] = _, systems = _resolve_argument(argument, options)
        options = replace(options, pair=systems[0].pair)
    by_origin: dict[str, dict[str, NamedSystem]] = {}
    for origin, systems in map(resolved.__getitem__, arguments):
        by_origin.setdefault(origin, {}).update({system.label: system for system in systems})
    groups = {origin: list(systems.values()) for origin, systems in by_origin.items()}
    name_counts = Counter(name for group in groups.values() for name in {x.name for x in group})
    ambiguous = [o for o, group in groups.items() if any(name_counts[x.name] > 1 for x in group)]
    prefixes = dict(zip(ambiguous, _find_unique_prefixes(ambiguous), strict=True))
    systems = [
        system
        for origin, group in groups.items()
        for system in _qualify_names(group, prefixes.get(origin, ""))
    ]
    return add_guidance(systems, options)


def resolve_system(arguments: str | Sequence[str], options: SystemOptions) -> NamedSystem:
    """Return the one system that `arguments` name. Several stored models form an ensemble."""
    return add_guidance([_resolve_unguided_system(arguments, options)], options)[0]


def _resolve_unguided_system(arguments: str | Sequence[str], options: SystemOptions) -> NamedSystem:
    arguments = [arguments] if isinstance(arguments, str) else arguments
    if not arguments:
        raise InputError("`system` is an empty list. Give at least one bundle.")
    if external := next(filter(is_external_system, arguments), None):
        if len(arguments) > 1:
            raise InputError(
                f"Only bundles form an ensemble, and {external} is not one. Give it alone, or "
                "compare several systems with `mmtlab evaluate`."
            )
        return resolve_external_system(external, options)
    locations = [locate_model(argument) for argument in arguments]
    name = " + ".join(location.label for location in locations)
    return resolve_stored_model(name, [location.directory for location in locations], options)


def resolve_study_models(
    models_directory: StoragePath, models: Sequence[StudyModel]
) -> list[NamedSystem]:
    """Return the systems of a study whose results are not yet published."""
    systems = [_resolve_study_model(models_directory, x, SystemOptions()) for x in models]
    return _qualify_names(systems, "")


def locate_model(argument: str) -> ModelLocation:
    """Find a stored model. Of a study's, select the one with the best validation BLEU."""
    if argument.startswith(REGISTRY_SCHEME):
        from mmtlab.tracking.registry import ModelRegistry  # MLflow is slow to import

        registry, version = ModelRegistry.resolve_reference(argument)
        label = f"models:/{registry.name}/{version.number}"
        return ModelLocation(registry.download_bundle(version), label)
    path = parse_storage_path(argument)
    is_model = path.is_dir() and not OutputDirectory(path).marker_file.is_file()
    if not is_model and (selection := _select_study_systems(path)):
        path = selection.study.models_directory / _select_best_entry(selection).bundle_name
        _logger.info("Using %s, which has the best validation BLEU.", path)
    elif is_bare_model_name(argument) and (path / "config.json").is_file():
        raise InputError(f"{argument} is a Hugging Face model. Give it as {HUB_SCHEME}{argument}.")
    return ModelLocation(path, path.name)


def _resolve_argument(argument: str, options: SystemOptions) -> tuple[str, list[NamedSystem]]:
    """Return the systems of `argument`, and their origin: a study's path, or else their own."""
    if is_external_system(argument):
        return argument, [resolve_external_system(argument, options)]
    if argument.startswith(REGISTRY_SCHEME):
        return argument, [_resolve_unguided_system(argument, options)]
    path = parse_storage_path(argument)
    if (selection := _select_study_systems(path)) is None:
        return _format_absolute_path(path), [_resolve_unguided_system(argument, options)]
    systems = [_resolve_study_entry(selection, entry, options) for entry in selection.entries]
    return _format_absolute_path(selection.study.path), systems


def _select_study_systems(path: StoragePath) -> _StudySelection | None:
    """Select all systems of `OUT`, a variant's seeds by `OUT/models/NAME`, or one bundle.

    Return None if `path` is none of these.
    """
    study, name = OutputDirectory(path), None
    if not study.marker_file.is_file():
        study, name = OutputDirectory(path.parent.parent), path.name
        if not (study.models_directory == path.parent and study.results_file.is_file()):
            return None
    check_single_study(study.path)
    results = study.read_results()
    entries = {x.bundle_name: x for x in results.systems if x.guidance_weight is None}
    selected = [x for label, x in entries.items() if name in (None, label, x.name)]
    if not selected and not path.is_dir():
        names = dict.fromkeys([*(entry.name for entry in entries.values()), *entries])
        raise create_unknown_name_error(f"model of {study}:", path.name, names)
    return _StudySelection(study, results, selected) if selected else None


def _select_best_entry(selection: _StudySelection) -> SystemEntry:
    """A wrong-image control is selected only if there is no other system."""
    scores = {
        entry.bundle_name: entry.scores["bleu"]
        for entry in selection.results.systems
        if entry.split == VALIDATION
    }
    return max(
        selection.entries,
        key=lambda x: (not VariantSpec.parse(x.name).is_control, scores.get(x.bundle_name, 0.0)),
    )


def _resolve_study_entry(
    selection: _StudySelection, entry: SystemEntry, options: SystemOptions
) -> NamedSystem:
    controls = {x.system: x.control for x in selection.results.comparisons}
    model = entry.name, entry.seed, controls.get(entry.name)
    return _resolve_study_model(selection.study.models_directory, model, options)


def _resolve_study_model(
    models_directory: StoragePath, model: StudyModel, options: SystemOptions
) -> NamedSystem:
    name, seed, baseline = model
    directory = models_directory / (name if seed is None else f"{name}-seed{seed}")
    system, variant = resolve_stored_model(name, [directory], options), VariantSpec.parse(name)
    if seed is not None:
        baseline = None if name == BASELINE or variant.is_control else BASELINE
    control = None if variant.is_control else variant.control.label
    return replace(
        system, seed=seed, baseline=baseline, control=control, is_control=variant.is_control
    )


def _qualify_names(systems: Sequence[NamedSystem], prefix: str) -> list[NamedSystem]:
    """Prefix the names of one origin's `systems`, and drop references to absent systems."""
    names: dict[str | None, str] = {system.name: prefix + system.name for system in systems}
    return [
        replace(x, name=names[x.name], baseline=names.get(x.baseline), control=names.get(x.control))
        for x in systems
    ]


def _find_unique_prefixes(origins: Sequence[str]) -> list[str]:
    """Return the path component that distinguishes each of `origins`, or else its position."""
    components = [
        origin.removeprefix(HUB_SCHEME).replace(":", "/").split("/") for origin in origins
    ]
    for depth in range(1, min(map(len, components), default=0) + 1):
        if len({parts[-depth] for parts in components}) == len(origins):
            return [f"{parts[-depth].removesuffix('.py')}/" for parts in components]
    return [f"{position}/" for position in range(1, len(origins) + 1)]


def _format_absolute_path(path: StoragePath) -> str:
    return str(path.resolve() if isinstance(path, Path) else path)
