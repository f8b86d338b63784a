"""Attention in which each query reads its own rows of a table of keys and values.

Beam search then reorders and drops indices, and never copies a cache.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mmtlab.models.ops.sparsity import SparsityPattern


class KeyValueTable:
    """Holds a key and then a value in each row. Rows are only appended, so indices stay valid."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0)
        self.row_count = 0

    def append_rows(self, rows: Tensor) -> Tensor:
        """Append `rows` (count, 2 × width), and return all rows of the table."""
        start, self.row_count = self.row_count, self.row_count + len(rows)
        if self.row_count > len(self._buffer):
            previous = self._buffer
            dtype = torch.promote_types(rows.dtype, torch.float32)  # as sparse products require
            self._buffer = rows.new_empty(2 * self.row_count, rows.shape[1], dtype=dtype)
            if start:
                self._buffer[:start] = previous[:start]
        self._buffer[start : self.row_count] = rows
        return self._buffer[: self.row_count]


class IndexedAttention:
    """Scaled dot-product attention, which all layers of a decoding step share.

    Args:
        indices: The table rows (queries, length) that each query attends to.
        bias: Added to the scores (queries, length): 0, or -inf at padding.
        head_count: The number of attention heads.
    """

    def __init__(self, indices: Tensor, bias: Tensor | None, head_count: int) -> None:
        self._indices, self._head_count = indices, head_count
        self._bias = None if bias is None else bias[:, None]

    def attend(self, queries: Tensor, table: Tensor) -> Tensor:
        """Return the contexts of `queries` (queries, width), given a `KeyValueTable`'s rows."""
        heads = queries.to(table.dtype).unflatten(1, (self._head_count, -1))
        attend = self._attend_in_place if queries.is_cpu else self._attend_to_copies
        return attend(heads, table).reshape_as(queries).to(queries.dtype)

    def _attend_to_copies(self, heads: Tensor, table: Tensor) -> Tensor:
        rows = table[self._indices].unflatten(-1, (2, self._head_count, -1))
        keys, values = rows.permute(2, 0, 3, 1, 4)  # each (queries, heads, length, head width)
        bias = None if self._bias is None else self._bias[:, None].to(heads.dtype)
        return scaled_dot_product_attention(heads[:, :, None], keys, values, bias)

    def _attend_in_place(self, heads: Tensor, table: Tensor) -> Tensor:
        """On a CPU, sparse products are several times faster than batches of tiny dense ones."""
        vectors = table.view(-1, head_width := heads.shape[-1])
        scores = self._pattern.sample_product(heads.flatten(0, 1), vectors)
        scores = scores.view(*heads.shape[:2], -1).mul_(head_width**-0.5)
        weights = (scores if self._bias is None else scores.add_(self._bias)).softmax(-1)
        return self._pattern.multiply_values(weights.flatten(), vectors[self._head_count :])

    @cached_property
    def _pattern(self) -> SparsityPattern:
        """For each head of each query, the indices of its keys among the table's head vectors."""
        head_indices = torch.arange(self._head_count)[:, None]
        columns = (2 * self._head_count * self._indices[:, None] + head_indices).flatten()
        return SparsityPattern(torch.arange(0, len(columns) + 1, self._indices.shape[1]), columns)
