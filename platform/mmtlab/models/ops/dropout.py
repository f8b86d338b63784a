"""Dropout masks from bulk random bits, several times faster on a CPU than `bernoulli_`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_QUANTISATION_LEVELS = 1 << 8


def create_dropout_mask(reference: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    """Return a mask with mean 1 that is zero with probability `rate`, rounded to 1/256."""
    element_count, threshold = (
        math.prod(shape),
        min(round(rate * _QUANTISATION_LEVELS), _QUANTISATION_LEVELS - 1),
    )
    random_bits = torch.empty(-(-element_count // 8), dtype=torch.int64, device=reference.device)
    levels = random_bits.random_(-(2**63), None).view(torch.uint8)[:element_count].view(*shape)
    # Kept as bytes, because booleans convert eight times more slowly.
    return (
        levels.ge_(threshold)
        .to(reference.dtype)
        .mul_(_QUANTISATION_LEVELS / (_QUANTISATION_LEVELS - threshold))
    )


def apply_dropout(values: Tensor, rate: float, shared_over_time: bool = False) -> Tensor:
    """Apply dropout to `values` (batch, time, width).

    `shared_over_time` uses one mask for all time steps.
    """
    if not rate:
        return values
    shape = (len(values), 1, values.shape[-1]) if shared_over_time else values.shape
    return values * create_dropout_mask(values, shape, rate)
