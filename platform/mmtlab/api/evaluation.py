"""Scores any systems on any test sets, and exports the requests for one that cannot be called."""

import logging
from collections.abc import Sequence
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
from mmtlab.api.evaluation_files import TestSetReader
from mmtlab.api.probe_files import ProbeFiles
from mmtlab.cluster.capacity import ClusterSettings
from mmtlab.corpus.parallel import Pair
from mmtlab.evaluation.meteor.resources import find_resources
from mmtlab.evaluation.wrong_images import SHUFFLE_COUNT
from mmtlab.outputs.default_directory import get_default_output_directory
from mmtlab.outputs.directory import OutputDirectory, lock_output_directory
from mmtlab.outputs.evaluation import EVALUATION_FILE, TRACKING_RECORD, EvaluationResults
from mmtlab.storage import StoragePath, parse_storage_path
from mmtlab.studies.harness import exchange
from mmtlab.studies.harness.edited_sets import create_edited_sets
from mmtlab.studies.harness.execution import (
    create_evaluation_executor,
    get_system_traits,
    run_systems,
)
from mmtlab.studies.harness.imports import create_imported_runs, read_imports
from mmtlab.studies.harness.measurement import ALL_METRICS
from mmtlab.studies.harness.mlflow_logging import log_evaluation
from mmtlab.studies.harness.notes import create_notes
from mmtlab.studies.harness.publication import publish_evaluation
from mmtlab.studies.harness.requests import ShuffleSettings
from mmtlab.studies.harness.results import compute_evaluation, select_baselines
from mmtlab.studies.harness.test_sets import EvaluationSet
from mmtlab.studies.systems import resolve_systems
from mmtlab.systems.resolution import REGISTRY_SCHEME, NamedSystem, is_external_system
from mmtlab.systems.settings import DEFAULT_PAIR, SystemOptions
from mmtlab.utils.errors import InputError
from mmtlab.utils.settings import override_settings

_COMMAND = "evaluate"
_OUTPUT_NAMES = (EVALUATION_FILE, TRACKING_RECORD, "rows", "translations")
_logger = logging.getLogger(__name__)


