"""The output layer, softmax, cross-entropy and their gradients in one pass."""

from typing import Any

import torch
from torch import Tensor

from mmtlab.models.ops.frozen_loss import compute_frozen_cross_entropy
from mmtlab.models.ops.matmul import create_matmul

# On a CPU, a chunk's logits must fit in the cache; on a GPU, a chunk must saturate the device.
_CHUNK_ROWS = {"cpu": 256}
_ACCELERATOR_CHUNK_ROWS = 16384


def compute_cross_entropy(
    readout: Tensor,
    output_layer: tuple[Tensor, Tensor],
    targets: Tensor,
    pad_id: int,
    smoothing: float,
    consistency: float = 0.0,
) -> Tensor:
    """Return the label-smoothed loss, summed over the `targets` that are not `pad_id`.

    If `consistency` is nonzero, the two halves of the batch are the same sentences. The gradient
    then includes that of `consistency` times the KL divergence of each half's prediction from the
    other's, held constant, similar to R-Drop (Liang et al., 2021). The returned value excludes it.
    """
    readout, targets = readout.flatten(0, -2), targets.flatten()
    is_frozen = not any(x.requires_grad for x in output_layer)
    if is_frozen and readout.is_cpu and readout.dtype == torch.float32 and not consistency:
        return compute_frozen_cross_entropy(readout, *output_layer, targets, pad_id, smoothing)
    if consistency:  # interleave the halves, so that no chunk splits a pair
        readout, targets = (torch.stack(x.chunk(2), 1).flatten(0, 1) for x in (readout, targets))
    loss: Tensor = _FusedLoss.apply(readout, *output_layer, targets, pad_id, smoothing, consistency)
    return loss


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        readout: Tensor,
        weight: Tensor,
        bias: Tensor,
        targets: Tensor,
        pad_id: int,
        smoothing: float,
        consistency: float,
    ) -> Tensor:
        targets = targets[:, None]
        token_mask = (targets != pad_id).to(readout.dtype)
        masked_readout = readout * token_mask
        # The smoothing term's gradient is the same for every class, so it is added once.
        uniform_probability = smoothing / len(weight)
        weight_gradient = bias_gradient = None  # as they stay for a frozen output layer
        if ctx.needs_input_grad[1]:
            weight_gradient = -uniform_probability * masked_readout.sum(0)
            weight_gradient = weight_gradient.expand_as(weight).clone()
        if ctx.needs_input_grad[2]:
            bias_gradient = (-uniform_probability * token_mask.sum()).expand(len(weight)).clone()
        readout_gradient = torch.empty_like(readout)
        target_logit, target_probability = (
            torch.empty_like(token_mask),
            torch.empty_like(token_mask),
        )

        chunk_rows = min(
            len(readout), _CHUNK_ROWS.get(readout.device.type, _ACCELERATOR_CHUNK_ROWS)
        )
        compute_logits, backpropagate = create_matmul(weight.T, bias), create_matmul(weight)
        row_indices = torch.arange(chunk_rows, device=readout.device)[:, None]
        for start in range(0, len(readout), chunk_rows):
            rows, row_count = (
                slice(start, start + chunk_rows),
                min(chunk_rows, len(readout) - start),
            )
            target_indices = (row_indices[:row_count], targets[rows])
            logits = compute_logits(readout[rows])
            target_logit[rows] = logits[target_indices]
            errors = torch.softmax(logits, -1, out=logits)
            target_probability[rows] = errors[target_indices]
            if consistency:
                difference = errors[0::2] - errors[1::2]
                errors[0::2].add_(difference, alpha=consistency)
                errors[1::2].sub_(difference, alpha=consistency)
            # Not scatter_, which on a CPU converts the whole of a bfloat16 tensor twice.
            errors[target_indices] -= 1 - smoothing
            readout_gradient[rows] = backpropagate(errors)
            if weight_gradient is not None:
                weight_gradient.addmm_(errors.T, masked_readout[rows])
            if bias_gradient is not None:
                bias_gradient[None].addmm_(token_mask[rows].T, errors)

        mean_weight = weight.sum(0, keepdim=True) / len(weight)
        readout_gradient.sub_(mean_weight, alpha=smoothing).mul_(token_mask)
        ctx.gradients = (readout_gradient, weight_gradient, bias_gradient)

        negative_log_likelihood = (
            -target_probability.float().clamp_(min=torch.finfo(torch.float32).tiny).log()
        )
        mean_logit = readout @ mean_weight.T + bias.mean()
        return (
            (negative_log_likelihood + smoothing * (target_logit - mean_logit)) * token_mask
        ).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # scaled in place, so backward can run only once
        scaled = (None if x is None else x.mul_(scale.to(x.dtype)) for x in gradients)
        return *scaled, None, None, None, None
