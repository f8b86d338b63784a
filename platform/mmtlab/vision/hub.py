"""Loads `transformers` models from the Hugging Face Hub or from a directory."""

import json
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmtlab.storage import compute_digest, compute_file_digest
from mmtlab.text.english import INSTALL_HINT
from mmtlab.utils.errors import InputError

# Many translation models have only the second, which torch reads without running any code.
_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
_CONFIG_FILE = "config.json"
_CONFIG_SUFFIXES = (".json", ".txt", ".model", ".spm", ".jinja")  # with the tokenizer's files


def find_model_directory(name: str, revision: str | None = None) -> Path:
    return _find_weights_files(name, revision)[0].parent


def compute_model_digest(name: str) -> str:
    digests = list(map(compute_file_digest, _find_weights_files(name)))
    return digests[0] if len(digests) == 1 else compute_digest(digests)


def compute_config_digest(name: str) -> str:
    """Digest the files of the model's configuration, tokenizer and processor."""
    files = (x for x in find_model_directory(name).iterdir() if x.suffix in _CONFIG_SUFFIXES)
    return compute_digest(sorted(map(compute_file_digest, files)))


def read_model_config(name: str) -> dict[str, Any]:
    file = find_model_directory(name) / _CONFIG_FILE
    with suppress(ValueError):
        if isinstance(config := json.loads(file.read_bytes()), dict):
            return config
    raise InputError(f"{file} is damaged: it is not a JSON object. Download {name} again.")


def _find_weights_files(name: str, revision: str | None = None) -> list[Path]:
    if not find_spec("transformers"):
        raise InputError(f"{name} needs the transformers library. {INSTALL_HINT}")
    try:
        for directory in _iterate_candidate_directories(name, revision):
            for files in (_list_shards(directory / weights) for weights in _WEIGHTS_FILES):
                if all(map(Path.is_file, [*files, directory / _CONFIG_FILE])):
                    return files
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot download {name} ({type(error).__name__}). Check the name, connect to "
            "huggingface.co once, or name a directory that holds the model."
        ) from None
    raise InputError(f"The model {name} needs {_CONFIG_FILE}, and {' or '.join(_WEIGHTS_FILES)}.")


def _list_shards(weights_file: Path) -> list[Path]:
    """Return `weights_file`, or the shards that a large model's index lists in its place."""
    index_file = weights_file.with_name(f"{weights_file.name}.index.json")
    if weights_file.is_file() or not index_file.is_file():
        return [weights_file]
    names = set(json.loads(index_file.read_bytes()).get("weight_map", {}).values())
    return [weights_file.with_name(name) for name in sorted(names)] or [weights_file]


def _iterate_candidate_directories(name: str, revision: str | None) -> Iterator[Path]:
    """Yield local directories before downloads, so that cached models need no connection."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    if (directory := Path(name).expanduser()).is_dir():
        yield directory
        return
    if isinstance(cached := try_to_load_from_cache(name, _CONFIG_FILE, revision=revision), str):
        yield Path(cached).parent
    for weights in _WEIGHTS_FILES:
        shards = weights.replace(".", "-*-of-*.")
        patterns = [*(f"*{suffix}" for suffix in _CONFIG_SUFFIXES), weights, shards]
        yield Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
        )


def load_pretrained(
    class_name: str, name: str, weights_digest: str | None = None, **options: Any
) -> Any:
    """Load `name` with the `transformers` Auto class `class_name`, checking `weights_digest`.

    `options` are passed to `from_pretrained`. The model's own code is never run.
    """
    directory = find_model_directory(name)
    if weights_digest is not None and weights_digest != compute_model_digest(name):
        raise InputError(f"{name} has other weights than those that this model was trained with.")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        auto_class = getattr(transformers, class_name)
        return auto_class.from_pretrained(directory, trust_remote_code=False, **options)
    except (OSError, ValueError, ImportError) as error:  # some models need a further package
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} cannot be loaded as {class_name}: {cause}") from None
