"""The systems that a study compares, whose labels are `NAME[@FEATURES][-wrong-images]`."""

from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmtlab.models.fusion.registry import Variant
    from mmtlab.vision.feature_spec import Features

_CONTROL_SUFFIX = "-wrong-images"


@dataclass(frozen=True)
class VariantSpec:
    """A parsed label. Parsing needs no plugin, so it also applies to stored results."""

    name: str
    features: str | None = None  # LAYER or BACKBONE[:LAYER], overriding the `backbone` settings
    is_control: bool = False  # trained and scored with a wrong image for every sentence

    @staticmethod
    @cache
    def parse(label: str) -> VariantSpec:
        name, separator, features = label.removesuffix(_CONTROL_SUFFIX).partition("@")
        return VariantSpec(name, features if separator else None, label.endswith(_CONTROL_SUFFIX))

    @property
    def label(self) -> str:
        features = "" if self.features is None else f"@{self.features}"
        return f"{self.name}{features}{_CONTROL_SUFFIX * self.is_control}"

    @property
    def control(self) -> VariantSpec:
        """This variant's wrong-image control."""
        return replace(self, is_control=True)

    @property
    def definition(self) -> Variant:
        """The registered variant."""
        from mmtlab.models.fusion.registry import find_variant  # `compare` must not import torch

        return find_variant(self.name)

    @property
    def feature_kind(self) -> Features | None:
        return self.definition.features


GUIDED_BASELINE = VariantSpec("text+guidance")  # the text variant under visual guidance
