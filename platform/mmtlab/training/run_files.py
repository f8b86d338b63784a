"""The names of the files that mmtlab writes in a run's directory."""

from mmtlab.storage.checksums import get_checksum_name
from mmtlab.training.progress import ERROR_LOG_FILE, PROGRESS_FILE, SPEC_FILE

WEIGHTS_FILE = "weights.safetensors"
CHECKPOINT_FILES = ("checkpoint-even.pt", "checkpoint.pt")
WEIGHT_FILES = (WEIGHTS_FILE, get_checksum_name(WEIGHTS_FILE), *CHECKPOINT_FILES)

# In deletion order: a finished state implies the weights, and the spec identifies the directory.
RUN_FILES = (PROGRESS_FILE, *WEIGHT_FILES, ERROR_LOG_FILE, SPEC_FILE)
