"""Counts the training rows that exceed `training.max_length`, which training drops."""

from collections.abc import Sequence
from dataclasses import replace

from mmtlab.corpus.parallel import TRAIN, Sentence
from mmtlab.decoding.translate import TokenIds
from mmtlab.models.base_model import load_base_tokenizer, resolve_base_model
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.text.subwords import SentencePieceTokenizer
from mmtlab.text.tokenizer import Tokenizer
from mmtlab.utils.errors import InputError

_VOCABULARY_SAMPLE_ROWS = 5000
_MIN_BYTES_PER_SUBWORD = 3  # over a whole long sentence, with a vocabulary of ordinary size


def count_long_rows(sources: TokenIds, targets: TokenIds, max_length: int) -> int:
    return sum(max(map(len, row)) > max_length for row in zip(sources, targets, strict=True))


def check_long_row_count(long_row_count: int, row_count: int, max_length: int, role: str) -> None:
    """Raise InputError if most rows are too long. `role` is training or pretraining."""
    if 2 * long_row_count > row_count:
        raise InputError(
            f"{long_row_count:,} of the {row_count:,} {role} sentences are longer than "
            f"{role}.max_length={max_length} subwords, and would be left out. Raise it with "
            f"--set {role}.max_length=N, or put one sentence in each row."
        )


def estimate_long_rows(inputs: StudyInputs, settings: StudySettings) -> StudyInputs:
    """Set `long_row_count` with a vocabulary learned from a sample, and check it.

    Tokenising would be slow, so SentencePiece itself separates punctuation in a user's own text.
    """
    corpus, max_length = inputs.corpus, settings.training.max_length
    train = corpus.splits[TRAIN].sentences

    def may_be_long(text: str) -> bool:
        return len(text) > max_length and (
            len(text.encode()) > _MIN_BYTES_PER_SUBWORD * max_length
            or text.count(" ") >= max_length
        )

    if not (candidates := [s for s in train if may_be_long(s.source) or may_be_long(s.target)]):
        return inputs
    sample = train[:: 1 + len(train) // _VOCABULARY_SAMPLE_ROWS]
    is_untokenised = corpus.cased or corpus.has_custom_layout
    tokenizer: Tokenizer
    if settings.model.pretrained:
        tokenizer = load_base_tokenizer(resolve_base_model(settings.model, corpus.pair))
    else:
        tokenizer = SentencePieceTokenizer.from_corpus(
            *_list_sides(sample, corpus.cased), settings.subwords, is_untokenised
        )
    sources, targets = _list_sides(candidates, corpus.cased)
    long_row_count = count_long_rows(
        tokenizer.encode(sources), tokenizer.encode_targets(targets), max_length
    )
    check_long_row_count(long_row_count, len(train), max_length, "training")
    return replace(inputs, long_row_count=long_row_count)


def _list_sides(sentences: Sequence[Sentence], cased: bool) -> tuple[list[str], list[str]]:
    convert = str if cased else str.lower
    return [convert(s.source) for s in sentences], [convert(s.target) for s in sentences]
