"""The settings that have each tag. A wrong tag leaks a path, or skips or forces a retraining."""

import pytest

from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.config.search_spaces import collect_searchable_settings
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_settings import list_pretraining_names, resolve_variants
from mmtlab.utils.setting_tags import (
    SettingTag,
    index_fields,
    is_setting_group,
    list_requirements,
    select_settings,
)
from mmtlab.utils.settings import flatten_settings

RECIPE = (
    "subwords. backbone. model. training. decoding. pretraining. columns. "
    "categories.confidence categories.embeddings pair missing_images"
)
BASE_MODEL = "model.pretrained model.prefix model.codes"
PRETRAINED = f"{BASE_MODEL} model.tuning model.adapter_reduction model.lora_rank"
# A name that ends with a dot stands for its whole group.
EXPECTED_NAMES = {
    SettingTag.LIST: "images variants test_splits plugins pretrain sizes",
    SettingTag.PATH: "contrastive lexical "
    "data images features pretrain out cache out_of_domain concreteness "
    "meteor_resources categories.file",
    SettingTag.MODEL_NAME: "backbone.categories categories.embeddings synthesis.translator "
    "guidance.model model.pretrained",
    SettingTag.SEARCHABLE: "model. training. backbone.pooled backbone.spatial",
    SettingTag.NOT_SEARCHABLE: "model.architecture training.negatives training.masked_words "
    f"{BASE_MODEL}",
    SettingTag.SHAPE: "model.architecture model.embedding model.hidden model.tied_output "
    f"model.layers model.heads model.norm {PRETRAINED}",
    SettingTag.PRETRAINED: PRETRAINED,
    SettingTag.FROM_SCRATCH: "subwords. model.embedding model.hidden model.tied_output "
    "model.layers model.heads model.norm model.recurrent_dropout model.dropout_masks "
    "model.initialisation training.subword_sampling",
    SettingTag.IMAGE_INPUT: "model.image_hidden model.image_dropout",
    SettingTag.IMAGE_OBJECTIVE: "training.margin_weight training.margin training.negatives "
    "training.masked_share training.masked_words",
    SettingTag.MARGIN_LOSS: "training.margin_weight training.margin",
    SettingTag.ALTERS_SOURCE: "training.subword_sampling training.masked_share "
    "training.margin_weight",
    SettingTag.PRIVATE: "contrastive lexical "
    "data images features pretrain plugins out cache concreteness "
    "meteor_resources categories.file out_of_domain synthesis.translator",
    SettingTag.REDACTED: "backbone.pooled backbone.categories categories.embeddings "
    "guidance.model model.pretrained",
    SettingTag.RUN_PARAMETER: "model. training. backbone. workers precision",
    SettingTag.RUN_TAG: "preset data images features pair missing_images test_splits pretrain mask "
    "case split_seed train_overlap train_size concreteness subwords. backbone. decoding. "
    "categories. columns.",
    SettingTag.ADDED: f"contrastive lexical guidance. {PRETRAINED}",
    SettingTag.INHERITED: f"{RECIPE} preset mask case split_seed train_overlap",
    SettingTag.FINGERPRINTED: f"{RECIPE} variants seeds first_seed trials precision workers tuned",
}


@pytest.fixture(scope="module")
def settings():
    """Settings with an entry in each open mapping."""
    return build_settings(
        {"variants": "text trgmul", "model.fusion.gate_bias": 1.0}
        | {"pretrain": "unpictured", "pretraining.epochs": 2}
    )


@pytest.mark.parametrize("tag", SettingTag, ids=lambda tag: tag.name)
def test_tag_selects_expected_settings(settings, tag):
    patterns = EXPECTED_NAMES[tag].split()
    prefixes = tuple(pattern for pattern in patterns if pattern.endswith("."))
    expected = {name for name in flatten_settings(settings) if name.startswith(prefixes)}
    assert select_settings(settings, tag).keys() == expected | {*patterns} - {*prefixes}


def test_groups_are_nested_settings_and_open_mappings():
    groups = {name for name in index_fields(StudySettings) if is_setting_group(StudySettings, name)}
    assert groups == {
        *("subwords", "backbone", "model", "training", "decoding", "cluster", "model.fusion"),
        *("pretraining", "categories", "verdict", "columns", "phrases", "synthesis", "guidance"),
    }


def test_requirements_have_dotted_names():
    assert list_requirements(StudySettings) == {
        "training.negatives": "training.margin_weight",
        "training.margin": "training.margin_weight",
        "training.masked_words": "training.masked_share",
    }


def test_searchable_settings_include_fusion_options_and_omit_exceptions(settings):
    names = collect_searchable_settings(resolve_variants(settings)).keys()
    assert {"model.fusion.gate_bias", "training.epochs", "backbone.spatial"} <= names
    assert names.isdisjoint({"model.architecture", "training.negatives", "backbone.weights"})


def test_pretraining_overrides_neither_shape_nor_image_settings():
    names = list_pretraining_names()
    assert [name for name in names.values() if name.startswith("model.")] == [
        *("model.dropout", "model.recurrent_dropout", "model.dropout_masks"),
        "model.initialisation",
    ]
    assert names["subword_sampling"] == "training.subword_sampling"
    assert "margin_weight" not in names
