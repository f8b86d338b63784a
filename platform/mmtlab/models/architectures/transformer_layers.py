"""The Transformer's layers (Vaswani et al., 2017)."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mmtlab.models.observations import is_observed, observe
from mmtlab.models.ops.dropout import apply_dropout
from mmtlab.models.ops.indexed_attention import IndexedAttention, KeyValueTable
from mmtlab.models.ops.matmul import Linear
from mmtlab.models.spec import ModelSettings

# Excludes the cuDNN backend, which compiles a plan for every new batch shape.
_ATTENTION_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class KeyValueCache(NamedTuple):
    """The projected keys and values that queries attend to."""

    keys: Tensor  # (batch, heads, length, width of a head)
    values: Tensor
    attention_bias: Tensor | None  # added to the scores: 0, or -inf at masked positions


class LayerTables(NamedTuple):
    """A decoder layer's keys and values during a search."""

    source: Tensor  # (batch × source time, 2 × width)
    target: KeyValueTable  # has a row for each token that any hypothesis has read


class MultiHeadAttention(nn.Module):
    def __init__(self, width: int, heads: int, observation_name: str = "") -> None:
        super().__init__()
        self.heads, self._observation_name = heads, observation_name
        self.query = Linear(width, width)
        self.key_value = Linear(width, 2 * width)
        self.output = Linear(width, width)

    def project_keys_values(self, states: Tensor, attention_bias: Tensor | None) -> KeyValueCache:
        projected = self.key_value(states).unflatten(-1, (2, self.heads, -1))
        keys, values = projected.permute(2, 0, 3, 1, 4).contiguous()
        return KeyValueCache(keys, values, attention_bias)

    def forward(self, states: Tensor, cache: KeyValueCache) -> Tensor:
        queries = self.query(states).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        is_recorded = self._observation_name and is_observed()
        if queries.is_cuda and not is_recorded:
            with sdpa_kernel(_ATTENTION_KERNELS):
                attended = nn.functional.scaled_dot_product_attention(queries, *cache)
        else:  # a CPU's fused kernel is slow on short sequences
            scores = (queries @ cache.keys.mT).mul_(queries.shape[-1] ** -0.5)
            if cache.attention_bias is not None:
                scores = scores.add_(cache.attention_bias)
            weights = compute_short_softmax(scores)
            if is_recorded:
                observe(self._observation_name, weights.mean(1))
            attended = weights @ cache.values
        output: Tensor = self.output(attended.transpose(1, 2).flatten(2))
        return output

    def attend_to_table(self, states: Tensor, table: Tensor, attention: IndexedAttention) -> Tensor:
        output: Tensor = self.output(attention.attend(self.query(states), table))
        return output


def compute_short_softmax(scores: Tensor) -> Tensor:
    """Softmax over the last axis, computed on the transpose since short rows vectorise poorly."""
    return scores.flatten(0, -2).T.contiguous().softmax(0).T.contiguous().view_as(scores)


class Residual(nn.Module):
    """x + dropout(f(x)), with a layer norm after the sum or before f."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.norm, self._settings = nn.LayerNorm(settings.embedding), settings

    def forward(self, states: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        is_pre_norm, rate = self._settings.norm == "before", self._settings.dropout * self.training
        summed = states + apply_dropout(
            sublayer(self.norm(states) if is_pre_norm else states), rate
        )
        output: Tensor = summed if is_pre_norm else self.norm(summed)
        return output


class EncoderLayer(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.embedding
        self.attention = MultiHeadAttention(width, settings.heads)
        self.feed_forward = _build_feed_forward(settings)
        self.attending, self.feeding = Residual(settings), Residual(settings)

    def forward(self, states: Tensor, attention_bias: Tensor) -> Tensor:
        states = self.attending(
            states,
            lambda x: self.attention(x, self.attention.project_keys_values(x, attention_bias)),
        )
        output: Tensor = self.feeding(states, self.feed_forward)
        return output


class DecoderLayer(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.embedding
        self.attention = MultiHeadAttention(width, settings.heads)
        self.source_attention = MultiHeadAttention(width, settings.heads, "source_attention")
        self.feed_forward = _build_feed_forward(settings)
        self.attending, self.reading, self.feeding = (Residual(settings) for _ in range(3))

    def forward(self, states: Tensor, source_cache: KeyValueCache, causal_bias: Tensor) -> Tensor:
        """Process all positions of `states` (batch, time, width) in parallel."""
        states = self.attending(
            states, lambda x: self.attention(x, self.attention.project_keys_values(x, causal_bias))
        )
        states = self.reading(states, lambda x: self.source_attention(x, source_cache))
        output: Tensor = self.feeding(states, self.feed_forward)
        return output

    def create_tables(self, annotations: Tensor) -> LayerTables:
        source_rows = self.source_attention.key_value(annotations).flatten(0, 1)
        return LayerTables(KeyValueTable().append_rows(source_rows), KeyValueTable())

    def decode_step(
        self,
        states: Tensor,
        tables: LayerTables,
        target: IndexedAttention,
        source: IndexedAttention,
    ) -> Tensor:
        """Process one position of each hypothesis in `states` (hypotheses, width)."""

        def attend_to_target(inputs: Tensor) -> Tensor:
            table = tables.target.append_rows(self.attention.key_value(inputs))
            return self.attention.attend_to_table(inputs, table, target)

        states = self.reading(
            self.attending(states, attend_to_target),
            lambda x: self.source_attention.attend_to_table(x, tables.source, source),
        )
        output: Tensor = self.feeding(states, self.feed_forward)
        return output


def _build_feed_forward(settings: ModelSettings) -> nn.Module:
    width, hidden = settings.embedding, settings.hidden
    return nn.Sequential(Linear(width, hidden), nn.ReLU(), Linear(hidden, width))
