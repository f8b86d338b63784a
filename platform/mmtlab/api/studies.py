"""Loads the settings of each study type, and runs or describes the study.

The runner is imported on first use, since MLflow is slow to import and a dry run does not need it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, get_args

from mmtlab.api.arguments import PathArgument, parse_optional_path
from mmtlab.outputs.results import StudyResults
from mmtlab.outputs.status import ProgressListener, Status
from mmtlab.storage import StoragePath, parse_storage_path
from mmtlab.studies.config.loader import build_settings, merge_user_settings
from mmtlab.studies.config.settings import StudySettings, add_output_suffix
from mmtlab.studies.papers.adversarial import ADVERSARIAL, load_adversarial_settings
from mmtlab.studies.papers.published import add_published_scores
from mmtlab.studies.plan import describe_plan
from mmtlab.studies.study_types import SWEEP, TRAIN, StudyType
from mmtlab.utils.errors import InputError, create_unknown_name_error
from mmtlab.utils.proxies import exempt_loopback_from_proxy

StudyTypeName = Literal["sweep", "train", "adversarial", "sparse", "sheffield"]


class _NullListener:
    def show_status(self, status: Status) -> None:
        pass


def load_settings(
    config: PathArgument | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    defaults: Mapping[str, Any] | None = None,
    study_type: StudyTypeName = "sweep",
) -> StudySettings:
    """Load and validate a study's settings, and import the plugins that they name.

    Each source overrides the previous one: the preset, the study type's defaults, `defaults`,
    `config`, `overrides`. With no `data` setting, the study uses the generated demo corpus.

    Args:
        config: A YAML file of settings and search spaces, as for `--config`. Its relative paths
            are resolved against its own directory.
        overrides: Values by dotted name, as for `--set`, such as `{"training.epochs": 10}`.
        defaults: Values by dotted name, for the settings that `config` and `overrides` omit.
        study_type: The command whose defaults and checks apply. For `sheffield`, this returns the
            settings of one language pair; `load_sheffield_settings` returns those of both.

    Returns:
        Immutable settings, for `run_study` or `describe_study`.

    Raises:
        InputError: If a setting is unknown or invalid, or `study_type` does not support it.
    """
    arguments = _apply_defaults(config, overrides, defaults)
    return replace(_load_for_study_type(study_type, *arguments), study_type=study_type)


def describe_study(
    settings: StudySettings, study_type: StudyTypeName | StudyType | None = None
) -> str:
    """Check a study's input, without training or writing to its output directory.

    Args:
        settings: The result of `load_settings`.
        study_type: By default, the study type that `settings` were loaded for.

    Returns:
        The plan that `--dry-run` prints: the data, the settings, the runs and the devices.

    Raises:
        InputError: If the corpus, the images or the available workers do not suit `settings`.
    """
    if (study_type or settings.study_type) == "sparse":
        from mmtlab.studies.papers.sparse import SparseStudy

        return "\n".join(SparseStudy(settings).describe_plan())
    return "\n".join(
        describe_plan(settings, _resolve_study_type(study_type or settings.study_type))
    )


def run_study(
    settings: StudySettings,
    study_type: StudyTypeName | StudyType | None = None,
    *,
    listener: ProgressListener | None = None,
) -> StudyResults:
    """Run the stages of a study that its output directory does not hold yet.

    Calling it again resumes an interrupted study, and retrains nothing in a finished one. The
    results, the report and the bundles are written to `settings.output_directory`.

    Args:
        settings: The result of `load_settings`.
        study_type: By default, the study type that `settings` were loaded for.
        listener: Receives the study's status, such as the value of `display_progress()`.

    Returns:
        The contents of `results.json`. Runs that failed are listed in its `failures`.

    Raises:
        InputError: If the input is invalid, or another study owns or locks the output directory.
        StudyError: If no model could be trained, or storage is unavailable.
    """
    from mmtlab.studies import runner

    exempt_loopback_from_proxy()
    listener = listener or _NullListener()
    if (study_type or settings.study_type) == "sparse":
        from mmtlab.studies.papers.sparse import SparseStudy

        return SparseStudy(settings).run(listener)
    return runner.run_study(
        settings, listener, _resolve_study_type(study_type or settings.study_type)
    )


def load_sheffield_settings(
    config: PathArgument | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    defaults: Mapping[str, Any] | None = None,
) -> dict[str, StudySettings]:
    """Load the settings of `mmtlab sheffield`, which runs one sweep per language pair.

    Args:
        config: As for `load_settings`.
        overrides: As for `load_settings`.
        defaults: As for `load_settings`.

    Returns:
        The settings by pair: `en-de` and `en-fr`, or only the `pair` that `config` or `overrides`
        names. Each pair's output directory is a subdirectory of the study's.

    Raises:
        InputError: If a setting is unknown or invalid.
    """
    from mmtlab.studies.papers.sheffield import load_settings_by_pair

    return load_settings_by_pair(*_apply_defaults(config, overrides, defaults))


def run_sheffield_study(
    settings_by_pair: Mapping[str, StudySettings], *, listener: ProgressListener | None = None
) -> dict[str, StudyResults]:
    """Run each pair's sweep, and write a combined report to their parent directory.

    Args:
        settings_by_pair: The result of `load_sheffield_settings`.
        listener: As for `run_study`.

    Returns:
        The results by pair.

    Raises:
        InputError: As for `run_study`. Every pair's input is checked before any training.
        StudyError: As for `run_study`.
    """
    from mmtlab.studies.papers.sheffield import run_sheffield

    exempt_loopback_from_proxy()
    return run_sheffield(settings_by_pair, listener or _NullListener())


def load_repetition(
    run_id: str, config: PathArgument | None, overrides: Mapping[str, Any]
) -> tuple[StudySettings, StudyType]:
    """Return the settings and the study type that repeat the MLflow run `run_id`."""
    from mmtlab.retraining.gate import GATE_TAG, Gate
    from mmtlab.studies.repetition import Repetition

    config_path = parse_optional_path(config)
    repetition = Repetition.from_run_id(run_id.strip().lower())
    study_type = repetition.create_study_type("data" in merge_user_settings(overrides, config_path))
    if gate_directory := repetition.tags.get(GATE_TAG):
        gate = Gate.read(parse_storage_path(gate_directory))
        study_type = replace(
            study_type,
            select_inputs=lambda inputs: gate.exclude_from(inputs)[0],
            tags={GATE_TAG: gate_directory},
        )
    suffix = f"-{repetition.run_id[:8]}"
    return _load_single_run(overrides, config_path, repetition.settings, suffix), study_type


def _apply_defaults(
    config: PathArgument | None,
    overrides: Mapping[str, Any] | None,
    defaults: Mapping[str, Any] | None,
) -> tuple[dict[str, Any], StoragePath | None]:
    """Return `overrides` with each of `defaults` that is not set otherwise, and `config`'s path."""
    if isinstance(config, Mapping):
        raise InputError("`config` is the path of a YAML file. Pass a dictionary as `overrides`.")
    overrides, config_path = dict(overrides or {}), parse_optional_path(config)
    if defaults:
        user_settings = merge_user_settings(overrides, config_path)
        defaults = merge_user_settings(defaults, None)
        overrides |= {name: value for name, value in defaults.items() if name not in user_settings}
    return overrides, config_path


