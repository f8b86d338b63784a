from pathlib import Path

import pytest

from mmtlab.studies.config.loader import build_settings, parse_assignment
from mmtlab.studies.config.presets import PRESETS
from mmtlab.studies.config.variant_settings import list_feature_sources
from mmtlab.utils.errors import InputError
from mmtlab.utils.search_space import Range

CONFIG = """\
preset: thesis
data: corpus
variants: text, img_d
trials: 9
training:
  epochs: 3
  weight_decay: 1e-5
space:
  model.hidden: [128, 256]
  model.dropout: null
  model.image_dropout: {low: 0, high: 0.5}
variant_spaces:
  img_d:
    training: {learning_rate: {low: 1e-4, high: 1e-3, log: true}}
"""


def load_config_text(tmp_path, text, **overrides):
    (tmp_path / "config.yaml").write_bytes(text.encode())
    return build_settings(overrides, tmp_path / "config.yaml")


def test_options_override_the_file_which_overrides_the_preset(tmp_path):
    settings = load_config_text(tmp_path, CONFIG, trials="2")
    assert (settings.model.hidden, settings.training.epochs, settings.trials) == (1024, 3, 2)
    assert settings.training.weight_decay == 1e-5
    assert settings.data == tmp_path / "corpus"
    assert settings.spaces == {
        "text": {"training.learning_rate": Range(2e-4, 3e-3, True), "model.hidden": (128, 256)},
        "img_d": {
            "training.learning_rate": Range(1e-4, 1e-3, True),
            "model.hidden": (128, 256),
            "model.image_dropout": Range(0, 0.5),
        },
    }


def test_bom_and_crlf_do_not_change_settings(tmp_path):
    windows_text = "\ufeff" + CONFIG.replace("\n", "\r\n\r\n").replace("trials", "Trials")
    assert load_config_text(tmp_path, windows_text) == load_config_text(tmp_path, CONFIG)


def test_choices_are_case_insensitive(tmp_path):
    text = "case: Keep\nmodel: {architecture: LSTM}\ntraining.stop_on: Loss\nverdict.metric: chrF"
    assert load_config_text(tmp_path, text) == load_config_text(tmp_path, text.lower())


def test_explicit_value_is_not_searched():
    settings = build_settings(dict([parse_assignment("model.dropout=0.25")]))
    assert settings.model.dropout == 0.25
    assert list(settings.spaces["text"]) == ["training.learning_rate"]


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_values_are_within_its_search_space(preset):
    settings = build_settings({"preset": preset})
    for name, values in settings.spaces["text"].items():
        group, field = name.split(".")
        assert values.low <= getattr(getattr(settings, group), field) <= values.high


def test_real_data_defaults_to_the_cpu_preset():
    assert build_settings({}).preset == "demo"
    assert build_settings({"data": "m30k"}).output_directory.full_match(
        Path.cwd() / "runs/m30k-*-en-de-cpu"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trails: 3", "Did you mean 'trials'"),
        ("trials: 3\ntrials: 4", "line 2: .* trials is given twice"),
        ("training.epochs: 3\ntraining: {epochs: 4}", "given twice"),
        ("training: {epochs: 0}", "training.epochs cannot be 0"),
        ("training: {learning_rate: .nan}", "finite"),
        ("sizes: 1,500", "no commas"),
        ("training: 3", "must hold `name: value` lines"),
        ("- a\n- b", "must hold"),
        ("a: [", "not valid YAML"),
        ("variants: [img_x]", "Unknown variant 'img_x'"),
        ("out: gs://bucket/x", "local paths and s3"),
        ("space: {subwords.size: [100, 200]}", "Unknown searchable setting"),
        ("space: {model.dropout: {low: 0.5, high: 0.1}}", "low must be below high"),
        ("space: {model.dropout: {low: 0.5, high: 1.5}}", "model.dropout cannot be 1.5"),
        ("space: {model.dropout: 0.5}", "list of choices"),
        ("space: {model.tied_output: {low: 0, high: 1}}", "not a number"),
    ],
)
def test_invalid_config_raises_input_error(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_config_text(tmp_path, text)


@pytest.mark.parametrize(
    ("label", "setting", "network"),
    [
        ("init_dec", "resnet50", "resnet50:posteriors"),
        ("init_dec", "vgg19:fc7", "vgg19:fc7"),
        ("init_dec@pooled", "resnet152:posteriors", "resnet152:pooled"),
        ("img_d@resnet152", "vgg19:fc7", "resnet152:pooled"),
        ("img_d@resnet152:posteriors", "vgg19:fc7", "resnet152:posteriors"),
        ("hierattn", "vgg19", "resnet50:grid"),
        ("doubly_attentive", "vgg19", "resnet50:res4f"),
    ],
)
def test_features_follow_the_label_then_the_settings_then_the_variant(label, setting, network):
    [source] = list_feature_sources(
        build_settings({"preset": "cpu", "variants": label, "backbone.pooled": setting})
    )
    assert source.network == network


def test_each_variant_searches_only_what_it_reads(tmp_path):
    settings = load_config_text(
        tmp_path,
        "variants: text trgmul trgmul@vgg19 selective\nmodel: {dropout: 0, image_dropout: 0}\n"
        "training.learning_rate: 1\n"
        "space: {backbone.pooled: [resnet18, resnet34], model.fusion.gate_bias: [1, 2]}",
    )
    bias = {"model.fusion.gate_bias": (1.0, 2.0)}
    assert settings.spaces == {
        "text": {},
        "trgmul": bias | {"backbone.pooled": ("resnet18:pooled", "resnet34:pooled")},
        "trgmul@vgg19": bias,
        "selective": bias,
    }


def test_all_expands_to_compatible_variants():
    variants = build_settings({"preset": "tiny", "variants": "ALL"}).variants
    expected = "text gated imagination img_2w init_enc proj selective trgmul"
    assert variants == tuple(expected.split())
