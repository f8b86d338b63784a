"""Bundles and phrase-based models as translation systems."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from mmtlab.decoding.alternatives import Alternative
from mmtlab.decoding.bundle import Bundle, ScoredTranslation
from mmtlab.phrase_based.model import PhraseModel
from mmtlab.systems.protocols import Image, collate_images


@dataclass(frozen=True)
class BundleSystem:
    """A `ScoringSystem` whose translations have the form of the bundle's training targets."""

    bundle: Bundle
    beam: int | None = None  # None: the bundle's own width

    returns_normalised_text = True
    accepts_blank_sources = True

    @property
    def reads_images(self) -> bool:
        return self.bundle.reads_images

    def cache_images(self) -> AbstractContextManager[None]:
        return self.bundle.feature_extractor.cache_features()

    def load_backbones(self) -> None:
        self.bundle.load_backbones()

    def translate(self, sources: Sequence[str], images: Sequence[Image] | None) -> list[str]:
        inputs = collate_images(images)
        return self.bundle.translate(
            sources, inputs.images, inputs.features, self.beam, inputs.categories
        )

    def search_n_best(
        self, sources: Sequence[str], images: Sequence[Image] | None, count: int
    ) -> list[list[ScoredTranslation]]:
        inputs = collate_images(images)
        return self.bundle.n_best(
            sources, count, inputs.images, inputs.features, self.beam, inputs.categories
        )

    def search_alternatives(
        self, sources: Sequence[str], images: Sequence[Image] | None
    ) -> list[list[Alternative]]:
        return self.bundle.search_alternatives(sources, collate_images(images), self.beam)

    def count_target_tokens(self, targets: Sequence[str]) -> list[int]:
        return [len(tokens) + 1 for tokens in self.bundle.encode_translations(targets)]

    def score(
        self, sources: Sequence[str], targets: Sequence[str], images: Sequence[Image] | None
    ) -> list[float]:
        inputs = collate_images(images)
        scores = self.bundle.score(
            sources, targets, inputs.images, inputs.features, inputs.categories
        )
        return [math.nan if score is None else score for score in scores]


@dataclass(frozen=True)
class PhraseBasedSystem:
    """A `TranslationSystem` whose translations are lowercased and tokenised."""

    model: PhraseModel

    reads_images = False
    returns_normalised_text = True

    def translate(self, sources: Sequence[str], images: Sequence[Image] | None) -> list[str]:
        return self.model.translate(sources)
