"""A parallel corpus in memory."""

import html
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from mmtlab.storage import StoragePath, compute_digest
from mmtlab.text.normalise import check_language
from mmtlab.utils.errors import InputError

TRAIN, VALIDATION = "train", "val"


class _LetterTable(dict[int, int | None]):
    """A lazy `str.translate` table that deletes punctuation, spaces and invisible characters."""

    def __missing__(self, code: int) -> int | None:
        is_deleted = unicodedata.category(chr(code)).startswith(("P", "Z", "Cc", "Cf"))
        return self.setdefault(code, None if is_deleted else code)


# Moses makes a backtick a quotation mark. Turkish lowercases I to ı, and İ to i with no extra dot.
_LETTERS = _LetterTable(str.maketrans("ı", "i", "`\u0307"))


@dataclass(frozen=True)
class Pair:
    source: str
    target: str

    @classmethod
    def parse(cls, text: str) -> Self:
        codes = text.lower().split("-")
        if len(codes) != 2 or codes[0] == codes[1]:
            raise InputError(f"--pair {text!r} must name two different languages, as in en-de.")
        return cls(*map(check_language, codes))

    def __str__(self) -> str:
        return f"{self.source}-{self.target}"

    @property
    def reverse(self) -> Pair:
        return Pair(self.target, self.source)


def compute_comparison_key(text: str) -> str:
    """Return a key for `text` that ignores tokenisation, case and punctuation."""
    normalised = unicodedata.normalize("NFKC", html.unescape(text).replace("´", ""))
    return normalised.casefold().translate(_LETTERS) or text


class Caption(NamedTuple):
    """A row of a user's files, as it was written."""

    line: int
    source: str
    targets: tuple[str, ...]
    image: str | None  # None if the corpus names no images
    split: str | None
    synthetic: bool = False


@dataclass(frozen=True)
class Sentence:
    source: str
    target: str
    image: str
    row: int  # its index in the split's image list and precomputed features, or in its file
    extra_references: tuple[str, ...] = ()  # references after `target`
    synthetic: bool = False  # one side is a machine translation

    @property
    def is_genuine(self) -> bool:
        """Whether it can be held out. In a monolingual corpus, a source can be empty."""
        return bool(self.source) and not self.synthetic

    @property
    def targets(self) -> tuple[str, ...]:
        return (self.target, *self.extra_references)

    @property
    def pairs(self) -> set[tuple[str, str]]:
        """The comparison keys of the source with each reference."""
        return {
            (compute_comparison_key(self.source), compute_comparison_key(target))
            for target in self.targets
        }


@dataclass(frozen=True)
class Split:
    sentences: Sequence[Sentence]
    original_count: int  # the number of sentences in the files, before filtering

    def __len__(self) -> int:
        return len(self.sentences)

    @property
    def sources(self) -> list[str]:
        return [sentence.source for sentence in self.sentences]

    @property
    def targets(self) -> list[str]:
        return [sentence.target for sentence in self.sentences]

    def replace_sources(self, sources: Sequence[str]) -> Split:
        pairs = zip(self.sentences, sources, strict=True)
        return Split(
            [replace(sentence, source=source) for sentence, source in pairs], self.original_count
        )

    @property
    def digest(self) -> str:
        return compute_digest(self.sources, *self.references)

    @property
    def references(self) -> list[list[str]]:
        """The targets, then each set of extra references. A missing reference is empty."""
        max_extra_count = max(
            (len(sentence.extra_references) for sentence in self.sentences), default=0
        )
        extra_sets = (
            ["".join(s.extra_references[n : n + 1]) for s in self.sentences]
            for n in range(max_extra_count)
        )
        return [self.targets, *extra_sets]


@dataclass(frozen=True)
class Corpus:
    root: StoragePath
    pair: Pair
    splits: dict[str, Split]
    skipped: dict[str, str] = field(default_factory=dict)  # split: why it is not used
    generated: bool = False
    pretraining: Split | None = None  # text alone
    cased: bool = False
    has_custom_layout: bool = False  # not in Multi30k's layout
    is_official_multi30k: bool = False  # judged by its training split
    # For each random split, the fingerprints of its rows as they were written.
    random_split_rows: Mapping[str, Sequence[str]] = field(default_factory=dict)
    dropped_synthetic_count: int = 0  # synthetic rows dropped for leaking a held-out row
    # The training rows left out for repeating held-out data. None if such rows are kept.
    leaked_rows: Sequence[Sentence] | None = None
    image_digests: Mapping[str, str] = field(default_factory=dict)  # name: its whole file's digest
    unmasked: Corpus | None = None  # if the sources are masked

    @property
    def random_splits(self) -> tuple[str, ...]:
        """The names of the splits that were created randomly, since the corpus had none."""
        return tuple(self.random_split_rows)

    def select_sentences(self, kept: dict[str, list[Sentence]], skip_reason: str) -> Corpus:
        """Return a copy with only `kept`. An empty test split is skipped with `skip_reason`."""
        empty_splits = [name for name in self.splits if not kept[name]]
        for name in (TRAIN, VALIDATION):
            if name in empty_splits:
                raise InputError(f"The {name} split of {self.root} cannot be used: {skip_reason}.")
        splits = {
            name: Split(kept[name], split.original_count)
            for name, split in self.splits.items()
            if name not in empty_splits
        }
        skipped = self.skipped | dict.fromkeys(empty_splits, skip_reason)
        return replace(self, splits=splits, skipped=skipped)

    def filter_pretraining(self, predicate: Callable[[Sentence], bool]) -> Corpus:
        if self.pretraining is None:
            return self
        if not (kept := list(filter(predicate, self.pretraining.sentences))):
            raise InputError("All of the text for --pretrain is held out for validation or test.")
        return replace(self, pretraining=Split(kept, self.pretraining.original_count))