def evaluate_systems(
    systems: PathArgument | Sequence[PathArgument] = (),
    files: ProbeFiles | None = None,
    *,
    splits: Sequence[str] = (),
    imports: Sequence[str] = (),
    output_directory: PathArgument | None = None,
    baseline: str | None = None,
    metrics: Sequence[str] | None = None,
    case: Literal["lower", "keep"] | None = None,
    shuffles: int = SHUFFLE_COUNT,
    probes: Sequence[str] = (),
    concreteness: PathArgument | None = None,
    seed: int = 0,
    meteor_resources: str | Path | None = None,
    max_workers: int | None = None,
    **options: Any,
) -> EvaluationResults:
    """Score systems on test sets without retraining, as `mmtlab evaluate` does.

    Answered requests are cached in `output_directory`, so the same call resumes an interrupted one.

    Args:
        systems: One or more of: a bundle, a study's directory, `models:/NAME@champion`, `hf:NAME`
            and `FILE.py:CLASS`.
        files: The test sets and their images. Default: the demo corpus.
        splits: Several splits of `files.data`, instead of `files.split`.
        imports: Outputs of systems that cannot be called, as for `--import`: `NAME=DIRECTORY`,
            `NAME=FILE` or `NAME:TEST_SET=FILE`.
        output_directory: For the results, the report and the cache. Default: one under `runs/`.
        baseline: The system that all others are tested against. Default: a system's text-only
            counterpart, or else `text`, or else the first.
        metrics: Some of `bleu`, `chrf`, `ter` and `meteor`. Default: all.
        case: `lower` scores lowercased, tokenised text, and `keep` scores raw text. Default:
            `keep`, unless a system's output is lowercased and tokenised.
        shuffles: The number of derangements of the images. With 0, no wrong image is read.
        probes: Text adversaries and masks, such as `noun` or `after_4`. Each adds an edited copy of
            every parallel test set.
        concreteness: A table of concreteness ratings, for the `noun` adversary.
        seed: The seed of the derangements and the adversaries.
        meteor_resources: As for `score_translations`.
        max_workers: The maximum number of Ray workers. On one host, 1 runs without Ray.
        options: `pair`, `beam` and the other system options of the command.

    Returns:
        The results, which are also stored in `evaluation.json`.

    Raises:
        InputError: If the data or a system is invalid, or a system's answers are.
    """
    files, settings = files or ProbeFiles(), _parse_shuffle_settings(shuffles, seed)
    cluster_settings = override_settings(ClusterSettings(), {"max_workers": max_workers})
    metrics = list(dict.fromkeys(map(str.lower, convert_to_strings(metrics)))) or ALL_METRICS
    for metric in metrics:
        check_choice("metric", metric, ALL_METRICS)
    system_options, imported = (
        SystemOptions.parse(**options),
        read_imports(convert_to_strings(imports)),
    )
    named_systems = _resolve_arguments(systems, system_options, bool(imported))
    pair = named_systems[0].pair if named_systems else system_options.pair or DEFAULT_PAIR
    traits = list(map(get_system_traits, named_systems))
    tokenised_names = [x.name for x in traits if x.is_tokenised]
    tokenised_names += [x.name for x in imported if x.is_tokenised]
    cased = _select_protocol(case, tokenised_names)
    needs_raw_text = any(x.path.is_dir() for x in imported) or not all(
        x.is_tokenised for x in traits
    )
    needs_images = any(x.reads_images for x in traits)

    reader = TestSetReader(files, pair, named_systems, cased, needs_raw_text, needs_images)
    test_sets = _read_test_sets(reader, splits, probes, concreteness, settings.seed)
    resources = find_resources(Path(meteor_resources) if meteor_resources else None, pair.target)
    test_sets = [
        replace(x, references=x.references and replace(x.references, meteor_resources=resources))
        for x in test_sets
    ]
    imported_runs = create_imported_runs(imported, test_sets, settings)
    if shared_names := {x.name for x in traits} & {x.name for x in imported}:
        raise InputError(f"Two systems are called {min(shared_names)}. Give --import another NAME.")
    traits += [run.traits for run in imported_runs]
    select_baselines(traits, baseline)  # refuse an unknown name before any work
    _check_images(named_systems, test_sets)

    path = parse_optional_path(output_directory) or get_evaluation_directory(files, pair)
    directory = OutputDirectory(path)
    with lock_output_directory(
        path, _COMMAND, directory.answers_directory.name, *_OUTPUT_NAMES
    ) as directory_id:
        log_file = directory.local_logs_directory / "ray.log"
        open_executor = partial(create_evaluation_executor, cluster_settings, log_file)
        runs = run_systems(
            named_systems, test_sets, settings, directory.answers_directory, open_executor
        )
        evaluation = compute_evaluation(
            [*runs, *imported_runs],
            test_sets,
            pair,
            settings,
            baseline=baseline,
            metrics=metrics,
            notes=create_notes(traits, test_sets, settings, cased),
        )
        publish_evaluation(evaluation, test_sets, path)
        log_evaluation(evaluation.results, directory, directory_id)
    _logger.info("Report: %s", directory.report_file)
    return evaluation.results


