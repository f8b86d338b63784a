"""Trains one run on all cores of this host, without Ray."""

import sys
import warnings
from contextlib import suppress

import torch

from mmtlab.models.architectures.factory import build_translator
from mmtlab.models.plugins import get_loaded_plugins, run_plugins
from mmtlab.storage import parse_storage_path
from mmtlab.training.loop import record_exceptions, train_run
from mmtlab.training.run import Run
from mmtlab.training.shared_memory_group import (
    choose_process_count,
    join_process_group,
    start_process_group,
)


def train_on_all_cores(run: Run) -> None:
    with record_exceptions(run):
        process_count = 1  # a pretrained model is large enough for threads
        if not run.spec.blueprint.base_model:
            with torch.device("meta"):
                model = build_translator(run.spec.blueprint, run.load_tokenizer().special_tokens)
            process_count = choose_process_count(model, run.spec.training)
        with start_process_group(
            process_count, ["-P", "-m", __name__, str(run.directory), str(run.data_directory)]
        ) as group:
            group.broadcast_object(get_loaded_plugins())
            train_run(run, group)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "CUDA initialization")  # rank 0 reports an unusable GPU
    with suppress(ChildProcessError):  # rank 0 has exited, and reports the cause
        group = join_process_group(sys.argv[3])
        run_plugins(group.broadcast_object(()))
        train_run(Run.from_directory(*map(parse_storage_path, sys.argv[1:3])), group)
