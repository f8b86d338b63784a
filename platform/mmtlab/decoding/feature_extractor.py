"""Converts a caller's images, features or categories to each bundle member's input."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from mmtlab.decoding.manifest import BundleMember
from mmtlab.decoding.translate import FeatureRows
from mmtlab.text.tokenizer import Tokenizer
from mmtlab.utils.errors import InputError
from mmtlab.utils.hardware import select_precision
from mmtlab.vision.alignment import Aligner, AlignmentSpec
from mmtlab.vision.categories import Categories, read_class_names, select_detected_categories
from mmtlab.vision.feature_spec import FeatureSpec
from mmtlab.vision.images import ImageSource
from mmtlab.vision.precomputed import FeatureFile

if TYPE_CHECKING:
    from mmtlab.vision.backbone import Backbone

ImageSources = Sequence[ImageSource | None]  # None: no image, for models trained with blank images
PrecomputedFeatures = FeatureRows | FeatureFile
FeatureCache = dict[tuple[FeatureSpec, ImageSource], FeatureRows]

_feature_cache = ContextVar[FeatureCache | None]("feature_cache", default=None)


@dataclass(frozen=True)
class ImageInputs:
    """The image-related arguments of a call. Each one that is set has an entry per sentence."""

    images: ImageSources | None = None
    features: Sequence[PrecomputedFeatures] = ()
    categories: Sequence[Categories] | None = None

    def check_lengths(self, sentence_count: int) -> None:
        for column in (*self.features, self.images, self.categories):
            if column is not None and len(column) != sentence_count:
                raise InputError(f"{sentence_count:,} sentences came with {len(column):,} images.")
        if any(isinstance(names, str) for names in self.categories or ()):
            raise InputError("Give a list of categories for each sentence, not one string.")

    def select_rows(self, rows: list[int]) -> ImageInputs:
        return ImageInputs(
            None if self.images is None else [self.images[row] for row in rows],
            [np.asarray(array[rows], np.float16) for array in self.features],
            None if self.categories is None else [self.categories[row] for row in rows],
        )


@contextmanager
def share_feature_cache(cache: FeatureCache) -> Iterator[None]:
    """Make every `FeatureExtractor` read and fill `cache` within the block."""
    token = _feature_cache.set(cache)
    try:
        yield
    finally:
        _feature_cache.reset(token)


def _get_feature_cache() -> FeatureCache:
    return {} if (cache := _feature_cache.get()) is None else cache


class FeatureExtractor:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._backbones: dict[FeatureSpec, Backbone] = {}
        self._aligners: dict[AlignmentSpec, Aligner] = {}

    def cache_features(self) -> AbstractContextManager[None]:
        """Cache embeddings within the block, so that each image is embedded once per backbone."""
        return share_feature_cache(_get_feature_cache())

    def load_backbone(self, spec: FeatureSpec) -> Backbone:
        from mmtlab.vision.backbone import Backbone  # timm is slow to import

        if spec not in self._backbones:
            # Emulated bfloat16 is very slow, and float32 gives almost the same features.
            precision = select_precision() if spec.precision == "bfloat16" else spec.precision
            self._backbones[spec] = Backbone(replace(spec, precision=precision))
        return self._backbones[spec]

    def extract_features(
        self, member: BundleMember, sentences: list[str], image_inputs: ImageInputs
    ) -> FeatureRows | None:
        """Return `member`'s features for the normalised `sentences`, or None if it is text-only."""
        variant, shape = member.blueprint.variant, member.blueprint.image_shape
        if not shape:
            return None
        if member.alignment:
            return self._align_categories(member, member.alignment, sentences, image_inputs)
        images, matching_arrays = (
            image_inputs.images,
            [x for x in image_inputs.features if x.shape[1:] == shape],
        )
        blank = np.full(shape, np.nan, np.float16)
        all_blank = images is not None and all(image is None for image in images)
        if member.blueprint.blank_images and all_blank and not matching_arrays:
            return np.stack([blank] * len(sentences))
        if member.recipe is None:
            if not matching_arrays:
                raise InputError(
                    f"This {variant} model was trained on precomputed features. Give "
                    f"--features an .npy file with one row of shape {shape} per sentence."
                )
            return np.asarray(matching_arrays[0])
        if images and None in images and not member.blueprint.blank_images:
            raise InputError(
                f"This {variant} model needs an image for every sentence, as it was not "
                "trained with --missing-images blank."
            )
        rows = self._embed_images(variant, member.recipe, images)
        return np.stack([blank if row is None else row for row in rows])

    def _align_categories(
        self,
        member: BundleMember,
        spec: AlignmentSpec,
        sentences: list[str],
        image_inputs: ImageInputs,
    ) -> FeatureRows:
        variant, categories = member.blueprint.variant, image_inputs.categories
        if categories is None:
            if member.recipe is None:
                raise InputError(
                    f"This {variant} model was trained on annotations: give --categories, and with "
                    "--input, --image-list."
                )
            names = read_class_names(member.recipe.backbone)
            categories = [
                ()
                if row is None
                else select_detected_categories(row.tolist(), names, spec.confidence)
                for row in self._embed_images(variant, member.recipe, image_inputs.images)
            ]
        aligner = self._aligners.setdefault(spec, Aligner(spec))
        return aligner.build_slots(
            sentences, aligner.align_categories(sentences, categories), self._tokenizer
        )

    def _embed_images(
        self, variant: str, spec: FeatureSpec, images: ImageSources | None
    ) -> list[FeatureRows | None]:
        if images is None:
            raise InputError(
                f"This {variant} model needs images: give --images, and with --input, --image-list."
            )
        cache = _get_feature_cache()
        if uncached_images := [
            x for x in dict.fromkeys(images) if x is not None and (spec, x) not in cache
        ]:
            for image, row in zip(
                uncached_images, self.load_backbone(spec).embed_images(uncached_images), strict=True
            ):
                cache[spec, image] = row
        return [None if image is None else cache[spec, image] for image in images]
