"""Text normalisation: lowercased and tokenised, as in Multi30k, or cased and untokenised."""

import functools
import html
import re
import unicodedata
from collections.abc import Callable, Iterable

from mmtlab.text.graphemes import convert_preserving_clusters
from mmtlab.text.languages import (
    UNSPACED_LANGUAGES,
    canonicalise_language,
    is_unspaced_script,
    lowercase_text,
)
from mmtlab.utils.errors import InputError

INDIC_LANGUAGES = ("as", "bn", "gu", "hi", "kn", "ml", "mr", "ne", "or", "pa", "sa", "ta", "te")
_MOSES_ESCAPE = re.compile(r"&(apos|quot|amp|lt|gt|#91|#93|#124);")

Normaliser = Callable[[Iterable[str], str], list[str]]  # takes the lines and their language


def check_language(code: str) -> str:
    if not re.fullmatch(r"[A-Za-z]{2,3}", code):
        raise InputError(f"{code!r} is not a language code. Use one such as en, de, fr or cs.")
    return code.lower()


def normalise_lines(
    lines: Iterable[str],
    language: str,
    cased: bool = False,
    indic: bool = True,
    script_aware: bool = True,
) -> list[str]:
    """Convert raw `lines` to the form that models read. The conversion is idempotent.

    Text without spaces between words is lowercased but not tokenised; the metrics segment it.

    `indic` and `script_aware` are False only for older stored models. `indic=False` passes
    Indian languages through Moses. `script_aware=False` tokenises every script by code point,
    uses `str.lower` in every language, and does not canonicalise `language`.
    """
    if cased:
        return list(map(clean_line, lines))
    if script_aware:
        convert = _create_script_aware_converter(canonicalise_language(language))
    else:
        convert = _create_legacy_converter(language, indic and language in INDIC_LANGUAGES)
    return list(map(functools.cache(convert), map(clean_line, lines)))


def get_protocol_name(language: str, cased: bool, unspaced: bool = False) -> str:
    """Return the name of the normalisation, for score signatures."""
    language = canonicalise_language(language)
    if cased or unspaced:
        return f"{'cased' if cased else 'lc'}.nfc.{language}"
    return f"lc.{'indic' if language in INDIC_LANGUAGES else 'norm'}.tok.{language}"


def unescape_line(line: str, cased: bool) -> str:
    return line if cased else html.unescape(line)


def detokenise_lines(lines: Iterable[str], language: str) -> list[str]:
    """Undo the tokenisation and escaping of `lines`. Case is not restored."""
    language = canonicalise_language(language)
    if language in INDIC_LANGUAGES:
        from indicnlp.tokenize.indic_detokenize import trivial_detokenize

        return [trivial_detokenize(html.unescape(line), language) for line in lines]
    from sacremoses import MosesDetokenizer

    detokeniser = MosesDetokenizer(language)
    return [detokeniser.detokenize(line.split()) for line in lines]


def _create_script_aware_converter(language: str) -> Callable[[str], str]:
    if language in UNSPACED_LANGUAGES:
        return lambda line: clean_line(_unescape_moses(line.lower()))
    is_indic = language in INDIC_LANGUAGES
    tokenise = _create_indic_tokeniser(language) if is_indic else _create_moses_tokeniser(language)

    def convert(line: str) -> str:
        lowered = clean_line(lowercase_text(line, language))
        if is_unspaced_script(lowered):
            return _unescape_moses(lowered)
        if not is_indic and _is_moses_output(line):
            return lowered
        # The Indic normaliser must see the words, and its tokeniser splits none.
        return clean_line(
            convert_preserving_clusters(tokenise, lowered, protect_words=not is_indic)
        )

    return convert


def _create_legacy_converter(language: str, is_indic: bool) -> Callable[[str], str]:
    if is_indic:
        return _create_indic_tokeniser(language)
    tokenise = _create_moses_tokeniser(language)
    return lambda line: line if _is_moses_output(line) else tokenise(line)


def _create_indic_tokeniser(language: str) -> Callable[[str], str]:
    from indicnlp.normalize.indic_normalize import IndicNormalizerFactory
    from indicnlp.tokenize.indic_tokenize import trivial_tokenize

    normaliser = IndicNormalizerFactory().get_normalizer(language)

    def convert(line: str) -> str:
        return clean_line(" ".join(trivial_tokenize(normaliser.normalize(line).lower(), language)))

    return convert


def _create_moses_tokeniser(language: str) -> Callable[[str], str]:
    from sacremoses import MosesPunctNormalizer, MosesTokenizer  # slow to import

    punctuation, tokeniser = MosesPunctNormalizer(language), MosesTokenizer(language)

    def convert(line: str) -> str:
        return clean_line(tokeniser.tokenize(punctuation.normalize(line.lower()), return_str=True))

    return convert


def _unescape_moses(line: str) -> str:
    """Undo Moses's escapes, which another system's output may have in untokenised scripts."""
    return _MOSES_ESCAPE.sub(lambda escape: html.unescape(escape[0]), line)


def _is_moses_output(line: str) -> bool:
    """Whether `line` has Moses's escapes, which a second pass would escape again."""
    return bool(_MOSES_ESCAPE.search(line)) and line == line.lower()


def clean_line(line: str) -> str:
    """Collapse white space in `line`, and convert it to NFC."""
    line = unicodedata.normalize("NFC", line)
    # Fast path: U+0020 is the only printable white space character.
    return line.strip() if line.isprintable() and "  " not in line else " ".join(line.split())
