from torch import Tensor, nn

from mmtlab.models.fusion.base import Sizes
from mmtlab.models.fusion.projected import ProjectedImageFusion
from mmtlab.models.fusion.registry import variant
from mmtlab.models.observations import observe_image_share
from mmtlab.vision.feature_spec import Features


@variant("img_d", features=Features.POOLED)
class DecoderInitFusion(ProjectedImageFusion):
    """s₀ = tanh(W[h←₁; h→_N] + W_m d + b) (Dutta Chowdhury, 2019, §3.3.1.2)."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes, sizes.hidden)
        self.to_state = nn.Linear(sizes.hidden, sizes.hidden, bias=False)

    def decoder_state(self, activation: Tensor, image: Tensor) -> Tensor:
        projected = self.to_state(image)
        observe_image_share(projected, activation)
        return activation.add(projected)
