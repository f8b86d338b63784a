"""An encoder-decoder Transformer with one embedding matrix for both languages."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from mmtlab.models.architectures.transformer_layers import DecoderLayer, EncoderLayer, LayerTables
from mmtlab.models.ops.attention import create_padding_bias
from mmtlab.models.ops.dropout import apply_dropout
from mmtlab.models.ops.indexed_attention import IndexedAttention
from mmtlab.models.spec import ModelSpec
from mmtlab.models.translator import Translator
from mmtlab.text.tokenizer import SpecialTokens


@dataclass(frozen=True)
class TransformerState:
    tables: tuple[LayerTables, ...]  # for each layer; all states of a search share them
    source_indices: Tensor  # (batch, source time), into the source tables
    source_bias: Tensor  # (batch, source time): 0, or -inf at padding
    target_indices: Tensor  # (batch, beam, time), into the target tables
    image: Tensor

    def reorder_hypotheses(self, parents: Tensor) -> TransformerState:
        indices = self.target_indices.take_along_dim(parents[..., None], 1)
        return replace(self, target_indices=indices)

    def select_sentences(self, rows: Tensor) -> TransformerState:
        parts = (self.source_indices, self.source_bias, self.target_indices, self.image)
        return TransformerState(self.tables, *(part[rows] for part in parts))


class TransformerTranslator(Translator[TransformerState]):
    def __init__(self, spec: ModelSpec, special_tokens: SpecialTokens) -> None:
        settings, width = spec.settings, spec.settings.embedding
        super().__init__(spec, special_tokens, hidden=width, context=width)
        self.embedding = nn.Embedding(spec.source_vocabulary, width)
        extra_width = self.fusion.extra_source_width
        self.narrow = nn.Linear(width + extra_width, width) if extra_width else nn.Identity()
        self.encoder = nn.ModuleList(EncoderLayer(settings) for _ in range(settings.layers))
        self.decoder = nn.ModuleList(DecoderLayer(settings) for _ in range(settings.layers))
        final_norm = nn.LayerNorm if settings.norm == "before" else nn.Identity
        self.encoder_norm, self.decoder_norm = final_norm(width), final_norm(width)
        self.output = nn.Linear(width, spec.target_vocabulary)
        if settings.tied_output:
            del self.output.weight

    def get_output_layer(self) -> tuple[Tensor, Tensor]:
        bias = self.output.bias
        # Target tokens have the lowest ids in the joint vocabulary.
        is_tied = self.settings.tied_output
        return self.embedding.weight[: len(bias)] if is_tied else self.output.weight, bias

    def _initialise_layers(self) -> None:
        for name, weight in self.named_parameters():
            if name in ("embedding.weight", "output.weight"):
                nn.init.normal_(weight, std=self.settings.embedding**-0.5)
            elif weight.ndim == 2:
                nn.init.xavier_uniform_(weight, gain=0.5**0.5 if "query" in name else 1)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)
        if isinstance(self.narrow, nn.Linear):  # starts as the identity on the embeddings
            width = self.settings.embedding
            nn.init.eye_(self.narrow.weight[:, :width])
            # Scales a unit vector to an embedding's norm.
            nn.init.normal_(self.narrow.weight[:, width:])

    def forward(self, source: Tensor, features: Tensor | None, previous: Tensor) -> Tensor:
        annotations, bias, image = self._run_encoder(source, features)
        caches = [
            layer.source_attention.project_keys_values(annotations, bias[:, None, None])
            for layer in self._decoder_layers
        ]
        embedded = self.fusion.target_embeddings(self._embed_tokens(previous), image)
        states, length = self._add_position_encodings(embedded), previous.shape[1]
        causal_bias = states.new_full((length, length), -torch.inf).triu_(1)
        for layer, cache in zip(self.decoder, caches, strict=True):
            states = layer(states, cache, causal_bias)
        return self.fusion.readout(self.decoder_norm(states), image)

    def encode_source(self, source: Tensor, features: Tensor | None) -> TransformerState:
        annotations, bias, image = self._run_encoder(source, features)
        tables = tuple(layer.create_tables(annotations) for layer in self._decoder_layers)
        source_indices = torch.arange(bias.numel(), device=self.device).view_as(bias)
        return TransformerState(tables, source_indices, bias, source_indices[:, None, :0], image)

    def decode_readout(
        self, state: TransformerState, previous: Tensor, rows: Tensor | None
    ) -> tuple[Tensor, TransformerState]:
        rows = torch.arange(previous.numel(), device=self.device) if rows is None else rows
        sentences, position = rows // previous.shape[1], state.target_indices.shape[2]
        new_indices = rows.new_zeros(previous.numel())
        new_indices[rows] = state.tables[0].target.row_count + torch.arange(
            len(rows), device=self.device
        )
        indices = torch.cat([state.target_indices, new_indices.view(*previous.shape, 1)], 2)
        heads = self.settings.heads
        target = IndexedAttention(indices.flatten(0, 1)[rows], None, heads)
        source = IndexedAttention(
            state.source_indices[sentences], state.source_bias[sentences], heads
        )
        embedded = self.fusion.target_embeddings(self._embed_tokens(previous), state.image)
        encoding = self._compute_position_encodings(position + 1, embedded)[position]
        states = embedded.flatten(0, 1).index_select(0, rows).add_(encoding)
        for layer, tables in zip(self._decoder_layers, state.tables, strict=True):
            states = layer.decode_step(states, tables, target, source)
        outputs = states.new_zeros(embedded.shape)
        outputs.flatten(0, 1).index_copy_(0, rows, self.decoder_norm(states))
        return self.fusion.readout(outputs, state.image), replace(state, target_indices=indices)

    def _run_encoder(
        self, source: Tensor, features: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the annotations, their attention bias (batch, time), and the hooks' `image`."""
        image = self.compute_image(features, source)
        embedded, mask = self.fusion.source_embeddings(
            self._embed_tokens(source), self.create_source_mask(source), image
        )
        states = self._add_position_encodings(self.narrow(embedded))
        attention_bias = create_padding_bias(mask, states)[:, None, None]
        for layer in self.encoder:
            states = layer(states, attention_bias)
        states, mask = self.fuse_encoder_output(self.encoder_norm(states), mask, image)
        return states, create_padding_bias(mask, states), image

    @property
    def _decoder_layers(self) -> list[DecoderLayer]:
        return [layer for layer in self.decoder if isinstance(layer, DecoderLayer)]

    def _embed_tokens(self, tokens: Tensor) -> Tensor:
        scaled: Tensor = self.embedding(tokens) * self.settings.embedding**0.5
        return scaled

    def _add_position_encodings(self, embedded: Tensor) -> Tensor:
        summed = embedded + self._compute_position_encodings(embedded.shape[1], embedded)
        return apply_dropout(summed, self.settings.dropout * self.training)

    def _compute_position_encodings(self, length: int, reference: Tensor) -> Tensor:
        """Return (length, embedding): sines in the first half of each row, then cosines."""
        dtype = torch.promote_types(reference.dtype, torch.float32)
        half = self.settings.embedding // 2
        frequencies = 10_000 ** -(torch.arange(half, dtype=dtype, device=reference.device) / half)
        angles = torch.arange(length, dtype=dtype, device=reference.device)[:, None] * frequencies
        return torch.cat([angles.sin(), angles.cos()], -1).to(reference.dtype)
