from mmtlab.models.fusion.decinit import ImageOnlyDecoderInitFusion
from mmtlab.models.fusion.registry import IMAGE_DROPOUT, variant
from mmtlab.vision.feature_spec import Features


@variant("init_dec", features=Features.POOLED, layer="posteriors", space=IMAGE_DROPOUT)
class PosteriorDecoderInitFusion(ImageOnlyDecoderInitFusion):
    """The equation of `decinit`, on class posteriors by default (Madhyastha et al., 2017)."""
