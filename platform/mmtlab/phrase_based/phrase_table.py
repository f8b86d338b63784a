"""Trains Thot's translation model: word alignments, lexicons and phrase pairs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from thot import alignment, translation

from mmtlab.storage import write_lines

Sentences = Sequence[Sequence[str]]

_LEXICON_ITERATIONS, _PAIRS_PER_PHRASE = 5, 20
# By suffix: the phrase table's interpolation weight against the lexicon, and the length models.
_CONSTANT_FILES = {
    "lambda": "0.7 0.7",
    "srcsegmlentable": "Uniform",
    "trgcutstable": "0.999",
    "trgsegmlentable": "Geometric",
}


def write_phrase_table(
    prefix: Path, sources: Sentences, targets: Sentences, max_phrase_length: int, seed: int
) -> None:
    # Thot's model runs from the target to the source, so its "inverse" is our direction.
    for name, given_side, predicted_side in (
        ("swm", targets, sources),
        ("invswm", sources, targets),
    ):
        lexicon = alignment.Ibm1AlignmentModel()
        _fit_alignment_model(lexicon, given_side, predicted_side)
        lexicon.print(f"{prefix}_{name}")
    alignment_file = prefix.with_suffix(".links")
    write_lines(alignment_file, _generate_alignments(targets, sources, seed))
    limits, table = translation.PhraseExtractParameters(), translation.PhraseModel()
    limits.max_target_phrase_length = max_phrase_length
    table.build(str(alignment_file), limits, pseudo_ml=False)
    table.print_phrase_table(f"{prefix}.ttable", _PAIRS_PER_PHRASE)
    alignment_file.unlink()
    for suffix, text in _CONSTANT_FILES.items():
        write_lines(prefix.with_suffix(f".{suffix}"), [text])


def _generate_alignments(first: Sentences, second: Sentences, seed: int) -> Iterator[str]:
    """Yield eflomal's alignments, symmetrised by grow-diag-final-and, in GIZA's format."""
    models = []
    for given_side, predicted_side in ((first, second), (second, first)):
        models.append(model := alignment.EflomalAlignmentModel())
        model.seed, model.deterministic, model.num_samplers = seed, True, 1
        _fit_alignment_model(model, given_side, predicted_side)
    aligner = alignment.SymmetrizedAligner(*models)
    aligner.heuristic = alignment.SymmetrizationHeuristic.GROW_DIAG_FINAL_AND
    alignments = aligner.get_best_alignments(first, second)
    for words, other_words, (_, matrix) in zip(first, second, alignments, strict=True):
        is_linked = matrix.to_numpy()
        rows = zip(["NULL", *words], [~is_linked.any(0), *is_linked], strict=True)
        word_links = (
            (word, "".join(f"{index + 1} " for index in np.flatnonzero(row))) for word, row in rows
        )
        yield from (
            "# 1",
            " ".join(other_words),
            " ".join(f"{word} ({{ {links}}})" for word, links in word_links),
        )


def _fit_alignment_model(
    model: alignment.AlignmentModel, given_side: Sentences, predicted_side: Sentences
) -> None:
    for pair in zip(given_side, predicted_side, strict=True):
        model.add_sentence_pair(*pair)
    model.start_training()
    for _ in range(getattr(model, "scheduled_iterations", _LEXICON_ITERATIONS)):
        model.train()
    model.end_training()
