"""`transformers` encoder-decoders as systems: T5, Marian, NLLB, M2M-100, mBART and others."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from mmtlab.corpus.parallel import Pair
from mmtlab.decoding.alternatives import Alternative, search_alternatives
from mmtlab.decoding.beam import Hypothesis
from mmtlab.decoding.bundle import ScoredTranslation
from mmtlab.decoding.translate import EnsembleMember, decode_n_best
from mmtlab.models.architectures.hugging_face import HuggingFaceTranslator, is_supported_network
from mmtlab.models.generation import GenerationSettings
from mmtlab.models.hugging_face_loading import (
    load_network,
    load_pretrained_tokenizer,
    resolve_language_prompt,
)
from mmtlab.models.ops.packed_linear import pack_linear_layers
from mmtlab.storage import compute_digest
from mmtlab.systems.protocols import Image
from mmtlab.systems.settings import SystemOptions
from mmtlab.text.hugging_face import LanguagePrompt
from mmtlab.utils.errors import InputError
from mmtlab.utils.hardware import map_in_threads, select_device
from mmtlab.vision import hub

_DEFAULT_BEAM = 4
# Constant, because the number of tasks determines each one's intra-op threads, and so its rounding.
_SCORING_TASK_COUNT = 48


@dataclass(frozen=True)
class HuggingFaceSpec:
    name: str
    weights_digest: str
    prompt: LanguagePrompt
    beam: int

    is_neural = True
    can_score = True
    reads_images = False

    @classmethod
    def from_name(cls, name: str, pair: Pair, options: SystemOptions) -> HuggingFaceSpec:
        prompt = resolve_language_prompt(name, pair, options.prefix, options.codes)
        return cls(name, hub.compute_model_digest(name), prompt, options.beam or _DEFAULT_BEAM)

    @property
    def description(self) -> str:
        return Path(self.name).name

    @cached_property
    def key(self) -> str:
        config_digest = hub.compute_config_digest(self.name)
        return compute_digest(self.weights_digest, config_digest, astuple(self.prompt), self.beam)

    def load_system(self) -> HuggingFaceSystem:
        return HuggingFaceSystem(self)


class HuggingFaceSystem:
    """A `ScoringSystem` whose results are those of the model's `generate` and its loss."""

    reads_images = False

    def __init__(self, spec: HuggingFaceSpec) -> None:
        self.spec = spec
        self.tokenizer = load_pretrained_tokenizer(spec.name, spec.prompt)
        network = load_network(spec.name, spec.weights_digest).requires_grad_(False)
        self._network = pack_linear_layers(network.to(select_device()))
        special_tokens, forced_id = self.tokenizer.special_tokens, self.tokenizer.forced_first_id
        self._generation = GenerationSettings.from_network(
            network, special_tokens.start_id, forced_id
        )
        # None for a model with an unusual structure, which `generate` decodes.
        self.translator: HuggingFaceTranslator | None = None
        if is_supported_network(network, special_tokens):
            self.translator = HuggingFaceTranslator.from_network(network, special_tokens, forced_id)

    def translate(self, sources: Sequence[str], images: Sequence[Image] | None) -> list[str]:
        return [
            translations[0].text if translations else ""
            for translations in self.search_n_best(sources, images, 1)
        ]

    def search_n_best(
        self, sources: Sequence[str], images: Sequence[Image] | None, count: int
    ) -> list[list[ScoredTranslation]]:
        """Return up to `count` translations of each source, best first. A blank one has none."""
        distinct = list(dict.fromkeys(sources))
        token_ids = self.encode_sources(distinct)
        if self.translator is None:
            n_best_lists = [self._generate(ids, count) if ids else [] for ids in token_ids]
        else:
            members = [EnsembleMember(self.translator, None)]
            n_best_lists = decode_n_best(members, token_ids, self.spec.beam, count)
        translations = {
            source: [
                ScoredTranslation(self.tokenizer.decode([x.tokens])[0], x.score) for x in n_best
            ]
            for source, n_best in zip(distinct, n_best_lists, strict=True)
        }
        return [translations[source] for source in sources]

    def search_alternatives(
        self, sources: Sequence[str], images: Sequence[Image] | None
    ) -> list[list[Alternative]]:
        """Implement `GuidableSystem`."""
        if self.translator is None:
            raise InputError(f"--guidance cannot extend the search of {self.spec.name}. Omit it.")
        distinct = list(dict.fromkeys(sources))
        alternatives = search_alternatives(
            [EnsembleMember(self.translator, None)],
            self.encode_sources(distinct),
            self.spec.beam,
            self.tokenizer.decode,
            self.tokenizer.encode_targets,
        )
        by_source = dict(zip(distinct, alternatives, strict=True))
        return [by_source[source] for source in sources]

    def count_target_tokens(self, targets: Sequence[str]) -> list[int]:
        return list(map(len, self.tokenizer.encode_labels(targets)))

    def score(
        self, sources: Sequence[str], targets: Sequence[str], images: Sequence[Image] | None
    ) -> list[float]:
        """Return the negative loss of each pair.

        Pairs are not batched: padding would change the rounding, and break a contrastive tie.
        """
        pairs = list(zip(sources, targets, strict=True))
        distinct = list(dict.fromkeys(pairs))
        source_ids = self.encode_sources([source for source, _ in distinct])
        label_ids = self.tokenizer.encode_labels(texts := [target for _, target in distinct])
        self._check_lengths("target", texts, label_ids)
        scores: dict[tuple[str, str], float] = {}

        def score_rows(first_row: int) -> None:
            for row in range(first_row, len(distinct), _SCORING_TASK_COUNT):
                scores[distinct[row]] = -self._compute_loss(source_ids[row], label_ids[row])

        map_in_threads(score_rows, range(_SCORING_TASK_COUNT), self._network.device)
        return [scores[pair] for pair in pairs]

    def encode_sources(self, sources: Sequence[str]) -> list[list[int]]:
        """Tokenize `sources`, and raise `InputError` for one that is too long for the model."""
        token_ids = self.tokenizer.encode(sources)
        self._check_lengths("source", sources, token_ids)
        return token_ids

    def _check_lengths(self, side: str, texts: Sequence[str], token_ids: list[list[int]]) -> None:
        limit = self._generation.max_positions
        for text, ids in zip(texts, token_ids, strict=True):
            if len(ids) > limit:
                raise InputError(
                    f"A {side} has {len(ids)} tokens, and the limit for {self.spec.name} is "
                    f"{limit}. Split it into sentences. It begins {text[:60]!r}."
                )

    @torch.inference_mode()
    def _compute_loss(self, source_ids: list[int], label_ids: list[int]) -> float:
        if not source_ids:
            return math.nan
        source, target = (
            torch.tensor([ids], device=self._network.device)
            for ids in (source_ids, [self.tokenizer.special_tokens.start_id, *label_ids])
        )
        outputs = self._network(input_ids=source, decoder_input_ids=target[:, :-1], use_cache=False)
        return float(cross_entropy(outputs.logits[0], target[0, 1:]))

    def _generate(self, source_ids: list[int], count: int) -> list[Hypothesis]:
        max_new_tokens = self._generation.compute_max_new_tokens(torch.tensor(len(source_ids)))
        forced_first_id = self.tokenizer.forced_first_id
        output = self._network.generate(
            torch.tensor([source_ids], device=self._network.device),
            num_beams=self.spec.beam,
            num_return_sequences=min(count, self.spec.beam),
            do_sample=False,
            max_new_tokens=int(max_new_tokens),
            decoder_start_token_id=self.tokenizer.special_tokens.start_id,
            return_dict_in_generate=True,
            output_scores=True,
            **({} if forced_first_id is None else {"forced_bos_token_id": forced_first_id}),
        )
        if self.spec.beam > 1:
            scores = output.sequences_scores
        else:
            scores = self._network.compute_transition_scores(
                output.sequences, output.scores, normalize_logits=True
            ).mean(1)
        rows = zip(output.sequences[:, 1:].tolist(), scores.tolist(), strict=True)
        return [Hypothesis(*row) for row in rows]
