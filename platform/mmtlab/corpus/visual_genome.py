"""The layout of Hindi Visual Genome (Parida et al., 2019) and its sister corpora.

It has no header: an image's id, a region's x, y, width and height, English, and a translation.
"""

import re
from collections.abc import Iterator

from mmtlab.corpus.image_names import format_region_name
from mmtlab.corpus.parallel import Caption, Pair
from mmtlab.storage import StoragePath
from mmtlab.utils.errors import InputError

_ROW = re.compile(r" *(\d+)" + r"\t(-?\d+)" * 4 + r"\t([^\t]*)\t([^\t]*)\s*")


def is_visual_genome(text: str) -> bool:
    """Whether the first tabular line of `text` is a Visual Genome row, and not a header."""
    for line in text[:20_000].split("\n"):
        if len(line.strip().split("\t")) > 1:
            return bool(_ROW.fullmatch(line))
    return False


def read_visual_genome(path: StoragePath, text: str, pair: Pair) -> Iterator[Caption]:
    if "en" not in (pair.source, pair.target):
        raise InputError(f"{path} is in Visual Genome's layout, so --pair must include en.")
    lines, has_rows = text.split("\n"), False
    max_malformed_rows = 1 + len(lines) // 1000  # the release has a few rows with merged cells
    for line_number, line in enumerate(lines, 1):
        if row := _ROW.fullmatch(line):
            image, *box, english, translation = row.groups()
            source, target = (
                (english, translation) if pair.source == "en" else (translation, english)
            )
            has_rows = True
            yield Caption(line_number, source, (target,), format_region_name(image, box), None)
        elif has_rows and line.strip():
            if (max_malformed_rows := max_malformed_rows - 1) < 0:
                raise InputError(
                    f"{path}, line {line_number}: not an image's id, four numbers and two captions."
                )
            yield Caption(line_number, "", (), "", None)
