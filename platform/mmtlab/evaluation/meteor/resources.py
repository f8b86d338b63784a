"""Meteor's word lists and tables, from its release or a directory of `LANGUAGE.words` files."""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection
from importlib.resources.abc import Traversable
from pathlib import Path

from mmtlab.storage import get_host_cache
from mmtlab.text.compression import decompress_gzip
from mmtlab.text.languages import canonicalise_language
from mmtlab.utils.errors import InputError

_JAR = "meteor-1.5.jar"
_RELEASE_LANGUAGES = ("en", "de", "fr", "cs")


class MeteorResources:
    def __init__(self, directory: Path) -> None:
        if not directory.is_dir():
            raise InputError(
                f"{directory} is not a directory. Give --meteor-resources the one with {_JAR}."
            )
        self._directory = directory

    def get_fingerprint(self, code: str) -> list[tuple[str, int, int]]:
        """List the name, size and mtime of each file that can affect language `code`'s scores."""
        files = [*self._directory.iterdir(), *filter(None, [self.find_paraphrase_table(code)])]
        return sorted(
            (file.name, file.stat().st_size, file.stat().st_mtime_ns)
            for file in files
            if file.is_file()
        )

    def read_function_words(self, language: str) -> set[str]:
        if not (words := set(self._read_text("function", f"{language}.words").lower().split())):
            raise InputError(
                f"{self._directory} has neither {language}.words, nor a {_JAR} with that list. "
                "Without --meteor-resources, function words are derived from the text."
            )
        return words

    def read_synsets(self, language: str) -> dict[str, list[str]]:
        return self._read_lists("synonym", f"{language}.synsets")

    def read_irregular_bases(self, language: str) -> dict[str, list[str]]:
        bases = defaultdict(list)
        for base, forms in self._read_lists("synonym", f"{language}.exceptions").items():
            for form in forms:
                bases[form].append(base)
        return bases

    def find_paraphrase_table(self, code: str) -> Path | None:
        code = canonicalise_language(code)
        name = f"paraphrase-{'cz' if code == 'cs' else code}.gz"
        return next(
            filter(Path.is_file, (self._directory / "data" / name, self._directory / name)), None
        )

    def _read_lists(self, jar_directory: str, name: str) -> dict[str, list[str]]:
        """Read a file in which each word's line is followed by a line with its list."""
        lines = self._read_text(jar_directory, name).splitlines()
        return dict(zip(lines[::2], map(str.split, lines[1::2]), strict=False))

    def _read_text(self, jar_directory: str, name: str) -> str:
        candidates: list[Traversable] = [self._directory / name]
        try:
            if (jar := self._directory / _JAR).is_file():
                candidates.append(zipfile.Path(jar, f"{jar_directory}/{name}"))
            return next(
                (file.read_text(encoding="utf-8-sig") for file in candidates if file.is_file()), ""
            )
        except (OSError, UnicodeDecodeError, zipfile.BadZipFile) as error:
            raise InputError(f"Cannot read {name} from {self._directory}: {error}.") from None


def get_download_directory() -> Path:
    return get_host_cache() / "meteor"


def find_resources(directory: Path | None, code: str) -> MeteorResources | None:
    """Open `directory`, or else the downloaded release if it covers language `code`."""
    code = canonicalise_language(code)
    if not (directory or (code in _RELEASE_LANGUAGES and get_download_directory().is_dir())):
        return None
    resources = MeteorResources(directory or get_download_directory())
    resources.read_function_words(get_word_list_name(code))  # fails early, before training
    return resources


def get_word_list_name(code: str) -> str:
    """Return the name of language `code`'s function word list.

    The release ships a list per language but reads the English one for all of them, and published
    scores depend on that.
    """
    return "english" if code in _RELEASE_LANGUAGES else code


def read_paraphrases(table: Path, phrases: Collection[str]) -> dict[str, list[str]]:
    """Read the entries between `phrases`. Each has three lines: a probability and two phrases."""
    import pyarrow as pa
    from pyarrow import compute, csv

    try:
        [lines] = csv.read_csv(
            pa.BufferReader(decompress_gzip(table)),
            csv.ReadOptions(column_names=["line"]),
            csv.ParseOptions(delimiter="\t", quote_char=False, ignore_empty_lines=False),
            csv.ConvertOptions(column_types={"line": pa.string()}),
        ).columns
        is_used = (
            compute.is_in(lines, pa.array(list(phrases), pa.string())).to_numpy().reshape(-1, 3)
        )
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise InputError(f"{table} is not one of Meteor's paraphrase tables: {error}") from None
    [entries] = (is_used[:, 1] & is_used[:, 2]).nonzero()
    paraphrases = defaultdict(list)
    sides = (lines.take(3 * entries + side).to_pylist() for side in (1, 2))
    for phrase, paraphrase in zip(*sides, strict=True):
        paraphrases[phrase].append(paraphrase)
    return paraphrases
