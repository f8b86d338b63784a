"""A plugin with a misspelt hook, or a hook's output of the wrong shape, is not trained."""

from dataclasses import replace

import pytest
import torch

from helpers import ALL_MODELS, SPECIAL_TOKENS, TINY_ARGUMENTS, create_small_model
from mmtlab.models.fusion.registry import find_variant
from mmtlab.models.hook_checks import check_hook_names, check_hook_outputs
from mmtlab.models.plugins import load_plugins
from mmtlab.utils.errors import InputError

pytestmark = pytest.mark.usefixtures("isolated_plugins")

HEADER = """import torch
from mmtlab.plugin import Fusion, variant
@variant("custom", features={features!r})
class Custom(Fusion):
"""


@pytest.fixture
def load_methods(tmp_path):
    """Load the variant `custom` with the given methods, of which the first is on line 5."""

    def load_plugin(*methods, features="pooled"):
        body = "".join(f"    def {method}\n" for method in methods)
        (tmp_path / "custom.py").write_text(HEADER.format(features=features) + body)
        load_plugins(tmp_path / "custom.py")
        return tmp_path / "custom.py"

    return load_plugin


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("encoder_outputs", "encoder_output"),
        ("encoder_ouput", "encoder_output"),
        ("encoderOutput", "encoder_output"),
        ("initialize", "initialise"),
        ("source_embedding", "source_embeddings"),
        ("read_out", "readout"),
    ],
)
def test_a_misspelt_hook_is_refused_with_its_file_and_name(name, hook, load_methods, mmtlab):
    file = load_methods(f"{name}(self, *inputs): return super().{name}(*inputs)")
    message = mmtlab("sweep --dry-run --plugin", file, status=2)
    assert f"{file}, line 5: Custom.{name} is not a hook" in message
    assert f"Did you mean {hook}?" in message


def test_a_method_that_is_called_or_unlike_a_hook_is_accepted(load_methods):
    load_methods(
        "encoder_gate(self): return 1",
        "readout(self, activation, image): return activation * self.encoder_gate()",
        "readout_v1(self): ...",
        "describe(self): ...",
        "_initialize(self): ...",
    )
    check_hook_names("custom")
    load_methods("encoder_gate(self): return 1")
    with pytest.raises(InputError, match="Did you mean encoder_state"):
        check_hook_names("custom")


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("see(self, x): return x.mean(0)", r"shape \(7,\).*Expected a tensor of shape \(3, ...\)"),
        ("source_embeddings(self, x, mask, image): return x", "and a boolean mask"),
        ("source_embeddings(self, x, mask, image): return x[:, 1:], mask", r"\(3, 6, 6\), bool"),
        ("source_embeddings(self, x, mask, image): return x, mask.float()", "boolean mask"),
        ("source_embeddings(self, x, m, i): return x.repeat(1, 1, 2), m", "extra_source_width=0"),
        ("encoder_state(self, x, image): return x[0]", r"Expected shape \(2, 3, 5\)"),
        ("encoder_output(self, x, mask, image): return x[:, :1]", r"Expected shape \(3, 7, 10\)"),
        ("encoder_output(self, x, mask, image): x + 1", "returned None"),
        ("decoder_state(self, x, image): return x[:1]", r"Expected shape \(3, 5\)"),
        ("target_embeddings(self, x, image): return x.transpose(0, 1)", r"shape \(5, 3, 6\)"),
        ("decoder_memory(self, image): return image, image", "selects sentences"),
        ("decoder_context(self, x, step, memory): return x[:, :1]", r"shape \(3, 4, 10\)"),
        ("readout(self, x, image): return x[..., :1]", r"Expected shape \(3, 5, 6\)"),
    ],
)
def test_a_wrong_output_is_refused_with_the_file_and_hook(method, message, load_methods):
    file, hook = load_methods(method), method.partition("(")[0]
    with pytest.raises(InputError, match=message) as caught:
        check_hook_outputs(create_small_model("custom").spec, SPECIAL_TOKENS)
    assert str(caught.value).startswith(f"{file}, line 5: Custom.{hook} returned ")


@pytest.mark.parametrize("model_name", ALL_MODELS)
def test_a_subclass_of_each_built_in_variant_passes_every_step(model_name, tmp_path):
    spec = create_small_model(model_name).spec
    base, features = (variant := find_variant(spec.variant)).fusion, variant.features
    (tmp_path / "derived.py").write_text(f"""
from mmtlab.plugin import variant
from {base.__module__} import {base.__name__} as Base
@variant("derived", features={features and str(features)!r})
class Derived(Base):
    lengths = []
    def readout(self, activation, image):
        self.lengths.append(activation.shape[1])
        return super().readout(activation, image)
""")
    load_plugins(tmp_path / "derived.py")
    random_state = torch.get_rng_state()
    check_hook_names("derived")
    check_hook_outputs(replace(spec, variant="derived"), SPECIAL_TOKENS)
    assert find_variant("derived").fusion.lengths == [5, 1, 4]
    assert torch.equal(torch.get_rng_state(), random_state)


def test_train_refuses_a_broadcast_output_before_any_run(load_methods, mmtlab, corpus, tmp_path):
    file = load_methods("decoder_state(self, x, image): return x[:1]", features=None)
    command = ["train --variant custom --data", corpus, *TINY_ARGUMENTS, "--plugin", file]
    message = mmtlab(*command, "--out", tmp_path / "out", status=2)
    assert f"{file}, line 5: Custom.decoder_state returned" in message
    assert not list(tmp_path.glob("out/runs/*"))
