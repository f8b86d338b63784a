"""The hooks through which a fusion modifies an architecture's computation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Sizes:
    """The layer widths of the model that a fusion is part of.

    Attributes:
        embedding: The width of a token embedding.
        hidden: The width of the decoder state.
        context: The width of the encoder output; if recurrent, half is from each direction.
        image: The width of an image feature vector.
        image_hidden: The width of the hidden layer of an image projection.
    """

    embedding: int
    hidden: int
    context: int
    image: int
    image_hidden: int


class DecoderStep(NamedTuple):
    """Decoder states (batch, beam, hidden). In training the beam width is 1."""

    previous: Tensor  # sₜ₋₁
    proposal: Tensor  # s′, the first GRU's output


@dataclass(frozen=True)
class TrainingBatch:
    """The argument of `Fusion.compute_loss_term`: one worker's sentences of a training step.

    Features are standardised, and have no dropout. Logits are (batch, target time, vocabulary).

    Attributes:
        annotations: The output of `encoder_output` in the cross-entropy's pass.
        mask: The boolean mask (batch, time) of `annotations`.
        target: The token ids (batch, target time) that the logits predict.
        target_mask: False where `target` is padding.
        features: Each sentence's image features (batch, [regions,] image).
        has_image: False (batch,) for a sentence whose image is missing.
        global_features: The features (global batch, [regions,] image) of every worker's sentences.
        is_other_image: True (batch, global batch) where both images exist and are different.
        compute_logits: Returns the logits of the cross-entropy's pass.
        compute_unmasked_logits: Returns the logits of a new pass that ignores
            `select_masked_tokens`, and in which a training-only variant also gets its image.
        compute_base_logits: Returns the frozen pretrained translator's logits for the unmasked
            source, with no image, adapters or gradient. It requires `needs_pretrained=True`.
    """

    annotations: Tensor
    mask: Tensor
    target: Tensor
    target_mask: Tensor
    features: Tensor
    has_image: Tensor
    global_features: Tensor
    is_other_image: Tensor
    compute_logits: Callable[[], Tensor]
    compute_unmasked_logits: Callable[[], Tensor]
    compute_base_logits: Callable[[], Tensor]


class Fusion(nn.Module):
    """The base class of variants. Every hook is the identity until a subclass overrides it.

    In each hook, `image` is the result of `see`, with one row per sentence for any beam width.

    Args:
        sizes: The model's layer widths. A subclass's other arguments are `model.fusion` settings.
    """

    extra_source_width = 0  # by how much `source_embeddings` widens each embedding
    extra_context_width = 0  # by how much `decoder_context` widens the context

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()

    def initialise(self) -> None:
        """Adjust the fusion's weights, after the architecture has randomly initialised them."""

    def see(self, features: Tensor) -> Tensor:
        """Compute `image` once per sentence, from `features` (batch, [regions,] image)."""
        return features

    def source_embeddings(
        self, embedded: Tensor, mask: Tensor, image: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the source embeddings (batch, time, embedding) and their boolean mask.

        The length may change, but padding must come last.
        """
        return embedded, mask

    def encoder_state(self, state: Tensor, image: Tensor) -> Tensor:
        """Return the initial encoder state (2, batch, context / 2), forward direction first."""
        return state

    def encoder_output(
        self, annotations: Tensor, mask: Tensor, image: Tensor
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the encoder output (batch, time, context).

        To change its length or its mask, return it together with a boolean mask (batch, time).
        """
        return annotations

    def decoder_state(self, activation: Tensor, image: Tensor) -> Tensor:
        """Return the initial decoder state (batch, hidden), before its tanh."""
        return activation

    def target_embeddings(self, embedded: Tensor, image: Tensor) -> Tensor:
        """Return the target embeddings (batch, time or beam, embedding)."""
        return embedded

    def decoder_memory(self, image: Tensor) -> Any:
        """Return the `memory` argument of `decoder_context`. `[rows]` must select its sentences."""
        return image

    def decoder_context(self, context: Tensor, step: DecoderStep, memory: Any) -> Tensor:
        """Return the input (batch, beam, context) of the second GRU and the readout."""
        return context

    def readout(self, activation: Tensor, image: Tensor) -> Tensor:
        """Return the output layer's input (batch, time or beam, embedding), before any tanh."""
        return activation

    def select_masked_tokens(self, is_maskable: Tensor) -> Tensor:
        """Return where training replaces the source (batch, time) with the unknown token.

        `is_maskable` is false for padding, and for the tokens with which every training source
        starts or ends, such as a pretrained translator's prompt and end token.
        """
        return torch.zeros_like(is_maskable)

    def compute_loss_term(self, batch: TrainingBatch) -> Tensor:
        """Return the loss (batch,) that is added to each sentence's summed cross-entropy."""
        return batch.annotations.new_zeros(len(batch.annotations))

    def combine_logits(self, logits: Tensor, base_logits: Tensor) -> Tensor:
        """Return the logits (batch, time or beam, vocabulary) that translating and scoring use.

        `base_logits` are the frozen pretrained translator's. It requires `needs_pretrained=True`.
        """
        return logits
