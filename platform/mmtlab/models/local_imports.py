"""Records the local modules that a plugin imports, and imports them from the recorded source.

Each plugin gets its own namespace in `sys.modules`. So two plugins can import different modules
of one name, a reloaded plugin sees edits, and workers need none of the files.
"""

import ast
import builtins
import functools
import importlib.abc
import importlib.util
import site
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from mmtlab.storage import StoragePath

NAMESPACE_PREFIX = "_mmtlab_imports_"
PACKAGE_FILE = "package.txt"  # in a directory of copies: the base of the plugin's relative imports


class LocalModule(NamedTuple):
    file: str
    source: bytes
    is_package: bool


def get_copies_directory(plugin_file: StoragePath) -> StoragePath:
    """Return the directory in which a bundle stores the modules that `plugin_file` imports."""
    return plugin_file.with_name(f"{plugin_file.stem}.modules")


def get_module_path(directory: StoragePath, name: str, is_package: bool) -> StoragePath:
    return directory / (name.replace(".", "/") + ("/__init__.py" if is_package else ".py"))


class ModuleLocator:
    """Reads a plugin's local modules from storage.

    A module is local unless it belongs to the standard library, mmtlab or an installed
    distribution. The package that contains an entry point is local even if it is installed.
    """

    def __init__(self, plugin_file: StoragePath, package: str) -> None:
        self._plugin_file, self._own_package = plugin_file, package.partition(".")[0]
        self._roots: dict[str, Sequence[StoragePath]] = {}

    def read_module(self, name: str) -> LocalModule | None:
        top_level, *parts = name.split(".")
        if not self._roots.get(top_level):  # the plugin may have extended sys.path since
            self._roots[top_level] = self._find_roots(top_level)
        paths = [root / "/".join(parts) if parts else root for root in self._roots[top_level]]
        return next(filter(None, map(_read_regular_module, paths)), None) or next(
            (LocalModule(str(path / "__init__.py"), b"", True) for path in paths if path.is_dir()),
            None,
        )

    def _find_roots(self, top_level: str) -> Sequence[StoragePath]:
        """Return the paths, without `.py`, of a local module or package, or [] for any other."""
        if top_level in sys.stdlib_module_names or top_level in ("mmtlab", "__main__"):
            return []
        if _read_regular_module(copy := get_copies_directory(self._plugin_file) / top_level):
            return [copy]
        roots = _find_on_import_path(top_level)
        if top_level == self._own_package:
            return roots
        if any(_is_installation_directory(root.parent) for root in roots):
            return []
        sibling = self._plugin_file.parent / top_level
        return [sibling] if _read_regular_module(sibling) else [*roots, sibling]


def _read_regular_module(path: StoragePath) -> LocalModule | None:
    for file, is_package in (
        (path / "__init__.py", True),
        (path.parent / f"{path.name}.py", False),
    ):
        if file.is_file():
            return LocalModule(str(file), file.read_bytes(), is_package)
    return None


def _find_on_import_path(top_level: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(top_level)
    except ValueError:  # it is in sys.modules, with no __spec__
        return []
    if spec and spec.submodule_search_locations:
        return list(map(Path, spec.submodule_search_locations))
    return [Path(spec.origin).with_name(top_level)] if spec and spec.origin else []


@functools.cache
def _is_installation_directory(directory: Path) -> bool:
    """Detect site-packages, and its equivalents on PYTHONPATH, as of `pip install --target`."""
    return str(directory) in site.getsitepackages() or any(directory.glob("*.dist-info/RECORD"))


class LocalImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves `modules` under `namespace`, and adds to them what `read_module` returns."""

    def __init__(
        self,
        namespace: str,
        modules: Mapping[str, LocalModule],
        read_module: Callable[[str], LocalModule | None] | None = None,
    ) -> None:
        self.modules, self._namespace, self._read_module = dict(modules), namespace, read_module

    def execute_plugin(self, module: ModuleType, file: Path, source: bytes, package: str) -> None:
        """Run a plugin's `source` in `module`. Afterwards `modules` is complete and fixed."""
        root = sys.modules[self._namespace] = ModuleType(self._namespace)
        root.__path__ = []
        sys.meta_path.insert(0, self)
        module.__package__ = f"{self._namespace}.{package}".rstrip(".")
        self._execute_module(module, str(file), source)
        self._record_deferred_imports(str(file), source, package)
        self._read_module = None
        if not self.modules:
            sys.meta_path.remove(self)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        namespace, _, name = fullname.partition(".")
        if namespace != self._namespace or not (local_module := self._get_module(name)):
            return None
        spec = ModuleSpec(fullname, self, origin=local_module.file)
        if local_module.is_package:
            spec.submodule_search_locations = [str(Path(local_module.file).parent)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        local_module = self.modules[module.__name__.partition(".")[2]]
        self._execute_module(module, local_module.file, local_module.source)

    def _execute_module(self, module: ModuleType, file: str, source: bytes) -> None:
        module.__file__ = file
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import_module}
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))

    def _import_module(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """Replace `__import__`, redirecting absolute imports of local modules to the namespace."""
        top_level = name.partition(".")[0]
        if level or not self._get_module(top_level):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self._namespace}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[f"{self._namespace}.{top_level}"]

    def _get_module(self, name: str) -> LocalModule | None:
        if name not in self.modules and self._read_module and (module := self._read_module(name)):
            self.modules[name] = module
        return self.modules.get(name)

    def _record_deferred_imports(self, file: str, source: bytes, package: str) -> None:
        """Add the modules of import statements that have not run, such as those in functions."""
        pending, visited = [(file, source, package)], set[str]()
        while pending and self._read_module:
            for name in set(_list_imports(*pending.pop())) - visited:
                visited.add(name)
                if module := self._get_module(name):
                    parent = name if module.is_package else name.rpartition(".")[0]
                    pending.append((module.file, module.source, parent))


def _list_imports(file: str, source: bytes, package: str) -> Iterator[str]:
    """Yield the absolute name of each module that `source` may import, and of its parents."""
    for node in ast.walk(ast.parse(source, file)):
        if isinstance(node, ast.Import):
            paths = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package.split(".")[: 1 - node.level or None] if node.level and package else []
            base += node.module.split(".") if node.module else []
            paths = [[*base, alias.name] for alias in node.names]
        else:
            continue
        yield from (".".join(path[:end]) for path in paths for end in range(1, len(path) + 1))
