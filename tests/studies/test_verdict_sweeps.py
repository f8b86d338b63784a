"""Verdicts of whole sweeps on Ray, on a test split with three captions for each image."""

import json
import shutil

import pytest

from helpers import TINY_ARGUMENTS, read_results, run_mmtlab

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run_sweep(corpus, tmp_path_factory):
    """Return a function that runs the sweep with more options, always in the same directory."""
    data = shutil.copytree(corpus, tmp_path_factory.mktemp("clustered") / "data")
    for name in ("raw/test.en", "raw/test.de", "image_splits/test.txt"):
        (data / name).write_text((data / name).read_text() * 3)

    def run_with_options(*options):
        arguments = [
            "sweep --data",
            data,
            *TINY_ARGUMENTS,
            "--variants text img_2w --trials 0 --seeds 3",
        ]
        output = run_mmtlab(*arguments, *options, "--out", data.with_name("out")).stdout
        return data.with_name("out"), output

    return run_with_options


def test_the_verdict_and_compare_take_the_image_as_the_unit(run_sweep, mmtlab, tmp_path):
    output_directory, _ = run_sweep()
    results = read_results(output_directory)
    [verdict] = results["verdicts"]
    assert (results["clusters"], verdict["unlearned"]) == ({"test": list(range(20)) * 3}, [])

    def get_p_value(*arguments):
        record = json.loads(mmtlab("compare --format json", *arguments))
        [system] = (system for system in record["systems"] if system["name"] == "img_2w")
        return system["metrics"]["bleu"]["p_value"]

    def write_first_captions(file, name):
        lines = (output_directory / file).read_text().splitlines()
        (tmp_path / name).write_text("\n".join(lines[:20]))

    for entry in (entry for entry in results["systems"] if entry["split"] == "test"):
        write_first_captions(entry["hypotheses"], f"{entry['name']}.{entry['seed']}")
        write_first_captions(entry["references"], "references")
    systems = [f"{name}={tmp_path}/{name}.*" for name in ("text", "img_2w")]
    expected = get_p_value(*systems, "--lang de --ref", tmp_path / "references")
    assert verdict["baseline"]["p_value"] == pytest.approx(expected)
    assert get_p_value(output_directory) == pytest.approx(expected)


def test_with_no_test_split_the_verdict_is_inconclusive(run_sweep):
    output_directory, output = run_sweep("--test-splits")
    assert "img_2w on val: Inconclusive." in output
    assert "wrong-images" not in json.dumps(read_results(output_directory)["systems"])


def test_models_that_have_not_learned_get_a_warning(run_sweep):
    _, output = run_sweep("--seeds 1 --epochs 1 --set training.learning_rate=0.0001")
    assert "img_2w on test: Warning: img_2w and text have not learned to translate." in output
