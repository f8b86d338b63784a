"""The test sets of an evaluation, in one form for parallel, contrastive and lexical data."""

import hashlib
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple, Self

from mmtlab.corpus.parallel import Pair
from mmtlab.evaluation.clusters import Clusters, compute_clusters
from mmtlab.evaluation.metrics import References
from mmtlab.evaluation.wrong_images import SHUFFLE_COUNT, can_derange, create_derangement
from mmtlab.outputs.evaluation import TestSetKind
from mmtlab.probes.ambiguity import ContrastiveTestSet, LexicalTestSet
from mmtlab.storage import StoragePath, compute_digest, compute_file_digest
from mmtlab.systems.protocols import Image
from mmtlab.text.normalise import detokenise_lines, normalise_lines


class RequestText(NamedTuple):
    """The text that a system reads. Each list has an item per row, or is empty."""

    sources: Sequence[str]
    targets: Sequence[str] = ()  # the first references, or the correct targets
    incorrect_targets: Sequence[str] = ()


class LineIndices(NamedTuple):
    """Where the rows are in the user's files, of which some lines may be unused."""

    indices: Sequence[int] = ()
    line_count: int = 0


@dataclass(frozen=True, kw_only=True)
class EvaluationSet:
    name: str
    kind: TestSetKind
    text: RequestText  # raw, unless every system reads `tokenised_text`
    tokenised_text: RequestText | None = None  # for models of lowercased, tokenised text
    references: References | None = None  # in the form of the scoring protocol
    lexical: LexicalTestSet | None = None
    image_names: Sequence[str]  # empty strings if the rows have no images
    images: Sequence[Image] | None = None
    clusters: Clusters = ()
    lines: LineIndices = field(default_factory=LineIndices)
    edit_of: str | None = None
    note: str = ""  # an irregularity in the files
    is_test_split: bool = True  # False for a split that trained or selected a study's models

    @classmethod
    def from_contrastive_set(
        cls, name: str, test_set: ContrastiveTestSet, pair: Pair, cased: bool
    ) -> Self:
        references = normalise_lines(test_set.correct_targets, pair.target, cased)
        return cls(
            name=name,
            kind="contrastive",
            text=RequestText(
                test_set.sources, test_set.correct_targets, test_set.incorrect_targets
            ),
            references=References([references], pair.target, cased=cased),
            image_names=test_set.image_names,
            images=test_set.images,
            clusters=test_set.clusters,
            note=test_set.note,
        )

    @classmethod
    def from_lexical_set(cls, name: str, test_set: LexicalTestSet, pair: Pair) -> Self:
        """MLT is published lowercased and tokenised. Systems of raw text get it detokenised."""
        sources = test_set.sources
        is_lowercased = all(source == source.lower() for source in sources)
        return cls(
            name=name,
            kind="lexical",
            text=RequestText(detokenise_lines(sources, pair.source) if is_lowercased else sources),
            tokenised_text=RequestText(sources),
            lexical=test_set,
            image_names=test_set.image_names,
            images=test_set.images,
            clusters=compute_clusters(test_set.image_names),
        )

    def __len__(self) -> int:
        return len(self.image_names)

    @property
    def units(self) -> list[int]:
        """Each row's image or contrastive pair."""
        return list(self.clusters or range(len(self)))

    def create_derangements(self, count: int, seed: int) -> list[list[int]]:
        """Return `count` lists of the row whose image each row receives, or none if impossible.

        No row receives an image of its own unit. A contrastive pair's other image would not be
        neutral: it is evidence for the incorrect target.
        """
        units = zip(self.units, self.image_names, strict=True)
        keys = [unit + 1 if image_name else 0 for unit, image_name in units]
        if not can_derange(keys):
            return []
        seeds = range(SHUFFLE_COUNT * seed, SHUFFLE_COUNT * seed + count)
        if self.kind != "contrastive":
            return [create_derangement(keys, x) for x in seeds]
        return [_shuffle_within_units(create_derangement(keys, x), keys, x) for x in seeds]

    @cached_property
    def image_digests(self) -> list[str]:
        """The identity of each row's image: its file's content, features and categories."""
        digest_file = cache(compute_file_digest)

        def digest_image(image: Image) -> str:
            inputs, source = image.inputs, image.source
            return compute_digest(
                digest_file(source) if isinstance(source, StoragePath) else None,
                [hashlib.sha256(x[[image.row]].tobytes()).hexdigest() for x in inputs.features],
                inputs.categories and list(inputs.categories[image.row]),
            )

        return list(map(digest_image, self.images or ()))


def _shuffle_within_units(order: Sequence[int], units: Sequence[int], seed: int) -> list[int]:
    """Otherwise each pair's first row would get another's first image, which may show its sense."""
    received = defaultdict[int, list[int]](list)
    for unit, image_row in zip(units, order, strict=True):
        received[unit].append(image_row)
    rng = random.Random(seed)
    for image_rows in received.values():
        rng.shuffle(image_rows)
    return [received[unit].pop() for unit in units]
