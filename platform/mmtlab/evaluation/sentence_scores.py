"""Reads per-sentence scores that were computed elsewhere, such as COMET's or human ratings."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from mmtlab.corpus.tables import find_column_index, get_file_suffix, read_table
from mmtlab.corpus.workbooks import WORKBOOK_SUFFIXES
from mmtlab.storage import StoragePath
from mmtlab.text.lines import read_lines, read_text
from mmtlab.utils.errors import InputError

_MAX_MAGNITUDE = 1e12  # squares of sums must stay finite
_NON_TEXT_SUFFIXES = ("parquet", "jsonl", "ndjson", *WORKBOOK_SUFFIXES)
_SCORE_COLUMNS = ("score", "scores", "comet", "rating")
_ID_COLUMNS = ("id", "line", "segment", "segment_id", "seg_id", "sentence_id")
_SUMMARY_LABELS = {"average", "avg", "mean", "sum", "total"}
# "1,000" could have a thousands separator or a decimal comma.
_NUMBER = re.compile(r"(?![-+]?[1-9]\d{0,2},000$)[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_NON_FINITE = re.compile(r"[-+]?(nan|inf(inity)?)|n/?a|none|null|#.*[!?]|#n/a", re.IGNORECASE)
_COMET_OUTPUT_LINE = re.compile(r"(.+)\tSegment \d+\tscore: (\S+)")


@dataclass(frozen=True)
class SentenceScores:
    """One score per sentence, for one seed of one system."""

    origin: str  # as error messages name it
    values: Sequence[float]
    sentence_keys: Sequence[str] = ()  # ids or sources, if the file has them

    @classmethod
    def from_values(cls, origin: str, values: Iterable[object]) -> SentenceScores:
        numbered = enumerate(values)
        return cls(origin, [_parse_score(value, f"{origin}[{index}]") for index, value in numbered])


def read_sentence_scores(path: StoragePath, metric: str) -> dict[str, SentenceScores]:
    """Return the scores by the system names in the file, or under "" if it names none.

    The file has a number per line, a column named `metric` or `score`, or COMET's output.
    """
    suffix = get_file_suffix(path)
    if suffix == "json":
        scores = _read_json_scores(path)
    else:
        scores = {} if suffix in _NON_TEXT_SUFFIXES else _read_text_scores(path)
    scores = scores or _read_table_scores(path, metric)
    if not (scores and all(system.values for system in scores.values())):
        raise InputError(f"{path} has no scores. It needs one for each sentence.")
    return scores


def check_same_sentences(scores: Sequence[SentenceScores]) -> int:
    """Return the number of sentences, or raise InputError if `scores` do not share them."""
    first = scores[0]
    first_keyed = next((x for x in scores if x.sentence_keys), first)
    for other in scores:
        if len(other.values) != len(first.values):
            raise InputError(
                f"{other.origin} has {len(other.values):,} scores, and {first.origin} has "
                f"{len(first.values):,}. Every system needs a score for each of the same sentences."
            )
        for key, expected in zip(other.sentence_keys, first_keyed.sentence_keys, strict=False):
            if key != expected:
                raise InputError(
                    f"{other.origin} has the sentence {key!r} where {first_keyed.origin} has "
                    f"{expected!r}. Score the same sentences, in the same order."
                )
    if len(first.values) < 2:
        raise InputError(f"{first.origin} needs a score for each sentence, and not their mean.")
    return len(first.values)


def _parse_score(value: object, origin: str) -> float:
    score, text = math.nan, str(value).strip().replace("−", "-")
    if not isinstance(value, str):
        with suppress(TypeError, ValueError, OverflowError):
            score = float(value)  # type: ignore[arg-type]
    elif _NUMBER.fullmatch(text):
        score = float(text.replace(",", "."))
    if not abs(score) <= _MAX_MAGNITUDE:
        problem = f"{text[:40]!r} is not a finite score" if text else "the score is missing"
        raise InputError(
            f"{origin}: {problem}. Give the sentence a number, or remove it for every system."
        )
    return score


def _read_text_scores(path: StoragePath) -> dict[str, SentenceScores]:
    """Read `comet-score`'s standard output, or one column. Return {} for any other layout."""
    lines, values = read_lines(path), defaultdict(list)
    for number, line in enumerate(lines, 1):
        if match := _COMET_OUTPUT_LINE.fullmatch(line):
            values[match[1]].append(_parse_score(match[2], f"{path}, line {number}"))
    if values:
        return {name: SentenceScores(f"{path} ({name})", x) for name, x in values.items()}
    cells = [line.rstrip(",;").strip('"') for line in lines]
    indices = [i for i, x in enumerate(cells) if _NUMBER.fullmatch(x) or _NON_FINITE.fullmatch(x)]
    if not indices:
        return {} if any(cells) else {"": SentenceScores(str(path), [])}
    titles = [cell for cell in cells[: indices[0]] if cell]
    if titles and re.search("[\t,;|]", titles[-1]):
        return {}  # a header of several columns: "1,5" is two cells
    end = max(index for index, cell in enumerate(cells) if cell) + 1
    start = indices[0]
    prefixes = [cell.partition(",")[0] for cell in cells[start:end] if "," in cell]
    if prefixes in ([str(n + offset) for n in range(end - start)] for offset in (0, 1)):
        return {}  # line numbers and scores with no header, and not decimal commas
    scores = [_parse_score(cells[i], f"{path}, line {i + 1}") for i in range(start, end)]
    return {"": SentenceScores(str(path), scores)}


