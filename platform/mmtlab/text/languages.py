"""Language codes, and the case and word-boundary rules of languages and scripts."""

import functools
from collections.abc import Sequence

import regex

from mmtlab.utils.errors import InputError

UNDETERMINED = "und"
CHINESE = ("zh", "yue", "lzh")
UNSPACED_LANGUAGES = (*CHINESE, "ja", "th", "lo", "km", "my", "shn", "bo", "dz")
_DOTLESS_I_LANGUAGES = ("tr", "az", "crh", "gag")
_LANGUAGES_BY_SCRIPTS = {
    "Latin": "af ca cs cy da de en es et eu fi fr ga gl ha hr hu id ig is it lt lv ms mt nb nl nn "
    "no pl pt ro sk sl so sq sv sw tl tr vi xh yo zu",
    "Arabic": "ar ckb fa ps ug ur",
    "Armenian": "hy",
    "Bengali": "as bn",
    "Cyrillic": "be bg kk ky mk ru tg uk",
    "Devanagari": "hi mr ne sa",
    "Ethiopic": "am ti",
    "Georgian": "ka",
    "Greek": "el",
    "Gujarati": "gu",
    "Gurmukhi": "pa",
    "Han": " ".join(CHINESE),
    "Han Hiragana Katakana": "ja",
    "Hangul": "ko",
    "Hebrew": "he yi",
    "Kannada": "kn",
    "Khmer": "km",
    "Lao": "lo",
    "Malayalam": "ml",
    "Myanmar": "my shn",
    "Oriya": "or",
    "Sinhala": "si",
    "Tamil": "ta",
    "Telugu": "te",
    "Thaana": "dv",
    "Thai": "th",
    "Tibetan": "bo dz",
}
_SCRIPT_CLASSES = {
    code: "[{}]".format("".join(rf"\p{{scx={script}}}" for script in scripts.split()))
    for scripts, codes in _LANGUAGES_BY_SCRIPTS.items()
    for code in codes.split()
}
_SCRIPT_PREFIX_LENGTH = 40

# Line_Break=SA covers Thai, Lao, Khmer, Myanmar and the Tai scripts.
_UNSPACED_LETTER = regex.compile(
    r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Yi}\p{Tibetan}\p{Javanese}\p{Balinese}"
    r"\p{Line_Break=SA}]&&\p{L}&&[^\x00-\u0dff]]",
    regex.V1,
)
_WORD = regex.compile(r"[\p{L}\p{M}]+")
_SAMPLE_LINE_COUNT = 1000
_MAX_MEAN_WORD_LENGTH = 8  # in characters; word-segmented Chinese has about 2, and Thai about 4


def parse_language_code(code: str) -> str:
    """Return the canonical form of an ISO 639 code or a BCP 47 tag, or raise `InputError`.

    An invalid code would silently get the language-independent rules, and so other scores.
    """
    import langcodes

    if not langcodes.tag_is_valid(code):
        raise InputError(
            f"--lang {code!r} is not an ISO 639 language code. Use one such as de, cs, ja or zho, "
            f"or {UNDETERMINED} for an undetermined language."
        )
    return canonicalise_language(langcodes.Language.get(code, normalize=False).language or "und")


@functools.cache
def canonicalise_language(code: str) -> str:
    """Map a three-letter code to its two-letter code, if it has one: deu and ger give de."""
    if len(code) != 3:
        return code
    import langcodes

    language = langcodes.Language.get(code)
    candidates = (language.language, language.prefer_macrolanguage().language)
    return next((candidate for candidate in candidates if candidate and len(candidate) == 2), code)


def lowercase_text(text: str, language: str) -> str:
    """Lowercase NFC `text`. In Turkic languages, İ becomes i and I becomes ı."""
    if canonicalise_language(language) in _DOTLESS_I_LANGUAGES:
        return text.replace("I", "ı").lower().replace("i\N{COMBINING DOT ABOVE}", "i")
    return text.lower()


def compute_script_share(text: str, language: str) -> float | None:
    """Return the share of the first letters that are in `language`'s usual script, if known."""
    if not (script_class := _SCRIPT_CLASSES.get(canonicalise_language(language))):
        return None
    letters = "".join(filter(str.isalpha, text[:_SCRIPT_PREFIX_LENGTH]))
    return len(regex.findall(script_class, letters)) / max(1, len(letters))


def is_unspaced_script(text: str) -> bool:
    """Whether `text` is mainly in scripts that have no spaces between words.

    Each letter of such a script counts as much as one word of any other script.
    """
    if text.isascii():
        return False
    remainder, letter_count = _UNSPACED_LETTER.subn(" ", text)
    return letter_count > 0 and letter_count > sum(
        any(map(str.isalpha, word)) for word in _WORD.findall(remainder)
    )


def is_unspaced(lines: Sequence[str], language: str) -> bool:
    """Whether `language`, or else the script of `lines`, has no spaces between words."""
    if canonicalise_language(language) in UNSPACED_LANGUAGES:
        return True
    sample = [line for line in _sample_lines(lines) if line]
    return sum(map(is_unspaced_script, sample)) > len(sample) / 2


def check_word_segmentation(lines: Sequence[str], component: str) -> None:
    """Raise `InputError` if `component`, which splits `lines` at spaces, would get no words."""
    words = " ".join(_sample_lines(lines)).split()
    is_unsegmented = sum(map(len, words)) > _MAX_MEAN_WORD_LENGTH * len(words)
    if is_unsegmented and is_unspaced(lines, UNDETERMINED):
        raise InputError(
            f"{component} needs spaces between words, and text such as {lines[0][:30]!r} has "
            "none. Segment the corpus into words, or train a neural model with subwords.kind=bpe."
        )


def _sample_lines(lines: Sequence[str]) -> Sequence[str]:
    return lines[:: 1 + len(lines) // _SAMPLE_LINE_COUNT]
