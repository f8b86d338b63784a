"""Reads parallel text that has no images: a file for each language."""

import re
from collections.abc import Sequence

from mmtlab.corpus.parallel import Pair, Sentence, Split
from mmtlab.storage import StoragePath
from mmtlab.text.languages import lowercase_text
from mmtlab.text.lines import read_aligned_lines
from mmtlab.text.normalise import clean_line, normalise_lines
from mmtlab.utils.errors import InputError


def read_parallel_text(paths: Sequence[StoragePath], pair: Pair, cased: bool = False) -> Split:
    """Read `paths` as source and target, in that order unless their suffixes say otherwise."""
    languages = [pair.source, pair.target]
    if (
        _parse_language_suffix(paths[0]) == pair.target
        or _parse_language_suffix(paths[1]) == pair.source
    ):
        paths = paths[::-1]
    for path, code in zip(paths, languages, strict=True):
        if paths[0] == paths[1] or _parse_language_suffix(path) not in (code, None):
            raise InputError(
                f"{path} seems not to be the {code} side of {pair}. Check, or rename it."
            )
        if cased and ".tok." in path.name:
            raise InputError(f"{path} is tokenised, and --case keep needs text as it was written.")
    sources, targets = (
        [clean_line(lowercase_text(clean_line(line), code)) for line in lines]
        if ".tok." in path.name
        else normalise_lines(lines, code, cased)
        for path, lines, code in zip(paths, read_aligned_lines(paths, True), languages, strict=True)
    )
    rows = [Sentence(*texts, "", n) for n, texts in enumerate(zip(sources, targets, strict=True))]
    sentences = [sentence for sentence in rows if sentence.source and sentence.target]
    if not sentences:
        raise InputError(f"{paths[0]} and {paths[1]} have no line with text in both.")
    return Split(sentences, original_count=sum(bool(row.source or row.target) for row in rows))


def _parse_language_suffix(path: StoragePath) -> str | None:
    """Return the language code at the end of `path`'s name, as in news.de.gz, or None."""
    match = re.search(r"\.([a-z]{2})(\.txt)?$", path.name.lower().removesuffix(".gz"))
    return match[1] if match else None
