"""A user's `TranslationSystem`, given as `FILE.py:CLASS`."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mmtlab.corpus.parallel import Pair
from mmtlab.models.plugins import (
    Plugin,
    describe_plugin_error,
    load_python_file,
    run_plugins,
)
from mmtlab.storage import StoragePath, compute_digest, compute_file_digest
from mmtlab.storage.code_keys import compute_source_digest
from mmtlab.systems.checks import check_scores
from mmtlab.systems.protocols import Image, TranslationSystem
from mmtlab.systems.settings import DEFAULT_PAIR, SystemOptions
from mmtlab.utils.errors import InputError

_MAX_LOG_PROBABILITY = 1e-4  # 0, with a tolerance for rounding


@dataclass(frozen=True)
class ClassSpec:
    """It holds the source of the file and of its local imports, so workers need no file."""

    plugin: Plugin
    class_name: str
    pair: Pair
    arguments: Mapping[str, Any]  # of the constructor
    file_digests: Sequence[str]  # of the class's `input_files`
    reads_images: bool
    can_score: bool

    is_neural = True

    @classmethod
    def from_file(cls, file: StoragePath, class_name: str, options: SystemOptions) -> Self:
        """Execute `file`, and inspect the class without instantiating it."""
        if not file.is_file():
            raise InputError(
                f"{file} is not a file. Give FILE.py:CLASS, as in my_system.py:MySystem."
            )
        plugin = load_python_file(file)
        system_class = _find_class(plugin, class_name)
        own_pair = getattr(system_class, "pair", None)
        pair = Pair.parse(own_pair) if isinstance(own_pair, str) else options.pair or DEFAULT_PAIR
        values = {"pair": str(pair), "beam": options.beam, "prompt": options.prompt}
        return cls(
            plugin,
            class_name,
            pair,
            _select_arguments(system_class, values, f"{file}: {class_name}"),
            _digest_input_files(system_class, file),
            reads_images=bool(getattr(system_class, "reads_images", True)),
            can_score=callable(getattr(system_class, "score", None)),
        )

    @property
    def description(self) -> str:
        return f"{self.plugin.file.name}:{self.class_name}"

    @property
    def key(self) -> str:
        source_digest = compute_source_digest(self.plugin.sources)
        return compute_digest(
            source_digest, self.class_name, self.pair, self.arguments, self.file_digests
        )

    def load_system(self) -> TranslationSystem:
        run_plugins([self.plugin])
        with _report_errors(self.plugin):
            instance = _find_class(self.plugin, self.class_name)(**self.arguments)
        return (_ScoringUserSystem if self.can_score else _UserSystem)(instance, self.plugin)


@dataclass(frozen=True)
class _UserSystem:
    """Reports an exception in the user's code with its file and line."""

    instance: Any
    plugin: Plugin

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "instance"), name)

    def translate(self, sources: Sequence[str], images: Sequence[Image] | None) -> Any:
        return self._call_method("translate", sources, images)

    def _call_method(self, name: str, *arguments: object) -> Any:
        with _report_errors(self.plugin):
            output = getattr(self.instance, name)(*arguments)
            return list(output) if isinstance(output, Iterator) else output


class _ScoringUserSystem(_UserSystem):
    def score(
        self, sources: Sequence[str], targets: Sequence[str], images: Sequence[Image] | None
    ) -> list[float]:
        name = f"{self.plugin.file.name}:{type(self.instance).__name__}"
        scores = check_scores(self._call_method("score", sources, targets, images), sources, name)
        if invalid_scores := [score for score in scores if score > _MAX_LOG_PROBABILITY]:
            raise InputError(  # a loss or a perplexity would invert every result
                f"{name} returned the score {invalid_scores[0]:.4g}, and a log-probability is at "
                "most 0. Negate a loss, or the log of a perplexity."
            )
        return scores


@contextmanager
def _report_errors(plugin: Plugin) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(describe_plugin_error(plugin, error)) from error


def _find_class(plugin: Plugin, class_name: str) -> type:
    classes = {
        name: value
        for name, value in vars(sys.modules[plugin.module_name]).items()
        if isinstance(value, type) and callable(getattr(value, "translate", None))
    }
    if class_name not in classes:
        hint = f" It has: {', '.join(classes)}." if classes else ""
        raise InputError(
            f"{plugin.file} has no class {class_name!r} with a method translate(sources, images)."
            + hint
        )
    return classes[class_name]


def _select_arguments(system_class: type, values: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return those of `values` that are set and that the constructor names as parameters."""
    signature = inspect.signature(system_class)
    arguments = {k: v for k, v in values.items() if k in signature.parameters and v is not None}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"{name} cannot be constructed: {error}. Give that parameter a default. Only "
            f"{', '.join(values)} are passed, from the options of those names."
        ) from None
    return arguments


def _digest_input_files(system_class: type, file: StoragePath) -> list[str]:
    """Digest `input_files`: files or directories, relative to the working directory."""
    names = getattr(system_class, "input_files", ())
    digests: list[str] = []
    for path in map(Path, [names] if isinstance(names, str | Path) else names):
        if not path.exists():
            raise InputError(f"{file}: input_files names {path}, which does not exist.")
        files = [path] if path.is_file() else sorted(filter(Path.is_file, path.rglob("*")))
        digests += map(compute_file_digest, files)
    return digests