def _load_for_study_type(
    study_type: str, overrides: dict[str, Any], config: StoragePath | None
) -> StudySettings:
    match study_type:
        case "sweep":
            return build_settings(overrides, config)
        case "train":
            return _load_train_settings(overrides, config)
        case "adversarial":
            return load_adversarial_settings(overrides, config)
        case "sparse":
            from mmtlab.studies.papers.sparse import load_sparse_settings

            return load_sparse_settings(overrides, config)
        case "sheffield":
            return next(iter(load_sheffield_settings(config, overrides).values()))
    raise create_unknown_name_error("study type", study_type, get_args(StudyTypeName))


def _load_train_settings(overrides: Mapping[str, Any], config: StoragePath | None) -> StudySettings:
    if "variants" not in overrides:
        raise InputError("Name the --variant to train, or a run to repeat with --from-run.")
    return _load_single_run(overrides, config, {"all_cores": True})


def _load_single_run(
    overrides: Mapping[str, Any],
    config: StoragePath | None,
    defaults: Mapping[str, Any],
    output_suffix: str = "",
) -> StudySettings:
    """`trials` and `seeds` in `config` are ignored, so that a sweep's file can be reused."""
    settings = build_settings({"trials": 0, "seeds": 1, **overrides}, config, defaults)
    if len(settings.variants) > 1:
        raise InputError("--variant takes one name. `mmtlab sweep` trains several.")
    return add_output_suffix(settings, settings.variants[0] + output_suffix)


def _resolve_study_type(study_type: str | StudyType) -> StudyType:
    match study_type:
        case StudyType():
            return add_published_scores(study_type)
        case "sweep":
            return add_published_scores(SWEEP)
        case "train":
            return add_published_scores(TRAIN)
        case "adversarial":
            return add_published_scores(ADVERSARIAL)
        case "sheffield":
            from mmtlab.studies.papers.sheffield import SHEFFIELD

            return SHEFFIELD
    raise create_unknown_name_error("study type", study_type, get_args(StudyTypeName))
