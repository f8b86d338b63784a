"""Downloads public resources, checking every file against a recorded checksum."""

import http.client
import shutil
import urllib.request
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path

from mmtlab.storage import compute_file_digest, write_atomically
from mmtlab.utils.errors import InputError

MULTI30K_URL = "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d"
MULTI30K_IMAGES_NOTICE = """\
The photographs have terms of their own and are not included. Either
  - request Flickr30k at https://shannon.cs.illinois.edu/DenotationGraph/ and pass its directory
    as --images (it covers train, val and test 2016), or
  - download the precomputed ResNet-50 features that https://github.com/multi30k/dataset links
    to, and pass their directory as --features. That page also links to the later test sets' images.
Multi30k is by Elliott et al. (2016, 2017), for research use."""


def read_multi30k_checksums() -> dict[str, str]:
    listing = resources.files(__package__).joinpath("multi30k.sha256").read_text()
    return {name: checksum for checksum, name in map(str.split, listing.splitlines())}


def fetch_files(base_url: str, checksums: Mapping[str, str], directory: Path) -> int:
    """Download the files that `directory` lacks, and return their number."""
    for name, checksum in checksums.items():
        if (directory / name).exists() and compute_file_digest(directory / name) != checksum:
            raise InputError(
                f"{directory / name} differs from the published file and was left as it is. "
                "Delete it, or fetch into another --out."
            )

    def fetch_file(name: str) -> None:
        download_file(f"{base_url.rstrip('/')}/{name}", directory / name, checksums[name])

    missing = [name for name in checksums if not (directory / name).exists()]
    with ThreadPoolExecutor(4) as pool:
        return len(list(pool.map(fetch_file, missing)))


def download_file(url: str, target: Path, checksum: str | None) -> None:
    with write_atomically(target) as temporary_path:
        try:
            with (
                urllib.request.urlopen(url, timeout=60) as response,
                temporary_path.open("wb") as file,
            ):
                shutil.copyfileobj(response, file)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise InputError(f"Cannot download {url}: {error}. Run again to continue.") from None
        if checksum and compute_file_digest(temporary_path) != checksum:
            raise InputError(f"{url} does not match its checksum, and was not kept.")
