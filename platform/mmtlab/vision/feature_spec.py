"""Specifies image features: a backbone, its weights and one of its layers."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from pydantic import Field

from mmtlab.storage import (
    StoragePath,
    compute_digest,
    compute_file_digest,
    get_local_file,
    parse_storage_path,
)
from mmtlab.utils.errors import InputError, create_unknown_name_error
from mmtlab.utils.hardware import Precision
from mmtlab.utils.setting_tags import SettingTag as Tag
from mmtlab.utils.setting_tags import tag_field
from mmtlab.utils.settings import validated_dataclass
from mmtlab.vision.hub import compute_model_digest

PRETRAINED, RANDOM = "pretrained", "random"
OBJECTS = "objects"  # a detector's layer: its confidence in each of its classes
# Increment this with any change to images.py, backbone.py or resnet.py that alters features by more
# than rounding. It is not a source digest, since features are expensive and reused across releases.
_EXTRACTION_VERSION = 1
_OFFICIAL_CROP = 224 / 256  # of Multi30k's precomputed features

# timm's defaults for these names are retrained networks; the papers used torchvision's.
_ORIGINAL_WEIGHTS = {name: f"{name}.tv_in1k" for name in ("resnet50", "resnet152", "vgg19")}


class Features(StrEnum):
    """The shape of image features that a fusion reads."""

    POOLED = "pooled"  # (width,)
    SPATIAL = "spatial"  # (regions, width)
    CATEGORIES = "categories"  # (slots, SPAN_WIDTH + width), per sentence, not per image


SPAN_WIDTH = 2  # a slot begins with its word's start and stop token indices


# For each kind, its default layer first. A VGG's pooled output is FC7.
LAYERS = {
    Features.POOLED: {"pooled": "pooled", "fc7": "pooled", "posteriors": "posteriors"},
    Features.SPATIAL: {"res4f": "res4f", "grid": "grid", "patches": "grid"},
    Features.CATEGORIES: {OBJECTS: OBJECTS},
}


@validated_dataclass
class FeatureSettings:
    pooled: str = tag_field("resnet50", Tag.SEARCHABLE | Tag.REDACTED)  # BACKBONE[:LAYER]
    spatial: str = tag_field("resnet50", Tag.SEARCHABLE)
    weights: str = PRETRAINED  # or "random", or a safetensors file
    # An object detector.
    categories: str = tag_field("facebook/detr-resnet-50", Tag.MODEL_NAME | Tag.REDACTED)
    detector_size: Annotated[int, Field(ge=64, le=2048)] = 640  # its square input, in pixels


@dataclass(frozen=True)
class FeatureSpec:
    backbone: str
    layer: str
    weights: str
    weights_digest: str
    preprocessing: str
    precision: Precision

    @property
    def name(self) -> str:
        return Path(self.backbone).name

    @property
    def uses_transformers(self) -> bool:
        return self.layer == OBJECTS or "/" in self.backbone

    @property
    def key(self) -> str:
        return compute_digest(
            self.backbone, self.layer, self.weights_digest, self.preprocessing, self.precision
        )

    def __str__(self) -> str:
        return f"{self.name}:{self.layer}" + (" (random)" if self.weights == RANDOM else "")


def parse_features(settings: FeatureSettings, kind: Features) -> tuple[str, str]:
    """Return the backbone name and the layer that `settings` select for `kind`."""
    name, _, layer = getattr(settings, kind).partition(":")
    if kind is Features.CATEGORIES:
        return name, OBJECTS
    if "/" in name:
        if kind is not Features.POOLED or layer.lower() not in ("", "pooled"):
            raise InputError(f"backbone.{kind}: {name} gives only the layer pooled. Add :pooled.")
        if settings.weights != PRETRAINED:
            raise InputError(f"backbone.weights is for timm's networks, and not for {name}.")
        return name, "pooled"
    import timm  # slow to import, and not needed by a text-only bundle

    layers = LAYERS[kind]
    layer = layer.lower() or next(iter(layers))
    if layer not in layers:
        raise create_unknown_name_error(f"layer in backbone.{kind}", layer, layers)
    name = _ORIGINAL_WEIGHTS.get(name, name)
    if not timm.is_model(name) or ("." in name and name not in timm.list_pretrained()):
        raise InputError(f"backbone.{kind}: timm has no model {name!r}. See timm.list_models().")
    if layer == "fc7" and not name.startswith("vgg"):
        raise InputError(f"backbone.{kind}: only VGG networks have fc7. Use {name}:pooled.")
    return name, layers[layer]


def resolve_feature_spec(
    settings: FeatureSettings, kind: Features, precision: Precision
) -> FeatureSpec:
    """Pin `settings` to exact weights, downloading them if they are not cached."""
    backbone, layer = parse_features(settings, kind)
    if layer == OBJECTS:
        size = str(settings.detector_size)
        return FeatureSpec(
            backbone, layer, PRETRAINED, compute_model_digest(backbone), size, precision
        )
    if "/" in backbone:
        return FeatureSpec(
            backbone, layer, PRETRAINED, compute_model_digest(backbone), "its own", precision
        )
    weights = settings.weights
    file = resolve_backbone_weights(backbone, weights)
    weights_digest = compute_file_digest(file) if file else RANDOM
    return FeatureSpec(
        backbone, layer, weights, weights_digest, _compute_preprocessing_digest(backbone), precision
    )


def _compute_preprocessing_digest(backbone: str) -> str:
    import timm

    config = timm.models.get_pretrained_cfg(backbone)
    names = ("input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std")
    return compute_digest(_EXTRACTION_VERSION, [getattr(config, name, None) for name in names])


def get_crop_fraction(spec: FeatureSpec | None) -> float:
    """Return the fraction of an image's shorter side that the backbone's centre crop covers."""
    if spec is None:
        return _OFFICIAL_CROP
    import timm

    return float(getattr(timm.models.get_pretrained_cfg(spec.backbone), "crop_pct", 1))


def require_weights_file(weights: str) -> StoragePath:
    if not (file := parse_storage_path(weights)).is_file():
        raise InputError(f"The backbone's weights {weights} do not exist (backbone.weights).")
    return file


def resolve_backbone_weights(backbone: str, weights: str) -> Path | None:
    if weights == RANDOM:
        return None
    if weights != PRETRAINED:
        return get_local_file(require_weights_file(weights))

    import timm
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    config = timm.models.get_pretrained_cfg(backbone)
    if config is None or not config.hf_hub_id:
        raise InputError(f"{backbone} has no published weights. Set backbone.weights to a file.")
    # Check the cache first, so that cached weights need no network connection.
    if isinstance(cached := try_to_load_from_cache(config.hf_hub_id, "model.safetensors"), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(config.hf_hub_id, "model.safetensors"))
    except OSError as error:
        raise InputError(
            f"Cannot download {config.hf_hub_id} ({type(error).__name__}). Connect to "
            "huggingface.co once, or set backbone.weights to a safetensors file."
        ) from None
