"""Visual guidance: ranks a translation y by log p(y | x) + w · s(image, y).

p is any translator's probability, and s is an image-text model's logit. Nothing is trained.
"""

import html
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol, cast

from mmtlab.decoding.alternatives import Alternative
from mmtlab.decoding.bundle import ScoredTranslation
from mmtlab.storage import compute_digest
from mmtlab.storage.code_keys import compute_code_key
from mmtlab.systems.candidates import (
    DEFAULT_CANDIDATE_COUNT,
    MAX_CANDIDATE_COUNT,
    Candidate,
    rank_candidates,
    shortlist_alternatives,
)
from mmtlab.systems.hugging_face import HuggingFaceSpec
from mmtlab.systems.protocols import Image, ScoringSystem, cache_images, returns_normalised_text
from mmtlab.systems.resolution import NamedSystem
from mmtlab.systems.settings import DEFAULT_GUIDANCE_WEIGHT, SystemOptions
from mmtlab.systems.specs import StoredModelSpec, SystemSpec
from mmtlab.utils.errors import InputError
from mmtlab.vision.feature_spec import FeatureSpec
from mmtlab.vision.image_text import ImageTextModel, load_image_text_model, resolve_image_text_spec
from mmtlab.vision.images import ImageSource

GUIDANCE_SUFFIX = "+guidance"  # of a guided system's name
_MAX_CACHED_RESULTS = 4096


class GuidableSystem(ScoringSystem, Protocol):
    def search_alternatives(
        self, sources: Sequence[str], images: Sequence[Image] | None
    ) -> list[list[Alternative]]:
        """Return each source's translation, then other translations, most probable first."""

    def count_target_tokens(self, targets: Sequence[str]) -> list[int]:
        """Return the number of tokens over which `score` averages, for each of `targets`."""


class _CachedTextSystem:
    """A text-only `GuidableSystem` that searches a source once, however many images it has."""

    def __init__(self, system: GuidableSystem) -> None:
        self._system = system
        self._alternatives: dict[str, list[Alternative]] = {}
        self._scores: dict[tuple[str, str], float] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_system"), name)

    def search_alternatives(
        self, sources: Sequence[str], images: Sequence[Image] | None
    ) -> list[list[Alternative]]:
        search = partial(self._system.search_alternatives, images=None)
        return _compute_with_cache(search, sources, self._alternatives)

    def score(
        self, sources: Sequence[str], targets: Sequence[str], images: Sequence[Image] | None
    ) -> list[float]:
        def score_pairs(pairs: Sequence[tuple[str, str]]) -> list[float]:
            return self._system.score([x for x, _ in pairs], [y for _, y in pairs], None)

        pairs = list(zip(sources, targets, strict=True))
        return _compute_with_cache(score_pairs, pairs, self._scores)


def _compute_with_cache[Key, Value](
    compute: Callable[[Sequence[Key]], list[Value]], keys: Sequence[Key], cache: dict[Key, Value]
) -> list[Value]:
    if len(cache) > _MAX_CACHED_RESULTS:
        cache.clear()
    if missing_keys := [key for key in dict.fromkeys(keys) if key not in cache]:
        cache.update(zip(missing_keys, compute(missing_keys), strict=True))
    return [cache[key] for key in keys]


@dataclass(frozen=True)
class GuidedSystem:
    """A `ScoringSystem`. A sentence whose image is missing gets the translation of `base`.

    A score is log p + w · s divided by the number of source words. That divisor, unlike the number
    of target tokens, is the same for all translations of a source, so it keeps their ranking.
    """

    base: GuidableSystem
    scorer: ImageTextModel
    weight: float

    reads_images = True

    @property
    def returns_normalised_text(self) -> bool:
        return returns_normalised_text(self.base)

    def cache_images(self) -> AbstractContextManager[None]:
        return cache_images(self.base)

    def load_backbones(self) -> None:
        if load_backbones := getattr(self.base, "load_backbones", None):
            load_backbones()

    def translate(self, sources: Sequence[str], images: Sequence[Image] | None) -> list[str]:
        return [x[0].text if x else "" for x in self.search_n_best(sources, images, 1)]

    def search_n_best(
        self, sources: Sequence[str], images: Sequence[Image] | None, count: int
    ) -> list[list[ScoredTranslation]]:
        if not 1 <= count <= MAX_CANDIDATE_COUNT:
            raise InputError(f"With --guidance, --n-best must be 1 to {MAX_CANDIDATE_COUNT}.")
        image_sources = _get_image_sources(images, len(sources))
        alternatives = self.base.search_alternatives(sources, images)
        candidate_count = max(count, DEFAULT_CANDIDATE_COUNT) if self.weight else 1
        rows = create_candidates(self.scorer, sources, alternatives, image_sources, candidate_count)
        return [
            [
                ScoredTranslation(candidate.text, self._compute_score(source, candidate))
                for candidate in rank_candidates(candidates, self.weight)[:count]
            ]
            for source, candidates in zip(sources, rows, strict=True)
        ]

    def score(
        self, sources: Sequence[str], targets: Sequence[str], images: Sequence[Image] | None
    ) -> list[float]:
        image_sources = _get_image_sources(images, len(sources))
        means = self.base.score(sources, targets, images)
        token_counts = self.base.count_target_tokens(targets)
        alternatives = [
            [Alternative(target, mean * token_count)]
            for target, mean, token_count in zip(targets, means, token_counts, strict=True)
        ]
        candidates = add_image_logits(self.scorer, alternatives, image_sources)
        return [self._compute_score(x, y) for x, [y] in zip(sources, candidates, strict=True)]

    def _compute_score(self, source: str, candidate: Candidate) -> float:
        return candidate.compute_score(self.weight) / max(1, len(source.split()))


