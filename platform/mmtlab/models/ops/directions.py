"""Reverses padded sequences, for the backward direction of a recurrent encoder."""

import torch
from torch import Tensor


class SequenceReverser:
    def __init__(self, mask: Tensor) -> None:
        """`mask` is (batch, time), and false at the trailing padding."""
        self._last_indices = mask.sum(1) - 1
        self._rows = torch.arange(len(mask), device=mask.device)
        positions = torch.arange(mask.shape[1], device=mask.device)
        indices = (self._last_indices[:, None] - positions) % len(positions)
        self._reversed_indices = (self._rows[:, None] * len(positions) + indices).flatten()

    def reverse_sequences(self, sequences: Tensor) -> Tensor:
        """Reverse each of `sequences` within its own length, so that its padding stays last."""
        return sequences.flatten(0, 1).index_select(0, self._reversed_indices).view_as(sequences)

    def concatenate_directions(
        self, forwards: Tensor, reversed_outputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return annotations (batch, time, 2 width) and summary [h←₁; h→_N] (batch, 2 width)."""
        backwards = self.reverse_sequences(reversed_outputs)
        summary = torch.cat([backwards[:, 0], forwards[self._rows, self._last_indices]], -1)
        return torch.cat([forwards, backwards], -1), summary
