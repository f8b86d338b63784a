"""The local modules that a plugin imports are part of its code."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest

from helpers import TINY_ARGUMENTS, create_small_model, read_results, run_mmtlab
from mmtlab.corpus.parallel import Pair
from mmtlab.decoding.bundle import Bundle
from mmtlab.decoding.manifest import BundleMember, Manifest, write_bundle
from mmtlab.decoding.translate import DecodingSettings
from mmtlab.models.fusion.registry import find_variant
from mmtlab.models.plugins import get_loaded_plugins, get_variant_plugin, load_plugins
from mmtlab.models.spec import ModelSettings
from mmtlab.models.weights import save_weights
from mmtlab.text.subwords import SentencePieceTokenizer, SubwordSettings
from mmtlab.training.run import compute_training_code_key
from mmtlab.utils.errors import InputError

pytestmark = pytest.mark.usefixtures("isolated_plugins")

PLUGIN = """
from mmtlab.plugin import Fusion, variant
{module_imports}

@variant("{name}", features=None)
class Scaled(Fusion):
    @staticmethod
    def get_scale():
        {function_imports}
        return SCALE

    def encoder_output(self, annotations, mask, image):
        return self.get_scale() * annotations
"""
IMPORT_SCALE = "from scale_helper import SCALE"
LAYOUTS = {  # the plugin's module-level and function-level imports, the edited file, other files
    "sibling": (IMPORT_SCALE, "", "scale_helper.py", {}),
    "deferred": ("", IMPORT_SCALE, "scale_helper.py", {}),
    "relative": ("from .scale_helper import SCALE", "", "scale_helper.py", {}),
    "transitive": ("from outer import *", "", "scale_helper.py", {"outer.py": IMPORT_SCALE}),
    "namespace": ("import lib.values\nSCALE = lib.values.SCALE", "", "lib/values.py", {}),
    "package": (
        "",
        "from lib.inner import SCALE",
        "lib/values.py",
        {"lib/__init__.py": "", "lib/inner/__init__.py": "from ..values import SCALE"},
    ),
    "sys.path": (
        "import os, sys\nsys.path.append(os.path.dirname(__file__) + '/src')",
        IMPORT_SCALE,
        "src/scale_helper.py",
        {},
    ),
}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_plugin(directory, layout="sibling", name="scaled", scale=1):
    """Return the plugin's file and the file that defines SCALE."""
    module_imports, function_imports, helper, files = LAYOUTS[layout]
    source = PLUGIN.format_map(locals())
    write_files(directory, files | {"plugin.py": source, helper: f"SCALE = {scale}"})
    return directory / "plugin.py", directory / helper


def get_scale(variant="scaled"):
    return find_variant(variant).fusion.get_scale()


def create_bundle(directory):
    model = create_small_model("scaled")
    save_weights(model, directory / "weights")
    tokenizer = SentencePieceTokenizer.from_corpus(["ab bc cd"], ["ab bc cd"], SubwordSettings(12))
    (directory / "subwords").write_bytes(tokenizer.model)
    members = (BundleMember(model.spec, None, ""),)
    manifest = Manifest(Pair("en", "de"), DecodingSettings(), members)
    write_bundle(directory / "bundle", manifest, directory / "subwords", [directory / "weights"])
    return directory / "bundle"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_editing_an_imported_module_changes_the_key_and_the_bundle_refuses_it(layout, tmp_path):
    plugin, helper = write_plugin(tmp_path / "code", layout)
    load_plugins(plugin)
    key, bundle = compute_training_code_key("scaled", ModelSettings()), create_bundle(tmp_path)

    helper.write_text("SCALE = 1  # a comment")
    Bundle.load(bundle, plugins=[plugin])
    assert compute_training_code_key("scaled", ModelSettings()) == key

    helper.write_text("SCALE = 2")
    with pytest.raises(InputError, match=f"other code than {helper}"):
        Bundle.load(bundle, plugins=[plugin])
    assert compute_training_code_key("scaled", ModelSettings()) != key
    assert get_scale() == 2

    Bundle.load(bundle, plugins=[bundle / "scaled.py"])
    assert (get_scale(), compute_training_code_key("scaled", ModelSettings())) == (1, key)


def test_a_bundle_with_no_record_of_imported_modules_loads(tmp_path):
    plugin, _ = write_plugin(tmp_path / "code")
    load_plugins(plugin)
    bundle = create_bundle(tmp_path)
    record = json.loads((bundle / "bundle.json").read_text())
    del record["plugin_modules"]
    record["plugins"] = {"scaled": "2cba32e06fc2601e"}  # as 0.7.0 computes it
    (bundle / "bundle.json").write_text(json.dumps(record))
    shutil.rmtree(bundle / "scaled.modules")
    (bundle / "scaled.py").unlink()
    assert Bundle.load(bundle, plugins=[plugin]).manifest.plugins == record["plugins"]


