"""Measures a model's dependence on its image after every epoch."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from mmtlab.evaluation.wrong_images import score_wrong_images
from mmtlab.models.observations import observing
from mmtlab.models.translator import Translator
from mmtlab.training.batches import Batch, Examples

_GROUP_COUNT, _SENTENCES_PER_GROUP = 3, 48


@torch.inference_mode()
def measure_image_use(model: Translator[Any], validation: Examples) -> dict[str, float]:
    """Return the means of the fusion's gates and attention shares, and its image awareness.

    They are measured under teacher forcing, on unpadded targets of the most frequent lengths.
    """
    if validation.features is None:
        return {}
    rows_by_length = defaultdict(list)
    for row, target in enumerate(validation.targets):
        rows_by_length[len(target)].append(row)
    measurements: dict[str, list[Tensor]] = defaultdict(list)
    for rows in sorted(rows_by_length.values(), key=len)[-_GROUP_COUNT:]:
        batch = validation.create_batch(rows[:_SENTENCES_PER_GROUP], model.device)
        with observing() as observations:
            true_scores = model.compute_log_probabilities(
                batch.source, batch.features, batch.target
            )
        for name, values in observations.items():
            measurements[name] += values if name.endswith(("_gate", "_share")) else ()
        for is_image in observations["image_words"]:
            shares = (
                (weights * is_image[:, None]).sum(-1)
                for weights in observations["source_attention"]
                if weights.shape[-1] == is_image.shape[-1]  # `encoder_output` may change the length
            )
            measurements["image_attention_share"] += shares
        # Token features belong to their own sentence, so they cannot be shuffled.
        if len(rows) > 1 and not model.has_token_features:
            measurements["image_awareness"].append(
                _compute_token_awareness(model, batch, true_scores)
            )
    return {
        name: float(torch.cat([part.flatten().float() for part in parts]).mean())
        for name, parts in measurements.items()
        if parts
    }


def _compute_token_awareness(model: Translator[Any], batch: Batch, true_scores: Tensor) -> Tensor:
    """Subtract from `true_scores` the log-probabilities with the previous row's image."""

    def score_tokens(features: Tensor) -> Tensor:
        return model.compute_log_probabilities(batch.source, features, batch.target).cpu()

    assert batch.features is not None
    scores = score_wrong_images(true_scores.cpu(), score_tokens, [batch.features.roll(1, 0)])
    return torch.from_numpy(scores.awareness).to(model.device)
