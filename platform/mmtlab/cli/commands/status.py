"""`mmtlab status`."""

from argparse import Namespace

from mmtlab.api.outputs import find_output_directory, read_status
from mmtlab.cli.display import print_status
from mmtlab.storage.locks import is_locked


def run_command(options: Namespace) -> None:
    directory = find_output_directory(options.directory or options.out)
    print_status(directory, read_status(directory), is_locked(directory))
