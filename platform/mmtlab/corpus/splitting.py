"""The names of splits, and a seeded split for a corpus that has none."""

import hashlib
import re
from collections.abc import Mapping, Sequence

from mmtlab.corpus.image_names import group_images
from mmtlab.corpus.parallel import TRAIN, VALIDATION, Sentence, compute_comparison_key
from mmtlab.utils.errors import InputError

TEST = "test"
_SYNONYMS = dict.fromkeys(("train", "training", "restval"), TRAIN) | dict.fromkeys(
    ("val", "valid", "validation", "dev", "development"), VALIDATION
)
_HELD_OUT_DIVISOR, _MAX_HELD_OUT_IMAGES = 10, 1000  # a tenth of the images, up to this maximum


def parse_split_name(raw_name: str) -> str | None:
    """Return the split's canonical name, or None if it is not recognised.

    A typo must not create a test split, which is never trained on.
    """
    name = re.sub(r"[^a-z0-9]+", "_", raw_name.lower()).strip("_")
    is_test = re.search(r"(^|_)(test|eval|challenge|holdout)", name) and len(name) <= 60
    return _SYNONYMS.get(name) or (name if is_test else None)


def create_random_split(
    sentences: Sequence[Sentence],
    names: Sequence[str],
    seed: int,
    image_digests: Mapping[str, str],
) -> dict[str, list[Sentence]]:
    """Split `sentences` into train and `names`, keeping each image's rows in one split.

    An image includes its regions, and its copies according to `image_digests`. The result is
    independent of row order. Only groups with a genuine sentence are held out.
    """
    groups = group_images({sentence.image for sentence in sentences}, image_digests)
    hashes = [_hash_text(f"{seed} {groups.get(s.image) or s.source.casefold()}") for s in sentences]
    order = sorted(
        {group_hash for group_hash, s in zip(hashes, sentences, strict=True) if s.is_genuine}
    )
    if len(order) <= len(names):
        raise InputError(
            f"{len(order)} different images or sentences with a real translation are too few to "
            "split. Add more, or a split column."
        )
    size = min(max(1, len(order) // _HELD_OUT_DIVISOR), _MAX_HELD_OUT_IMAGES)
    split_by_hash = {
        group_hash: names[rank // size]
        for rank, group_hash in enumerate(order[: size * len(names)])
    }
    splits: dict[str, list[Sentence]] = {name: [] for name in (TRAIN, *names)}
    for sentence, group_hash in zip(sentences, hashes, strict=True):
        splits[split_by_hash.get(group_hash, TRAIN)].append(sentence)
    return splits


def restore_split(
    sentences: Sequence[Sentence], random_split_rows: Mapping[str, Sequence[str]]
) -> dict[str, list[Sentence]] | None:
    """Repeat an earlier random split. Return None if `sentences` has no row of some split."""
    names = {row: name for name, rows in random_split_rows.items() for row in rows}
    splits: dict[str, list[Sentence]] = {name: [] for name in (TRAIN, *random_split_rows)}
    for sentence in sentences:
        splits[names.get(compute_row_fingerprint(sentence), TRAIN)].append(sentence)
    return splits if all(splits.values()) else None


def compute_row_fingerprint(sentence: Sentence) -> str:
    return compute_fingerprint(sentence.image, sentence.source, *sentence.targets)


def compute_fingerprint(*texts: str) -> str:
    return _hash_text("\0".join(texts)).hex()


def remove_synthetic_leaks(splits: Mapping[str, Sequence[Sentence]]) -> dict[str, list[Sentence]]:
    """Drop the synthetic rows that are held out, or repeat a held-out row's image and caption."""

    def get_side_keys(sentence: Sentence) -> set[tuple[str, str]]:
        texts = (sentence.source, *sentence.targets)
        return {(sentence.image.casefold(), compute_comparison_key(text)) for text in texts if text}

    held_out = {
        name: [sentence for sentence in sentences if not sentence.synthetic]
        for name, sentences in splits.items()
        if name != TRAIN
    }
    held_out_keys = {
        side for split in held_out.values() for s in split if s.source for side in get_side_keys(s)
    }
    return held_out | {
        TRAIN: [s for s in splits[TRAIN] if not (s.synthetic and get_side_keys(s) & held_out_keys)]
    }


def sample_sentences(sentences: Sequence[Sentence], size: int) -> list[Sentence]:
    """Sample `size` sentences, in order. Samples are nested, and independent of the sources."""
    hashes = [_hash_text(f"{sentence.image} {sentence.target}") for sentence in sentences]
    indices = sorted(range(len(hashes)), key=hashes.__getitem__)[:size]
    return [sentences[index] for index in sorted(indices)]


def _hash_text(text: str) -> bytes:
    return hashlib.blake2s(text.encode(), digest_size=8).digest()
