"""Exclusive directory locks, which are released if their holder dies.

A local lock is an OS file lock. On S3 the holder renews a lease with conditional writes. Another
process takes it over once its ETag is unchanged for `LEASE_SECONDS`, so no clocks are compared.
"""

import _thread
import itertools
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path

from filelock import FileLock, Timeout

from mmtlab.storage.paths import StoragePath
from mmtlab.storage.s3 import ConflictError, S3Path
from mmtlab.utils.errors import AccessError, BusyError, InputError, StorageError

LEASE_SECONDS = 20
_RENEWALS_PER_LEASE = 10
_LOCK_FILE = ".lock"


def lock_directory(directory: StoragePath) -> AbstractContextManager[None]:
    if isinstance(directory, Path):
        return _lock_local_directory(directory)
    return _Lease(directory).hold_lease()


def is_locked(directory: StoragePath) -> bool:
    try:
        if isinstance(directory, S3Path):
            lease = (directory / _LOCK_FILE).send_request("head_object")
            now = parsedate_to_datetime(lease["ResponseMetadata"]["HTTPHeaders"]["date"])
            return bool((now - lease["LastModified"]).total_seconds() < LEASE_SECONDS)
        with FileLock(directory / _LOCK_FILE).acquire(timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # no lease, or no write permission
        return False


def _create_busy_error(directory: StoragePath) -> BusyError:
    return BusyError(f"Another command is using {directory}. Wait until it has ended.")


@contextmanager
def _lock_local_directory(directory: Path) -> Iterator[None]:
    lock = FileLock(directory / _LOCK_FILE)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=1)  # `is_locked` holds it briefly
    except Timeout:
        raise _create_busy_error(directory) from None
    except OSError as error:
        raise InputError(
            f"Cannot write to {directory}: {error.strerror}. Choose another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()


class _UnsupportedConditionError(AccessError):
    """The store rejects a conditional write whose condition holds."""


class _Lease:
    def __init__(self, directory: S3Path) -> None:
        self._directory, self._file = directory, directory / _LOCK_FILE
        self._holder_id, self._write_counter = uuid.uuid4().hex, itertools.count()
        self._etag: str | None = None
        self._quote_etag = True  # Ceph and Spaces compare If-Match with the unquoted ETag
        self._released = threading.Event()
        self._renewal_error: StorageError | None = None

    @contextmanager
    def hold_lease(self) -> Iterator[None]:
        self._acquire_lease()
        renewal_thread = threading.Thread(target=self._renew_until_released, daemon=True)
        renewal_thread.start()
        try:
            yield
        except KeyboardInterrupt:
            if self._renewal_error is None:
                raise
            raise self._renewal_error from None
        finally:
            self._released.set()
            renewal_thread.join(LEASE_SECONDS / _RENEWALS_PER_LEASE)
            if not (self._renewal_error or renewal_thread.is_alive()):  # otherwise it expires
                with suppress(StorageError, ConflictError, FileNotFoundError):
                    self._file.send_request(
                        "delete_object", retry_timeout=0, **self._build_condition()
                    )

    def _acquire_lease(self) -> None:
        self._etag = self._read_etag()
        for _ in range(_RENEWALS_PER_LEASE if self._etag else 0):
            time.sleep(LEASE_SECONDS / _RENEWALS_PER_LEASE)
            previous_etag, self._etag = self._etag, self._read_etag()
            if self._etag is None:
                break
            if self._etag != previous_etag:
                raise _create_busy_error(self._directory)
        # The second write is a renewal: a store that cannot renew is refused before any work.
        if not (self._write_lease() and self._write_lease()):
            raise _create_busy_error(self._directory)

    def _renew_until_released(self) -> None:
        while not self._released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            try:
                if self._write_lease(retry_timeout=0):
                    continue
                failure = StorageError(
                    f"Another command took over {self._directory} after this lease expired."
                )
            except _UnsupportedConditionError as error:
                failure = error
            except StorageError:  # in an outage, the retry timeout of the command's writes applies
                continue
            if not self._released.is_set():
                self._renewal_error = failure
                # A command started with `&` ignores SIGINT, and handles SIGTERM alike.
                handles_sigterm = callable(signal.getsignal(signal.SIGTERM))
                _thread.interrupt_main(signal.SIGTERM if handles_sigterm else signal.SIGINT)
            return

    def _read_etag(self) -> str | None:
        try:
            return str(self._file.send_request("head_object")["ETag"])
        except FileNotFoundError:
            return None

    def _write_lease(self, retry_timeout: float | None = None) -> bool:
        """Create or renew the lease. Return False if another holder has changed it."""
        for quote_etag in (self._quote_etag, not self._quote_etag):
            self._quote_etag = quote_etag
            try:
                response = self._file.send_request(
                    "put_object",
                    retry_timeout,
                    Body=f"{self._holder_id} {next(self._write_counter)}".encode(),
                    Metadata={"holder": self._holder_id},
                    **self._build_condition(),
                )
            except ConflictError, FileNotFoundError:
                try:  # an earlier write may have arrived although its response did not
                    response = self._file.send_request("head_object", retry_timeout)
                except FileNotFoundError:
                    return False
                if response["ETag"] == self._etag:
                    continue  # the condition held, so the store rejected the ETag's format
                if self._holder_id not in response["Metadata"].values():
                    return False
            self._etag = response["ETag"]
            return True
        raise _UnsupportedConditionError(
            f"The S3 store rejects If-Match with the current ETag of {self._file}, quoted or "
            "unquoted, so the lease cannot be renewed. Use a store with conditional writes."
        )

    def _build_condition(self) -> dict[str, str]:
        if self._etag is None:
            return {"IfNoneMatch": "*"}
        return {"IfMatch": self._etag if self._quote_etag else self._etag.strip('"')}
