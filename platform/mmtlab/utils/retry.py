"""Retries calls to a service that is temporarily unavailable."""

import os
from collections.abc import Callable

from mmtlab.utils.errors import InputError

INITIAL_RETRY_TIMEOUT = 5  # seconds, for a service that has not responded yet
_FIRST_RETRY_DELAY, _MAX_RETRY_DELAY = 0.2, 2.0


def get_retry_timeout() -> int:
    """Return the seconds for which an outage is retried, from `MMTLAB_PATIENCE`."""
    value = os.environ.get("MMTLAB_PATIENCE") or "900"
    if not value.isdecimal():
        raise InputError(f"MMTLAB_PATIENCE must be a whole number of seconds, not {value!r}.")
    return int(value)


def retry_call[T](function: Callable[[], T], error_type: type[Exception], timeout: float) -> T:
    """Retry `function` on `error_type`, with exponential backoff, for `timeout` seconds."""
    if not timeout:  # a local command never retries, and need not import tenacity
        return function()
    import tenacity

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(error_type),
        stop=tenacity.stop_after_delay(timeout),
        wait=tenacity.wait_exponential(multiplier=_FIRST_RETRY_DELAY, max=_MAX_RETRY_DELAY),
        reraise=True,
    )(function)
