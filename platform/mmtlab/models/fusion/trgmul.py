from torch import Tensor, nn

from mmtlab.models.fusion.base import Fusion, Sizes
from mmtlab.models.fusion.registry import IMAGE_DROPOUT, variant
from mmtlab.models.observations import observe
from mmtlab.utils.search_space import Range
from mmtlab.vision.feature_spec import Features

_SPACE = IMAGE_DROPOUT | {"model.fusion.gate_bias": Range(0.0, 2.0)}


@variant("trgmul", features=Features.POOLED, space=_SPACE)
class TargetProductFusion(Fusion):
    """Scales every target embedding by tanh(W q + b) (Caglayan et al., 2017)."""

    def __init__(self, sizes: Sizes, gate_bias: float = 1.0) -> None:
        super().__init__(sizes)
        self.gate, self._gate_bias = nn.Linear(sizes.image, sizes.embedding), gate_bias

    def initialise(self) -> None:
        nn.init.constant_(self.gate.bias, self._gate_bias)  # 0 would zero the target embeddings

    def see(self, features: Tensor) -> Tensor:
        gate: Tensor = self.gate(features).tanh()  # (batch, embedding)
        observe("image_gate", gate.abs())
        return gate

    def target_embeddings(self, embedded: Tensor, image: Tensor) -> Tensor:
        return embedded * image[:, None]  # (batch, time, embedding)
