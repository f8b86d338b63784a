"""What an earlier release stored must still open. Never regenerate a sample: add a new one."""

import shutil
from pathlib import Path

import numpy as np

from helpers import run_mmtlab
from mmtlab.decoding.bundle import Bundle
from mmtlab.outputs.results import StudyResults
from mmtlab.outputs.score_tables import create_score_tables
from mmtlab.phrase_based.model import PhraseModel
from mmtlab.storage import read_record
from mmtlab.training.loop import train_run
from mmtlab.training.progress import RunState
from mmtlab.training.run import Run
from mmtlab.vision.feature_spec import FeatureSpec
from mmtlab.vision.store import FeatureStore

STORED = Path(__file__).parent / "stored" / "format-1"


def test_bundle_translates():
    # It was trained on features that are one-hot in the colour and in the background.
    blue_on_white = np.array([[0, 0, 1, 0, 0, 1, 0]], np.float16)
    bundle = Bundle.load(STORED / "model")
    assert bundle.translate(["A small circle lies on the left."], features=[blue_on_white]) == [
        "ein kleiner blauer kreis auf weißem grund liegt links ."
    ]


def test_checkpoint_resumes(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    run = Run.from_directory(next(tmp_path.glob("runs/*")), tmp_path / "data")
    before = run.read_progress().epochs
    train_run(run)
    assert run.read_progress().state is RunState.FINISHED
    assert run.read_progress().epochs[:-1] == before


def test_feature_store_is_readable():
    spec = FeatureSpec(**read_record(next(STORED.glob("features/*/recipe.json")))["recipe"])
    [(positions, features)] = FeatureStore(STORED, spec).read_chunks(["second", "first"])
    assert features[np.argsort(positions)].tolist() == [[3, 4], [1, 2]]


def test_results_are_readable():
    [row] = create_score_tables(StudyResults.read(STORED / "results.json"))["val"]
    assert (row.name, row.cells["BLEU"]) == ("img_e", "100.0")


def test_word_level_lstm_bundle_with_a_plugin_translates(tmp_path):
    bundle = STORED.with_name("format-1-plugin")
    (tmp_path / "in.txt").write_text("A small circle lies on the left.\n")
    np.save(tmp_path / "in.npy", np.array([[0, 0, 1, 0, 0, 1, 0]], np.float16))
    inputs = ["--input", tmp_path / "in.txt", "--features", tmp_path / "in.npy"]
    process = run_mmtlab("translate", bundle, *inputs, "--plugin", bundle / "film.py")
    assert process.stdout == "ein kleiner blauer kreis auf weißem grund liegt links .\n"


def test_phrase_based_model_translates():
    model = PhraseModel(STORED.with_name("format-1-phrases"))
    [words] = map(str.split, model.translate(["A small circle lies on the left."]))
    assert (words[:2], words[3], words[-3:]) == (
        ["ein", "kleiner"],
        "kreis",
        ["liegt", "links", "."],
    )