def _read_json_scores(path: StoragePath) -> dict[str, SentenceScores]:
    """Read COMET's `--to_json`, its prediction, or lists of numbers. Return {} for records."""
    try:
        document = json.loads(read_text(path))
    except ValueError, RecursionError:
        return {}
    if isinstance(document, dict) and isinstance(document.get("scores"), list):
        document = document["scores"]
    scores = {}
    for name, items in (document if isinstance(document, dict) else {"": document}).items():
        origin = f"{path} ({name})" if name else str(path)
        if not isinstance(items, list):
            return {}
        if all(isinstance(item, dict) and "COMET" in item for item in items):
            values = SentenceScores.from_values(origin, (item["COMET"] for item in items)).values
            scores[name] = SentenceScores(origin, values, [str(x.get("src")) for x in items])
        elif any(isinstance(item, dict) for item in items):
            return {}
        else:
            scores[name] = SentenceScores.from_values(origin, items)
    return scores


def _read_table_scores(path: StoragePath, metric: str) -> dict[str, SentenceScores]:
    """Read a row per rating. Ratings of one system that share an id are averaged."""
    names = (metric.lower(), *_SCORE_COLUMNS)
    header, rows, _ = read_table(
        path,
        lambda row: not {*row}.isdisjoint(names),
        "score, or the --score-name; or else one number on each line",
        ragged=True,
    )
    score_index = find_column_index(path, header, [next(x for x in names if x in header)])
    assert score_index is not None
    id_index = find_column_index(path, header, _ID_COLUMNS)
    system_index = find_column_index(path, header, ["system"])
    ratings = defaultdict[str, dict[str, list[float]]](lambda: defaultdict(list))
    last_line = max(rows, default=0)
    for line, row in rows.items():
        if line == last_line and row[0].lower().rstrip(":") in _SUMMARY_LABELS:
            continue
        if id_index is not None and not row[id_index]:
            raise InputError(f"{path}, line {line}: the {header[id_index]} is missing.")
        system = "" if system_index is None else row[system_index]
        key = str(line) if id_index is None else row[id_index]
        ratings[system][key].append(_parse_score(row[score_index], f"{path}, line {line}"))
    return {
        system: _average_ratings(
            f"{path} ({system})" if system else str(path), by_key, id_index is not None
        )
        for system, by_key in ratings.items()
    }


def _average_ratings(
    origin: str, ratings: Mapping[str, Sequence[float]], has_ids: bool
) -> SentenceScores:
    keys = sorted(ratings, key=float) if all(map(str.isdecimal, ratings)) else list(ratings)
    return SentenceScores(origin, [fmean(ratings[key]) for key in keys], keys if has_ids else ())
