"""Helpers for tests of what commands leave in an output directory."""

from helpers import TINY_ARGUMENTS


def read_files(directory, pattern="**/*"):
    """Return the content of each matching file, by its path relative to `directory`."""
    files = (file for file in directory.glob(pattern) if file.is_file())
    return {str(file.relative_to(directory)): file.read_bytes() for file in files}


def build_train_arguments(corpus, output_directory):
    return [
        "train --variant text --data",
        corpus,
        *TINY_ARGUMENTS,
        "--epochs 1 --out",
        output_directory,
    ]


def write_file(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
