"""`transformers` image-text-to-text models as systems, prompted through their chat template."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from mmtlab.corpus.parallel import Pair
from mmtlab.models.ops.packed_linear import pack_linear_layers
from mmtlab.storage import compute_digest, get_host_cache
from mmtlab.systems.chat_batches import ChatBatch, ChatBatcher, ChatRequest
from mmtlab.systems.prompts import SOURCE_PLACEHOLDER, create_prompt_template
from mmtlab.systems.protocols import Image
from mmtlab.systems.settings import SystemOptions
from mmtlab.systems.shared_prefixes import SHARED_PREFIX_MODEL_TYPES, SharedPrefixBatcher
from mmtlab.text.languages import compute_script_share
from mmtlab.utils.errors import InputError
from mmtlab.utils.hardware import get_dtype, select_device, select_precision
from mmtlab.vision import hub

MAX_SENTENCE_TOKENS = 1000
# The limit of a translation's tokens per source token. Most vocabularies have few tokens for
# scripts other than Latin, whose letters then take one to three tokens each.
_LATIN_LENGTH_RATIO, _OTHER_LENGTH_RATIO, _EXTRA_TOKENS = 3, 12, 10
_TOKENS_PER_CALL = 4  # of `generate`, which keeps computing a row after its end token


def is_image_text_model(name: str) -> bool:
    return "vision_config" in hub.read_model_config(name)


@dataclass(frozen=True)
class ImageTextSpec:
    name: str
    weights_digest: str
    config_digest: str
    template: str  # contains SOURCE_PLACEHOLDER
    length_ratio: int
    beam: int

    is_neural = True
    reads_images = True
    can_score = True

    @classmethod
    def from_name(cls, name: str, pair: Pair, options: SystemOptions) -> Self:
        template = create_prompt_template(options.prompt, pair)
        config = hub.load_pretrained("AutoConfig", name)
        processor = hub.load_pretrained("AutoProcessor", name)
        if config.is_encoder_decoder or not getattr(processor, "chat_template", None):
            raise InputError(
                f"{name} reads images, but is not a decoder with a chat template, so it cannot be "
                "prompted to translate. Use an instruction-tuned model, or FILE.py:CLASS."
            )
        is_latin = compute_script_share("a", pair.target) == 1
        return cls(
            name,
            hub.compute_model_digest(name),
            hub.compute_config_digest(name),
            template,
            _LATIN_LENGTH_RATIO if is_latin else _OTHER_LENGTH_RATIO,
            options.beam or 1,
        )

    @property
    def description(self) -> str:
        return Path(self.name).name

    @property
    def key(self) -> str:
        return compute_digest(
            self.weights_digest, self.config_digest, self.template, self.length_ratio, self.beam
        )

    def load_system(self) -> ImageTextSystem:
        return ImageTextSystem(self)


class ImageTextSystem:
    """A `ScoringSystem`. A sentence without an image is prompted with the text alone."""

    reads_images = True

    def __init__(self, spec: ImageTextSpec) -> None:
        self._spec, device = spec, select_device()
        precision = select_precision() if device.type == "cuda" else "float32"
        if device.type == "cpu":
            # With a mask, transformers would otherwise copy the cache for each group of query
            # heads at every step. Only CUDA's kernels need that.
            os.environ.setdefault("TRANSFORMERS_SDPA_FORCE_GQA", "1")
        model = hub.load_pretrained(
            "AutoModelForImageTextToText",
            spec.name,
            spec.weights_digest,
            dtype=get_dtype(precision),
        )
        self._model = pack_linear_layers(model.requires_grad_(False).to(device))
        self._processor = hub.load_pretrained("AutoProcessor", spec.name)
        self._tokenizer = tokenizer = self._processor.tokenizer
        end_ids = model.generation_config.eos_token_id or tokenizer.eos_token_id
        self._end_ids = [end_ids] if isinstance(end_ids, int) else list(end_ids)
        self._control_tokens = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special and token.content != tokenizer.unk_token
        ]
        self._batcher = ChatBatcher(self._processor)
        if model.config.model_type in SHARED_PREFIX_MODEL_TYPES:
            key = compute_digest(spec.weights_digest, spec.config_digest, precision)
            cache_directory = get_host_cache() / "features" / f"{spec.description}-tokens-{key}"
            self._batcher = SharedPrefixBatcher(self._processor, self._model, cache_directory)

    @torch.inference_mode()
    def translate(self, sources: Sequence[str], images: Sequence[Image] | None) -> list[str]:
        requests = self._create_requests(sources, None, images)
        limits = {
            request: _EXTRA_TOKENS + self._spec.length_ratio * self._count_tokens(source)
            for request, source in zip(requests, sources, strict=True)
        }
        # The limit changes a beam search's result, while a greedy result can be cut afterwards.
        groups: dict[int, list[ChatRequest]] = {}
        for request, limit in limits.items():
            groups.setdefault(limit if self._spec.beam > 1 else 0, []).append(request)
        translations: dict[ChatRequest, str] = {}
        for group in groups.values():
            for batch in self._batcher.iterate_batches(group, self._spec.beam):
                texts = self._translate_batch(batch, [limits[x] for x in batch.requests])
                translations.update(zip(batch.requests, texts, strict=True))
        return [translations[request] for request in requests]

    @torch.inference_mode()
    def score(
        self, sources: Sequence[str], targets: Sequence[str], images: Sequence[Image] | None
    ) -> list[float]:
        """Return the mean log-probability of each answer's tokens, including its end token."""
        requests, scores = (
            self._create_requests(sources, targets, images),
            dict[ChatRequest, float](),
        )
        for batch in self._batcher.iterate_batches(list(dict.fromkeys(requests)), beam=1):
            scores.update(zip(batch.requests, self._score_batch(batch), strict=True))
        return [scores[request] for request in requests]

    def _translate_batch(self, batch: ChatBatch, limits: Sequence[int]) -> list[str]:
        inputs = batch.inputs.to(self._model.device, dtype=self._model.dtype)
        if batch.cache and self._spec.beam == 1:
            answers = self._generate_greedily(inputs, batch.cache, limits)
        else:
            answers = self._generate_tokens(inputs, batch.cache, max(limits)).tolist()
        cut_answers = [self._cut_after_end(x[:n]) for x, n in zip(answers, limits, strict=True)]
        texts = self._tokenizer.batch_decode(cut_answers, skip_special_tokens=True)
        return [" ".join(text.split()) for text in texts]

    def _generate_tokens(self, inputs: Mapping[str, Tensor], cache: Any, max_count: int) -> Tensor:
        outputs: Tensor = self._model.generate(
            **inputs,
            **({"cache": cache} if cache else {}),
            do_sample=False,
            num_beams=self._spec.beam,
            max_new_tokens=max_count,
        )
        return outputs[:, inputs["input_ids"].shape[1] :]

    def _generate_greedily(
        self, inputs: Mapping[str, Tensor], cache: Any, limits: Sequence[int]
    ) -> list[list[int]]:
        """Resume `generate` from `cache` every few tokens, without the rows that have ended."""
        answers, rows = [list[int]() for _ in limits], list(range(len(limits)))
        while True:
            tokens = self._generate_tokens(inputs, cache, _TOKENS_PER_CALL)
            for row, new_ids in zip(rows, tokens.tolist(), strict=True):
                answers[row] += new_ids
            kept = [
                index
                for index, row in enumerate(rows)
                if len(answers[row]) < limits[row] and set(answers[row]).isdisjoint(self._end_ids)
            ]
            if not kept:
                return answers
            columns = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
            inputs = {name: torch.cat([inputs[name], x], 1)[kept] for name, x in columns.items()}
            if len(kept) < len(rows):
                cache.batch_select_indices(torch.tensor(kept, device=tokens.device))
            rows = [rows[index] for index in kept]

    def _score_batch(self, batch: ChatBatch) -> list[float]:
        inputs = batch.inputs.to(self._model.device, dtype=self._model.dtype)
        answers = [request.answer_ids for request in batch.requests]
        tokens, kept_count = inputs["input_ids"], max(map(len, answers)) + 1
        if batch.cache:
            cached_count = batch.cache.get_seq_length()
            positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
            inputs["input_ids"] = tokens[:, cached_count:]
            inputs["position_ids"] = positions[:, cached_count:]
        logits = self._model(**inputs, cache=batch.cache, logits_to_keep=kept_count).logits
        scores = []
        for row, answer in enumerate(answers):  # each answer ends its left-padded row
            targets = tokens[row, -len(answer) :][: len(self._cut_after_end(answer))]
            answer_logits = logits[row, -len(answer) - 1 :][: len(targets)].float()
            scores.append(-torch.nn.functional.cross_entropy(answer_logits, targets).item())
        return scores

    def _create_requests(
        self, sources: Sequence[str], targets: Sequence[str] | None, images: Sequence[Image] | None
    ) -> list[ChatRequest]:
        for sentence in dict.fromkeys([*sources, *(targets or ())]):
            self._check_sentence(sentence)
        requests = []
        for row, source in enumerate(sources):
            image = images[row].source if images else None
            prompt = self._spec.template.replace(SOURCE_PLACEHOLDER, source)
            content = [*[{"type": "image"}] * (image is not None), {"type": "text", "text": prompt}]
            messages: list[dict[str, Any]] = [{"role": "user", "content": content}]
            text = self._processor.apply_chat_template(messages, add_generation_prompt=True)
            if targets is None:
                requests.append(self._batcher.create_request(image, text))
                continue
            answer = {"role": "assistant", "content": [{"type": "text", "text": targets[row]}]}
            answered_text = self._processor.apply_chat_template([*messages, answer])
            requests.append(self._batcher.create_request(image, answered_text, prompt_text=text))
        return requests

    def _check_sentence(self, sentence: str) -> None:
        if token := next((x for x in self._control_tokens if x in sentence), None):
            raise InputError(
                f"The sentence {sentence[:60]!r} contains {token}, which {self._spec.description} "
                "would read as a control token. Remove it."
            )
        if (token_count := self._count_tokens(sentence)) > MAX_SENTENCE_TOKENS:
            raise InputError(
                f"The sentence {sentence[:60]!r} has {token_count:,} tokens, and the limit for "
                f"{self._spec.description} is {MAX_SENTENCE_TOKENS:,}. Split it."
            )

    def _count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def _cut_after_end(self, token_ids: Sequence[int]) -> Sequence[int]:
        ends = (index + 1 for index, token_id in enumerate(token_ids) if token_id in self._end_ids)
        return token_ids[: next(ends, None)]
