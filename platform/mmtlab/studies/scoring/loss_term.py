"""Measures how a training-only variant's loss term depends on its image."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmtlab.evaluation.significance import SIGNIFICANCE_LEVEL, estimate_mean
from mmtlab.models.training_hooks import run_training_hooks
from mmtlab.models.translator import Translator
from mmtlab.training.batches import Examples


@dataclass(frozen=True)
class LossTermResult:
    true_images_loss: float  # the mean per sentence
    shuffled_images_loss: float
    p_value: float  # of a paired t-test of those means
    trains_translator: bool  # the image changes the gradient of a weight that translating uses

    @property
    def failure_reason(self) -> str:
        is_lower = self.true_images_loss < self.shuffled_images_loss
        if not (is_lower and self.p_value < SIGNIFICANCE_LEVEL):
            return "its loss term is not lower with true images"
        return "" if self.trains_translator else "its image trains no weight that translates"


def measure_loss_term(
    model: Translator[Any], true_images: Examples, shuffled_images: Examples
) -> LossTermResult:
    """Compute the term on the same sentences with each set of images, as one batch."""
    true_losses, true_gradients = _compute_losses_and_gradients(model, true_images)
    shuffled_losses, shuffled_gradients = _compute_losses_and_gradients(model, shuffled_images)
    differences = (shuffled_losses - true_losses).double().cpu().numpy()
    return LossTermResult(
        float(true_losses.mean()),
        float(shuffled_losses.mean()),
        estimate_mean(differences[None]).p_value if differences.any() else 1.0,
        not all(torch.allclose(*x) for x in zip(true_gradients, shuffled_gradients, strict=True)),
    )


def _compute_losses_and_gradients(
    model: Translator[Any], examples: Examples
) -> tuple[Tensor, list[Tensor]]:
    """Return the loss terms, and their gradients for the weights that translating uses."""
    rows = list(range(len(examples.sources)))
    batch = examples.create_batch(rows, model.device)
    hook_inputs = examples.create_hook_inputs(rows, rows, model.device)
    # cuDNN's LSTM has no backward pass in evaluation mode.
    with torch.random.fork_rng(), torch.backends.cudnn.flags(enabled=False):
        torch.manual_seed(0)  # both calls mask the same tokens
        _, losses = run_training_hooks(
            model, batch.source, batch.target, batch.features, hook_inputs
        )
        logits = model.compute_forced_logits(batch.source, None, batch.target[:, :-1])
    weights = [x for x in model.parameters() if x.requires_grad]
    if not losses.requires_grad:
        return losses, []
    gradients = torch.autograd.grad(losses.sum(), weights, materialize_grads=True)
    logit_gradients = torch.autograd.grad(logits.sum(), weights, allow_unused=True)
    pairs = zip(gradients, logit_gradients, strict=True)
    return losses.detach(), [gradient for gradient, other in pairs if other is not None]
