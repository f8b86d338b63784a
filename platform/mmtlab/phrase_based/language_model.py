"""An n-gram model with Jelinek-Mercer smoothing, in the two files that Thot reads.

Each order's estimate is interpolated with that of the next lower order. Its weight depends on the
history's count, and is fitted by leave-one-out estimation on the training words.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from mmtlab.storage import write_lines

_BUCKET_COUNT, _EM_ITERATIONS = 40, 30  # more frequent histories share the last bucket


def write_language_model(file: Path, sentences: Iterable[Sequence[str]], order: int) -> None:
    counts_by_order = [Counter[tuple[str, ...]]() for _ in range(order)]
    for sentence in sentences:
        words = ["<s>", *sentence, "</s>"]
        for length, counts in enumerate(counts_by_order, 1):
            counts.update(zip(*(words[start:] for start in range(length)), strict=False))

    lines, weights = [], []
    history_counts: dict[tuple[str, ...], int] = {(): counts_by_order[0].total()}
    lower_order: dict[tuple[str, ...], float] = {(): 1 / len(counts_by_order[0])}
    for counts in counts_by_order:
        lines += [
            f"{' '.join(ngram)} {history_counts[ngram[:-1]]} {count}"
            for ngram, count in counts.items()
        ]
        ngram_counts = np.array(list(counts.values()), float)
        other_counts = np.array([history_counts[ngram[:-1]] - 1 for ngram in counts], int)
        estimate = (ngram_counts - 1) / other_counts.clip(1)
        backoff = np.array([lower_order[ngram[1:]] for ngram in counts])
        bucket, weight = other_counts.clip(max=_BUCKET_COUNT - 1), np.full(_BUCKET_COUNT, 0.5)
        for _ in range(_EM_ITERATIONS):  # with a pseudo-count of 0.5 for each component
            interpolated = weight[bucket] * estimate + (1 - weight[bucket]) * backoff
            expected_counts = ngram_counts * weight[bucket] * estimate / interpolated
            totals = np.bincount(bucket, ngram_counts, _BUCKET_COUNT)
            weight = (np.bincount(bucket, expected_counts, _BUCKET_COUNT) + 0.5) / (totals + 1)
            weight[0] = 0  # an unseen history has no estimate
        weights += weight.tolist()
        history_counts, lower_order = counts, dict(zip(counts, interpolated.tolist(), strict=True))
    write_lines(file, lines)
    header = f"{order} {_BUCKET_COUNT} 1"  # the last field is the bucket width
    write_lines(file.with_suffix(".weights"), [" ".join([header, *map(str, weights)])])