def create_candidates(
    scorer: ImageTextModel,
    sources: Sequence[str],
    alternatives: Sequence[Sequence[Alternative]],
    images: Sequence[ImageSource | None],
    count: int = DEFAULT_CANDIDATE_COUNT,
) -> list[list[Candidate]]:
    """Shortlist and score up to `count` of each source's `alternatives`, its first included."""
    # This embeds all of `images` in one call, which writes whole shards to the feature cache.
    unguided = add_image_logits(scorer, [row[:1] for row in alternatives], images)
    if count == 1:
        return unguided
    rows = zip(sources, alternatives, images, strict=True)
    return add_image_logits(
        scorer, [shortlist_alternatives(scorer, *x, count) for x in rows], images
    )


def add_image_logits(
    scorer: ImageTextModel,
    alternatives: Sequence[Sequence[Alternative]],
    images: Sequence[ImageSource | None],
) -> list[list[Candidate]]:
    """Score each sentence's `alternatives`. A sentence with no image keeps only its first."""
    rows = list(zip(alternatives, images, strict=True))
    pairs = [(image, x.text) for row, image in rows if image is not None for x in row]
    # Tokenised text has Moses' escapes, such as &apos;.
    texts = [html.unescape(text) for _, text in pairs]
    logits = iter(scorer.compute_logits([image for image, _ in pairs], texts))
    return [
        [Candidate(*x, 0.0) for x in row[:1]]
        if image is None
        else [Candidate(*x, next(logits)) for x in row]
        for row, image in rows
    ]


def _get_image_sources(images: Sequence[Image] | None, count: int) -> list[ImageSource | None]:
    if count and (not images or any(image.inputs.images is None for image in images)):
        raise InputError(
            "--guidance needs image files: give --images, and with --input, --image-list. It "
            "cannot read precomputed features."
        )
    return [image.source for image in images or ()]


@dataclass(frozen=True)
class GuidedSpec:
    base: SystemSpec
    model: FeatureSpec  # the image-text model
    weight: float

    reads_images = True
    can_score = True
    is_neural = True

    @property
    def description(self) -> str:
        return f"{self.base.description} with guidance"

    @cached_property
    def key(self) -> str:
        model = self.model.weights_digest, self.model.preprocessing
        return compute_digest(self.base.key, model, self.weight, compute_code_key("guidance"))

    def load_system(self) -> GuidedSystem:
        base = cast(GuidableSystem, self.base.load_system())
        if not self.base.reads_images:
            base = cast(GuidableSystem, _CachedTextSystem(base))
        return GuidedSystem(base, load_image_text_model(self.model), self.weight)


def is_guidable(spec: SystemSpec) -> bool:
    return isinstance(spec, HuggingFaceSpec | StoredModelSpec) and spec.can_score


def add_guidance(systems: Sequence[NamedSystem], options: SystemOptions) -> list[NamedSystem]:
    """If `options.guidance` is set, precede `systems` with their guided versions.

    Each has its unguided version as its baseline. A wrong-image control is not guided.
    """
    if options.guidance is None:
        if options.guidance_weight is not None:
            raise InputError("--guidance-weight needs --guidance, the image-text model.")
        return list(systems)
    for system in systems:
        if not is_guidable(system.spec):
            raise InputError(
                f"--guidance does not apply to {system.spec.description}. It needs a bundle, an "
                "ensemble or an hf: encoder-decoder, whose search it extends."
            )
    model = resolve_image_text_spec(options.guidance)
    weight = DEFAULT_GUIDANCE_WEIGHT if options.guidance_weight is None else options.guidance_weight
    guided_systems = [
        replace(
            system,
            name=system.name + GUIDANCE_SUFFIX,
            spec=GuidedSpec(system.spec, model, weight),
            baseline=system.name,
            control=None,
        )
        for system in systems
        if not system.is_control
    ]
    return [*guided_systems, *systems]
