from torch import Tensor, nn

from mmtlab.models.fusion.base import Fusion, Sizes
from mmtlab.models.fusion.registry import IMAGE_DROPOUT, variant
from mmtlab.vision.feature_spec import Features


@variant("decinit", features=Features.POOLED, space=IMAGE_DROPOUT)
class ImageOnlyDecoderInitFusion(Fusion):
    """s₀ = tanh(W q + b), which replaces the encoder summary (Caglayan et al., 2017)."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.to_state = nn.Linear(sizes.image, sizes.hidden)

    def decoder_state(self, activation: Tensor, image: Tensor) -> Tensor:
        initial_state: Tensor = self.to_state(image)
        return initial_state
