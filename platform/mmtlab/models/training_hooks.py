"""Calls the hooks through which a fusion changes the training objective."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from mmtlab.models.fusion.base import TrainingBatch
from mmtlab.models.translator import Translator

_NO_IMAGE = -1


@dataclass(frozen=True)
class HookInputs:
    """What the hooks need besides a worker's own batch.

    Every worker reads the global batch's features, so a loss that contrasts images needs no
    collective and is the same for any number of workers.
    """

    global_features: Tensor | None
    image_ids: Tensor  # (global batch,): equal for equal features, and `_NO_IMAGE` for none
    local_indices: Tensor  # of this worker's sentences in the global batch
    shared_affix_lengths: tuple[int, int]  # of the prefix and the suffix that all sources share

    @classmethod
    def from_features(
        cls,
        global_features: Tensor | None,
        global_batch_size: int,
        local_indices: list[int],
        shared_affix_lengths: tuple[int, int],
        device: torch.device,
    ) -> Self:
        """`global_features` must be on the CPU. A row of NaN is a missing image."""
        image_ids = torch.full((global_batch_size,), _NO_IMAGE)
        if global_features is not None:
            rows, ids = global_features.flatten(1), dict[bytes, int]()
            image_ids = torch.tensor([ids.setdefault(x.tobytes(), len(ids)) for x in rows.numpy()])
            image_ids[rows[:, 0].isnan()] = _NO_IMAGE
            global_features = global_features.to(device)
        indices = torch.tensor(local_indices, device=device)
        return cls(global_features, image_ids.to(device), indices, shared_affix_lengths)


def run_training_hooks(
    model: Translator[Any],
    source: Tensor,
    target: Tensor,
    features: Tensor | None,
    inputs: HookInputs,
) -> tuple[Tensor, Tensor]:
    """Return the readouts of the cross-entropy's pass, and each sentence's loss term.

    The batch may continue with copies and negatives of its sentences, which get no loss term.
    """
    pad_id, previous = model.special_tokens.pad_id, target[:, :-1]
    readout, annotations, mask = model.run_teacher_forcing(
        _mask_source(model, source, inputs.shared_affix_lengths),
        None if model.spec.training_image_shape else features,
        previous,
    )
    rows = slice(len(inputs.local_indices))
    source, previous, target = source[rows], previous[rows], target[rows, 1:]
    features = None if features is None else features[rows]

    def standardise_features(values: Tensor | None) -> Tensor:
        return model.standardise_features(values, source, with_dropout=False).detach()

    @torch.no_grad()
    def compute_base_logits() -> Tensor:
        return model.get_base_translator().compute_forced_logits(source, None, previous)

    local_features = standardise_features(features)
    local_ids, global_ids = inputs.image_ids[inputs.local_indices, None], inputs.image_ids
    is_other_image = (local_ids != global_ids) & (torch.minimum(local_ids, global_ids) != _NO_IMAGE)
    if features is None or model.has_token_features:  # there are no images to contrast
        global_features, is_other_image = local_features[:0], is_other_image[:, :0]
    else:
        global_features = standardise_features(inputs.global_features)
    batch = TrainingBatch(
        annotations=annotations[rows],
        mask=mask[rows],
        target=target,
        target_mask=target != pad_id,
        features=local_features,
        has_image=local_ids[:, 0] != _NO_IMAGE,
        global_features=global_features,
        is_other_image=is_other_image,
        compute_logits=lambda: model.compute_logits(readout[rows]),
        compute_unmasked_logits=lambda: model.compute_logits(model(source, features, previous)),
        compute_base_logits=compute_base_logits,
    )
    return readout, model.fusion.compute_loss_term(batch)


def _mask_source(model: Translator[Any], source: Tensor, affix_lengths: tuple[int, int]) -> Tensor:
    prefix_length, suffix_length = affix_lengths
    positions = torch.arange(source.shape[1], device=source.device)
    ends = model.create_source_mask(source).sum(1, keepdim=True) - suffix_length
    is_maskable = (prefix_length <= positions) & (positions < ends)
    is_masked = model.fusion.select_masked_tokens(is_maskable) & is_maskable
    return source.masked_fill(is_masked, model.special_tokens.unknown_id)
