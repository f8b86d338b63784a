"""The gate: a copy of one test split, made once, which training and selection never see."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from mmtlab.corpus.leakage import HeldOutIndex
from mmtlab.corpus.parallel import TRAIN, VALIDATION, Pair, Sentence
from mmtlab.decoding.feature_extractor import ImageInputs
from mmtlab.evaluation.metrics import References
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.storage import (
    StoragePath,
    get_local_file,
    is_absent,
    read_record,
    write_atomically,
    write_bytes,
    write_record,
)
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.systems.protocols import TranslationSystem, create_images
from mmtlab.utils.errors import InputError

GATE_TAG = "mmtlab.gate"  # on the MLflow runs from which the gate was excluded
_RECORD_FILE = "gate.json"


@dataclass(frozen=True)
class Gate:
    directory: StoragePath
    split: str
    pair: str
    sources: list[str]
    targets: list[str]
    image_names: list[str]
    image_digests: list[str]  # empty if it was frozen without images
    feature_kinds: list[str]
    further_references: list[list[str]] = field(default_factory=list)  # as `Split.references`

    @classmethod
    def read(cls, directory: StoragePath) -> Self:
        if is_absent(directory / _RECORD_FILE):
            raise InputError(f"The gate {directory}, which that run excluded, no longer exists.")
        return cls(directory, **read_record(directory / _RECORD_FILE))

    @classmethod
    def read_or_create(
        cls, output_directory: StoragePath, inputs: StudyInputs, split: str | None
    ) -> Self:
        """Return the gate of `output_directory`. The first call copies it from `inputs`."""
        directory = OutputDirectory(output_directory).gate_directory
        if is_absent(directory / _RECORD_FILE):
            _write_gate(directory, inputs, _select_gate_split(inputs, split))
        gate = cls.read(directory)
        if (split or gate.split, str(inputs.corpus.pair)) != (gate.split, gate.pair):
            raise InputError(
                f"The gate of {output_directory} is frozen as the {gate.pair} split {gate.split}. "
                f"Choose another --out, or delete {directory} to freeze another."
            )
        lacks_images = inputs.images and not (inputs.feature_files or gate.image_digests)
        if lacks_images or not set(inputs.feature_files) <= set(gate.feature_kinds):
            raise InputError(
                f"The gate of {output_directory} was frozen without these images or features. "
                f"Check --data, or delete {directory} to recreate it."
            )
        return gate

    def exclude_from(self, inputs: StudyInputs) -> tuple[StudyInputs, int]:
        """Remove the gate's split and any sentence that overlaps it. Also count those sentences."""
        columns = self.image_names, self.sources, self.targets, *self.further_references
        held_out = [
            Sentence(source, target, image, 0, tuple(extra_references))
            for image, source, target, *extra_references in zip(*columns, strict=True)
        ]
        parts = (*inputs.corpus.splits.values(), inputs.corpus.pretraining)
        index = HeldOutIndex(
            [sentence for part in parts if part for sentence in part.sentences], held_out, {}
        )
        digests = set(self.image_digests)

        def is_unseen(sentence: Sentence) -> bool:
            image = inputs.images.get(sentence.image)
            return not (
                index.has_text(sentence)
                or index.has_image(sentence)
                or (image and image.digest in digests)
            )

        splits = {name: split for name, split in inputs.corpus.splits.items() if name != self.split}
        kept_sentences = {
            name: [
                sentence
                for sentence in split.sentences
                if name not in (TRAIN, VALIDATION) or is_unseen(sentence)
            ]
            for name, split in splits.items()
        }
        corpus = replace(inputs.corpus, splits=splits).select_sentences(
            kept_sentences, "all of it is in the gate"
        )
        corpus = corpus.filter_pretraining(is_unseen)
        used_image_names = {
            sentence.image for sentences in kept_sentences.values() for sentence in sentences
        }
        images = {name: image for name, image in inputs.images.items() if name in used_image_names}
        files = {
            kind: {name: file for name, file in files_by_split.items() if name in kept_sentences}
            for kind, files_by_split in inputs.feature_files.items()
        }
        dropped_count = sum(
            len(split) - len(kept_sentences[name]) for name, split in splits.items()
        )
        dropped_count += len(inputs.corpus.pretraining or ()) - len(corpus.pretraining or ())
        return StudyInputs(corpus, images, files), dropped_count

    def compute_bleu(self, system: TranslationSystem) -> float:
        """Score `system` on the gate's text and images. Its translations are not normalised."""
        images = [
            self.directory / "images" / digest if digest else None for digest in self.image_digests
        ]
        features = [
            np.load(get_local_file(self.directory / f"{kind}.npy")) for kind in self.feature_kinds
        ]
        translations = system.translate(
            self.sources, create_images(ImageInputs(images or None, features))
        )
        reference_sets = [self.targets, *self.further_references]
        scorer = References(reference_sets, Pair.parse(self.pair).target).create_scorer(
            "bleu", [translations]
        )
        return scorer.score_corpus(translations).score


def _select_gate_split(inputs: StudyInputs, split: str | None) -> str:
    test_splits = [
        name
        for name, corpus_split in inputs.corpus.splits.items()
        if name not in (TRAIN, VALIDATION) and inputs.count_blank_images(name) < len(corpus_split)
    ]
    if split is None and len(test_splits) == 1:
        return test_splits[0]
    if split not in test_splits:
        raise InputError(
            "--gate must name the test split to freeze, which training and selection never use. "
            f"This corpus has: {', '.join(test_splits) or 'none'}."
        )
    return str(split)


def _write_gate(directory: StoragePath, inputs: StudyInputs, name: str) -> None:
    split = inputs.corpus.splits[name]
    names = [sentence.image for sentence in split.sentences]
    digests = inputs.get_image_digests(name) if inputs.images and not inputs.feature_files else []
    images = {
        inputs.images[image_name]
        for image_name, digest in zip(names, digests, strict=False)
        if digest
    }
    for image in images:  # not links, which an edit to the original would change
        write_bytes(directory / "images" / image.digest, image.path.read_bytes())
    for kind, files_by_split in inputs.feature_files.items():
        chunks = files_by_split[name].read_chunks([sentence.row for sentence in split.sentences])
        with (
            write_atomically(directory / f"{kind}.npy") as temporary_file,
            temporary_file.open("wb") as file,
        ):
            np.save(file, np.concatenate([chunk for _, chunk in chunks]))
    record = {
        "split": name,
        "pair": str(inputs.corpus.pair),
        "sources": split.sources,
        "targets": split.targets,
        "further_references": split.references[1:],
        "image_names": names,
        "image_digests": digests,
        "feature_kinds": list(inputs.feature_files),
    }
    write_record(directory / _RECORD_FILE, record)
