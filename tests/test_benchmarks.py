import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "experiments" / "benchmarks"


def test_a_command_is_timed_with_its_own_memory_and_not_its_parents(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from harness import measure_command

    small = measure_command([sys.executable, "-S", "-c", "import time; time.sleep(0.2)"])
    large = measure_command([sys.executable, "-S", "-c", "b'x' * 2**27"])
    assert small["seconds"] >= 0.2
    assert small["peak MB"] < 50 < 128 < large["peak MB"]


def test_every_benchmark_loads_and_a_missing_directory_is_named(tmp_path):
    command = [sys.executable, BENCHMARKS / "everything.py", "--only", "waits", "--data"]
    process = subprocess.run([*command, tmp_path / "absent"], capture_output=True, text=True)
    assert process.returncode == 2
    assert "absent does not exist" in process.stderr


def test_the_gpu_check_reports_a_timeout_and_a_failure(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import gpu

    def run_program(code):
        return lambda check: {"seconds": check.run_command([sys.executable, "-uc", code])}

    checks = {
        "slow": run_program("import time; print('started'); time.sleep(60)"),
        "broken": run_program("raise SystemExit('the cause')"),
        "passing": run_program("pass"),
    }
    monkeypatch.setattr(gpu, "CHECKS", checks)
    monkeypatch.setattr(gpu, "MAX_CHECK_SECONDS", 3)
    monkeypatch.setattr(gpu, "TOTAL_SECONDS", 10**6)  # it counts from this process's start
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--small", "--data", "."])
    monkeypatch.chdir(tmp_path)
    assert gpu.main() == 1
    measurements = json.loads((tmp_path / "gpu.json").read_text())
    assert measurements["slow"] == {"status": "timed out", "output": "started\n"}
    assert measurements["broken"] == {"status": "failed", "output": "the cause\n"}
    assert measurements["passing"]["status"] == "passed"


@pytest.mark.slow
def test_the_gpu_check_runs_to_its_end_at_its_small_size(real_data, tmp_path):
    options = ["--small", "--data", real_data / "multi30k", "--json", tmp_path / "gpu.json"]
    subprocess.run([sys.executable, BENCHMARKS / "gpu.py", *options], check=True)
    _, *checks = (measurements := json.loads((tmp_path / "gpu.json").read_text())).values()
    assert [check["status"] for check in checks] == ["passed"] * 5
    assert measurements["extraction"]["images"] == 32
    assert "text test_2016_flickr" in measurements["best"]["bleu"]
