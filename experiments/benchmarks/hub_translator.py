"""Times `evaluate hf:google-t5/t5-small` beside a plain `generate` loop, on validation sources.

Both are whole commands, so mmtlab's time includes its metrics and its report.
"""

import sys
from argparse import Namespace
from pathlib import Path
from statistics import fmean

from harness import BENCHMARK_DIRECTORY, Rows, add_ratios, build_command, main, measure_command

from mmtlab.storage import write_lines
from mmtlab.text.lines import read_text
from mmtlab.vision.hub import find_model_directory

MODEL, BEAM, LINE_COUNT = "google-t5/t5-small", "4", 1000
PEER = "plain generate"


def run_benchmark(options: Namespace, scratch_directory: Path) -> Rows:
    source_file, reference_file = scratch_directory / "val.en", scratch_directory / "val.de"
    for file in (source_file, reference_file):
        raw_file = next(options.data.glob(f"**/task1/raw/{file.name}*"))
        write_lines(file, read_text(raw_file).splitlines()[:LINE_COUNT])
    peer_file, output_directory = scratch_directory / "plain.de", scratch_directory / "evaluation"
    peer_arguments = (find_model_directory(MODEL), BEAM, source_file, peer_file)
    files = ("--input", source_file, "--ref", reference_file, "--out", output_directory)
    commands = {
        PEER: [sys.executable, BENCHMARK_DIRECTORY / "plain_generate.py", *peer_arguments],
        "mmtlab evaluate": build_command(f"evaluate hf:{MODEL} --beam {BEAM}", *files),
    }
    speeds = {}
    for name, command in commands.items():
        row = measure_command(command, MMTLAB_CACHE=str(scratch_directory / "cache"))
        speeds[name] = {"sentences/s": LINE_COUNT / row["seconds"]} | row
    [translation_file] = output_directory.glob("translations/*/*.txt")
    pairs = zip(*(read_text(x).splitlines() for x in (translation_file, peer_file)), strict=True)
    speeds[PEER]["% the same as mmtlab's"] = 100 * fmean(ours == peer for ours, peer in pairs)
    yield from add_ratios(speeds, "sentences/s", [PEER])


if __name__ == "__main__":
    main(__doc__, hub=run_benchmark)
