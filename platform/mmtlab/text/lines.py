"""Line-per-sentence files."""

import io
import zlib
from collections.abc import Sequence

from mmtlab.storage import StoragePath, get_local_file
from mmtlab.text.compression import decompress_gzip
from mmtlab.utils.errors import InputError

MAX_LINE_CHARACTERS = 5000


def read_text(path: StoragePath, newline: str | None = None) -> str:
    """Read a UTF-8 file, gzipped or not. `newline` is that of `open`."""
    is_gzip = path.suffix.lower() == ".gz"
    try:
        with (
            io.BytesIO(decompress_gzip(path))
            if is_gzip
            else get_local_file(path).open("rb") as stream,
            io.TextIOWrapper(stream, "utf-8-sig", newline=newline) as file,
        ):
            return file.read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}.") from None


def read_lines(path: StoragePath) -> list[str]:
    # Not splitlines(): a Unicode separator inside a caption would shift all later lines.
    # So would a lone CR, which therefore ends a line only in a file that has no LF.
    text = read_text(path, newline="")
    lines = text.replace("\r", " " if "\n" in text else "\n").split("\n")
    if not lines[-1]:
        lines.pop()
    check_lines(lines := [line.strip() for line in lines], str(path))
    return lines


def check_lines(lines: Sequence[str], origin: str) -> None:
    for line_number, line in enumerate(lines, 1):
        check_line(line, origin, line_number)


def check_line(line: str, origin: object, line_number: int) -> None:
    if "\0" in line:
        raise InputError(f"{origin}, line {line_number}: has NUL bytes. Save it as UTF-8 text.")
    if len(line) > MAX_LINE_CHARACTERS:
        raise InputError(
            f"{origin}, line {line_number}: {len(line):,} characters, and the limit is "
            f"{MAX_LINE_CHARACTERS:,}. Put one sentence on each line."
        )
    try:
        line.encode()
    except UnicodeEncodeError:  # JSON can encode a lone surrogate
        raise InputError(
            f"{origin}, line {line_number}: has half of a character, such as a cut emoji."
        ) from None


def read_aligned_lines(paths: Sequence[StoragePath], blank_ends: bool = False) -> list[list[str]]:
    return align_lines([read_lines(path) for path in paths], paths, blank_ends)


def align_lines(
    files: Sequence[list[str]], paths: Sequence[object], blank_ends: bool
) -> list[list[str]]:
    """Check that `files` have equal line counts, and strip their trailing blank lines.

    With `blank_ends`, a file's last lines may be blank where another's are not, as when
    a system's translation is empty.
    """
    last_non_blank = [
        max((n for n, line in enumerate(lines, 1) if line), default=0) for lines in files
    ]
    line_count = max(last_non_blank)
    counts = [min(len(lines), line_count) for lines in files] if blank_ends else last_non_blank
    if min(counts) < line_count:
        sizes = ", ".join(f"{path} has {n:,}" for path, n in zip(paths, counts, strict=True))
        raise InputError(
            f"The files differ in their number of lines: {sizes}. Line n of each must describe "
            "the same sentence: restore what is missing, or remove titles and stray blank lines."
        )
    return [lines[:line_count] for lines in files]
