from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn.functional import kl_div, pad

from mmtlab.models.fusion.base import Fusion, Sizes, TrainingBatch
from mmtlab.models.fusion.registry import variant
from mmtlab.utils.search_space import Range
from mmtlab.vision.feature_spec import Features


@variant(
    "zerommt",
    features=Features.POOLED,
    space={"model.fusion.kl_weight": Range(0.03, 1.0, log=True)},
    needs_pretrained=True,
)
class ZeroMmtFusion(Fusion):
    """Adapts a frozen translator to read v = LayerNorm(ReLU(W q + b)) + e (Futeral et al., 2024).

    v precedes the source embeddings, and is removed from the encoder's output. The loss is the
    cross-entropy given a partly masked source, plus λ KL(frozen ‖ adapted) given the whole source.
    Decoding uses classifier-free guidance: z = z_text + γ(z_image − z_text).
    """

    def __init__(
        self,
        sizes: Sizes,
        mask_rate: Annotated[float, Field(ge=0, le=1)] = 0.25,
        kl_weight: NonNegativeFloat = 0.1,
        guidance_scale: NonNegativeFloat = 1.25,
    ) -> None:
        super().__init__(sizes)
        self.mask_rate, self.kl_weight, self.guidance_scale = mask_rate, kl_weight, guidance_scale
        self.project = nn.Linear(sizes.image, sizes.embedding)
        self.norm = nn.LayerNorm(sizes.embedding)
        self.modality = nn.Parameter(torch.zeros(sizes.embedding))  # e

    def see(self, features: Tensor) -> Tensor:
        normalised: Tensor = self.norm(self.project(features).relu())
        return normalised + self.modality  # (batch, embedding)

    def source_embeddings(
        self, embedded: Tensor, mask: Tensor, image: Tensor
    ) -> tuple[Tensor, Tensor]:
        return torch.cat([image[:, None], embedded], 1), pad(mask, (1, 0), value=True)

    def encoder_output(
        self, annotations: Tensor, mask: Tensor, image: Tensor
    ) -> tuple[Tensor, Tensor]:
        return annotations[:, 1:], mask[:, 1:]

    def select_masked_tokens(self, is_maskable: Tensor) -> Tensor:
        return torch.rand_like(is_maskable, dtype=torch.float32) < self.mask_rate

    def compute_loss_term(self, batch: TrainingBatch) -> Tensor:
        frozen = batch.compute_base_logits().float().log_softmax(-1)  # (batch, time, vocabulary)
        adapted = batch.compute_unmasked_logits().float().log_softmax(-1)
        divergences = kl_div(adapted, frozen, reduction="none", log_target=True).sum(-1)
        return self.kl_weight * (divergences * batch.target_mask).sum(1)

    def combine_logits(self, logits: Tensor, base_logits: Tensor) -> Tensor:
        return base_logits + self.guidance_scale * (logits - base_logits)
