"""`state_dict` keys are the safetensors keys of stored bundles, so they must never change.

state_dict_keys.json has each model's keys and shapes, in the order by which checkpoints index
optimiser state. Add entries for a new variant or architecture; do not edit existing ones.
"""

import json
from pathlib import Path

import pytest

from helpers import IMAGE_SHAPES, SPECIAL_TOKENS
from mmtlab.models.architectures.factory import (
    ARCHITECTURES,
    build_translator,
    describe_incompatibility,
)
from mmtlab.models.fusion.registry import find_variant, list_variant_names
from mmtlab.models.spec import ModelSettings, ModelSpec

SNAPSHOT = json.loads(Path(__file__).with_name("state_dict_keys.json").read_bytes())
SIZES = {"embedding": 6, "hidden": 8, "image_hidden": 4, "layers": 1, "heads": 2}
# The settings and the `blank_images` flag that add or remove keys.
OPTIONS = {
    "default": ({}, False),
    "untied-prenorm-blank": ({"tied_output": False, "norm": "before"}, True),
}
MODEL_NAMES = [
    f"{architecture}/{variant}/{options}"
    for architecture in ARCHITECTURES
    if architecture != "pretrained"  # test_pretrained.py checks its keys
    for variant in list_variant_names()
    for options in OPTIONS
    if find_variant(variant).is_built_in and not describe_incompatibility(variant, architecture)
]


def test_snapshot_covers_every_variant_and_architecture():
    assert sorted(SNAPSHOT) == sorted(MODEL_NAMES)


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_state_dict_keys_and_shapes_match_snapshot(model_name):
    architecture, variant, options = model_name.split("/")
    overrides, blank_images = OPTIONS[options]
    settings = ModelSettings(architecture=architecture, **SIZES, **overrides)
    image_shape = IMAGE_SHAPES[find_variant(variant).features]
    spec = ModelSpec(variant, settings, 12, 11, image_shape, blank_images)
    state_dict = build_translator(spec, SPECIAL_TOKENS).state_dict()
    entries = [f"{key}:{'x'.join(map(str, value.shape))}" for key, value in state_dict.items()]
    assert entries == SNAPSHOT[model_name].split()