def test_two_plugins_import_different_modules_of_one_name(tmp_path):
    first, _ = write_plugin(tmp_path / "a", "deferred", "first", scale=1)
    second, _ = write_plugin(tmp_path / "b", "deferred", "second", scale=2)
    load_plugins(first, second)
    assert (get_scale("first"), get_scale("second")) == (1, 2)
    assert "scale_helper" not in sys.modules


def test_a_module_on_the_import_path_is_local_unless_it_is_installed(tmp_path, monkeypatch):
    plugin, helper = write_plugin(tmp_path / "code")
    write_files(tmp_path / "code", {"numpy.py": "1 / 0", "json.py": "1 / 0", "unused.py": ""})
    write_files(tmp_path / "target", {"library.py": "", "library-1.dist-info/RECORD": ""})
    helper.unlink()
    write_files(tmp_path / "path", {helper.name: "import json, library, numpy\nSCALE = 3"})
    for name in ("path", "target"):
        monkeypatch.syspath_prepend(tmp_path / name)
    load_plugins(plugin)
    assert (get_scale(), list(get_variant_plugin("scaled").local_modules)) == (3, ["scale_helper"])


def test_an_entry_point_covers_its_own_installed_package(tmp_path, monkeypatch):
    _, helper = write_plugin(tmp_path / "site" / "scaled_package", "relative")
    files = {
        "scaled_package/__init__.py": "",
        "scaled-1.dist-info/RECORD": "",
        "scaled-1.dist-info/METADATA": "Name: scaled\nVersion: 1\n",
        "scaled-1.dist-info/entry_points.txt": "[mmtlab.variants]\nscaled = scaled_package.plugin",
    }
    write_files(tmp_path / "site", files)
    monkeypatch.syspath_prepend(tmp_path / "site")
    load_plugins("scaled")
    bundle = create_bundle(tmp_path)
    helper.write_text("SCALE = 2")
    with pytest.raises(InputError, match=f"other code than {helper}"):
        Bundle.load(bundle, plugins=["scaled"])
    Bundle.load(bundle, plugins=[bundle / "scaled.py"])
    assert get_scale() == 1


def test_importing_a_base_class_from_another_plugin_leaves_its_variant_unchanged(tmp_path):
    plugin, helper = write_plugin(tmp_path)
    source = "from plugin import *\n@variant('derived', features=None)\nclass Derived(Scaled): ..."
    write_files(tmp_path, {"derived.py": source})
    assert load_plugins(plugin, tmp_path / "derived.py") == ["scaled", "derived"]
    assert get_variant_plugin("scaled").file == plugin
    key = compute_training_code_key("derived", ModelSettings())
    helper.write_text("SCALE = 2")
    load_plugins(tmp_path / "derived.py")
    assert compute_training_code_key("derived", ModelSettings()) != key


@pytest.mark.parametrize("layout", ["sibling", "deferred"])
def test_a_syntax_error_in_an_imported_module_is_refused_with_its_file(layout, tmp_path):
    plugin, _ = write_plugin(tmp_path, layout, scale="(")
    with pytest.raises(InputError, match=r"SyntaxError.*scale_helper\.py, line 1"):
        load_plugins(plugin)


def test_an_exception_in_an_imported_module_is_refused_with_its_file(tmp_path):
    plugin, helper = write_plugin(tmp_path, scale="1 / 0")
    with pytest.raises(InputError, match=f"{helper}, line 1: ZeroDivisionError"):
        load_plugins(plugin)


def test_a_worker_needs_none_of_the_files(tmp_path):
    for index, layout in enumerate(LAYOUTS):
        load_plugins(write_plugin(tmp_path / "code" / layout, layout, f"v{index}", index)[0])
    shutil.rmtree(tmp_path / "code")
    program = f"""
import pickle, sys
from mmtlab.models.fusion.registry import find_variant
from mmtlab.models.plugins import run_plugins
run_plugins(pickle.load(sys.stdin.buffer))
print([find_variant(f"v{{index}}").fusion.get_scale() for index in range({len(LAYOUTS)})])
"""
    output = subprocess.check_output(
        [sys.executable, "-c", program], input=pickle.dumps(get_loaded_plugins())
    )
    assert json.loads(output) == list(range(len(LAYOUTS)))


@pytest.mark.slow
def test_a_sweep_on_ray_retrains_only_the_plugin_whose_module_was_edited(corpus, tmp_path):
    plugin, helper = write_plugin(tmp_path / "code", "deferred")
    options = "--epochs 1 --variants text scaled --trials 0 --seeds 1 --plugin"
    command = ["sweep --data", corpus, *TINY_ARGUMENTS, options, plugin, "--out", tmp_path / "out"]
    run_mmtlab(*command)
    helper.write_text("SCALE = 2")
    assert "Training scaled anew. Changed: source code." in run_mmtlab(*command).stderr
    runs = sorted(path.name.partition("-")[0] for path in (tmp_path / "out" / "runs").iterdir())
    assert (runs, read_results(tmp_path / "out")["failures"]) == (["scaled", "scaled", "text"], [])
    copy = tmp_path / "out" / "models" / "scaled-seed1" / "scaled.modules" / helper.name
    assert copy.read_text() == "SCALE = 2"
