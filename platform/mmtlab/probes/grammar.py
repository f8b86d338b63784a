"""Edits to a parsed English caption that keep its articles and verbs in agreement."""

import functools
from typing import Any

Word = Any  # a spaCy token

_FINITE_VERB_TAGS = ("VBZ", "VBP", "VBD")
_IRREGULAR_PLURAL_VERBS = {"is": "are", "was": "were", "has": "have", "does": "do"}


@functools.cache
def _load_inflector() -> Any:
    import inflect  # slow to import

    return inflect.engine()


def pluralise_noun(noun: str) -> str:
    return str(_load_inflector().plural_noun(noun))


def singularise_noun(noun: Word) -> str:
    return "person" if noun.lower_ == "people" else str(noun.lemma_.lower())


def get_indefinite_article(word: str) -> str:
    return str(_load_inflector().a(word).split()[0])


def is_plural(noun: Word) -> bool:
    return noun.tag_ in ("NNS", "NNPS")


def get_children(word: Word, *relations: str) -> list[Word]:
    return [child for child in word.children if child.dep_ in relations]


def is_count_noun(noun: Word) -> bool:
    """Check that `noun` is plural or has a determiner, unlike "in water" or "in front"."""
    return is_plural(noun) or bool(get_children(noun, "det", "poss", "nummod"))


def compute_agreement_edits(noun: Word, plural: bool) -> dict[int, str]:
    """Conjugate the verbs whose subject is `noun` for its new number, by word index."""
    clauses = [
        clause
        for clause in get_children(noun, "relcl")
        if any(word.tag_ in ("WP", "WDT") for word in get_children(clause, "nsubj", "nsubjpass"))
    ]
    if noun.dep_ in ("nsubj", "nsubjpass") and not get_children(noun, "conj"):
        clauses.append(noun.head)
    if noun.dep_ == "attr" and get_children(noun.head, "expl"):
        clauses.append(noun.head)
    for clause in clauses:  # the loop extends `clauses`
        clauses += [
            verb for verb in get_children(clause, "conj") if not get_children(verb, "nsubj")
        ]
    verbs = [(get_children(clause, "aux", "auxpass") or [clause])[0] for clause in clauses]
    return {
        verb.i: _conjugate_verb(verb, plural) for verb in verbs if verb.tag_ in _FINITE_VERB_TAGS
    }


def _conjugate_verb(verb: Word, plural: bool) -> str:
    word = str(verb.lower_)
    for forms in _IRREGULAR_PLURAL_VERBS.items():
        if word in forms:
            return forms[plural]
    if verb.tag_ == "VBD":
        return word
    base = str(verb.lemma_.lower())
    if plural:
        return base
    if base.endswith("y") and base[-2:-1] not in "aeiou":
        return f"{base[:-1]}ies"
    return base + ("es" if base.endswith(("s", "sh", "ch", "x", "z", "o")) else "s")
