"""Muon (Jordan et al., 2024): orthogonalised momentum for the hidden weight matrices.

It takes the same steps as `torch.optim.Muon` with `match_rms_adamw`, so AdamW's learning rate
and weight decay apply. That class is unbatched and always uses bfloat16, which many CPUs emulate.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mmtlab.models.translator import Translator

_MOMENTUM = 0.95
_QUINTIC_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # drives singular values towards 1
_NEWTON_SCHULZ_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2  # typical, at a learning rate of 1


def select_hidden_matrices(model: Translator[Any]) -> list[Tensor]:
    """Return all matrices but embeddings and the output layer, whose rows update unevenly."""
    vocabulary_tables = {
        module.weight for module in model.modules() if isinstance(module, nn.Embedding)
    }
    vocabulary_tables |= {
        weight for name, weight in model.named_parameters() if name.startswith("output.")
    }
    return [
        x
        for x in model.parameters()
        if x.ndim == 2 and min(x.shape) > 1 and x not in vocabulary_tables
    ]


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        pairs_by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                pairs_by_shape[weight.shape].append((weight, weight.grad))
                if not (state := self.state[weight]):
                    state["momentum"] = torch.zeros_like(weight)
        for shape, pairs in pairs_by_shape.items():
            weights, gradients = zip(*pairs, strict=True)
            momenta = [self.state[weight]["momentum"] for weight in weights]
            torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
            nesterov_updates = torch.stack(torch._foreach_lerp(gradients, momenta, _MOMENTUM))
            updates = _orthogonalise_matrices(nesterov_updates.to(self._dtype)).to(weights[0].dtype)
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            step_size = _ADAMW_UPDATE_RMS * max(shape) ** 0.5 * group["lr"]
            torch._foreach_add_(weights, updates.unbind(), alpha=-step_size)


def _orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Newton-Schulz iteration on (batch, rows, columns)."""
    a, b, c = _QUINTIC_COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrices.mT @ matrices if is_tall else matrices @ matrices.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(0, 1, 2).add_(a)
        matrices = matrices @ factor if is_tall else factor @ matrices
    return matrices
