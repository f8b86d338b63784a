"""An experiment platform for multimodal machine translation. docs/api.md describes this API.

Each name is imported on first use, so `import mmtlab` loads neither torch, Ray nor MLflow.
`__init__.pyi` declares the same names for type checkers and editors.
"""

import importlib
import logging
from typing import Any

__version__ = "0.11.0"

_EXPORTS = {
    "api.evaluation": ("evaluate_systems", "export_requests"),
    "api.outputs": ("load_optuna_study", "load_results", "render_report"),
    "api.probe_files": ("ProbeFiles",),
    "api.probing": ("run_probes",),
    "api.scoring": ("ComparisonResults", "compare_systems", "score_translations"),
    "api.studies": (
        "describe_study",
        "load_settings",
        "load_sheffield_settings",
        "run_sheffield_study",
        "run_study",
    ),
    "api.systems": ("LoadedSystem", "load_system"),
    "cli": ("run_script",),
    "cli.display": ("display_progress",),
    "cli.summary": ("print_sheffield_summary", "print_summary"),
    "decoding.bundle": ("Bundle",),
    "evaluation.metrics": ("Score",),
    "outputs.evaluation": ("EvaluationResults",),
    "outputs.results": ("StudyResults",),
    "probes.suite": ("ProbeResults",),
    "studies.config.settings": ("StudySettings",),
    "systems.protocols": ("Image", "ScoringSystem", "TranslationSystem"),
    "utils.errors": ("InputError", "StudyError"),
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_BY_NAME)

# Without a handler, Python would print warnings even if the application configures no logging.
logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
