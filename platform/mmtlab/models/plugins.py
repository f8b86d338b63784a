"""Loads external variants. Only the user selects a plugin; a stored file never does."""

import importlib.util
import sys
import traceback
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from types import ModuleType

from mmtlab.models.fusion.registry import find_variant, list_variant_names
from mmtlab.models.local_imports import (
    NAMESPACE_PREFIX,
    PACKAGE_FILE,
    LocalImporter,
    LocalModule,
    ModuleLocator,
    get_copies_directory,
)
from mmtlab.storage import StoragePath, get_local_file, parse_storage_path
from mmtlab.storage.code_keys import compute_plugin_digest
from mmtlab.utils.errors import InputError

ENTRY_POINT_GROUP = "mmtlab.variants"


@dataclass(frozen=True)
class Plugin:
    """A Python file and its local imports. Workers receive their source and need no files."""

    file: Path
    source: bytes
    package: str = ""  # for an entry point's relative imports
    local_modules: Mapping[str, LocalModule] = field(default_factory=dict)  # by absolute name
    load_id: str = field(default_factory=lambda: uuid.uuid4().hex)  # unique to each load

    @property
    def module_name(self) -> str:
        return f"_mmtlab_plugin_{self.load_id}"

    @property
    def namespace(self) -> str:
        """The package in `sys.modules` that contains `local_modules`."""
        return NAMESPACE_PREFIX + self.load_id

    @property
    def sources(self) -> list[bytes]:
        return [self.source, *(module.source for _, module in sorted(self.local_modules.items()))]

    def defines_class(self, cls: type) -> bool:
        return cls.__module__.partition(".")[0] in (self.module_name, self.namespace)

    @property
    def source_digest(self) -> str:
        return compute_plugin_digest(self.source)

    @property
    def variants(self) -> list[str]:
        return [
            n for n in list_variant_names() if find_variant(n).fusion.__module__ == self.module_name
        ]


_loaded: dict[str, Plugin] = {}  # by module, in the order in which a worker must run them


def load_plugins(*names: str | StoragePath) -> list[str]:
    """Execute plugins, which registers their variants in this process.

    Args:
        *names: Paths of Python files, or names of entry points in the group `mmtlab.variants`.

    Returns:
        The names of the variants that they define.

    Raises:
        InputError: A plugin is missing, raises an exception or defines no variant, or two plugins
            define the same variant.
    """
    origins: dict[str, Plugin] = {}
    for plugin, locator in map(_find_plugin, names):
        plugin = _execute_plugin(plugin, locator)
        if not plugin.variants:
            raise InputError(f"{plugin.file} has no variant. Mark a Fusion class with @variant.")
        for name in plugin.variants:
            if (first := origins.setdefault(name, plugin)).sources != plugin.sources:
                raise InputError(f"{first.file} and {plugin.file} both define {name}. Rename one.")
    return list(origins)


def load_python_file(file: StoragePath) -> Plugin:
    """Execute `file` as a plugin that need not define a variant."""
    return _execute_plugin(*_find_plugin(file))


def run_plugins(plugins: Iterable[Plugin]) -> None:
    """In a worker, execute the `plugins` that `get_loaded_plugins` returned in the driver."""
    for plugin in plugins:
        if plugin.module_name not in _loaded:
            _execute_plugin(plugin)


def _execute_plugin(plugin: Plugin, locator: ModuleLocator | None = None) -> Plugin:
    """Run `plugin`, and return it with the local modules that `locator` found for it."""
    module = sys.modules[plugin.module_name] = ModuleType(plugin.module_name)
    read_module = locator.read_module if locator else None
    importer = LocalImporter(plugin.namespace, plugin.local_modules, read_module)
    try:
        importer.execute_plugin(module, plugin.file, plugin.source, plugin.package)
    except Exception as error:
        imported = replace(plugin, local_modules=importer.modules)
        raise InputError(describe_plugin_error(imported, error)) from None
    _loaded[plugin.module_name] = replace(plugin, local_modules=importer.modules)
    return _loaded[plugin.module_name]


def describe_plugin_error(plugin: Plugin, error: Exception) -> str:
    """Describe `error` with the last line of `plugin`'s own code in its traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    files = {str(plugin.file), *(imported.file for imported in plugin.local_modules.values())}
    locations = [f"{f.filename}, line {f.lineno}" for f in frames if f.filename in files]
    cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    message = f"{locations[-1] if locations else plugin.file}: {cause}"
    return message.replace(f"{plugin.namespace}.", "")


def get_loaded_plugins() -> tuple[Plugin, ...]:
    """Return the plugins that another process must execute to have this process's variants."""
    return tuple(plugin for plugin in _loaded.values() if plugin.variants)


def get_variant_plugin(variant: str) -> Plugin | None:
    return _loaded.get(find_variant(variant).fusion.__module__)


def list_installed_plugins() -> set[str]:
    return metadata.entry_points(group=ENTRY_POINT_GROUP).names


def _find_plugin(name: str | StoragePath) -> tuple[Plugin, ModuleLocator]:
    if str(name) in list_installed_plugins():
        module = metadata.entry_points(group=ENTRY_POINT_GROUP)[str(name)].module
        try:
            spec = importlib.util.find_spec(module)
        except ImportError as error:
            raise InputError(f"The entry point {name} cannot be loaded: {error}") from None
        if not (spec and spec.origin):
            raise InputError(f"The entry point {name} names {module}, which is not installed.")
        file, package = parse_storage_path(spec.origin), spec.parent or ""
    elif (file := parse_storage_path(name)).is_file():
        package_file = get_copies_directory(file) / PACKAGE_FILE
        package = package_file.read_text(encoding="utf-8") if package_file.is_file() else ""
    else:
        raise InputError(
            f"--plugin {name} is neither a file nor an entry point in {ENTRY_POINT_GROUP}."
        )
    return Plugin(get_local_file(file), file.read_bytes(), package), ModuleLocator(file, package)
