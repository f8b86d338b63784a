"""An epoch of `doubly_attentive` on a Ray worker, from a res4f file for all of Multi30k.

The file has the official shape and random values. It and its stored form need 24 GB under TMPDIR.
"""

from argparse import Namespace
from pathlib import Path

import numpy as np
from harness import Rows, build_command, main, measure_command

from mmtlab.corpus.multi30k import read_multi30k
from mmtlab.corpus.parallel import Pair
from mmtlab.storage import remove_path
from mmtlab.vision.feature_spec import Features
from mmtlab.vision.precomputed import get_official_feature_file


def run_benchmark(options: Namespace, scratch_directory: Path) -> Rows:
    block = np.random.default_rng(0).random((100, 1024, 14, 14), np.float32).astype(np.float16)
    for name, split in read_multi30k(options.data, Pair("en", "de"), []).splits.items():
        header = np.lib.format.header_data_from_array_1_0(block)
        with get_official_feature_file(scratch_directory, name, Features.SPATIAL).open(
            "wb"
        ) as file:
            shape = (split.original_count, *block.shape[1:])
            np.lib.format.write_array_header_1_0(file, header | {"shape": shape})
            for start in range(0, split.original_count, len(block)):
                block[: split.original_count - start].tofile(file)
    size = sum(file.stat().st_size for file in scratch_directory.iterdir())
    study = "sweep --variants doubly_attentive --trials 0 --seeds 1 --epochs 1 --test-splits"
    path_arguments = (
        "--data",
        options.data,
        "--features",
        scratch_directory,
        "--out",
        scratch_directory / "out",
    )
    yield f"{size / 1e9:.1f} GB of features", measure_command(build_command(study, *path_arguments))
    remove_path(scratch_directory)


if __name__ == "__main__":
    main(__doc__, memory=run_benchmark)
