from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn.functional import normalize

from mmtlab.models.fusion.base import Fusion, Sizes, TrainingBatch
from mmtlab.models.fusion.registry import variant
from mmtlab.utils.search_space import Range
from mmtlab.vision.feature_spec import Features


@variant(
    "imagination",
    features=Features.POOLED,
    space={"model.fusion.loss_weight": Range(0.1, 3.0, log=True)},
    training_only=True,
)
class ImaginationFusion(Fusion):
    """The mean encoder state also predicts the image (Elliott and Kádár, 2017).

    q̂ = tanh(W mean(H)), and the loss gains λ Σ max(0, α − cos(q̂, q) + cos(q̂, q′)) over the batch's
    other images q′.
    """

    def __init__(
        self, sizes: Sizes, loss_weight: NonNegativeFloat = 1.0, margin: NonNegativeFloat = 0.1
    ) -> None:
        super().__init__(sizes)
        self.loss_weight, self.margin = loss_weight, margin
        self.predict = nn.Linear(sizes.context, sizes.image, bias=False)

    def compute_loss_term(self, batch: TrainingBatch) -> Tensor:
        mask = batch.mask[..., None]
        mean_state = (batch.annotations * mask).sum(1) / mask.sum(1)  # (batch, context)
        predicted = normalize(self.predict(mean_state).tanh())  # (batch, image)
        own_cosine = (predicted * normalize(batch.features)).sum(1, keepdim=True)
        cosines = predicted @ normalize(batch.global_features).T  # (batch, global batch)
        violations = (self.margin - own_cosine + cosines).relu() * batch.is_other_image
        return self.loss_weight * violations.sum(1)
