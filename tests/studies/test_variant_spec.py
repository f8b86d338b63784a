import pytest

from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.config.variant_settings import resolve_control, resolve_variants
from mmtlab.studies.config.variant_spec import VariantSpec
from mmtlab.utils.errors import InputError


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("img_d", VariantSpec("img_d")),
        ("img_d-wrong-images", VariantSpec("img_d", is_control=True)),
        ("proj@vgg19:fc7-wrong-images", VariantSpec("proj", "vgg19:fc7", is_control=True)),
        ("unloaded_plugin@pooled", VariantSpec("unloaded_plugin", "pooled")),
    ],
)
def test_label_round_trips(label, expected):
    assert VariantSpec.parse(label) == expected
    assert expected.label == label


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("text-wrong-images", "text reads no image"),
        ("img_d@", "must be VARIANT@LAYER"),
        ("text@pooled", "must be VARIANT@LAYER"),
        ("img_d@google/vit", "Set backbone.pooled=google/vit"),
        ("explicit@pooled", "takes no @"),
    ],
)
def test_invalid_label_raises_input_error(label, message):
    with pytest.raises(InputError, match=message):
        build_settings({"variants": label})
    with pytest.raises(InputError, match=message):
        build_settings({"variant_spaces": {label: {}}})


def test_control_takes_best_params_and_features_without_search():
    [variant] = resolve_variants(build_settings({"variants": "img_d@resnet152", "trials": 5}))
    control = resolve_control(variant, {"model.dropout": 0.25})
    assert control.spec.label == "img_d@resnet152-wrong-images"
    assert (variant.trial_budget, control.trial_budget, control.space) == (5, 0, {})
    assert control.hyperparameters.model.dropout == 0.25
    assert control.feature_source.network == "resnet152:pooled"
