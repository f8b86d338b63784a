"""Failures that are reported as a message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """The user's input is invalid. The message names the cause and the remedy."""


class StudyError(Exception):
    """The input was accepted, but the work could not be finished."""


class BusyError(InputError):
    """Another command has locked the output directory."""


class StorageError(StudyError):
    """A disk is full or S3 is unavailable. No run is recorded as failed."""


class AccessError(StorageError, InputError):
    """S3 cannot be used with the address or the credentials given."""


class GpuError(InputError):
    """Ray lists a GPU that torch cannot use."""


class SharedGpuMemoryError(Exception):
    """Runs that share a GPU exhausted its memory. The run is retried with a larger share."""


class TrackingError(StudyError):
    """MLflow could not be used. The missing records can be logged later."""


class TrackingUnavailableError(TrackingError):
    """The tracking server is unreachable, perhaps temporarily."""


class TrackingRefusedError(TrackingError, InputError):
    """The tracking server's URI or the credentials are invalid."""


def create_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> InputError:
    choices = list(valid_names)
    close_matches = get_close_matches(name, choices, n=1)
    hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")
