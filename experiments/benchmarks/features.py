"""Times ResNet-50 features from full-size JPEGs to disk, beside plain PyTorch.

Both are whole commands, so mmtlab's time includes checking the images and starting Ray.
"""

import itertools
import sys
from argparse import Namespace
from pathlib import Path

from harness import BENCHMARK_DIRECTORY, Rows, add_ratios, build_command, main, measure_command
from PIL import Image

from mmtlab.vision.feature_spec import PRETRAINED, resolve_backbone_weights

IMAGE_COUNT, FULL_SIZE = 2000, 450  # Flickr30k's photographs have a long side of up to 500 pixels
PEER = "plain PyTorch"


def run_benchmark(options: Namespace, scratch_directory: Path) -> Rows:
    write_corpus(options.images, scratch_directory, IMAGE_COUNT)
    arguments = (
        scratch_directory / "images",
        resolve_backbone_weights("resnet50.tv_in1k", PRETRAINED),
    )
    measurements = {
        PEER: measure_command(
            [sys.executable, BENCHMARK_DIRECTORY / "plain_features.py", *arguments]
        )
    }
    for precision in ("auto", "float32"):
        arguments = (
            "--data",
            scratch_directory,
            "--images",
            scratch_directory / "images",
            f"--set precision={precision}",
        )
        cache = str(scratch_directory / precision)
        measurements[f"mmtlab {precision}"] = measure_command(
            build_command("extract", *arguments), MMTLAB_CACHE=cache
        )
    speeds = {
        name: {"images/s": IMAGE_COUNT / row["seconds"]} | row for name, row in measurements.items()
    }
    yield from add_ratios(speeds, "images/s", [PEER])


def write_corpus(image_directory: Path, directory: Path, image_count: int) -> None:
    """Each copy of a photograph ends in other bytes, so that each has to be decoded."""

    def is_full_size(path: Path) -> bool:
        with Image.open(path) as image:
            return max(image.size) >= FULL_SIZE

    full_size = filter(is_full_size, sorted(image_directory.rglob("*.jpg")))
    originals = list(itertools.islice(full_size, image_count))
    if not originals:
        sys.exit(f"{image_directory} has no JPEG with a side of {FULL_SIZE} pixels.")
    for subdirectory in ("images", "image_splits", "tok"):
        (directory / subdirectory).mkdir()
    names = [f"{index}.jpg" for index in range(image_count)]
    for name, original_file in zip(names, itertools.cycle(originals), strict=False):
        (directory / "images" / name).write_bytes(original_file.read_bytes() + name.encode())
    for split, split_names in (("train", names[1:]), ("val", names[:1])):
        text_prefix = f"tok/{split}.lc.norm.tok"
        for file in (f"image_splits/{split}.txt", f"{text_prefix}.en", f"{text_prefix}.de"):
            (directory / file).write_text("\n".join(split_names))


if __name__ == "__main__":
    main(__doc__, features=run_benchmark)
