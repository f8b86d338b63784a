"""All that a variant of one's own needs to import. See docs/plugins.md."""

from mmtlab.models.fusion.base import DecoderStep, Fusion, Sizes, TrainingBatch
from mmtlab.models.fusion.registry import variant
from mmtlab.models.observations import observe, observing
from mmtlab.models.ops.attention import Attention, Memory
from mmtlab.models.plugins import load_plugins
from mmtlab.utils.search_space import Range
from mmtlab.vision.feature_spec import Features

__all__ = [
    "Attention",
    "DecoderStep",
    "Features",
    "Fusion",
    "Memory",
    "Range",
    "Sizes",
    "TrainingBatch",
    "load_plugins",
    "observe",
    "observing",
    "variant",
]
