"""Runs the probes on a bundle, or on any other translation system."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from mmtlab.api.arguments import (
    PathArgument,
    check_choice,
    check_empty_directory,
    convert_to_strings,
    parse_optional_path,
)
from mmtlab.api.probe_files import (
    ProbeFiles,
    SystemProfile,
    read_contrastive_set,
    read_lexical_set,
    read_probe_data,
)
from mmtlab.api.systems import LoadedSystem
from mmtlab.corpus.stored_split import StoredSplit
from mmtlab.decoding.bundle import Bundle
from mmtlab.decoding.columns import Images
from mmtlab.evaluation.meteor.resources import find_resources
from mmtlab.probes import suite
from mmtlab.probes.data import ProbeData
from mmtlab.probes.suite import ProbeResults
from mmtlab.storage import StoragePath, write_lines
from mmtlab.studies.systems import resolve_system
from mmtlab.systems.checks import add_output_checks, load_checked_system
from mmtlab.systems.protocols import TranslationSystem, reads_images
from mmtlab.systems.resolution import NamedSystem
from mmtlab.systems.settings import SystemOptions
from mmtlab.systems.stored import BundleSystem
from mmtlab.text.normalise import normalise_lines
from mmtlab.utils.errors import InputError

type SystemArgument = TranslationSystem | Bundle | PathArgument | Sequence[PathArgument]


def run_probes(
    system: SystemArgument,
    sources: Iterable[str] | None = None,
    references: Iterable[str] | None = None,
    images: Images | None = None,
    *,
    files: ProbeFiles | None = None,
    probes: Sequence[str] | None = None,
    pair: str | None = None,
    case: Literal["lower", "keep"] | None = None,
    beam: int | None = None,
    seed: int = 0,
    concreteness: PathArgument | None = None,
    meteor_resources: str | Path | None = None,
    export: PathArgument | None = None,
    **options: Any,
) -> ProbeResults:
    """Measure how a system depends on its image and its source text, as `mmtlab probe` does.

    The data is either `sources`, `references` and `images`, or `files`. If `system` is a path and
    the data is `files`, the rows that it was trained on are left out. Otherwise all are used.

    Args:
        system: A `TranslationSystem`, a `Bundle`, or a `SYSTEM` argument as for `load_system`.
            Probes that need `score` are skipped if it cannot score.
        sources: Raw source sentences, none of them blank.
        references: One raw reference per source.
        images: One path, file content or PIL image per source.
        files: A corpus, text files or test sets to read instead. Default: the demo corpus.
        probes: Names as for `--probes`, such as `awareness`, `noun` or `after_4`. Default: all that
            the system and the data support; the others are logged.
        pair: The languages, such as `en-de`. A stored model records its own.
        case: Unless it is a stored model: `keep`, the default, leaves the text raw. `lower`
            lowercases and tokenises it.
        beam: The beam width. Default: the system's own.
        seed: The seed of the adversaries and of the image shuffles.
        concreteness: A table of concreteness ratings, for the `noun` adversary.
        meteor_resources: As for `score_translations`.
        export: An empty directory, to which each probe's sources and translations are written.
        options: Further options of a `SYSTEM` argument, as for `load_system`.

    Returns:
        The scores, in `findings`, and each probe's sources and translations, in `texts`.

    Raises:
        InputError: If the data is invalid, or a probe in `probes` is unknown or cannot run.
    """
    is_in_memory = any(column is not None for column in (sources, references, images))
    if is_in_memory and (files or sources is None or references is None):
        raise InputError("Give either `sources` and `references`, with any `images`, or `files`.")
    files, names = files or ProbeFiles(), [name.lower() for name in convert_to_strings(probes)]
    check_choice("missing_images", files.missing_images, ("stop", "drop"))
    has_images = images is not None or bool(files.images or files.features or files.categories)
    system_options = SystemOptions.parse(pair=pair, beam=beam, **options)
    system, profile = _load_system(system, system_options, case, has_images)
    contrastive, lexical = read_contrastive_set(files, profile), read_lexical_set(files, profile)
    if (contrastive or lexical) and not (files.data or files.input or names):
        _check_no_sentence_options(files, concreteness, export)
        return suite.run_probes(system, contrastive=contrastive, lexical=lexical)
    if export_directory := parse_optional_path(export):
        check_empty_directory(export_directory)
    if sources is not None and references is not None:
        data = ProbeData.from_text(
            sources,
            references,
            profile.pair,
            images,
            cased=profile.cased,
            normaliser=profile.normalise_lines,
        )
    else:
        data = read_probe_data(files, profile)
    resources_path = Path(meteor_resources) if meteor_resources else None
    resources = find_resources(resources_path, profile.pair.target)
    results = suite.run_probes(
        system,
        replace(data, references=replace(data.references, meteor_resources=resources)),
        names or None,
        contrastive=contrastive,
        lexical=lexical,
        seed=seed,
        concreteness=parse_optional_path(concreteness),
    )
    if export_directory:
        for name, lines in results.texts.items():
            write_lines(export_directory / name, lines)
    return results


def create_system_profile(system: NamedSystem, cased: bool = True) -> SystemProfile:
    """`cased` applies to an external system. A stored model has its own normalisation."""
    has_image_input = system.spec.reads_images
    if (model := system.stored_model) is None:
        normaliser = partial(normalise_lines, cased=cased)
        return SystemProfile(system.pair, cased, normaliser, has_image_input)
    splits = [split for split in map(StoredSplit.read_record, model.directories) if split]
    return SystemProfile(system.pair, model.cased, model.normalise_lines, has_image_input, splits)


def create_bundle_profile(bundle: Bundle) -> SystemProfile:
    manifest = bundle.manifest
    return SystemProfile(
        manifest.pair, manifest.cased, manifest.normalise_lines, bundle.reads_images
    )


def _load_system(
    system: SystemArgument, options: SystemOptions, case: str | None, has_images: bool
) -> tuple[TranslationSystem, SystemProfile]:
    check_choice("case", case or "keep", ("lower", "keep"))
    cased = case != "lower"
    if isinstance(system, str | StoragePath | Sequence):
        resolved = resolve_system(convert_to_strings(system), options)
        _check_profile(profile := create_system_profile(resolved, cased), options, case)
        return load_checked_system(resolved.spec), profile
    if isinstance(system, LoadedSystem):
        raise InputError("Give the argument of load_system as `system`, and not its result.")
    if options != SystemOptions(options.pair, options.beam):
        raise InputError("Options other than `pair` and `beam` need a string or path as `system`.")
    if isinstance(system, Bundle):
        _check_profile(profile := create_bundle_profile(system), options, case)
        return add_output_checks(BundleSystem(system, options.beam), "The bundle"), profile
    if not isinstance(system, TranslationSystem):
        raise InputError(f"`system` is a {type(system).__name__}, with no `translate` method.")
    if not options.pair or options.beam is not None:
        raise InputError("A TranslationSystem needs `pair`, such as 'en-de', and takes no `beam`.")
    normaliser = partial(normalise_lines, cased=cased)
    return add_output_checks(system, type(system).__name__), SystemProfile(
        options.pair, cased, normaliser, reads_images(system, default=has_images)
    )


def _check_profile(profile: SystemProfile, options: SystemOptions, case: str | None) -> None:
    own_case = "keep" if profile.cased else "lower"
    if options.pair not in (None, profile.pair) or case not in (None, own_case):
        raise InputError(
            f"The bundle has pair={profile.pair} and case={own_case}. Omit both arguments."
        )


def _check_no_sentence_options(files: ProbeFiles, concreteness: object, export: object) -> None:
    values = {
        "--split": files.split,
        "--ref": files.references,
        "--image-list": files.image_list,
        "--features": files.features,
        "--concreteness": concreteness,
        "--export": export,
    }
    for option, value in values.items():
        if value:
            raise InputError(f"{option} goes with --data or --input.")
