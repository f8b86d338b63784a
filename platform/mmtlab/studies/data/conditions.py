"""Writes a split's input files for each condition: unmodified, or other sources or images."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from mmtlab.corpus.parallel import Split
from mmtlab.decoding.translate import FeatureRows
from mmtlab.evaluation.wrong_images import create_derangement
from mmtlab.storage import compute_digest
from mmtlab.storage.code_keys import compute_code_key
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.training.data import PreparedData, SplitFiles
from mmtlab.vision.alignment import Aligner
from mmtlab.vision.categories import Categories

_ALIGNMENT_CHUNK_SIZE = 4096


@dataclass(frozen=True)
class InputCondition:
    sources: Sequence[str] = ()  # if any, they replace the split's sources
    shuffle_seed: int | None = None  # of the derangement of the images
    oracle: bool = False  # align the categories to the original sources


UNMODIFIED, WRONG_IMAGES = InputCondition(), InputCondition(shuffle_seed=0)


class ConditionWriter:
    def __init__(self, data: PreparedData, inputs: StudyInputs, subwords_key: str) -> None:
        self._data, self._inputs, self._subwords_key = data, inputs, subwords_key
        self._order_keys: dict[tuple[str, int], str] = {}

    def write_text(self, split: str, sources: Sequence[str]) -> str:
        return self._data.add_text(self._get_split(split).replace_sources(sources))

    def write_image_order(self, split: str, shuffle_seed: int) -> str:
        if (split, shuffle_seed) not in self._order_keys:
            self._order_keys[split, shuffle_seed] = self._data.add_order(
                self._compute_image_order(split, shuffle_seed)
            )
        return self._order_keys[split, shuffle_seed]

    def apply_condition(
        self, files: SplitFiles, split: str, condition: InputCondition
    ) -> SplitFiles:
        if condition.sources:
            files = replace(files, text=self.write_text(split, condition.sources))
        if condition.shuffle_seed is not None and files.features:
            files = replace(files, order=self.write_image_order(split, condition.shuffle_seed))
        return files

    def write_aligned_features(
        self,
        aligner: Aligner,
        categories: Mapping[str, Categories],
        split: str,
        condition: InputCondition,
    ) -> str:
        """Align `categories` (by image name) to each sentence, and return the features' key."""
        original = self._get_split(split)
        sources = condition.sources or original.sources
        alignment_sources = original.sources if condition.oracle else sources
        rows = (
            range(len(original))
            if condition.shuffle_seed is None
            else self._compute_image_order(split, condition.shuffle_seed)
        )
        row_categories = [categories.get(original.sentences[row].image, ()) for row in rows]

        def generate_chunks() -> Iterator[tuple[range, FeatureRows]]:
            tokenizer = self._data.load_tokenizer(self._subwords_key)
            for start in range(0, len(original), _ALIGNMENT_CHUNK_SIZE):
                chunk = slice(start, start + _ALIGNMENT_CHUNK_SIZE)
                alignments = aligner.align_categories(
                    alignment_sources[chunk], row_categories[chunk]
                )
                yield (
                    range(len(original))[chunk],
                    aligner.build_slots(sources[chunk], alignments, tokenizer),
                )

        code_key = compute_code_key("category_alignment")
        key = compute_digest(
            sources,
            alignment_sources,
            row_categories,
            aligner.spec.weights_digest,
            self._subwords_key,
            code_key,
        )
        return self._data.add_features(key, len(original), generate_chunks())

    def _get_split(self, name: str) -> Split:
        return self._inputs.corpus.splits[name]

    def _compute_image_order(self, split: str, shuffle_seed: int) -> list[int]:
        return create_derangement(self._inputs.get_image_identities(split), shuffle_seed)
