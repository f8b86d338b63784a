"""Finds and removes the training rows that repeat a held-out pair or image."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from mmtlab.corpus.image_names import group_images
from mmtlab.corpus.parallel import TRAIN, Corpus, Sentence, Split, compute_comparison_key
from mmtlab.utils.errors import InputError

TrainOverlap = Literal["drop", "keep"]
TextKey = tuple[str, ...]  # a source and a target, or one side alone


class Overlap(NamedTuple):
    """How many sentences of a held-out split are repeated in the training rows."""

    pair_count: int = 0
    image_count: int = 0


def compute_training_keys(sentence: Sentence) -> set[TextKey]:
    """A machine translation seldom equals a human one, so a synthetic row leaks by either side."""
    if sentence.synthetic:
        return {(compute_comparison_key(text),) for text in (sentence.source, *sentence.targets)}
    return {*sentence.pairs}


def compute_held_out_keys(sentence: Sentence) -> set[TextKey]:
    """Return every key by which a training row can repeat `sentence`."""
    pairs = sentence.pairs
    return {*pairs, *((side,) for pair in pairs for side in pair)}


class HeldOutIndex:
    """Tells which sentences of `train` repeat the text or the image of one in `held_out`."""

    def __init__(
        self,
        train: Sequence[Sentence],
        held_out: Sequence[Sentence],
        image_digests: Mapping[str, str],
    ) -> None:
        self.image_groups = group_images({s.image for s in (*train, *held_out)}, image_digests)
        self._images = {self.image_groups[s.image] for s in held_out if s.image}
        self._keys = {key for sentence in held_out for key in compute_held_out_keys(sentence)}

    def has_image(self, sentence: Sentence) -> bool:
        return self.image_groups.get(sentence.image) in self._images

    def has_text(self, sentence: Sentence) -> bool:
        # One side rules out most rows, and ASCII text is the fastest to compare.
        side = (
            sentence.source
            if sentence.source.isascii() or sentence.extra_references
            else sentence.target
        )
        if not (sentence.synthetic or (compute_comparison_key(side),) in self._keys):
            return False
        return not self._keys.isdisjoint(compute_training_keys(sentence))


def remove_leaks(corpus: Corpus, held_out: Sequence[Sentence]) -> Corpus:
    """Move the training rows that repeat a pair or image of `held_out` to `leaked_rows`."""
    train = corpus.splits[TRAIN]
    index = HeldOutIndex(train.sentences, held_out, corpus.image_digests)
    kept, leaked = list[Sentence](), list[Sentence]()
    for sentence in train.sentences:
        (leaked if index.has_image(sentence) or index.has_text(sentence) else kept).append(sentence)
    if not kept:
        raise InputError(
            f"All {len(train):,} training rows of {corpus.root} repeat the text or the image of a "
            f"held-out row; the first has the image {train.sentences[0].image!r}. Check the "
            "splits, and leave the cell empty where a row has no image. To train on such rows, "
            "set train_overlap=keep."
        )
    splits = corpus.splits | {TRAIN: Split(kept, train.original_count)}
    return replace(corpus, splits=splits, leaked_rows=leaked)


def count_overlap(corpus: Corpus, image_digests: Mapping[str, str]) -> dict[str, Overlap]:
    """Compare each held-out split with the training rows as given, `leaked_rows` included."""
    corpus = corpus.unmasked or corpus
    train = corpus.splits[TRAIN].sentences if corpus.leaked_rows is None else corpus.leaked_rows
    splits = {name: split.sentences for name, split in corpus.splits.items() if name != TRAIN}
    held_out = [sentence for sentences in splits.values() for sentence in sentences]
    index = HeldOutIndex(train, held_out, {**image_digests, **corpus.image_digests})
    keys = {key for s in train if index.has_text(s) for key in compute_training_keys(s)}
    images = {index.image_groups[s.image] for s in train if s.image}

    def count_split(sentences: Sequence[Sentence]) -> Overlap:
        return Overlap(
            sum(not keys.isdisjoint(compute_held_out_keys(s)) for s in sentences),
            sum(index.image_groups.get(s.image) in images for s in sentences),
        )

    return {TRAIN: Overlap()} | {name: count_split(rows) for name, rows in splits.items()}
