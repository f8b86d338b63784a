"""Parses tokenised English with spaCy. spaCy and WordNet are optional dependencies."""

import functools
import html
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmtlab.storage import get_host_cache
from mmtlab.utils.errors import InputError

MASK = "■"  # replaces a masked word; one character, so that every tokeniser keeps it as a word
PARSER, WORDNET = "en_core_web_sm", "wordnet"
INSTALL_HINT = "Run `make probes`, or `pip install '.[probes]' && mmtlab data fetch english`."


def get_resource_directory(name: str) -> Path:
    return get_host_cache() / "english" / name


def require_resource(name: str) -> Path:
    directory = get_resource_directory(name)
    if not (directory.is_dir() and find_spec("spacy")):
        raise InputError(f"This needs spaCy, its English model and WordNet. {INSTALL_HINT}")
    return directory


def check_english(language: str, feature_name: str) -> None:
    if language != "en":
        raise InputError(f"{feature_name} needs English sources, and these are {language}.")


@functools.cache
def _load_pipeline() -> Any:
    directory = require_resource(PARSER)
    import spacy

    return spacy.load(directory, exclude=["ner", "senter"])


def parse_sentences(sentences: Sequence[str]) -> Iterator[Any]:
    """Yield a spaCy document per sentence. `user_data["words"]` holds its original tokens."""
    pipeline = _load_pipeline()
    from spacy.tokens import Doc

    def create_document(sentence: str) -> Any:
        words = [html.unescape(word).replace(MASK, "thing") for word in sentence.split()]
        words[:1] = map(str.capitalize, words[:1])  # as in the parser's training data
        sentence_starts, user_data = [not n for n in range(len(words))], {"words": sentence.split()}
        return Doc(pipeline.vocab, words, sent_starts=sentence_starts, user_data=user_data)

    yield from pipeline.pipe(map(create_document, sentences), batch_size=128)


def find_noun_heads(sentences: Sequence[str]) -> list[list[int]]:
    """Return the word indices of the noun phrase heads in each of `sentences`."""
    return [
        [word.i for word in document if is_noun_head(word)]
        for document in parse_sentences(sentences)
    ]


def is_noun_head(word: Any) -> bool:
    return word.pos_ in ("NOUN", "PROPN") and word.dep_ not in ("compound", "amod", "nmod")
