"""`mmtlab data fetch`."""

from argparse import Namespace
from pathlib import Path

from mmtlab.api.resources import fetch_language_resource, fetch_multi30k
from mmtlab.corpus.fetch import MULTI30K_IMAGES_NOTICE


def run_command(options: Namespace) -> None:
    if options.name == "multi30k":
        directory = options.out or Path("data", options.name)
        download_count, file_count = fetch_multi30k(directory, options.mirror)
        print(
            f"Downloaded {download_count} files; all {file_count} in {directory} match their "
            "checksums."
        )
        print(MULTI30K_IMAGES_NOTICE)
        return
    for directory, is_new in fetch_language_resource(options.name, options.out, options.mirror):
        if is_new:
            print(f"Downloaded {directory}")
        else:
            print(f"{directory} is not empty, and was left as it is.")
