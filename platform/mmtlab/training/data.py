"""Prepared data. Files are content-addressed, and are rewritten only if damaged."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path

import numpy as np

from mmtlab.corpus.parallel import Split
from mmtlab.decoding.translate import FeatureRows, PermutedFeatures, TokenIds
from mmtlab.models.base_model import load_base_tokenizer
from mmtlab.models.spec import BaseModelSpec
from mmtlab.storage import StoragePath, compute_digest, get_local_file, write_atomically
from mmtlab.storage.checksums import matches_checksum, record_checksum, write_with_checksum
from mmtlab.storage.code_keys import compute_code_key
from mmtlab.storage.records import encode_lines
from mmtlab.text.subwords import SentencePieceTokenizer, SubwordSettings
from mmtlab.text.tokenizer import Tokenizer
from mmtlab.training.batches import Examples
from mmtlab.utils.settings import validated_dataclass

FeatureChunks = Iterable[tuple[Sequence[int], FeatureRows]]  # row indices, and those rows' features


@validated_dataclass
class SplitFiles:
    text: str
    features: str | None
    order: str | None = None  # a permutation of the feature rows, for wrong images
    masked: str | None = None  # the text with masked sources
    negatives: str | None = None  # the text with negative sources


class PreparedData:
    def __init__(self, directory: StoragePath) -> None:
        self.directory = directory

    def add_text(self, split: Split) -> str:
        name = f"text-{split.digest}"
        _store_lines(self.directory / name / "source.txt", split.sources)
        for number, lines in enumerate(split.references[1:], 2):
            _store_lines(self.directory / name / f"target-{number:03}.txt", lines)
        _store_lines(self.get_references_file(name), split.targets)
        return name

    def add_subwords(
        self, train_split: Split, settings: SubwordSettings, cased: bool = False
    ) -> str:
        key = compute_digest(train_split.digest, settings, cased, compute_code_key("subwords"))
        name = f"subwords-{key}.model"
        if not matches_checksum(self.directory / name):
            tokenizer = SentencePieceTokenizer.from_corpus(
                train_split.sources, train_split.targets, settings, cased
            )
            write_with_checksum(self.directory / name, tokenizer.model)
        return name

    def add_base_model(self, base_model: BaseModelSpec) -> str:
        """Store a reference to `base_model`, whose tokenizer replaces trained subwords."""
        name = f"subwords-{compute_digest(base_model)}.json"
        _store_lines(self.directory / name, [json.dumps(asdict(base_model))])
        return name

    def add_features(
        self, key: str, row_count: int, chunks: FeatureChunks, shape_template: str | None = None
    ) -> str:
        """Store a feature row per sentence, and return the file's name.

        `chunks` is consumed only if `key` is new. A row that it omits is filled with NaN. If it
        may be empty, `shape_template` must name features of the same shape.
        """
        name = f"features-{key}.npy"
        if not matches_checksum(self.directory / name):
            remaining_chunks = iter(chunks)
            first_chunks = list(islice(remaining_chunks, 1))
            shape = (
                first_chunks[0][1].shape[1:]
                if first_chunks
                else self.get_feature_shape(shape_template)
            )
            with write_atomically(self.directory / name) as temporary_file:
                _write_rows(
                    temporary_file, (row_count, *shape), chain(first_chunks, remaining_chunks)
                )
            record_checksum(self.directory / name, size_only=True)
        return name

    def add_order(self, rows: Sequence[int]) -> str:
        name = f"order-{compute_digest(rows)}.txt"
        _store_lines(self.directory / name, map(str, rows))
        return name

    def load_tokenizer(self, name: str) -> Tokenizer:
        if name.endswith(".json"):
            fields = json.loads((self.directory / name).read_bytes())
            return load_base_tokenizer(BaseModelSpec(**fields))
        return SentencePieceTokenizer.from_file(self.directory / name)

    def get_references_file(self, text_name: str) -> StoragePath:
        return self.directory / text_name / "target.txt"

    def read_sources(self, text_name: str) -> list[str]:
        return self._read_lines(self.directory / text_name / "source.txt")

    def read_references(self, text_name: str) -> list[str]:
        return self._read_lines(self.get_references_file(text_name))

    def list_extra_reference_files(self, text_name: str) -> list[StoragePath]:
        return sorted((self.directory / text_name).glob("target-*.txt"), key=str)

    def read_reference_sets(self, text_name: str) -> list[list[str]]:
        return [
            self.read_references(text_name),
            *map(self._read_lines, self.list_extra_reference_files(text_name)),
        ]

    def load_features(self, files: SplitFiles) -> FeatureRows | PermutedFeatures | None:
        if files.features is None:
            return None
        if files.order is None:
            return self._memory_map_features(files.features)
        order = np.array(self._read_lines(self.directory / files.order), np.int64)
        return PermutedFeatures(self._memory_map_features(files.features), order)

    def get_feature_shape(self, name: str | None) -> tuple[int, ...]:
        return self._memory_map_features(name).shape[1:] if name else ()

    def load_examples(self, files: SplitFiles, tokenizer: Tokenizer) -> Examples:
        def encode_sources(text_name: str | None) -> TokenIds:
            return tokenizer.encode(self.read_sources(text_name)) if text_name else ()

        return Examples(
            encode_sources(files.text),
            tokenizer.encode_targets(self.read_references(files.text)),
            self.load_features(files),
            tokenizer.special_tokens,
            masked_sources=encode_sources(files.masked),
            negative_sources=encode_sources(files.negatives),
        )

    def _memory_map_features(self, name: str) -> FeatureRows:
        """Map the file, so that the workers of a host share one copy in memory."""
        return np.asarray(np.load(get_local_file(self.directory / name), mmap_mode="r"))

    @staticmethod
    def _read_lines(file: StoragePath) -> list[str]:
        return file.read_text(encoding="utf-8").splitlines()


def _store_lines(file: StoragePath, lines: Iterable[str]) -> None:
    if not matches_checksum(file):
        write_with_checksum(file, encode_lines(lines))


def _write_rows(file: Path, shape: tuple[int, ...], chunks: FeatureChunks) -> None:
    """Write with `write` calls: through a memory map, a full disk would raise SIGBUS."""
    data_offset = np.lib.format.open_memmap(file, "w+", np.float16, shape).offset
    blank_row, missing_rows = np.full(shape[1:], np.nan, np.float16), set(range(shape[0]))
    with file.open("r+b") as handle:

        def write_row(row_index: int, row: FeatureRows) -> None:
            handle.seek(data_offset + row_index * blank_row.nbytes)
            handle.write(np.ascontiguousarray(row, np.float16).data)

        for row_indices, chunk in chunks:
            missing_rows.difference_update(row_indices)
            for row_index, row in zip(row_indices, chunk, strict=True):
                write_row(row_index, row)
        for row_index in sorted(missing_rows):
            write_row(row_index, blank_row)
