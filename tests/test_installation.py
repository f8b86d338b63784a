import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from helpers import TINY_ARGUMENTS, read_results

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize(("source", "executor"), [("wheel", "ray"), ("git", "serial")])
def test_installed_package_sweeps_outside_the_checkout(
    source, executor, corpus, tmp_path, monkeypatch
):
    monkeypatch.setenv("MMTLAB_EXECUTOR", executor)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    # The new environment shares this one's libraries, but not its editable mmtlab.
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "libraries.pth").write_text(site.getsitepackages()[0])
    offline = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    package = f"git+file://{CHECKOUT}"
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", *offline, "-w", tmp_path, CHECKOUT], check=True
        )
        [package] = tmp_path.glob("*.whl")
    subprocess.run(
        [python, "-m", "pip", "install", *offline, "--ignore-installed", package], check=True
    )

    module_file = subprocess.check_output(
        [python, "-c", "import mmtlab; print(mmtlab.__file__)"], cwd=tmp_path
    )
    assert Path(os.fsdecode(module_file)).is_relative_to(packages)
    sweep = [
        "sweep",
        "--data",
        corpus,
        *TINY_ARGUMENTS,
        "--trials",
        "1",
        "--seeds",
        "1",
        "--out",
        "out",
    ]
    subprocess.run([python.with_name("mmtlab"), *sweep], cwd=tmp_path, check=True)
    assert "ensemble" in {entry["name"] for entry in read_results(tmp_path / "out")["systems"]}
