"""Matches the image names of a corpus with the files under --images."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import PurePosixPath
from typing import NamedTuple

from PIL import Image

from mmtlab.corpus.image_names import fold_name
from mmtlab.storage import StoragePath, list_files
from mmtlab.storage.paths import FileEntry
from mmtlab.utils.errors import InputError
from mmtlab.vision.archives import ensure_unpacked, is_archive


class Match(NamedTuple):
    entries: list[FileEntry]  # the files that share the longest path suffix with the name
    directories: tuple[str, ...]  # those in the name, case-folded, innermost first
    depth: int  # how many of them the files' paths have too

    @property
    def is_partial(self) -> bool:
        return self.depth < len(self.directories)


class ImageIndex:
    def __init__(self, roots: Sequence[StoragePath]) -> None:
        self._by_name = defaultdict[str, list[FileEntry]](list)
        self._by_stem = defaultdict[str, list[FileEntry]](list)  # for names without an extension
        for root in roots:
            if not (root.is_dir() or is_archive(root)):
                raise InputError(
                    f"{root} is not a directory, or a zip or tar archive. Check --images."
                )
            for entry in list_files(
                root if root.is_dir() else ensure_unpacked(root), follow_links=True
            ):
                self._by_name[fold_name(entry.path.name)].append(entry)
        extensions = Image.registered_extensions()
        for name, entries in self._by_name.items():
            stem, _, extension = name.rpartition(".")
            self._by_stem[stem] += entries if f".{extension}" in extensions else ()

    def match_names(self, names: Iterable[str]) -> dict[str, Match]:
        """Match each name by its longest path suffix. A name with no match is absent.

        A partial match is rejected if it could be another image with the same file name: if
        `val/1.jpg` is missing, `train/1.jpg` must not replace it.
        """
        matches = {name: match for name in names if (match := self._match_name(name))}
        if not any(match.is_partial for match in matches.values()):
            return matches
        by_file = defaultdict[StoragePath, list[Match]](list)
        for match in matches.values():
            for entry in match.entries:
                by_file[entry.path].append(match)

        def is_ambiguous(match: Match, path: StoragePath) -> bool:
            unmatched = match.directories[match.depth]
            if unmatched in self._directories and unmatched not in _list_directories(path):
                return True
            return any(
                other.depth >= match.depth
                and _count_common(other.directories, match.directories)
                < min(len(other.directories), len(match.directories))
                for other in by_file[path]
            )

        return {
            name: match
            for name, match in matches.items()
            if not (match.is_partial and any(is_ambiguous(match, x.path) for x in match.entries))
        }

    def _match_name(self, name: str) -> Match | None:
        path = PurePosixPath(name.replace("\\", "/"))
        entries = self._by_name.get(fold_name(path.name)) or self._by_stem.get(fold_name(path.name))
        if not entries:
            return None
        depth = 0
        if directories := _list_directories(path):
            depths = [_count_common(directories, _list_directories(x.path)) for x in entries]
            depth = max(depths)
            entries = [entry for entry, x in zip(entries, depths, strict=True) if x == depth]
        same_case = [entry for entry in entries if entry.path.name == path.name]
        return Match(same_case or entries, directories, depth)

    @cached_property
    def _directories(self) -> set[str]:
        """The names of the directories that directly contain a file."""
        entries = (entry for group in self._by_name.values() for entry in group)
        return set(map(fold_name, {entry.path.parts[-2] for entry in entries}))


def _list_directories(path: StoragePath | PurePosixPath) -> tuple[str, ...]:
    return tuple(map(fold_name, path.parts[-2::-1]))


def _count_common(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the length of the common prefix."""
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
