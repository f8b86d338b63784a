"""Parses image names: file name variants, caption numbers and regions."""

import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

_REGION = re.compile("(.+)#xywh=" + ",".join(["(-?[0-9]{1,9})"] * 4))  # as in a media fragment


def strip_caption_number(entry: str) -> str:
    """Remove the `#NUMBER` that the lists of Flickr and MSCOCO append for each caption."""
    name, separator, caption = entry.rpartition("#")
    return name if separator and caption.isdigit() else entry


def format_region_name(image: str, box: Sequence[str]) -> str:
    """`box` is x, y, width and height."""
    return f"{image}#xywh={','.join(box)}"


def parse_region_name(name: str) -> tuple[str, tuple[int, ...]]:
    match = _REGION.fullmatch(name) if "#" in name else None
    return (match[1], tuple(map(int, match.groups()[1:]))) if match else (name, ())


def get_base_image_name(name: str) -> str:
    """Return `name` case-folded and without its region."""
    return parse_region_name(name)[0].casefold()


def fold_name(name: str) -> str:
    """Return `name` case-folded and in NFC, since macOS stores file names decomposed."""
    return unicodedata.normalize("NFC", name).casefold()


def group_images(names: Iterable[str], digests: Mapping[str, str]) -> dict[str, str]:
    """Map each non-empty name to a key that it shares with the other names of the same image.

    Those are its regions, its other spellings, and the names that have an equal value in `digests`.
    """
    files = {name: get_base_image_name(name) for name in names if name}
    canonical_names = canonicalise_image_names(files.values())
    groups = {name: canonical_names.get(file, file) for name, file in files.items()}
    parents, first_groups = dict[str, str](), dict[str, str]()

    def find_root(group: str) -> str:
        while group in parents:
            parents[group] = parents.get(parents[group], parents[group])
            group = parents[group]
        return group

    for name in groups.keys() & digests.keys():
        other = first_groups.setdefault(digests[name], groups[name])
        root, child = sorted(map(find_root, (other, groups[name])))
        if root != child:  # the smaller key is the root, so the order of names has no effect
            parents[child] = root
    return {name: find_root(group) for name, group in groups.items()} if parents else groups


def canonicalise_image_names(names: Iterable[str]) -> dict[str, str]:
    """Map aliases of one file, such as `017` and `beach\\017.jpg`, to the first sorted one."""
    paths = {name: posixpath.normpath(fold_name(name).replace("\\", "/")) for name in names if name}
    known_paths = set(paths.values())
    if (
        len(known_paths) == len(paths)
        and len({(x.count("/"), x.count(".")) for x in known_paths}) == 1
    ):
        return {}  # as in most corpora, no name can be an alias of another

    def find_shortest_alias(path: str) -> str:
        parts = path.rsplit("/", 20)  # bounded, since the cost is quadratic
        suffixes = ("/".join(parts[start:]) for start in reversed(range(len(parts))))
        return next(
            x for end in suffixes for x in (posixpath.splitext(end)[0], end) if x in known_paths
        )

    first_names: dict[str, str] = {}
    return {
        name: first_names.setdefault(find_shortest_alias(paths[name]), name)
        for name in sorted(paths)
    }
