"""A bidirectional GRU encoder with a conditional-GRU decoder (Sennrich et al., 2017)."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from mmtlab.models.architectures.recurrent_base import RecurrentBase, initialise_chrono_bias
from mmtlab.models.fusion.base import DecoderStep
from mmtlab.models.observations import observe
from mmtlab.models.ops.attention import Attention, Memory
from mmtlab.models.ops.deferred_linear import DeferredGradientLinear
from mmtlab.models.ops.gru import BidirectionalGru, GruCell, Recurrence
from mmtlab.models.ops.matmul import Linear
from mmtlab.models.spec import ModelSpec
from mmtlab.text.tokenizer import SpecialTokens


@dataclass(frozen=True)
class ConditionalGruState:
    hidden: Tensor  # (batch, beam, hidden)
    # The other fields have one row per sentence, shared by all of its hypotheses.
    source: Memory
    image: Tensor
    fusion_memory: Any
    first: Recurrence
    second: Recurrence
    second_input: DeferredGradientLinear

    def reorder_hypotheses(self, parents: Tensor) -> ConditionalGruState:
        return replace(self, hidden=self.hidden.take_along_dim(parents[..., None], 1))

    def select_sentences(self, rows: Tensor) -> ConditionalGruState:
        return replace(
            self,
            hidden=self.hidden[rows],
            source=self.source[rows],
            image=self.image[rows],
            fusion_memory=self.fusion_memory[rows],
        )


class ConditionalGruTranslator(RecurrentBase[ConditionalGruState]):
    def __init__(self, spec: ModelSpec, special_tokens: SpecialTokens) -> None:
        embedding, hidden = spec.settings.embedding, spec.settings.hidden
        super().__init__(spec, special_tokens, hidden=hidden, context=2 * hidden)
        context = 2 * hidden + self.fusion.extra_context_width

        self.source_embedding = nn.Embedding(spec.source_vocabulary, embedding)
        self.encoder = BidirectionalGru(embedding + self.fusion.extra_source_width, hidden)
        self.bridge = nn.Linear(2 * hidden, hidden)
        self.target_embedding = nn.Embedding(spec.target_vocabulary, embedding)
        self.first = GruCell(embedding, hidden)
        self.attention = Attention(hidden, 2 * hidden)
        self.second = GruCell(context, hidden)
        self.readout = Linear(hidden + context + embedding, embedding)
        self._add_output_layer()

    def load_pretrained_weights(self, weights: dict[str, Tensor]) -> None:
        # In the readout's input, the fusion's extra context precedes the target embedding.
        pretrained, embedding_width = weights["readout.weight"], self.settings.embedding
        widened = self.readout.weight.detach().clone()
        widened[:, : pretrained.shape[1] - embedding_width] = pretrained[:, :-embedding_width]
        widened[:, -embedding_width:] = pretrained[:, -embedding_width:]
        super().load_pretrained_weights(weights | {"readout.weight": widened})

    def _initialise_cells(self) -> None:
        for cell in self.modules():
            if isinstance(cell, GruCell):
                for gate in cell.state.weight.detach().chunk(3):
                    nn.init.orthogonal_(gate)
        if self.settings.initialisation == "scaled":
            for cell in (self.first, self.second):
                _, update, _ = cell.input.bias.detach().chunk(3)
                initialise_chrono_bias(update)

    def forward(self, source: Tensor, features: Tensor | None, previous: Tensor) -> Tensor:
        state = self.encode_source(source, features)
        embedded = self._embed_target(previous, state.image)
        hidden, steps = state.hidden, []
        for projected in self.first.input(embedded).split(1, 1):
            hidden, context = self._advance_decoder(state, hidden, projected)
            steps.append((hidden, context))
        hiddens, contexts = (torch.cat(parts, 1) for parts in zip(*steps, strict=True))
        return self._compute_readout([hiddens, contexts, embedded], state.image)

    def encode_source(self, source: Tensor, features: Tensor | None) -> ConditionalGruState:
        fusion, dropout_rate = self.fusion, self.settings.recurrent_dropout * self.training
        image = self.compute_image(features, source)
        embedded = self._apply_dropout(self.source_embedding(source))
        embedded, mask = fusion.source_embeddings(embedded, self.create_source_mask(source), image)
        zeros = embedded.new_zeros(2, len(source), self.settings.hidden)
        annotations, summary = self.encoder(
            embedded, mask, fusion.encoder_state(zeros, image), dropout_rate
        )
        annotations, mask = self.fuse_encoder_output(annotations, mask, image)
        annotations = self._apply_dropout(annotations)
        hidden = fusion.decoder_state(self.bridge(summary), image).tanh()[:, None]
        return ConditionalGruState(
            hidden=hidden,
            source=self.attention.over(annotations, mask),
            image=image,
            fusion_memory=fusion.decoder_memory(image),
            first=self.first.create_recurrence(hidden, dropout_rate),
            second=self.second.create_recurrence(hidden, dropout_rate),
            second_input=DeferredGradientLinear.from_layer(self.second.input),
        )

    def decode_readout(
        self, state: ConditionalGruState, previous: Tensor, rows: Tensor | None
    ) -> tuple[Tensor, ConditionalGruState]:
        embedded = self._embed_target(previous, state.image)
        hidden, context = self._advance_decoder(state, state.hidden, self.first.input(embedded))
        readout = self._compute_readout([hidden, context, embedded], state.image)
        return readout, replace(state, hidden=hidden)

    def _advance_decoder(
        self, state: ConditionalGruState, hidden: Tensor, projected_input: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run both GRU cells for one step. Return the hidden state and the attention context."""
        proposal = state.first(projected_input, hidden)
        context, weights = state.source.read(proposal)
        observe("source_attention", weights)
        step = DecoderStep(previous=hidden, proposal=proposal)
        context = self.fusion.decoder_context(context, step, state.fusion_memory)
        return state.second(state.second_input(context), proposal), context
