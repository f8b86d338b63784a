from torch import Tensor, nn

from mmtlab.models.fusion.base import Fusion, Sizes
from mmtlab.models.fusion.registry import IMAGE_DROPOUT, variant
from mmtlab.models.observations import observe_image_share
from mmtlab.vision.feature_spec import Features


@variant("proj", features=Features.POOLED, layer="posteriors", space=IMAGE_DROPOUT)
class AdditiveEmbeddingFusion(Fusion):
    """Adds ReLU(W q + b) to each source embedding (Madhyastha et al., 2017)."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.project = nn.Linear(sizes.image, sizes.embedding)

    def source_embeddings(
        self, embedded: Tensor, mask: Tensor, image: Tensor
    ) -> tuple[Tensor, Tensor]:
        projected = self.project(image).relu()[:, None]  # (batch, 1, embedding)
        observe_image_share(projected, embedded, mask)
        return embedded + projected, mask
