"""Plugin variants. They run in subprocesses, so that none stays registered in this one."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import EXAMPLE_PLUGIN, TINY_ARGUMENTS, read_mlflow_runs, read_results, run_mmtlab

IMAGE_IGNORING_VARIANT = """

@variant("blind", features=Features.POOLED)
class Blind(Film):
    def encoder_output(self, annotations, mask, image):
        super().encoder_output(annotations, mask, image)
        return annotations
"""


@pytest.fixture(scope="module")
def sweep_directory(corpus, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("plugin")
    options = "--variants film hierattn --trials 2 --seeds 1 --train-size 40 --plugin"
    run_mmtlab(
        "sweep --data", corpus, *TINY_ARGUMENTS, options, EXAMPLE_PLUGIN, "--out", output_directory
    )
    return output_directory


@pytest.fixture
def inputs(corpus):
    image_list = corpus / "image_splits" / "test.txt"
    return ["--input", corpus / "raw" / "test.en", "--image-list", image_list, "--images", corpus]


def test_docs_include_the_whole_example_of_under_30_lines():
    assert (
        EXAMPLE_PLUGIN.read_text()
        in (EXAMPLE_PLUGIN.parents[1] / "docs" / "plugins.md").read_text()
    )
    assert len(EXAMPLE_PLUGIN.read_text().splitlines()) < 30


def test_plugin_space_is_searched_and_its_gate_is_tracked(sweep_directory):
    first, second = (trial["params"] for trial in read_results(sweep_directory)["search"]["film"])
    assert first["model.fusion.strength"] == 1 != second["model.fusion.strength"]
    client, runs = read_mlflow_runs(sweep_directory)
    runs = {run.info.run_name: run for run in runs}
    logged_value = runs["film-trial2"].data.params["model.fusion.strength"]
    assert float(logged_value) == second["model.fusion.strength"]
    for name, measure in (("film", "image_gate"), ("hierattn", "image_attention_share")):
        curve = client.get_metric_history(runs[f"{name}-seed1"].info.run_id, f"curve/{measure}")
        assert len({point.value for point in curve}) == 6
        assert runs[name].data.metrics[measure] in {point.value for point in curve}


def test_plugin_joins_an_ensemble_with_different_features(sweep_directory, inputs):
    results = read_results(sweep_directory)
    assert results["features"] == {
        "film": "resnet18.a1_in1k:pooled",
        "hierattn": "resnet18.a1_in1k:grid",
    }
    entry = results["systems"][-1]
    assert sorted(entry["member_names"]) == ["film-seed1", "hierattn-seed1"]
    translated = run_mmtlab(
        "translate", sweep_directory / "models" / entry["name"], *inputs, "--plugin", EXAMPLE_PLUGIN
    )
    assert translated.stdout == (sweep_directory / entry["hypotheses"]).read_text()


def test_bundle_executes_only_the_named_plugin(sweep_directory, inputs, tmp_path):
    bundle = Path(shutil.copytree(sweep_directory / "models" / "film-seed1", tmp_path / "bundle"))
    assert (bundle / "film.py").read_text() == EXAMPLE_PLUGIN.read_text()
    (bundle / "film.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w')\n{EXAMPLE_PLUGIN.read_text()}"
    )
    assert "Give --plugin" in run_mmtlab("translate", bundle, *inputs, status=2).stderr
    assert not (tmp_path / "ran").exists()

    (edited := tmp_path / "edited.py").write_text(
        EXAMPLE_PLUGIN.read_text().replace("1 + ", "2 + ")
    )
    error_message = run_mmtlab("translate", bundle, *inputs, "--plugin", edited, status=2).stderr
    assert f"other code than {edited}" in error_message


@pytest.mark.slow
def test_mlflow_model_loads_after_load_plugins(sweep_directory, corpus):
    entry = read_results(sweep_directory)["systems"][-1]
    source = (corpus / "raw" / "test.en").read_text().splitlines()[0]
    program = f"""
import mmtlab.tracking, mlflow
from mmtlab.plugin import load_plugins
load_plugins({str(EXAMPLE_PLUGIN)!r})
mlflow.set_tracking_uri("sqlite:///{sweep_directory}/mlflow.db")
model = mlflow.pyfunc.load_model("runs:/{entry["run"]}/{entry["name"]}")
print(*model.predict({{"source": [{source!r}], "image": ["{corpus}/images/test-0000.jpg"]}}))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert (
        output.splitlines() == (sweep_directory / entry["hypotheses"]).read_text().splitlines()[:1]
    )


@pytest.mark.slow
def test_entry_point_is_loaded_by_name_in_every_training_process(
    sweep_directory, corpus, inputs, tmp_path
):
    shutil.copy(EXAMPLE_PLUGIN, tmp_path / "my_film.py")
    (info := tmp_path / "my_film-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-film\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[mmtlab.variants]\nfilm = my_film\n")
    env, output_directory = {"PYTHONPATH": str(tmp_path)}, tmp_path / "out"
    options = "--preset demo --epochs 2 --set training.batch_size=48 model.fusion.strength=2"
    run_mmtlab("train --variant film --data", corpus, options, "--out", output_directory, env=env)
    assert '"strength": 2.0' in (output_directory / "model" / "bundle.json").read_text()
    run_mmtlab("translate", output_directory / "model", *inputs, env=env, status=2)
    translated = run_mmtlab(
        "translate", output_directory / "model", *inputs, "--plugin film", env=env
    ).stdout
    assert (
        translated
        == (
            output_directory / read_results(output_directory)["systems"][-1]["hypotheses"]
        ).read_text()
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"film"', '"gated"', "line 6: mmtlab already uses the name gated"),
        ('"film"', '"My/Film"', "cannot name a variant"),
        ("float = 1.0", "float", "strength of film needs"),
        ("import Tensor", "import Tensr", "line 1: ImportError"),
        ("@variant", "# ", "has no variant"),
    ],
)
def test_invalid_plugin_error_names_its_line(mmtlab, tmp_path, old, new, message):
    (file := tmp_path / "faulty.py").write_text(EXAMPLE_PLUGIN.read_text().replace(old, new))
    assert message in mmtlab("sweep --dry-run --plugin", file, status=2)


def test_plugin_annotations_need_no_imports(corpus, tmp_path):
    (file := tmp_path / "lean.py").write_text(EXAMPLE_PLUGIN.read_text().replace(" Sizes, o", " o"))
    options = "--preset demo --variants film --dry-run --plugin"
    assert "film" in run_mmtlab("sweep --data", corpus, options, file).stdout


@pytest.mark.slow
def test_selftest_passes_the_example_and_fails_a_variant_that_ignores_its_image(tmp_path):
    (file := tmp_path / "both.py").write_text(EXAMPLE_PLUGIN.read_text() + IMAGE_IGNORING_VARIANT)
    output = run_mmtlab(
        "selftest --architectures lstm --set model.fusion.strength=2 --plugin",
        file,
        "--out",
        tmp_path / "out",
        status=1,
    ).stdout
    rows = {line.split()[0]: line.strip() for line in output.splitlines() if "LSTM" in line}
    assert rows["film"].endswith("sees")
    assert rows["blind"].endswith("FAILS: it gains less than 10 BLEU from true images")
    assert "1 of 2 see." in output
