"""Parses config files and `--set` values, with bounded size and no surprising implicit types."""

import re
from typing import Any

import yaml

from mmtlab.utils.errors import InputError

MAX_DEPTH = 32
MAX_CHARACTERS = 1_000_000  # with every alias expanded

# YAML 1.1 reads these as octal or sexagesimal numbers, as booleans or as dates. They stay strings,
# which each setting converts to its own type: `epochs: 010` is 10, and `out: 010` a directory.
_AMBIGUOUS_SCALAR = re.compile(r"[-+]?0[\d_]+|.*:.*|\d{4}-\d\d?-\d\d?|yes|no|on|off", re.IGNORECASE)


class _LimitError(yaml.MarkedYAMLError):
    pass


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # character count and height

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and _AMBIGUOUS_SCALAR.fullmatch(value):
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Compose a node, and check the limits as if an alias were a copy of its anchor."""
        mark = self.peek_event().start_mark  # type: ignore[no-untyped-call]
        if self._depth == MAX_DEPTH:
            raise _create_depth_error(mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if node not in self._extents:
            self._extents[node] = self._measure_node(node)
        character_count, height = self._extents[node]
        if self._depth + height > MAX_DEPTH:
            raise _create_depth_error(mark)
        if character_count > MAX_CHARACTERS:
            problem = f"its aliases expand past the limit of {MAX_CHARACTERS:,} characters"
            raise _LimitError(problem=problem, problem_mark=mark)
        return node

    def _measure_node(self, node: Any) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value), 1
        if node.end_mark is None:  # an alias inside its own anchor nests without end
            return 1, MAX_DEPTH + 1
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [child for pair in node.value for child in pair] if is_mapping else node.value
        counts, heights = zip((1, 0), *(self._extents[child] for child in children), strict=True)
        return sum(counts), 1 + max(heights)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except ValueError, LookupError, AttributeError:  # PyYAML's scalar constructors raise these
            problem = f"{str(node.value)[:40]!r} is not a valid {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value).lower() in seen:  # YAML itself would let the last one win, silently
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value).lower())
        return super().construct_mapping(node, deep)


def _create_depth_error(mark: yaml.Mark) -> _LimitError:
    return _LimitError(problem=f"it nests past the limit of {MAX_DEPTH} levels", problem_mark=mark)


def parse_yaml(text: str, origin: str) -> Any:
    """Parse `text`, or raise an `InputError` that names `origin` and the line."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{origin} is past the limit of {MAX_CHARACTERS:,} characters.")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        kind = "" if isinstance(error, _LimitError) else "not valid YAML: "
        raise InputError(f"{origin}{line}: {kind}{error.problem}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{origin}: not valid YAML: {error}") from None
