"""A `transformers` encoder-decoder as a `Translator`."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from mmtlab.models.architectures.hugging_face_steps import create_step_decoder
from mmtlab.models.generation import GenerationSettings
from mmtlab.models.spec import ModelSettings, ModelSpec
from mmtlab.models.translator import Translator
from mmtlab.text.tokenizer import SpecialTokens


class EncodedSource(NamedTuple):
    annotations: Tensor  # (batch, time, width)
    mask: Tensor  # (batch, time), false for padding
    image: Tensor


@dataclass(frozen=True)
class HuggingFaceState:
    decoder: Any  # from `create_step_decoder`
    cache: Any  # that decoder's
    image: Tensor

    def reorder_hypotheses(self, parents: Tensor) -> HuggingFaceState:
        return replace(self, cache=self.cache.reorder_hypotheses(parents))

    def select_sentences(self, rows: Tensor) -> HuggingFaceState:
        return replace(self, cache=self.cache.select_sentences(rows), image=self.image[rows])


class HuggingFaceTranslator(Translator[HuggingFaceState]):
    """Teacher forcing runs the library's own layers. Beam search follows `generate`'s rule."""

    def __init__(
        self,
        spec: ModelSpec,
        special_tokens: SpecialTokens,
        network: Any,
        forced_first_id: int | None = None,
    ) -> None:
        """`network` is an `AutoModelForSeq2SeqLM`; the ids are a `HuggingFaceTokenizer`'s.

        `spec.settings.embedding`, which sizes the fusion, must be the width of `network`.
        """
        width = network.get_output_embeddings().in_features
        super().__init__(spec, special_tokens, hidden=width, context=width)
        self.network = network
        self.narrow: nn.Module = nn.Identity()
        if extra_width := self.fusion.extra_source_width:
            self.narrow = nn.Linear(width + extra_width, width, bias=False)
            nn.init.eye_(self.narrow.weight[:, :width])  # it starts by keeping the embeddings
            nn.init.normal_(self.narrow.weight[:, width:])
        self.generation = GenerationSettings.from_network(
            network, special_tokens.start_id, forced_first_id
        )
        self._readout_scale = width**-0.5 if _scales_readout(network) else 1.0

    @classmethod
    def from_network(
        cls, network: Any, special_tokens: SpecialTokens, forced_first_id: int | None = None
    ) -> Self:
        """Wrap `network` as a text-only translator, in evaluation mode."""
        output = network.get_output_embeddings()
        spec = ModelSpec(
            "text",
            ModelSettings(embedding=output.in_features),
            network.get_input_embeddings().num_embeddings,
            output.out_features,
        )
        return cls(spec, special_tokens, network, forced_first_id).to(network.device).eval()

    def _initialise_layers(self) -> None:
        """Keep the pretrained weights."""

    def get_output_layer(self) -> tuple[Tensor, Tensor]:
        weight = self.network.get_output_embeddings().weight
        bias = getattr(self.network, "final_logits_bias", None)
        return weight, weight.new_zeros(len(weight)) if bias is None else bias[0]

    def compute_logits(self, readout: Tensor) -> Tensor:
        logits: Tensor = self.network.get_output_embeddings()(readout)
        bias = getattr(self.network, "final_logits_bias", None)
        return logits if bias is None else logits.add_(bias[0])

    def create_source_mask(self, source: Tensor) -> Tensor:
        """Mask only trailing padding: the text `<pad>` in a sentence also gives `pad_id`."""
        return super().create_source_mask(source).flip(1).cumsum(1).flip(1) > 0

    def run_encoder(self, source: Tensor, features: Tensor | None) -> EncodedSource:
        encoder = self.network.get_encoder()
        image = self.compute_image(features, source)
        embedded = encoder.embed_tokens(source) * getattr(encoder, "embed_scale", 1.0)
        fused, mask = self.fusion.source_embeddings(
            embedded, self.create_source_mask(source), image
        )
        if fused is embedded:
            annotations = self._run_encoder_stack(embedded, mask, source)
        else:
            annotations = self._run_encoder_stack(self.narrow(fused), mask, None)
        return EncodedSource(*self.fuse_encoder_output(annotations, mask, image), image)

    def forward(self, source: Tensor, features: Tensor | None, previous: Tensor) -> Tensor:
        annotations, mask, image = self.run_encoder(source, features)
        states = self._run_decoder_stack(self._embed_targets(previous, image), mask, annotations)
        return self._compute_readout(states, image)

    def encode_source(self, source: Tensor, features: Tensor | None) -> HuggingFaceState:
        annotations, mask, image = self.run_encoder(source, features)
        decoder = create_step_decoder(self.network)
        return HuggingFaceState(decoder, decoder.create_cache(annotations, mask), image)

    def decode_readout(
        self, state: HuggingFaceState, previous: Tensor, rows: Tensor | None
    ) -> tuple[Tensor, HuggingFaceState]:
        embedded = self._embed_targets(previous, state.image)
        states, cache = state.decoder.decode_step(state.cache, previous, embedded)
        return self._compute_readout(states, state.image), replace(state, cache=cache)

    def _run_encoder_stack(self, embedded: Tensor, mask: Tensor, source: Tensor | None) -> Tensor:
        """`source` is None if a fusion changed `embedded`. M2M-100 derives positions from it."""
        inputs = {"inputs_embeds": embedded} if source is None else {"input_ids": source}
        states: Tensor = self.network.get_encoder()(**inputs, attention_mask=mask).last_hidden_state
        return states

    def _run_decoder_stack(self, embedded: Tensor, mask: Tensor, annotations: Tensor) -> Tensor:
        states: Tensor = self.network.get_decoder()(
            inputs_embeds=embedded,
            encoder_hidden_states=annotations,
            encoder_attention_mask=mask,
            use_cache=False,
        ).last_hidden_state
        return states

    def _embed_targets(self, previous: Tensor, image: Tensor) -> Tensor:
        embedded = self.network.get_decoder().embed_tokens(previous)
        return self.fusion.target_embeddings(embedded, image)

    def _compute_readout(self, states: Tensor, image: Tensor) -> Tensor:
        return self.fusion.readout(states * self._readout_scale, image)


def _scales_readout(network: Any) -> bool:
    """Whether the decoder's output is divided by √width, as in a T5 with tied embeddings."""
    config = network.config
    is_tied_t5 = hasattr(network, "model_dim") and config.tie_word_embeddings
    return bool(getattr(config, "scale_decoder_outputs", is_tied_t5 and config.model_type != "mt5"))


@torch.no_grad()
def is_supported_network(network: Any, special_tokens: SpecialTokens) -> bool:
    """Whether `HuggingFaceTranslator` reproduces `network`'s logits on a short input."""
    _, unknown_id, start_id, end_id = special_tokens
    if network.generation_config.eos_token_id not in (None, end_id, [end_id]):
        return False  # the search has one end token
    source = torch.tensor([[unknown_id, end_id]], device=network.device)
    previous = torch.tensor([[start_id, unknown_id]], device=network.device)
    expected = network(input_ids=source, decoder_input_ids=previous, use_cache=False).logits
    try:
        translator = HuggingFaceTranslator.from_network(network, special_tokens)
        state = translator.encode_source(source, None)
        _, state = translator.decode_step(state, previous[:, :1])
        logits, _ = translator.decode_step(state, previous[:, 1:])
    except AttributeError, RuntimeError, TypeError, ValueError:  # it has another structure
        return False
    return torch.allclose(logits[:, 0], expected[:, 1], rtol=1e-3, atol=1e-2)
