"""Translates raw text and images with a stored model or ensemble."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from mmtlab.decoding.alternatives import Alternative, search_alternatives
from mmtlab.decoding.columns import Images, convert_image_inputs, convert_sentences
from mmtlab.decoding.feature_extractor import FeatureExtractor, ImageInputs, PrecomputedFeatures
from mmtlab.decoding.manifest import (
    Manifest,
    StoredBundle,
    get_member_weights_path,
    merge_manifests,
)
from mmtlab.decoding.translate import (
    MAX_BEAM_WIDTH,
    EnsembleMember,
    compute_forced_log_probabilities,
    compute_sentence_means,
    decode_n_best,
)
from mmtlab.models.plugins import load_plugins
from mmtlab.models.weights import load_translator
from mmtlab.storage import StoragePath, parse_storage_path
from mmtlab.text.tokenizer import Tokenizer
from mmtlab.utils.errors import InputError
from mmtlab.utils.settings import override_settings
from mmtlab.vision.categories import Categories

_MAX_CHUNK_SENTENCES, _MAX_CHUNK_FEATURE_VALUES = 2048, 1 << 27


class ScoredTranslation(NamedTuple):
    text: str
    score: float  # the mean log-probability of its tokens, including the end token


class Bundle:
    """A stored model or ensemble. Loading it reads JSON and safetensors, and never unpickles."""

    def __init__(
        self, manifest: Manifest, tokenizer: Tokenizer, weights: Sequence[StoragePath]
    ) -> None:
        self.manifest, self._tokenizer = manifest, tokenizer
        self._models = [
            load_translator(member.blueprint, tokenizer.special_tokens, file)
            for member, file in zip(manifest.members, weights, strict=True)
        ]
        self.feature_extractor = FeatureExtractor(tokenizer)

    @classmethod
    def load(
        cls, *directories: str | StoragePath, plugins: Sequence[str | StoragePath] = ()
    ) -> Self:
        """Load a bundle, or several as one ensemble of all their members.

        Args:
            *directories: Local paths or `s3://` URLs of bundles.
            plugins: The files or entry points that define the members' plugin variants.

        Returns:
            The bundle, on the best available device.

        Raises:
            InputError: A bundle is missing or damaged, its plugin is absent or has changed, or the
                bundles differ in language pair or tokenizer.
        """
        load_plugins(*plugins)
        parts = [
            StoredBundle.read_directory(parse_storage_path(directory)) for directory in directories
        ]
        manifest = merge_manifests(parts)
        weights = [
            get_member_weights_path(part.directory, index)
            for part in parts
            for index in range(len(part.manifest.members))
        ]
        return cls(manifest, parts[0].tokenizer, weights)

    @property
    def reads_images(self) -> bool:
        return any(member.blueprint.image_shape for member in self.manifest.members)

    def translate(
        self,
        sentences: Iterable[str],
        images: Images | None = None,
        features: Sequence[PrecomputedFeatures] = (),
        beam: int | None = None,
        categories: Iterable[Categories] | None = None,
    ) -> list[str]:
        """Translate raw sentences.

        Each per-sentence argument can be a list or a pandas column, whose index is ignored.

        Args:
            sentences: The raw source sentences. A missing value gives an empty translation.
            images: A path, a file's bytes or a PIL image for each sentence.
            features: Arrays of precomputed features, with a row per sentence. Each member that was
                trained on such features uses the array whose row shape matches its own.
            beam: The beam width. None uses the bundle's.
            categories: The object categories in each sentence's image, instead of a detector's.

        Returns:
            One translation per sentence, normalised like the training targets.

        Raises:
            InputError: An argument is invalid, or an input that a member needs is missing.
        """
        n_best_lists = self.n_best(sentences, 1, images, features, beam, categories)
        return [hypotheses[0].text if hypotheses else "" for hypotheses in n_best_lists]

    def n_best(
        self,
        sentences: Iterable[str],
        count: int,
        images: Images | None = None,
        features: Sequence[PrecomputedFeatures] = (),
        beam: int | None = None,
        categories: Iterable[Categories] | None = None,
    ) -> list[list[ScoredTranslation]]:
        """Return the best distinct translations of each sentence.

        Args:
            sentences: As for `translate`.
            count: The maximum number of translations per sentence, at most the beam width.
            images: As for `translate`.
            features: As for `translate`.
            beam: The beam width. None uses the larger of the bundle's and `count`.
            categories: As for `translate`.

        Returns:
            For each sentence, `(text, score)` tuples, best first. An empty sentence has none.

        Raises:
            InputError: An argument is invalid, or an input that a member needs is missing.
        """
        decoding = self.manifest.decoding
        beam_width = max(min(count, MAX_BEAM_WIDTH), decoding.beam) if beam is None else beam
        beam_width = override_settings(decoding, {"beam": beam_width}).beam
        if not 1 <= count <= beam_width:
            raise InputError(
                f"An n-best list can have 1 to {beam_width} entries, the beam's width. "
                f"--beam widens it, to at most {MAX_BEAM_WIDTH}."
            )
        sentences = convert_sentences(sentences, "sentences")
        image_inputs = convert_image_inputs(images, features, categories)
        n_best_lists: list[list[ScoredTranslation]] = [[] for _ in sentences]
        for rows, sources, members in self._iterate_chunks(sentences, image_inputs):
            for row, hypotheses in zip(
                rows, decode_n_best(members, sources, beam_width, count), strict=True
            ):
                # Different token sequences can decode to the same text.
                scores: dict[str, float] = {}
                texts = self._tokenizer.decode([hypothesis.tokens for hypothesis in hypotheses])
                for text, hypothesis in zip(texts, hypotheses, strict=True):
                    scores.setdefault(text, hypothesis.score)
                n_best_lists[row] = list(map(ScoredTranslation._make, scores.items()))
        return n_best_lists

    def score(
        self,
        sentences: Iterable[str],
        translations: Iterable[str],
        images: Images | None = None,
        features: Sequence[PrecomputedFeatures] = (),
        categories: Iterable[Categories] | None = None,
    ) -> list[float | None]:
        """Score given translations by forced decoding.

        Args:
            sentences: As for `translate`.
            translations: One raw translation per sentence.
            images: As for `translate`.
            features: As for `translate`.
            categories: As for `translate`.

        Returns:
            The mean log-probability per token of each translation, as in `n_best`, or None for an
            empty sentence.

        Raises:
            InputError: An argument is invalid, or an input that a member needs is missing.
        """
        sentences = convert_sentences(sentences, "sentences")
        translations = convert_sentences(translations, "translations")
        image_inputs = convert_image_inputs(images, features, categories)
        if len(translations) != len(sentences):
            raise InputError(
                f"{len(sentences):,} sentences came with {len(translations):,} others."
            )
        targets = self.encode_translations(translations)
        scores: list[float | None] = [None] * len(sentences)
        for rows, sources, members in self._iterate_chunks(sentences, image_inputs):
            chunk_targets = [targets[row] for row in rows]
            member_scores = [
                compute_forced_log_probabilities(member, sources, chunk_targets)
                for member in members
            ]
            ensemble_scores = np.asarray(np.logaddexp.reduce(member_scores)) - np.log(len(members))
            for row, mean in zip(
                rows, compute_sentence_means(ensemble_scores, chunk_targets), strict=True
            ):
                scores[row] = float(mean)
        return scores

    def encode_translations(self, translations: Sequence[str]) -> list[list[int]]:
        """Return the token ids of raw `translations`, without start and end tokens."""
        return self._tokenizer.encode_targets(
            self.manifest.normalise_lines(translations, self.manifest.pair.target)
        )

    def search_alternatives(
        self, sentences: Sequence[str], image_inputs: ImageInputs, beam: int | None = None
    ) -> list[list[Alternative]]:
        """Return each sentence's translation and its alternatives, for visual guidance."""
        results: list[list[Alternative]] = [[] for _ in sentences]
        beam_width, tokenizer = beam or self.manifest.decoding.beam, self._tokenizer
        for rows, sources, members in self._iterate_chunks(sentences, image_inputs):
            alternatives = search_alternatives(
                members, sources, beam_width, tokenizer.decode, tokenizer.encode_targets
            )
            for row, row_alternatives in zip(rows, alternatives, strict=True):
                results[row] = row_alternatives
        return results

    def load_backbones(self) -> None:
        """Load the image backbones now, instead of lazily at the first translation."""
        for member in self.manifest.members:
            if member.recipe:
                self.feature_extractor.load_backbone(member.recipe)

    def _iterate_chunks(
        self, sentences: Sequence[str], image_inputs: ImageInputs
    ) -> Iterator[tuple[list[int], list[list[int]], list[EnsembleMember]]]:
        """Yield the indices of non-empty sentences, their token ids and the ensemble members."""
        image_inputs.check_lengths(len(sentences))
        texts = self.manifest.normalise_lines(sentences, self.manifest.pair.source)
        sources = self._tokenizer.encode(texts)
        non_empty_rows = [row for row, source in enumerate(sources) if source]
        feature_value_count = sum(
            math.prod(member.blueprint.image_shape) for member in self.manifest.members
        )
        chunk_size = min(_MAX_CHUNK_SENTENCES, 1 + _MAX_CHUNK_FEATURE_VALUES // feature_value_count)
        for start in range(0, len(non_empty_rows), chunk_size):
            rows = non_empty_rows[start : start + chunk_size]
            chunk_inputs = [texts[row] for row in rows], image_inputs.select_rows(rows)
            with self.feature_extractor.cache_features():
                members = [
                    EnsembleMember(
                        model, self.feature_extractor.extract_features(member, *chunk_inputs)
                    )
                    for member, model in zip(self.manifest.members, self._models, strict=True)
                ]
            yield rows, [sources[row] for row in rows], members
