"""Reads the test sets of an evaluation from the files that `ProbeFiles` names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from mmtlab.api.arguments import parse_optional_path, parse_paths
from mmtlab.api.probe_files import (
    ProbeFiles,
    SystemProfile,
    create_probe_data,
    read_held_out_text,
)
from mmtlab.corpus.parallel import TRAIN, VALIDATION, Pair
from mmtlab.corpus.stored_split import SPLIT_RECORD, StoredSplit
from mmtlab.storage import compute_file_digest
from mmtlab.studies.harness.ambiguity_sets import (
    read_contrastive_evaluation_set,
    read_lexical_evaluation_set,
)
from mmtlab.studies.harness.test_sets import EvaluationSet, LineIndices, RequestText
from mmtlab.systems.resolution import NamedSystem
from mmtlab.text.normalise import normalise_lines
from mmtlab.utils.errors import InputError


@dataclass(frozen=True)
class TestSetReader:
    files: ProbeFiles
    pair: Pair
    systems: Sequence[NamedSystem]
    cased: bool  # the scoring protocol
    needs_raw_text: bool
    needs_images: bool  # whether a missing image is an error

    def read_test_sets(self, splits: Sequence[str]) -> list[EvaluationSet]:
        files, test_sets = self.files, []
        if files.data or files.input or not (files.contrastive or files.lexical):
            stored_splits = self._read_stored_splits()
            for split in dict.fromkeys(splits) or [files.split]:
                test_sets.append(
                    self._read_parallel_set(replace(files, split=split), stored_splits)
                )
        elif splits or files.split or files.references or files.image_list or files.features:
            raise InputError("--split, --ref, --image-list and --features need --data or --input.")
        image_options = files.locations, self.needs_images
        if directory := parse_optional_path(files.contrastive):
            test_sets.append(
                read_contrastive_evaluation_set(directory, self.pair, self.cased, *image_options)
            )
        if file := parse_optional_path(files.lexical):
            test_sets.append(read_lexical_evaluation_set(file, self.pair, *image_options))
        names = [test_set.name for test_set in test_sets]
        return [
            replace(x, name=f"{x.name}-{x.kind}") if x.name in names[:index] else x
            for index, x in enumerate(test_sets)
        ]

    def _create_profile(self, cased: bool, splits: Sequence[StoredSplit] = ()) -> SystemProfile:
        normaliser = partial(normalise_lines, cased=cased)
        return SystemProfile(self.pair, cased, normaliser, self.needs_images, splits)

    def _read_stored_splits(self) -> list[StoredSplit]:
        """The bundles of one study have copies of one record, which is read once."""
        directories = {
            compute_file_digest(directory / SPLIT_RECORD): directory
            for system in self.systems
            for directory in (system.stored_model.directories if system.stored_model else ())
            if (directory / SPLIT_RECORD).is_file()
        }
        return list(filter(None, map(StoredSplit.read_record, directories.values())))

    def _read_parallel_set(
        self, files: ProbeFiles, stored_splits: Sequence[StoredSplit]
    ) -> EvaluationSet:
        profile = self._create_profile(self.cased, stored_splits)
        text, inputs = read_held_out_text(files, profile)
        data = create_probe_data(text, inputs, profile)
        raw_text = protocol_text = RequestText(text.sources, text.references[0])
        if self.needs_raw_text and not self.cased:
            # Multi30k's published scores use its own tokenised files, so both forms are read.
            raw, _ = read_held_out_text(files, self._create_profile(True, stored_splits), False)
            by_line = dict(
                zip(raw.feature_rows, zip(raw.sources, raw.references[0], strict=True), strict=True)
            )
            raw_text = RequestText(*zip(*map(by_line.__getitem__, text.feature_rows), strict=True))
        has_images = text.has_image_names or data.images is not None
        # The rows of a table with a split column are indexed over all of its splits.
        has_own_lines = max(text.feature_rows) < text.line_count
        return EvaluationSet(
            name=parse_paths(files.input)[0].stem if files.input else files.split or VALIDATION,
            kind="parallel",
            text=raw_text,
            tokenised_text=None if self.cased else protocol_text,
            references=data.references,
            image_names=data.image_names if has_images else [""] * len(data.sources),
            images=data.images,
            clusters=data.clusters,
            lines=LineIndices(text.feature_rows if has_own_lines else (), text.line_count),
            is_test_split=bool(files.input) or files.split not in (None, TRAIN, VALIDATION),
        )
