"""The training objective: cross-entropy, a fusion's loss term, and a max-margin loss."""

from typing import Any

import torch
from torch import Tensor, nn

from mmtlab.models.ops.loss import compute_cross_entropy
from mmtlab.models.training_hooks import run_training_hooks
from mmtlab.models.translator import Translator
from mmtlab.training.batches import Batch
from mmtlab.training.settings import TrainingSettings


def compute_objective(
    model: Translator[Any], batch: Batch, settings: TrainingSettings
) -> tuple[Tensor, Tensor]:
    """Return the summed loss and its cross-entropy term.

    `batch` has its sentences once per forward pass, then their negatives if `margin_weight` is set.
    """
    loss_term = None
    if batch.hook_inputs:
        readout, loss_term = run_training_hooks(
            model, batch.source, batch.target, batch.features, batch.hook_inputs
        )
    else:
        readout = model(batch.source, batch.features, batch.target[:, :-1])
    targets = batch.target[:, 1:]
    pad_id = model.special_tokens.pad_id
    sentence_count = len(targets) // (settings.forward_pass_count + bool(settings.margin_weight))
    positive_count = sentence_count * settings.forward_pass_count
    cross_entropy = compute_cross_entropy(
        # Slice only if necessary, because the gradient of a slice is a copy.
        readout[:positive_count] if settings.margin_weight else readout,
        model.get_output_layer(),
        targets[:positive_count],
        pad_id,
        settings.label_smoothing,
        settings.consistency,
    )
    cross_entropy = cross_entropy / settings.forward_pass_count
    loss = cross_entropy if loss_term is None else cross_entropy + loss_term.sum()
    if not settings.margin_weight:
        return loss, cross_entropy
    pairs = slice(positive_count - sentence_count, None)
    margin_losses = _compute_margin_losses(
        model.compute_logits(readout[pairs]), targets[pairs], pad_id, settings.margin
    )
    is_distinct = _differs_from_negative(batch.source[pairs])
    if batch.features is not None and model.spec.image_shape:
        is_distinct |= _differs_from_negative(batch.features[pairs].nan_to_num())
    margin_loss = settings.margin_weight * (margin_losses * is_distinct).sum()
    return loss + margin_loss, cross_entropy


def _compute_margin_losses(logits: Tensor, targets: Tensor, pad_id: int, margin: float) -> Tensor:
    """max(0, m |y| − log p(y | true input) + log p(y | negative)), for each sentence."""
    token_losses = nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=pad_id, reduction="none"
    )
    positive_losses, negative_losses = token_losses.view_as(targets).sum(1).chunk(2)
    lengths = (targets[: len(positive_losses)] != pad_id).sum(1)
    return (margin * lengths + positive_losses - negative_losses).relu()


def _differs_from_negative(inputs: Tensor) -> Tensor:
    """Compare the two halves of `inputs` by row. An identical negative carries no signal."""
    return torch.ne(*inputs.flatten(1).chunk(2)).any(1)
