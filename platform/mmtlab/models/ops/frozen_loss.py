"""Cross-entropy under a frozen output layer, in blocks of classes that fit in a CPU's cache."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

_MAX_BLOCK_CLASSES = 2048


def compute_frozen_cross_entropy(
    readout: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, pad_id: int, smoothing: float
) -> Tensor:
    """Return the label-smoothed loss, summed over the `targets` (rows,) that are not `pad_id`.

    Only `readout` (rows, width) gets a gradient.
    """
    is_token = targets != pad_id
    readout, targets = readout[is_token], targets[is_token]
    target_logits = torch.linalg.vecdot(readout, weight[targets]) + bias[targets]
    log_normalisers: Tensor = _LogSumExp.apply(readout, weight, bias)
    if smoothing:
        target_logits = target_logits.lerp(readout @ weight.mean(0) + bias.mean(), smoothing)
    return log_normalisers.sub(target_logits).sum()


class _LogSumExp(torch.autograd.Function):
    """log Σ exp(W x + b), and its gradient softmax(W x + b) W, in one pass over blocks of W."""

    @staticmethod
    def forward(ctx: Any, readout: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        log_sums = readout.new_full((len(readout), 1), -torch.inf)
        gradient = torch.zeros_like(readout)
        block_count = math.ceil(len(weight) / _MAX_BLOCK_CLASSES)
        for block_weight, block_bias in zip(
            weight.chunk(block_count), bias.chunk(block_count), strict=True
        ):
            logits = linear(readout, block_weight, block_bias if block_bias.any() else None)
            max_logits = logits.amax(1, keepdim=True)
            probabilities = torch.softmax(logits, 1, out=logits)  # within the block
            block_log_sums = max_logits - probabilities.amax(1, keepdim=True).log()
            gradient.lerp_(probabilities @ block_weight, (block_log_sums - log_sums).sigmoid())
            log_sums = log_sums.logaddexp(block_log_sums)
        ctx.save_for_backward(gradient)
        return log_sums[:, 0]

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor, None, None]:
        [gradient] = ctx.saved_tensors
        return gradient * scales[:, None], None, None
