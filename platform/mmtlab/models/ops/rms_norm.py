"""RMS normalisation, in a third of the passes over memory that autograd would make on a CPU."""

from typing import Any

import torch
from torch import Tensor


def apply_rms_norm(states: Tensor, epsilon: float) -> Tensor:
    """Return `states / √(mean(states²) + epsilon)`, with the mean over the last dimension."""
    normalised: Tensor = _RmsNorm.apply(states, epsilon)
    return normalised


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, epsilon: float) -> Tensor:
        norms = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        scales = (norms.square() / states.shape[-1] + epsilon).rsqrt()
        normalised: Tensor = states * scales
        ctx.save_for_backward(normalised, scales)
        return normalised

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        normalised, scales = ctx.saved_tensors
        means = torch.linalg.vecdot(gradient, normalised)[..., None] / gradient.shape[-1]
        return gradient.addcmul(normalised, means, value=-1).mul_(scales), None
