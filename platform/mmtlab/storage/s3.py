"""S3 objects with the subset of the `pathlib.Path` interface that mmtlab reads through.

Every request is retried during an outage, which is never reported as a missing file.
"""

import errno
import functools
import os
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from mmtlab.utils.errors import AccessError, InputError, StorageError
from mmtlab.utils.retry import INITIAL_RETRY_TIMEOUT, get_retry_timeout, retry_call

_NOT_FOUND_CODES = ("NoSuchKey", "404")
_RETRYABLE_CODES = ("RequestTimeout", "SlowDown", "ConditionalRequestConflict")


class ConflictError(Exception):
    """The condition of a conditional write did not hold."""


class _UnavailableError(Exception):
    pass


class S3Object(NamedTuple):
    path: S3Path
    size: int
    modified: float
    etag: str


class S3Path:
    def __init__(self, url: str) -> None:
        self.bucket, _, key = url[len("s3://") :].partition("/")
        if "@" in self.bucket:
            raise InputError("An s3:// address must not contain a password. Use the AWS variables.")
        if not self.bucket or ".." in key.split("/"):
            raise InputError(f"{url} must have the form s3://BUCKET/PREFIX, without `..`.")
        self.parts = tuple(part for part in key.split("/") if part not in ("", "."))
        self.key = "/".join(self.parts)

    def __str__(self) -> str:
        return "/".join((f"s3://{self.bucket}", *self.parts))

    def __repr__(self) -> str:
        return f"S3Path({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, S3Path) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> S3Path:
        return S3Path(f"{self}/{name}")

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else self.bucket

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> S3Path:
        return S3Path("/".join((f"s3://{self.bucket}", *self.parts[:-1])))

    def with_name(self, name: str) -> S3Path:
        return self.parent / name

    def absolute(self) -> S3Path:
        return self

    def is_file(self) -> bool:
        try:
            return bool(self.key and self.send_request("head_object"))
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        response = self.send_request("list_objects_v2", Key=None, Prefix=self._prefix, MaxKeys=1)
        return bool(response.get("Contents") or response.get("CommonPrefixes"))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def read_bytes(self) -> bytes:
        def read_body(client: Any) -> bytes:
            return bytes(client.get_object(Bucket=self.bucket, Key=self.key)["Body"].read())

        return self.call_with_retries(read_body)

    def read_text(self, encoding: str) -> str:
        return self.read_bytes().decode(encoding)

    def glob(self, pattern: str) -> list[S3Path]:
        """Return the direct children of this directory whose names match `pattern`."""
        names = [
            PurePosixPath(entry.get("Key") or entry["Prefix"]).name
            for page in self._list_pages(Delimiter="/")
            for entry in (*page.get("Contents", ()), *page.get("CommonPrefixes", ()))
            if entry.get("Key") != self._prefix
        ]
        return [self / name for name in names if fnmatchcase(name, pattern)]

    def list_objects(self) -> Iterator[S3Object]:
        """Yield every object below this directory, recursively."""
        for page in self._list_pages():
            for entry in page.get("Contents", ()):
                if not entry["Key"].endswith("/"):
                    path = S3Path(f"s3://{self.bucket}/{entry['Key']}")
                    modified = entry["LastModified"].timestamp()
                    yield S3Object(path, entry["Size"], modified, entry["ETag"])

    def send_request(
        self, operation: str, retry_timeout: float | None = None, **arguments: Any
    ) -> Any:
        """Call boto3's `operation` on this object, omitting `arguments` that are None."""
        parameters = {"Bucket": self.bucket, "Key": self.key} | arguments
        parameters = {name: value for name, value in parameters.items() if value is not None}
        return self.call_with_retries(
            lambda client: getattr(client, operation)(**parameters), retry_timeout
        )

    def call_with_retries[T](
        self, function: Callable[[Any], T], retry_timeout: float | None = None
    ) -> T:
        """Call `function` with boto3's client, retrying an outage for `retry_timeout` seconds."""
        return _get_s3_client().call_with_retries(function, self, retry_timeout)

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    def _list_pages(self, **options: Any) -> Iterator[dict[str, Any]]:
        while True:
            page = self.send_request("list_objects_v2", Key=None, Prefix=self._prefix, **options)
            yield page
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]


class _S3Client:
    def __init__(self) -> None:
        import boto3  # slow to import, and unused by local runs
        from botocore.config import Config

        config = Config(
            connect_timeout=5,
            read_timeout=30,
            retries={"total_max_attempts": 1},
            max_pool_connections=32,
        )
        self._client = boto3.session.Session().client("s3", config=config)
        # Before the first response, a failure more likely means a wrong endpoint than an outage.
        self._has_responded = "MMTLAB_PATIENCE" in os.environ

    def call_with_retries[T](
        self, function: Callable[[Any], T], path: S3Path, retry_timeout: float | None
    ) -> T:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        if retry_timeout is None:
            retry_timeout = get_retry_timeout() if self._has_responded else INITIAL_RETRY_TIMEOUT

        def call_once() -> T:
            try:
                return function(self._client)
            except (Boto3Error, BotoCoreError, ClientError) as error:
                self._raise_if_permanent(error, path)
                raise _UnavailableError(error) from None

        try:
            response = retry_call(call_once, _UnavailableError, retry_timeout)
        except _UnavailableError as error:
            raise (StorageError if self._has_responded else AccessError)(
                f"S3 did not serve {path} within {retry_timeout:.0f} s ({error}). Check the "
                "service and AWS_ENDPOINT_URL, then run the command again."
            ) from None
        self._has_responded = True
        return response

    def _raise_if_permanent(self, error: BaseException, path: S3Path) -> None:
        from botocore import exceptions

        if isinstance(error.__context__, exceptions.ClientError):  # as `upload_file` wraps it
            error = error.__context__
        if isinstance(error, exceptions.ClientError):
            code = error.response["Error"].get("Code")
            if code in _NOT_FOUND_CODES:
                self._has_responded = True
                raise FileNotFoundError(errno.ENOENT, "No such file", str(path)) from None
            if code == "PreconditionFailed":
                raise ConflictError from None
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status == HTTPStatus.NOT_IMPLEMENTED:
                raise AccessError(
                    f"The S3 store does not implement {error.operation_name} as requested for "
                    f"{path} (HTTP 501, {code}). mmtlab needs conditional writes; for a store "
                    "without checksum support, set AWS_REQUEST_CHECKSUM_CALCULATION=when_required."
                ) from None
            if code == "ExpiredToken":  # botocore refreshes a renewable token before it expires
                raise AccessError(
                    f"S3 refused {path} (ExpiredToken). Renew AWS_SESSION_TOKEN and its keys, "
                    "then run the command again."
                ) from None
            if code in _RETRYABLE_CODES or status == HTTPStatus.TOO_MANY_REQUESTS or status >= 500:
                return
            reason = code  # its message can quote the access key
        elif isinstance(error, exceptions.NoCredentialsError | exceptions.ParamValidationError):
            reason = " ".join(str(error).split())
        else:
            return
        raise AccessError(
            f"S3 refused {path} ({reason}). Check the bucket's name and the AWS variables."
        ) from None


@functools.cache
def _get_s3_client() -> _S3Client:
    from botocore.exceptions import BotoCoreError

    try:
        return _S3Client()
    except (BotoCoreError, ValueError) as error:
        raise AccessError(f"Cannot use S3: {error}. Check the AWS variables.") from None
