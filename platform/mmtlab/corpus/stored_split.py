"""The split that a study used, as fingerprints of its rows. It holds no text and no image name."""

from collections.abc import Mapping, Sequence
from typing import Self

from pydantic import ValidationError

from mmtlab.corpus.leakage import compute_held_out_keys, compute_training_keys
from mmtlab.corpus.parallel import TRAIN, Corpus, Sentence
from mmtlab.corpus.splitting import compute_fingerprint
from mmtlab.storage import StoragePath, is_absent, read_record, write_record
from mmtlab.utils.errors import InputError
from mmtlab.utils.settings import validated_dataclass

SPLIT_RECORD = "split.json"


@validated_dataclass
class StoredSplit:
    random_split_rows: Mapping[str, Sequence[str]]  # as `Corpus.random_split_rows`
    training_texts: Sequence[str]
    training_images: Sequence[str]  # by content
    overlap_kept: bool  # held-out rows may repeat training rows, as in Multi30k

    @classmethod
    def from_corpus(cls, corpus: Corpus, image_digests: Mapping[str, str]) -> Self:
        """A generated corpus has so few distinct captions that they identify no row."""
        corpus, digests = corpus.unmasked or corpus, {**image_digests, **corpus.image_digests}
        splits = () if corpus.generated else (corpus.splits[TRAIN], corpus.pretraining)
        train = [sentence for split in splits if split for sentence in split.sentences]
        return cls(
            corpus.random_split_rows,
            sorted({compute_fingerprint(*key) for s in train for key in compute_training_keys(s)}),
            sorted({compute_fingerprint(digests[s.image]) for s in train if s.image in digests}),
            overlap_kept=corpus.leaked_rows is None,
        )

    @classmethod
    def read_record(cls, directory: StoragePath) -> Self | None:
        """Return None for a bundle or study from before 0.8.0, which stored no split."""
        if is_absent(path := directory / SPLIT_RECORD):
            return None
        try:
            return cls(**read_record(path))
        except ValidationError as error:
            raise InputError(f"{path} is damaged: {error}") from None

    def write_record(self, directory: StoragePath) -> None:
        write_record(directory / SPLIT_RECORD, vars(self))

    def find_training_rows(
        self, sentences: Sequence[Sentence], image_digests: Mapping[str, str]
    ) -> set[int]:
        """Return the indices of the normalised `sentences` whose pair or image was trained on."""
        fingerprints = {*self.training_texts, *self.training_images}

        def is_trained_on(sentence: Sentence) -> bool:
            keys = (*compute_held_out_keys(sentence), (image_digests.get(sentence.image, ""),))
            return any(compute_fingerprint(*key) in fingerprints for key in keys if any(key))

        return {index for index, sentence in enumerate(sentences) if is_trained_on(sentence)}
