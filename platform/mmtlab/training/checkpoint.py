"""Checkpoints, from which a run resumes after its last completed epoch.

They hold no random state, because each epoch is seeded from its number, and no frozen parameters,
because the run's seed recreates them. Epochs alternate between two files, so that a damaged
checkpoint loses one epoch.
"""

import io
import logging
import zipfile
from dataclasses import asdict
from typing import Any

import torch

from mmtlab.storage import FORMAT, StoragePath, check_format, remove_path, write_bytes
from mmtlab.training.progress import Epoch, Progress, RunState
from mmtlab.training.run_files import CHECKPOINT_FILES
from mmtlab.training.train_state import TrainState, Weights

_logger = logging.getLogger(__name__)


def save_checkpoint(
    run_directory: StoragePath, train_state: TrainState, best_weights: Weights, progress: Progress
) -> None:
    checkpoint = {
        "format": FORMAT,
        "learner": train_state.state_dict(),
        "best": best_weights,
        "state": progress.state.value,
        "epochs": [asdict(epoch) for epoch in progress.epochs],
    }
    if train_state.frozen_checksum:
        checkpoint["frozen_checksum"] = train_state.frozen_checksum
    torch.save(checkpoint, content := io.BytesIO())
    write_bytes(run_directory / CHECKPOINT_FILES[len(progress.epochs) % 2], content.getvalue())


def restore_checkpoint(
    run_directory: StoragePath, train_state: TrainState
) -> tuple[Weights, Progress]:
    """Load the latest valid checkpoint into `train_state`. Return its best weights and progress."""
    checkpoints = (_read_checkpoint(run_directory / name, train_state) for name in CHECKPOINT_FILES)
    checkpoint = max(filter(None, checkpoints), key=lambda x: len(x["epochs"]), default=None)
    if checkpoint is None:
        return {}, Progress(RunState.RUNNING)
    train_state.load_state_dict(checkpoint["learner"])
    epochs = tuple(Epoch(**epoch) for epoch in checkpoint["epochs"])
    return checkpoint["best"], Progress(RunState(checkpoint["state"]), epochs)


def remove_checkpoints(run_directory: StoragePath) -> None:
    for name in CHECKPOINT_FILES:
        remove_path(run_directory / name)


def _read_checkpoint(file: StoragePath, train_state: TrainState) -> dict[str, Any] | None:
    """Return None if `file` is missing, is damaged, or was trained with other frozen parameters."""
    try:
        content = io.BytesIO(file.read_bytes())
        if zipfile.ZipFile(content).testzip():  # torch does not verify the checksums that it writes
            return None
    except FileNotFoundError, zipfile.BadZipFile, EOFError, ValueError:
        return None
    content.seek(0)
    checkpoint: dict[str, Any] = torch.load(content, map_location="cpu", weights_only=True)
    check_format(checkpoint["format"], file)
    if checkpoint.get("frozen_checksum") not in (None, train_state.frozen_checksum):
        _logger.warning("Ignoring %s: the model's frozen parameters now have other values.", file)
        return None
    return checkpoint
