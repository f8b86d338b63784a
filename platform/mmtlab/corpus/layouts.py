"""Finds the tables and the line-aligned files that make up a user's own corpus."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile

from mmtlab.corpus.columns import Columns, read_captions
from mmtlab.corpus.image_names import strip_caption_number
from mmtlab.corpus.parallel import TRAIN, VALIDATION, Caption, Pair
from mmtlab.corpus.splitting import parse_split_name
from mmtlab.corpus.tables import SUFFIXES, get_file_suffix
from mmtlab.corpus.workbooks import WORKBOOK_SUFFIXES
from mmtlab.storage import StoragePath, is_absent
from mmtlab.text.lines import align_lines, read_aligned_lines
from mmtlab.utils.errors import InputError

_IMAGE_LISTS = ("images", "image", "img", "image_list")
_UNSUPPORTED_WORKBOOKS = ("xls", "xlsb", "ods", "numbers")
# Read from a directory only if it has no other corpus: they are often metadata, or a CSV's origin.
_SECONDARY_SUFFIXES = ("json", *WORKBOOK_SUFFIXES)
_TABLE_SUFFIXES = (*SUFFIXES, *_SECONDARY_SUFFIXES)
_LAYOUT_HINT = (
    "Give --data a table, a directory of train, val and test tables, line-aligned files such as "
    "train.{0}, train.{1} and train.images, or a checkout from `mmtlab data fetch multi30k`."
)

CorpusFile = tuple[
    StoragePath, str | None, Iterator[Caption]
]  # a file, the split in its name, its captions


def find_corpus_files(
    root: StoragePath, pair: Pair, columns: Columns, monolingual: bool
) -> list[CorpusFile]:
    """Find the corpus at `root`, which is a table, a directory or a file name prefix.

    If `monolingual`, the source column or file can be missing.
    """
    if not is_absent(root) and root.is_file():
        if get_file_suffix(root) in _UNSUPPORTED_WORKBOOKS:
            raise InputError(f"{root} is an unsupported workbook. Save it as .xlsx or CSV (UTF-8).")
        if _parse_stem_and_role(root, pair)[1] and get_file_suffix(root) in (
            pair.source,
            pair.target,
        ):
            raise InputError(f"{root} has one language. Give --data its directory.")
        return [(root, None, read_captions(root, pair, columns, monolingual))]
    directory, prefix = (root, "") if root.is_dir() else (root.parent, root.name)
    boundary = r"(?![^\W_])" * prefix[-1:].isalnum()  # data1 does not mean data10.csv
    files = [f for f in directory.glob("[!.~]*") if re.match(re.escape(prefix) + boundary, f.name)]
    tables, secondary, aligned = {}, {}, defaultdict[str, dict[str, StoragePath]](dict)
    for file in sorted((file for file in files if file.is_file()), key=str):
        stem, role = _parse_stem_and_role(file, pair)
        if role and aligned[stem].setdefault(role, file) != file:
            raise InputError(f"{aligned[stem][role]} and {file} have one role. Keep one of them.")
        if not role and (
            get_file_suffix(file) in SUFFIXES
            or (get_file_suffix(file) == "txt" and _find_split_names(stem))
        ):
            tables[file] = stem
        elif not role and get_file_suffix(file) in _SECONDARY_SUFFIXES:
            secondary[file] = stem
    texts = _attach_image_lists(aligned)
    if not (tables or texts):
        tables = {
            file: stem for file, stem in secondary.items() if _find_split_names(stem)
        } or secondary
    corpus_files = [
        (stem, *_open_aligned_files(roles, pair, monolingual)) for stem, roles in texts.items()
    ]
    corpus_files += [
        (stem, file, read_captions(file, pair, columns, monolingual))
        for file, stem in tables.items()
    ]
    if not corpus_files:
        cause = "has no corpus" if root.exists() else "does not exist"
        raise InputError(f"{root} {cause}. {_LAYOUT_HINT.format(pair.source, pair.target)}")
    if (splits := _infer_splits([stem for stem, _, _ in corpus_files])) is None:
        file_names = ", ".join(file.name for _, file, _ in corpus_files[:6])
        raise InputError(
            f"{root} has several corpora, or files whose split is unclear: {file_names}. "
            "Rename them, or give --data one table, or the intended files' common name prefix."
        )
    return [
        (file, split, rows) for (_, file, rows), split in zip(corpus_files, splits, strict=True)
    ]


def _attach_image_lists(
    aligned: dict[str, dict[str, StoragePath]],
) -> dict[str, dict[str, StoragePath]]:
    """Attach each image list to the texts whose stem it prefixes: images.txt to captions.en."""
    texts = {stem: roles for stem, roles in aligned.items() if roles.keys() - {"images"}}
    for stem in aligned.keys() - texts.keys() if texts else ():
        candidates = [x for name, x in texts.items() if name.startswith(stem) and "images" not in x]
        if len(candidates) != 1:
            raise InputError(f"It is unclear which text {aligned[stem]['images']} goes with.")
        candidates[0].update(aligned[stem])
    return texts


def _infer_splits(stems: Sequence[str]) -> list[str | None] | None:
    """Return each stem's split, ignoring the stems' common prefix, or None if it is ambiguous."""
    words = [re.split(r"[^a-z0-9]+", stem) for stem in stems]
    if len(stems) == 1:  # it is split randomly, unless its name is a held-out split's
        split_names = _find_split_names(stems[0])
        return [None if TRAIN in split_names else next(iter(split_names), None)]
    prefix_length = len(list(takewhile(lambda same: len({*same}) == 1, zip(*words, strict=False))))
    splits, shards = list[str | None](), dict[str, str]()
    for stem, stem_words in zip(stems, words, strict=True):
        split_names = _find_split_names("_".join(stem_words[prefix_length:])) or _find_split_names(
            stem
        )
        if not split_names or (len({*split_names}) > 1 and {*split_names} & {TRAIN, VALIDATION}):
            return None
        # Only numbered parts share a split.
        if (
            shards.setdefault(split_names[0], re.sub(r"\d+", "0", stem))
            != re.sub(r"\d+", "0", stem)
            or stems.count(stem) > 1
        ):
            return None
        splits.append(split_names[0])
    return splits


def _parse_stem_and_role(file: StoragePath, pair: Pair) -> tuple[str, str | None]:
    """A role is `images`, a language, or a language and a number for further references."""
    name = file.name.lower().removesuffix(".gz").removesuffix(".txt")
    roles = f"{'|'.join(_IMAGE_LISTS)}|{pair.source}|{pair.target}(?:[._]?[0-9]+)?"
    name = re.sub(f"[._-]{pair}(?![a-z])", "", name)
    match = re.fullmatch(f"(?:(.*?)[._-])??({roles})", name)
    if match:
        stem, role = match[1] or "", match[2]
    elif get_file_suffix(file) in _TABLE_SUFFIXES:
        return name.rpartition(".")[0], None
    elif (match := re.fullmatch(f"({roles})[._-](([a-z]+).*)", name)) and parse_split_name(
        match[3]
    ):
        stem, role = match[2], match[1]  # the role precedes the split, as in images-train.txt
    else:
        return name, None
    return stem, "images" if role in _IMAGE_LISTS else role


def _find_split_names(stem: str) -> list[str]:
    """List the splits in `stem`. A test split includes the rest, as in corpus-test_2020."""
    words = re.split(r"[^a-z0-9]+", stem)
    split_names = ((start, parse_split_name(word)) for start, word in enumerate(words))
    return [x if x in (TRAIN, VALIDATION) else "_".join(words[n:]) for n, x in split_names if x]


def _open_aligned_files(
    roles: dict[str, StoragePath], pair: Pair, monolingual: bool
) -> tuple[StoragePath, Iterator[Caption]]:
    source = roles.get(pair.source)
    targets = [file for role, file in sorted(roles.items()) if role not in (pair.source, "images")]
    if not (targets and (source or monolingual)):
        raise InputError(
            f"{next(iter(roles.values()))} has no {pair.target if source else pair.source} file "
            "beside it. Check --pair."
        )
    return source or targets[0], _read_aligned_captions(source, targets, roles.get("images"))


def _read_aligned_captions(
    source: StoragePath | None, targets: Sequence[StoragePath], images: StoragePath | None
) -> Iterator[Caption]:
    paths = [source or targets[0], *targets, *filter(None, [images])]
    files = read_aligned_lines(paths, blank_ends=True)
    # Only further references may end in blanks. In the others, that can hide a lost line.
    required_indices = [0, 1, -1] if images else [0, 1]
    align_lines(
        [files[n] for n in required_indices], [paths[n] for n in required_indices], blank_ends=False
    )
    for line, row in enumerate(zip(*files, strict=True), 1):
        if any(row):
            references = tuple(filter(None, row[1 : 1 + len(targets)]))
            image = strip_caption_number(row[-1]) if images else None
            yield Caption(line, row[0] if source else "", references, image, None)
