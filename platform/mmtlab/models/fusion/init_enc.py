import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from mmtlab.models.fusion.base import Fusion, Sizes
from mmtlab.models.fusion.registry import IMAGE_DROPOUT, variant
from mmtlab.models.observations import observe
from mmtlab.vision.feature_spec import Features


@variant("init_enc", features=Features.POOLED, layer="posteriors", space=IMAGE_DROPOUT)
class PrefixTokenFusion(Fusion):
    """The source becomes (W q + b, x₁, …, x_N) (Madhyastha et al., 2017)."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.to_word = nn.Linear(sizes.image, sizes.embedding)

    def source_embeddings(
        self, embedded: Tensor, mask: Tensor, image: Tensor
    ) -> tuple[Tensor, Tensor]:
        observe("image_words", pad(torch.zeros_like(mask), (1, 0), value=True))
        extended = torch.cat([self.to_word(image)[:, None], embedded], 1)
        return extended, pad(mask, (1, 0), value=True)
