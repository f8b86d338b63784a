"""The parallel text and images on which a system is probed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from mmtlab.corpus.parallel import Pair
from mmtlab.decoding.columns import Images, convert_image_inputs, convert_sentences
from mmtlab.evaluation.clusters import Clusters, compute_clusters
from mmtlab.evaluation.metrics import References
from mmtlab.systems.protocols import Image, create_images
from mmtlab.text.normalise import normalise_lines
from mmtlab.utils.errors import InputError


@dataclass(frozen=True)
class ProbeData:
    """`sources` and `references` are normalised, to the form that `references.cased` selects."""

    pair: Pair
    sources: Sequence[str]
    references: References
    image_names: Sequence[str]  # equal for rows that share an image; empty for a row with none
    images: Sequence[Image] | None = None
    clusters: Clusters = ()

    @classmethod
    def from_text(
        cls,
        sources: Iterable[str],
        references: Iterable[str],
        pair: Pair,
        images: Images | None = None,
        *,
        cased: bool = True,
        normaliser: Callable[[Iterable[str], str], list[str]] | None = None,
    ) -> Self:
        """Create the data from raw text.

        Args:
            sources: The source sentences, none of them blank.
            references: One reference translation per source.
            pair: The languages of `sources` and `references`.
            images: One path, file content or PIL image per source. Rows with equal entries share
                an image.
            cased: If False, the text is lowercased and tokenised.
            normaliser: Converts lines in a language to that form. Default: `normalise_lines`.

        Raises:
            InputError: If the lengths differ, or a source or a reference is blank.
        """
        normaliser = normaliser or partial(normalise_lines, cased=cased)
        sources = normaliser(convert_sentences(sources, "sources"), pair.source)
        targets = normaliser(convert_sentences(references, "references"), pair.target)
        if not sources or len(sources) != len(targets):
            raise InputError(
                f"`sources` has {len(sources):,} rows and `references` has {len(targets):,}. "
                "They need the same number, at least 1."
            )
        for parameter, lines in (("sources", sources), ("references", targets)):
            if "" in lines:
                raise InputError(f"{parameter}[{lines.index('')}] is blank. Remove that row.")
        (inputs := convert_image_inputs(images, (), None)).check_lengths(len(sources))
        names: dict[object, str] = {None: ""}
        image_names = [
            names.setdefault(image, f"image {len(names)}")
            for image in inputs.images or [None] * len(sources)
        ]
        return cls(
            pair,
            sources,
            References([targets], pair.target, cased=cased),
            image_names,
            create_images(inputs),
            compute_clusters(image_names),
        )

    def reorder_images(self, order: Sequence[int]) -> list[Image] | None:
        """Return the image of row `order[n]` for each row n."""
        return None if self.images is None else [self.images[row] for row in order]
