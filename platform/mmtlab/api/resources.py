"""Downloads public corpora and language resources."""

from collections.abc import Iterator
from pathlib import Path

from mmtlab.corpus import fetch, resource_archives
from mmtlab.utils.errors import InputError


def fetch_multi30k(directory: Path, mirror: str | None) -> tuple[int, int]:
    """Return the number of files that were downloaded, and the number that were verified."""
    checksums = fetch.read_multi30k_checksums()
    return fetch.fetch_files(mirror or fetch.MULTI30K_URL, checksums, directory), len(checksums)


def fetch_language_resource(
    name: str, directory: Path | None, mirror: str | None
) -> Iterator[tuple[Path, bool]]:
    """Yield each directory of `meteor` or `english`, and False if it was not empty and is kept."""
    if name == "meteor":
        from mmtlab.evaluation.meteor.resources import get_download_directory

        archives = {directory or get_download_directory(): resource_archives.METEOR}
    elif directory:
        raise InputError("english always goes to the cache, which MMTLAB_CACHE can move.")
    else:
        from mmtlab.text.english import get_resource_directory

        archives = {
            get_resource_directory(part): archive
            for part, archive in resource_archives.ENGLISH.items()
        }
    for destination, archive in archives.items():
        yield destination, resource_archives.fetch_archive(archive, destination, mirror)
