"""Detects models that have not learned to translate, which invalidate a verdict."""

import statistics
from collections.abc import Sequence

from mmtlab.evaluation.metrics import Scorer
from mmtlab.evaluation.wrong_images import create_derangement

MIN_CHRF_MARGIN = 3.0


def has_learned(chrf: Scorer, outputs: Sequence[Sequence[str]]) -> bool:
    """Check that the median run's translations depend on their inputs.

    `outputs` has each seed's hypotheses. A fluent sentence that is unrelated to its source still
    has a positive chrF, so the null score is that of the same hypotheses in a deranged order.
    """
    if len(outputs[0]) < 2:  # no other order exists
        return True
    order = create_derangement(range(1, len(outputs[0]) + 1), seed=0)
    margins = [
        chrf.score_corpus(hypotheses).score
        - chrf.score_corpus([hypotheses[row] for row in order]).score
        for hypotheses in outputs
    ]
    return statistics.median(margins) >= MIN_CHRF_MARGIN
