import torch
from torch import Tensor, nn

from mmtlab.models.fusion.base import Sizes
from mmtlab.models.fusion.projected import ProjectedImageFusion
from mmtlab.models.fusion.registry import variant
from mmtlab.vision.feature_spec import Features


@variant("img_e", features=Features.POOLED)
class EncoderInitFusion(ProjectedImageFusion):
    """Each encoder direction starts at its own tanh(W d + b) (Dutta Chowdhury, 2019, §3.3.1.1)."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes, sizes.hidden)
        self.forwards = nn.Linear(sizes.hidden, sizes.context // 2)
        self.backwards = nn.Linear(sizes.hidden, sizes.context // 2)

    def encoder_state(self, state: Tensor, image: Tensor) -> Tensor:
        return torch.stack([self.forwards(image), self.backwards(image)]).tanh()
