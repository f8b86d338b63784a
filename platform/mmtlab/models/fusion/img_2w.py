import torch
from torch import Tensor
from torch.nn.functional import pad

from mmtlab.models.fusion.base import Sizes
from mmtlab.models.fusion.projected import ProjectedImageFusion
from mmtlab.models.fusion.registry import variant
from mmtlab.models.observations import observe
from mmtlab.vision.feature_spec import Features


@variant("img_2w", features=Features.POOLED)
class BoundaryTokenFusion(ProjectedImageFusion):
    """The source becomes (d, x₁, …, x_N, d) (Dutta Chowdhury, 2019, §3.3.1.3)."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes, sizes.embedding)

    def source_embeddings(
        self, embedded: Tensor, mask: Tensor, image: Tensor
    ) -> tuple[Tensor, Tensor]:
        is_word = pad(mask, (1, 1))[..., None]  # (batch, time + 2, 1)
        observe("image_words", ~is_word[..., 0])  # and padding, which gets no attention
        extended = torch.where(is_word, pad(embedded, (0, 0, 1, 1)), image[:, None])
        return extended, pad(mask, (2, 0), value=True)
