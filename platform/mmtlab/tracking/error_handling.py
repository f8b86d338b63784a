"""Classifies MLflow errors as transient outages or configuration errors, and retries outages."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from mmtlab.tracking.location import SQLITE_PREFIX, redact_credentials
from mmtlab.utils.errors import TrackingRefusedError, TrackingUnavailableError
from mmtlab.utils.retry import get_retry_timeout, retry_call

# MLflow's own retries block for minutes, and can create a run twice.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")

_NON_RETRYABLE_CODES = ("INVALID_PARAMETER_VALUE", "UNAUTHENTICATED", "ENDPOINT_NOT_FOUND")


class TrackingPermissionError(TrackingRefusedError):
    """The server answered HTTP 403: the user lacks a permission."""


@contextmanager
def translate_tracking_errors(uri: str, resource: str = "the requested resource") -> Iterator[None]:
    """Convert MLflow's errors to `TrackingError`s whose messages omit the credentials in `uri`."""
    try:
        yield
    except (
        MlflowException,
        SQLAlchemyError,
        Boto3Error,
        BotoCoreError,
        ClientError,
        OSError,
        ModuleNotFoundError,
    ) as error:
        # The libraries quote the address in many forms, so with a password their text is dropped.
        code = getattr(error, "error_code", "")
        has_credentials = redact_credentials(uri) != uri
        reason = (
            code or type(error).__name__ if has_credentials else " ".join(str(error).split())[:300]
        )
        if code == "PERMISSION_DENIED":
            raise TrackingPermissionError(
                f"MLflow at {redact_credentials(uri)} denied this user access to {resource} "
                f"({reason}). Ask its owner for the EDIT permission, or use another name."
            ) from None
        is_permanent = code in _NON_RETRYABLE_CODES or isinstance(
            error, ArgumentError | ModuleNotFoundError
        )
        if is_permanent or not uri.lower().startswith(
            ("http", "sqlite", "postgres", "mysql", "mssql")
        ):
            raise TrackingRefusedError(
                f"Cannot use MLflow at {redact_credentials(uri)} ({reason}). Check "
                "MLFLOW_TRACKING_URI, MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
            ) from None
        raise TrackingUnavailableError(
            f"MLflow at {redact_credentials(uri)} failed ({reason})."
        ) from None


@contextmanager
def ignore_missing_resource() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise


def retry_tracking_call[T](action: Callable[[], T]) -> T:
    """Retry `action` while a tracking server is unavailable. SQLite errors are not retried."""
    is_remote = not (os.environ.get("MLFLOW_TRACKING_URI") or SQLITE_PREFIX).startswith(
        SQLITE_PREFIX
    )
    return retry_call(action, TrackingUnavailableError, is_remote * get_retry_timeout())
