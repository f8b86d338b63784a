"""Reads captions from a table, finding the columns by name."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from mmtlab.corpus.cells import check_reference_columns, check_token_lists
from mmtlab.corpus.image_names import format_region_name, strip_caption_number
from mmtlab.corpus.parallel import TRAIN, Caption, Pair
from mmtlab.corpus.splitting import parse_split_name
from mmtlab.corpus.tables import find_column_index, get_file_suffix, read_table
from mmtlab.corpus.visual_genome import is_visual_genome, read_visual_genome
from mmtlab.corpus.workbooks import WORKBOOK_SUFFIXES
from mmtlab.storage import StoragePath
from mmtlab.text.lines import read_text
from mmtlab.utils.errors import InputError
from mmtlab.utils.settings import validated_dataclass

_IMAGE_COLUMNS = (
    "image",
    "images",
    "image_id",
    "image id",
    "image_name",
    "filename",
    "file_name",
    "img",
    "photo",
)
_SPLIT_COLUMN_ALIASES, _BOX_COLUMNS = ("set", "subset", "partition"), ("x", "y", "width", "height")
SYNTHETIC_COLUMN = "synthetic"
_BOOLEAN_VALUES = dict.fromkeys(("yes", "true", "1", "1.0"), True) | dict.fromkeys(
    ("no", "false", "0", "0.0", ""), False
)


@validated_dataclass
class Columns:
    """Overrides of the default column names."""

    source: str | None = None
    target: str | None = None
    image: str | None = None
    split: str | None = None


def read_captions(
    path: StoragePath, pair: Pair, overrides: Columns, monolingual: bool
) -> Iterator[Caption]:
    is_binary = get_file_suffix(path) in ("parquet", *WORKBOOK_SUFFIXES)
    if not is_binary and is_visual_genome(text := read_text(path)):
        return read_visual_genome(path, text, pair)
    return _read_named_columns(path, pair, overrides, monolingual)


def _read_named_columns(
    path: StoragePath, pair: Pair, overrides: Columns, monolingual: bool
) -> Iterator[Caption]:
    default_names = {
        "source": (pair.source, "source"),
        "target": (pair.target, "target"),
        "image": _IMAGE_COLUMNS,
        "split": ("split",),
    }
    names = {
        role: (override.strip().lower(),)
        if (override := getattr(overrides, role))
        else default_names[role]
        for role in default_names
    }
    required_roles = ("target",) if monolingual and not overrides.source else ("source", "target")
    expected_columns = " and ".join(" or ".join(names[role]) for role in required_roles)

    def find_numbered_columns(header: list[str], role: str) -> list[int]:
        pattern = f"({'|'.join(map(re.escape, names[role]))})[ _.-]?[0-9]+"
        return [index for index, name in enumerate(header) if re.fullmatch(pattern, name)]

    def is_header(header: list[str]) -> bool:
        return all(
            {*header} & {*names[role]} or find_numbered_columns(header, role)
            for role in required_roles
        )

    hint = "check --pair, or name them with --set columns.source=NAME columns.target=NAME"
    monolingual_hint = (
        "their language comes second in the pair" if monolingual else "see `mmtlab synthesise`"
    )
    header, rows, _ = table = read_table(
        path,
        is_header,
        f"{expected_columns} ({hint}; for captions in one language, {monolingual_hint})",
    )
    for role, (first, *_) in names.items():
        if first in header:  # prefer the language code: `source` may hold a row's origin
            names[role] = (first,)
    role_indices = {role: find_column_index(path, header, names[role]) for role in default_names}
    for role in ("image", "split"):
        if getattr(overrides, role) and role_indices[role] is None:
            raise InputError(f"{path} has no column {names[role][0]}. It has: {', '.join(header)}.")
    sources, targets = (
        [
            index
            for index in (role_indices[role], *find_numbered_columns(header, role))
            if index is not None
        ]
        for role in ("source", "target")
    )
    check_token_lists(path, table, sources, targets)
    if len(sources) > 1 or {*sources} & {*targets}:
        raise InputError(
            f"{path} needs one column of sources, apart from the targets. Give each caption a row "
            "of its own, or name one with --set columns.source=NAME."
        )
    source, image, split = next(iter(sources), None), role_indices["image"], role_indices["split"]
    synthetic_index = find_column_index(path, header, [SYNTHETIC_COLUMN])
    for index in (*sources, *targets):
        cells = [row[index] for row in islice(rows.values(), 1000) if row[index]]
        if len(cells) > 10 and all(map(str.isdigit, cells)):
            raise InputError(f"The column {header[index]} of {path} holds numbers: {hint}.")
    check_reference_columns(path, table, targets)
    if split is None:
        split = _infer_split_column(path, header, rows.values())
    box = list(map(header.index, _BOX_COLUMNS)) if {*_BOX_COLUMNS} <= {*header} else []
    for line, row in rows.items():
        name = None if image is None else strip_caption_number(row[image])
        if name and box and all(row[index] for index in box):
            name = format_region_name(name, [row[index].removesuffix(".0") for index in box])
        references = tuple(filter(None, map(row.__getitem__, targets)))
        if (
            synthetic := synthetic_index is not None
            and _BOOLEAN_VALUES.get(row[synthetic_index].lower())
        ) is None:
            raise InputError(f"{path}, line {line}: {SYNTHETIC_COLUMN} must be yes or no.")
        text, split_name = (
            "" if source is None else row[source],
            None if split is None else row[split],
        )
        yield Caption(line, text, references, name, split_name, synthetic)


def _infer_split_column(
    path: StoragePath, header: Sequence[str], rows: Collection[Sequence[str]]
) -> int | None:
    """Find a split column with another name. Ignoring it would train on the user's test rows."""
    sample = list(islice(rows, 0, None, 1 + len(rows) // 1000))
    candidates = [
        index
        for index in range(len(header))
        if 2 * sum(bool(parse_split_name(row[index])) for row in sample) > len(sample)
    ]
    for index in reversed(candidates):
        if header[index] in _SPLIT_COLUMN_ALIASES:
            return index
    for index in candidates:
        if {TRAIN} < set(map(parse_split_name, {row[index] for row in rows})):
            raise InputError(
                f"The column {header[index] or index + 1} of {path} seems to give the splits. "
                "Call it split, or remove it to get a random split."
            )
    return None
