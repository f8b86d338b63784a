"""BLEU, in its own module because validation makes it part of the training code key."""

from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics.bleu import BLEU

from mmtlab.text.languages import CHINESE, canonicalise_language, is_unspaced

UNSPACED_TOKENISERS = ("zh", "char")


def create_bleu_metric(
    references: Sequence[Sequence[str]], tokeniser: str = "none", lowercase: bool = False
) -> BLEU:
    return BLEU(
        lowercase, force=True, tokenize=tokeniser, references=replace_blank_references(references)
    )


def select_bleu_tokeniser(language: str, cased: bool, references: Sequence[str]) -> str:
    """Choose sacreBLEU's tokeniser from `language` and the script of `references`."""
    if canonicalise_language(language) in CHINESE:
        return "zh"
    if is_unspaced(references, language):
        return "char"
    return "13a" if cased else "none"  # lowercased text is tokenised already


def replace_blank_references(reference_sets: Sequence[Sequence[str]]) -> Any:
    """Replace blank lines after the first set with None, sacreBLEU's missing reference."""
    return [reference_sets[0], *([line or None for line in lines] for lines in reference_sets[1:])]
