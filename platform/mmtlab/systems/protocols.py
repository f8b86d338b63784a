"""The interface between translation systems and the code that runs or probes them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import PIL.Image

from mmtlab.decoding.feature_extractor import ImageInputs
from mmtlab.vision.images import ImageSource, open_image


@dataclass(frozen=True)
class Image:
    """One sentence's image.

    It is a view of one row of `inputs`, so reordering or repeating images also reorders their
    precomputed features and categories, and copies nothing.
    """

    inputs: ImageInputs = field(repr=False)
    row: int

    @property
    def source(self) -> ImageSource | None:
        """The file or its content. None if it is missing, or is given only as features."""
        return None if self.inputs.images is None else self.inputs.images[self.row]

    def open(self) -> PIL.Image.Image | None:
        """Decode the image to RGB, or return None if it has no `source`."""
        return None if self.source is None else open_image(self.source)


@runtime_checkable
class TranslationSystem(Protocol):
    """A system that translates raw text.

    Three optional members refine how it is probed:

    - `reads_images: bool`. By default, a system is assumed to read any images that it is given.
    - `returns_normalised_text: bool`, default False. If True, its translations are already in the
      form of the references, and are scored without normalisation.
    - `cache_images()`, a context manager within which it may cache what it computes per image.
    """

    def translate(self, sources: Sequence[str], images: Sequence[Image] | None) -> list[str]:
        """Translate each source.

        Args:
            sources: The source sentences.
            images: One image per source, or None if there are no images.

        Returns:
            One translation per source, in order.
        """


@runtime_checkable
class ScoringSystem(TranslationSystem, Protocol):
    """A system that also scores given translations. Probes that need `score` run only on one."""

    def score(
        self, sources: Sequence[str], targets: Sequence[str], images: Sequence[Image] | None
    ) -> list[float]:
        """Score each target as the translation of its source.

        Args:
            sources: The source sentences.
            targets: One translation per source.
            images: One image per source, or None if there are no images.

        Returns:
            Each target's mean log-probability per token. It may be NaN for an empty source.
        """


def reads_images(system: TranslationSystem, default: bool) -> bool:
    return getattr(system, "reads_images", default)


def returns_normalised_text(system: TranslationSystem) -> bool:
    return getattr(system, "returns_normalised_text", False)


def cache_images(system: TranslationSystem) -> AbstractContextManager[None]:
    return getattr(system, "cache_images", nullcontext)()


def create_images(inputs: ImageInputs) -> list[Image] | None:
    """Create a view of each row of `inputs`, or return None if it has no rows."""
    return [Image(inputs, row) for row in range(_count_rows(inputs))] or None


def collate_images(images: Sequence[Image] | None) -> ImageInputs:
    """Invert `create_images`, for any selection of the images of one call to it."""
    if not images:
        return ImageInputs()
    inputs, rows = images[0].inputs, [image.row for image in images]
    if any(image.inputs is not inputs for image in images):
        raise ValueError("All of `images` must come from one call to create_images.")
    # Selecting rows loads their features, which may be a memory-mapped file.
    return inputs if rows == list(range(_count_rows(inputs))) else inputs.select_rows(rows)


def _count_rows(inputs: ImageInputs) -> int:
    columns = (inputs.images, inputs.categories, *inputs.features)
    return max((len(column) for column in columns if column is not None), default=0)
