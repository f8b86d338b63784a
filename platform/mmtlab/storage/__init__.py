"""Files on a local disk or on S3, which appear whole or not at all."""

from mmtlab.storage.places import (
    Place,
    as_place,
    copy,
    host_cache,
    is_absent,
    listing,
    local,
    publishing,
    publishing_folder,
    remove,
    workdir,
    write_bytes,
)
from mmtlab.storage.records import (
    FORMAT,
    check_format,
    digest,
    file_digest,
    read_record,
    write_lines,
    write_record,
    write_text,
)
from mmtlab.storage.s3 import S3Path

__all__ = [
    "FORMAT",
    "Place",
    "S3Path",
    "as_place",
    "check_format",
    "copy",
    "digest",
    "file_digest",
    "host_cache",
    "is_absent",
    "listing",
    "local",
    "publishing",
    "publishing_folder",
    "read_record",
    "remove",
    "workdir",
    "write_bytes",
    "write_lines",
    "write_record",
    "write_text",
]
