"""A model's attention over image regions, for each word."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmtlab.decoding.translate import EnsembleMember
from mmtlab.models.observations import observing
from mmtlab.models.translator import pad_sequences
from mmtlab.text.tokenizer import Tokenizer


class ImageAttention(NamedTuple):
    side: str  # of the attending words: "source" or "target"
    words: Sequence[str]
    weights: Tensor  # (words, regions)


@torch.inference_mode()
def compute_image_attention(
    member: EnsembleMember, row: int, source: str, target: str, tokenizer: Tokenizer
) -> ImageAttention | None:
    """Force-decode `target`. Return None unless every token has an `image_attention`."""
    model = member.model
    [source_ids], [target_ids] = tokenizer.encode([source]), tokenizer.encode_targets([target])
    special_tokens = tokenizer.special_tokens
    tokens = [
        pad_sequences([ids], special_tokens.pad_id).to(model.device)
        for ids in (source_ids, [special_tokens.start_id, *target_ids])
    ]
    with observing() as observations:
        model(tokens[0], member.get_feature_batch([row]), tokens[1])
    steps = [step for step in observations["image_attention"] if step.ndim == 3]
    if not (steps and target_ids):
        return None
    side, text = ("target", target) if len(steps) > 1 else ("source", source)
    weights = torch.cat(steps, 1)[0].float().cpu()
    if len(weights) != tokens[side == "target"].shape[1]:
        return None
    token_counts = tokenizer.count_word_tokens(text.split())
    start = tokenizer.source_prefix_length if side == "source" else 0
    # Without a pretrained model's prefix, and the step that ends the sentence.
    weights = weights[start : start + sum(token_counts)]
    if len(weights) != sum(token_counts):
        return None
    by_word = weights.split(token_counts)
    return ImageAttention(side, text.split(), torch.stack([word.mean(0) for word in by_word]))
