"""An upgrade that changes no result reuses stored work, and a user's edit does not."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mmtlab
from helpers import TINY_ARGUMENTS, get_modification_times, read_results, run_mmtlab
from mmtlab.models.spec import ModelSettings, ModelSpec
from mmtlab.phrase_based.settings import PhraseSettings
from mmtlab.storage import compute_digest
from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.config.settings import StudySettings
from mmtlab.text.subwords import SubwordSettings
from mmtlab.training.data import SplitFiles
from mmtlab.training.run import RunSpec
from mmtlab.training.settings import TrainingSettings
from mmtlab.utils.setting_tags import SettingTag, omit_added_defaults, select_settings
from mmtlab.utils.settings import flatten_settings

ADDED_SETTING = "    added: int = tag_field(0, Tag.ADDED)\n"


def replace_in_file(file, pattern, replacement):
    text, match_count = re.subn(pattern, replacement, file.read_text())
    assert match_count
    file.write_text(text)


def stamp_code_keys(package, changed):
    command = [sys.executable, "-m", "mmtlab.cli.stamp_code_keys", changed]
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    return subprocess.check_output(command, env=environment, text=True)


def list_stored_work(output_directory):
    patterns = ("data/*", "runs/*/*", "studies/*", "translations/*")
    return sorted(path for pattern in patterns for path in output_directory.glob(pattern))


@pytest.fixture
def package(tmp_path):
    """A copy of the installed package, as a release."""
    copy = Path(shutil.copytree(Path(mmtlab.__file__).parent, tmp_path / "code" / "mmtlab"))
    stamp_code_keys(copy, "all")  # a no-op unless the record is stale, which another test reports
    return copy


def test_upgrade_retrains_nothing_and_a_users_edit_retrains(package, small_corpus, tmp_path):
    environment = {"PYTHONPATH": str(package.parent)}
    sweep, retraining = tmp_path / "sweep", tmp_path / "retraining"
    options = ["--data", small_corpus, *TINY_ARGUMENTS, "--epochs 1 --set training.batch_size=40"]

    def run_sweep():
        arguments = "sweep --variants img_d --trials 1 --seeds 1 --out"
        return run_mmtlab(arguments, sweep, *options, env=environment).stderr

    def run_retrain():
        arguments = "retrain --name shapes --variants text --margin 100 --out"
        return run_mmtlab(arguments, retraining, *options, env=environment).stdout

    run_sweep()
    assert "Version 1 of shapes is the champion" in run_retrain()
    times, stored_work = get_modification_times(sweep), list_stored_work(sweep)
    systems = read_results(sweep)["systems"]

    # The release renames a function, a class and a file, adds a setting and edits other stages.
    for file in package.glob("models/**/*.py"):
        text = file.read_text().replace("apply_dropout", "drop_units")
        text = text.replace("ProjectedImageFusion", "Renamed")
        file.write_text(text.replace("fusion.projected", "fusion.renamed"))
    (package / "models/fusion/projected.py").rename(package / "models/fusion/renamed.py")
    replace_in_file(package / "training/settings.py", r"(?m)^(?=    stop_on:)", ADDED_SETTING)
    for name in ("text/subwords.py", "evaluation/bleu.py"):
        replace_in_file(package / name, r"\Z", "\nUNUSED = 1\n")
    stamped = set(re.findall(r"(\S+): stamped", stamp_code_keys(package, "none")))
    assert stamped >= {"training", "variant/img_d", "subwords", "translations"}

    run_sweep()
    assert (get_modification_times(sweep), list_stored_work(sweep)) == (times, stored_work)
    assert read_results(sweep)["systems"] == systems
    assert "unchanged" in run_retrain()

    replace_in_file(package / "models/ops/dropout.py", "1 << 8", "1 << 7")
    assert "Changed: source code." in run_sweep()
    new_runs = get_modification_times(sweep).keys() - times.keys()
    assert len(new_runs) == len(times)
    for name in new_runs:  # which is how `clean` recognises a run
        spec = json.loads((sweep / "runs" / name / "spec.json").read_bytes())
        del spec["format"]
        assert name.endswith(compute_digest(spec))
    assert "Version 2 of shapes" in run_retrain()


def test_keys_cover_the_settings_of_0_8_0():
    """Do not update these digests for a new field: tag it `SettingTag.ADDED`."""
    files, model = SplitFiles("text", None), ModelSpec("text", ModelSettings(), 8, 8)
    spec = RunSpec(model, TrainingSettings(), "subwords", files, files, "float32", 1, "code")
    fingerprinted = select_settings(build_settings({"preset": "demo"}), SettingTag.FINGERPRINTED)
    keyed_names = [
        sorted(omit_added_defaults(type(settings), flatten_settings(settings)))
        for settings in (spec, SubwordSettings(), PhraseSettings())
    ]
    keyed_names.append(sorted(omit_added_defaults(StudySettings, fingerprinted)))
    expected = ["edded617a0715e50", "5238f64060ffaf44", "d39698e6f2ad73a6", "7a539d9f8f5b7511"]
    assert list(map(compute_digest, keyed_names)) == expected
