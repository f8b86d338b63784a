"""The public resources that come as archives: Meteor's release, spaCy's model and WordNet."""

import io
import re
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from mmtlab.corpus.fetch import download_file
from mmtlab.storage import replace_directory
from mmtlab.text.english import PARSER, WORDNET
from mmtlab.utils.errors import InputError

_AR_HEADER_BYTES = 60  # bytes


class Archive(NamedTuple):
    url: str
    checksum: str | None  # None where none is published
    member_pattern: str  # the files to extract; its first group is their relative output path
    open_tar: Callable[[Path], IO[bytes]] = lambda file: file.open("rb")


def _open_conda_payload(file: Path) -> IO[bytes]:
    import pyarrow as pa

    with zipfile.ZipFile(file) as archive:
        [name] = (name for name in archive.namelist() if name.startswith("pkg-"))
        return io.BytesIO(pa.input_stream(pa.py_buffer(archive.read(name)), "zstd").read())


def _open_deb_payload(file: Path) -> IO[bytes]:
    content = file.read_bytes()
    return io.BytesIO(content[content.index(b"data.tar.xz") + _AR_HEADER_BYTES :])


METEOR = Archive(
    "https://www.cs.cmu.edu/~alavie/METEOR/download/meteor-1.5.tar.gz",
    None,
    r"meteor-1\.5/(meteor-1\.5\.jar|data/paraphrase-[a-z]+\.gz|COPYING)",
)
ENGLISH = {
    PARSER: Archive(
        "https://conda.anaconda.org/conda-forge/noarch/"
        "spacy-model-en_core_web_sm-3.8.0-pyhd8ed1ab_0.conda",
        "27649bd0e680285e186c71d8e3e7ac393a6ead2b857b5fb45e391579280e4121",
        r"site-packages/en_core_web_sm/en_core_web_sm-3\.8\.0/(.+)",
        _open_conda_payload,
    ),
    WORDNET: Archive(
        "https://deb.debian.org/debian/pool/main/w/wordnet/wordnet-base_3.0-37_all.deb",
        "61060d960f9ada8fa120872312eccd3ecebfbab8c4579e4f5a74e1cf67620752",
        r"usr/share/(?:wordnet|doc/wordnet-base)/(index\.noun|data\.noun|copyright)",
        _open_deb_payload,
    ),
}


def fetch_archive(archive: Archive, directory: Path, mirror: str | None = None) -> bool:
    """Download and extract `archive`, unless `directory` has content. Return whether it did."""
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        return False
    name = archive.url.rpartition("/")[2]
    url = f"{mirror.rstrip('/')}/{name}" if mirror else archive.url
    with tempfile.TemporaryDirectory() as temporary_path, replace_directory(directory) as unpacked:
        download_file(url, file := Path(temporary_path, name), archive.checksum)
        file_count = 0
        try:
            with archive.open_tar(file) as stream, tarfile.open(fileobj=stream, mode="r|*") as tar:
                for member in tar:
                    match = re.fullmatch(archive.member_pattern, str(PurePosixPath(member.name)))
                    if match and member.isfile():
                        tar.extract(member.replace(name=match[1]), str(unpacked), filter="data")
                        file_count += 1
        except (tarfile.TarError, EOFError) as error:
            raise InputError(f"{url} is damaged ({error}), and was not kept.") from None
        if not file_count:
            raise InputError(f"{url} does not hold the files that it should, and was not kept.")
    return True
