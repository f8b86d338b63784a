from torch import Tensor, nn

from mmtlab.plugin import Features, Fusion, Range, Sizes, observe, variant


@variant("film", features=Features.POOLED, space={"model.fusion.strength": Range(0.25, 2.0)})
class Film(Fusion):
    """Scales and shifts the encoder's output by the image (Perez et al., 2018)."""

    def __init__(self, sizes: Sizes, strength: float = 1.0) -> None:
        super().__init__(sizes)
        self.strength = strength
        self.modulate = nn.Linear(sizes.image, 2 * sizes.context)

    def encoder_output(self, annotations: Tensor, mask: Tensor, image: Tensor) -> Tensor:
        scale, shift = (self.strength * self.modulate(image))[:, None].chunk(2, -1)
        observe("image_gate", scale.abs())
        return annotations * (1 + scale) + shift  # (batch, time, context)
