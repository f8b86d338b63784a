from torch import Tensor, nn

from mmtlab.models.fusion.base import Fusion, Sizes
from mmtlab.models.fusion.registry import IMAGE_DROPOUT, variant
from mmtlab.models.observations import observe
from mmtlab.vision.feature_spec import Features


@variant("gated", features=Features.POOLED, space=IMAGE_DROPOUT)
class GatedFusion(Fusion):
    """v = W q + b; Λ = σ(W_g[H; v]); the encoder's output becomes H + Λ ⊙ v (Wu et al., 2021)."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.project = nn.Linear(sizes.image, sizes.context)
        self.gate = nn.Linear(2 * sizes.context, sizes.context, bias=False)

    def encoder_output(self, annotations: Tensor, mask: Tensor, image: Tensor) -> Tensor:
        projected = self.project(image)[:, None]  # (batch, 1, context)
        text_weight, image_weight = self.gate.weight.chunk(2, 1)  # v is constant over time
        gate = (annotations @ text_weight.T + projected @ image_weight.T).sigmoid()
        observe("image_gate", gate, mask)
        return annotations.addcmul(gate, projected)
