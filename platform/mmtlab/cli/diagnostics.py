"""Routes the log records of the `mmtlab` logger to the terminal."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _LineHandler(logging.Handler):
    def __init__(self, write_line: Callable[[str], None]) -> None:
        super().__init__(logging.INFO)
        self._write_line = write_line

    def emit(self, record: logging.LogRecord) -> None:
        self._write_line(record.getMessage())


@contextmanager
def route_logs(write_line: Callable[[str], None]) -> Iterator[None]:
    """Pass each message of level INFO or above to `write_line`. An inner block takes precedence."""
    logger = logging.getLogger("mmtlab")
    previous_handlers, previous_level = logger.handlers, logger.level
    other_handlers = [x for x in previous_handlers if not isinstance(x, _LineHandler)]
    logger.handlers = [*other_handlers, _LineHandler(write_line)]
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    try:
        yield
    finally:
        logger.handlers = previous_handlers
        logger.setLevel(previous_level)


def print_diagnostic(message: object) -> None:
    print(f"mmtlab: {message}", file=sys.stderr)
