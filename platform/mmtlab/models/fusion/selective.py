import torch
from torch import Tensor, nn

from mmtlab.models.fusion.base import Fusion, Sizes
from mmtlab.models.fusion.registry import IMAGE_DROPOUT, variant
from mmtlab.models.observations import observe
from mmtlab.utils.search_space import Range
from mmtlab.vision.feature_spec import Features

_SPACE = IMAGE_DROPOUT | {"model.fusion.gate_bias": Range(-3.0, 0.0)}


@variant("selective", features=Features.SPATIAL, layer="grid", space=_SPACE)
class SelectiveAttentionFusion(Fusion):
    """Words attend to patches; λ = σ(W[A; H] + b); (1 − λ) ⊙ H + λ ⊙ A (Li et al., 2022)."""

    def __init__(self, sizes: Sizes, gate_bias: float = -1.0) -> None:
        super().__init__(sizes)
        self.query = nn.Linear(sizes.context, sizes.context)
        self.key = nn.Linear(sizes.image, sizes.context, bias=False)
        self.value = nn.Linear(sizes.image, sizes.context)
        self.gate, self._gate_bias = nn.Linear(2 * sizes.context, sizes.context), gate_bias

    def initialise(self) -> None:
        nn.init.constant_(self.gate.bias, self._gate_bias)

    def encoder_output(self, annotations: Tensor, mask: Tensor, image: Tensor) -> Tensor:
        # There are fewer tokens than patches, so the key projection is applied to the queries.
        queries = (self.query(annotations) * annotations.shape[-1] ** -0.5) @ self.key.weight
        weights = (queries @ image.mT).softmax(-1)  # (batch, time, patches)
        attended = self.value(weights @ image)
        gate = self.gate(torch.cat([attended, annotations], -1)).sigmoid()
        observe("image_attention", weights)
        observe("image_gate", gate, mask)
        return annotations.lerp(attended, gate)
