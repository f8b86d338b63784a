import torch
from torch import Tensor

from mmtlab.models.fusion.base import Fusion, Sizes
from mmtlab.models.fusion.registry import IMAGE_DROPOUT, variant
from mmtlab.vision.feature_spec import Features


@variant("explicit", features=Features.CATEGORIES, space=IMAGE_DROPOUT)
class CategoryConcatenationFusion(Fusion):
    """Appends to each token its category's embedding, or zeros (Dutta Chowdhury, 2019, §5.3.1)."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.extra_source_width = sizes.image

    def source_embeddings(
        self, embedded: Tensor, mask: Tensor, image: Tensor
    ) -> tuple[Tensor, Tensor]:
        return torch.cat([embedded, image], -1), mask  # (batch, time, embedding + image)