def export_requests(
    directory: PathArgument,
    files: ProbeFiles | None = None,
    *,
    pair: str | None = None,
    splits: Sequence[str] = (),
    text_only: bool = False,
    shuffles: int = SHUFFLE_COUNT,
    probes: Sequence[str] = (),
    concreteness: PathArgument | None = None,
    seed: int = 0,
) -> dict[str, int]:
    """Write every request of an evaluation as text files, as `mmtlab evaluate --export` does.

    Args:
        directory: An empty directory.
        files: As for `evaluate_systems`.
        pair: The languages. Default: `en-de`.
        splits: As for `evaluate_systems`.
        text_only: Omit the images, and the requests that differ only by image.
        shuffles: As for `evaluate_systems`.
        probes: As for `evaluate_systems`.
        concreteness: As for `evaluate_systems`.
        seed: As for `evaluate_systems`.

    Returns:
        The number of `translate` and `score` requests.

    Raises:
        InputError: If the data is invalid, or `directory` is not empty.
    """
    path, settings = parse_storage_path(directory), _parse_shuffle_settings(shuffles, seed)
    check_empty_directory(path)
    languages = Pair.parse(pair) if pair else DEFAULT_PAIR
    reader = TestSetReader(
        files or ProbeFiles(),
        languages,
        (),
        cased=True,
        needs_raw_text=True,
        needs_images=not text_only,
    )
    return exchange.export_requests(
        _read_test_sets(reader, splits, probes, concreteness, settings.seed),
        settings,
        path,
        text_only,
    )


def get_evaluation_directory(files: ProbeFiles, pair: Pair) -> StoragePath:
    """The default is named after the data, so that a system added later shares its cache."""
    data = parse_optional_path(files.data or files.input or files.contrastive or files.lexical)
    return get_default_output_directory(data, f"{pair}-evaluation")


def _parse_shuffle_settings(shuffles: int, seed: int) -> ShuffleSettings:
    return override_settings(ShuffleSettings(), {"shuffles": shuffles, "seed": seed})


def _resolve_arguments(
    systems: PathArgument | Sequence[PathArgument], options: SystemOptions, has_imports: bool
) -> list[NamedSystem]:
    for system in systems if isinstance(systems, Sequence) else [systems]:
        if not isinstance(system, str | StoragePath):
            raise InputError(
                f"`systems` has a {type(system).__name__}. Answers are cached by a system's files, "
                "so give a path, hf:NAME or FILE.py:CLASS."
            )
    arguments = convert_to_strings(systems)
    if not (arguments or has_imports):
        raise InputError("Name a SYSTEM, before the options, or give --import or --export.")
    for argument in arguments:
        is_path = not (is_external_system(argument) or argument.startswith(REGISTRY_SCHEME))
        if is_path and parse_storage_path(argument).is_file():
            raise InputError(
                f"{argument} is a file. Give translations as --import NAME={argument}."
            )
    return resolve_systems(arguments, options)


def _select_protocol(case: str | None, tokenised_names: Sequence[str]) -> bool:
    """Return whether raw, cased text is scored."""
    check_choice("case", case or "keep", ("lower", "keep"))
    if case == "keep" and tokenised_names:
        raise InputError(
            f"The output of {tokenised_names[0]} is lowercased and tokenised, so it cannot be "
            "scored with --case keep. Omit that option."
        )
    return case != "lower" and not tokenised_names


def _read_test_sets(
    reader: TestSetReader,
    splits: Sequence[str],
    probes: Sequence[str],
    concreteness: PathArgument | None,
    seed: int,
) -> list[EvaluationSet]:
    check_choice("missing_images", reader.files.missing_images, ("stop", "drop"))
    test_sets, names = reader.read_test_sets(convert_to_strings(splits)), convert_to_strings(probes)
    ratings = parse_optional_path(concreteness)
    return test_sets + create_edited_sets(test_sets, names, reader.pair.source, seed, ratings)


def _check_images(systems: Sequence[NamedSystem], test_sets: Sequence[EvaluationSet]) -> None:
    image_models = [x for x in systems if x.stored_model and x.spec.reads_images]
    for test_set in test_sets:
        if image_models and test_set.images is None:
            raise InputError(
                f"{image_models[0].name} reads images, and {test_set.name} has none. Give --images "
                "or --features, and with --input, --image-list."
            )
