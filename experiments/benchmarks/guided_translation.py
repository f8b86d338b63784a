"""Times `translate hf:google-t5/t5-small` with and without guidance, on validation sentences.

Each row is a whole command. The second guided one finds its images' embeddings in the cache.
"""

from argparse import Namespace
from pathlib import Path

from harness import Rows, add_ratios, build_command, main, measure_command

from mmtlab.storage import write_lines
from mmtlab.text.lines import read_text

SYSTEM, GUIDANCE = "hf:google-t5/t5-small", "google/siglip-base-patch16-256-multilingual"
LINE_COUNT = 32


def run_benchmark(options: Namespace, scratch_directory: Path) -> Rows:
    sources, names = (
        read_text(next(options.data.glob(f"**/task1/{pattern}"))).splitlines()
        for pattern in ("raw/val.en*", "image_splits/val.txt")
    )
    available_names = {file.name for file in options.images.rglob("*.jpg")}
    rows = [row for row, name in enumerate(names) if name in available_names][:LINE_COUNT]
    write_lines(source_file := scratch_directory / "val.en", [sources[row] for row in rows])
    write_lines(name_file := scratch_directory / "val.images", [names[row] for row in rows])
    unguided = (f"translate {SYSTEM} --input", source_file)
    guided = (
        *unguided,
        f"--guidance {GUIDANCE} --image-list",
        name_file,
        "--images",
        options.images,
    )
    commands = {"unguided": unguided, "guided": guided, "guided, images cached": guided}
    speeds = {}
    for name, arguments in commands.items():
        cache = str(scratch_directory / "guidance-cache")
        row = measure_command(build_command(*arguments), MMTLAB_CACHE=cache)
        speeds[name] = {"sentences/s": len(rows) / row["seconds"]} | row
    yield from add_ratios(speeds, "sentences/s", ["unguided"])


if __name__ == "__main__":
    main(__doc__, guidance=run_benchmark)
