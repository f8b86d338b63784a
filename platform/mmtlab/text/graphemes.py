"""Keeps tokenisers that work on code points from splitting grapheme clusters (UAX #29)."""

from collections.abc import Callable

import regex

# Moses classes these as a lowercase letter, a caseless letter and a symbol.
_LOWERCASE, _CASELESS, _SYMBOL = "\u02ac", "\u01c2", "\u2603"
_PLACEHOLDER = regex.compile(f"[{_LOWERCASE}{_CASELESS}{_SYMBOL}]")
# No code point below U+02AC extends a cluster, and Moses knows every letter among them.
_NEEDS_PROTECTION = regex.compile(rf"[^\x00-\u02ab]|{_CASELESS}")
_CLUSTER = regex.compile(r"(?=\S)\X")
# ZWNJ, ZWJ, the word joiner and the Mongolian vowel separator occur inside words.
_WORD_CHARACTER = regex.compile(r"[\p{L}\p{M}\p{Nd}\u200c\u200d\u2060\u180e]")
_MARKS_SPLIT_BY_INDIC_NLP = frozenset("\uabec\uabed")  # of Meetei Mayek, taken for punctuation


def convert_preserving_clusters(
    convert: Callable[[str], str], line: str, protect_words: bool = True
) -> str:
    """Apply `convert` to `line` with a one-character placeholder for each cluster at risk.

    `convert` must keep the placeholders and their order. With `protect_words=False` it still
    sees the clusters of words, and only those of symbols and punctuation are replaced.
    """
    if not _NEEDS_PROTECTION.search(line):
        return convert(line)
    clusters: list[str] = []

    def replace_cluster(match: regex.Match[str]) -> str:
        cluster = match[0]
        is_word = bool(_WORD_CHARACTER.match(cluster))
        if is_word:  # a plain digit stays, because Moses has its own rules for numbers
            is_at_risk = protect_words and not cluster.isdecimal() and max(cluster) >= _LOWERCASE
            is_at_risk |= not _MARKS_SPLIT_BY_INDIC_NLP.isdisjoint(cluster)
        else:
            is_at_risk = len(cluster) > 1
        if not (is_at_risk or _PLACEHOLDER.search(cluster)):
            return cluster
        clusters.append(cluster)
        return _SYMBOL if not is_word else _LOWERCASE if cluster.islower() else _CASELESS

    converted = convert(_CLUSTER.sub(replace_cluster, line))
    originals = iter(clusters)
    return _PLACEHOLDER.sub(lambda _: next(originals), converted)
