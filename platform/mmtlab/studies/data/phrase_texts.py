"""The text that each of a study's phrase-based systems is trained and tuned on."""

from mmtlab.corpus.audit import detect_swapped_languages
from mmtlab.corpus.parallel import (
    TRAIN,
    VALIDATION,
    Corpus,
    Pair,
    Sentence,
    Split,
    compute_comparison_key,
)
from mmtlab.corpus.reader import Layout, read_corpus
from mmtlab.corpus.splitting import TEST
from mmtlab.phrase_based.training import PhraseCorpus
from mmtlab.storage import StoragePath
from mmtlab.studies.config.settings import DataSettings
from mmtlab.text.normalise import normalise_lines
from mmtlab.utils.errors import InputError

IN_DOMAIN, OUT_OF_DOMAIN = "phrase_based", "phrase_based_out_of_domain"


def build_phrase_texts(
    settings: DataSettings, corpus: Corpus, unmasked: Corpus
) -> dict[str, PhraseCorpus]:
    if corpus.cased and (settings.phrase_based or settings.out_of_domain):
        raise InputError("A phrase-based system writes lowercased text, so it needs --case lower.")
    texts = {}
    if settings.out_of_domain:
        texts[OUT_OF_DOMAIN] = read_out_of_domain_text(
            settings.out_of_domain, corpus.pair, unmasked
        )
    if settings.phrase_based:
        train, validation = corpus.splits[TRAIN], corpus.splits[VALIDATION]
        texts[IN_DOMAIN] = PhraseCorpus.from_splits(corpus.pair, train, validation)
    return texts


def read_out_of_domain_text(root: StoragePath, pair: Pair, corpus: Corpus) -> PhraseCorpus:
    """Read `root` in the direction `pair`, without the translations that `corpus` holds out."""
    external = read_corpus(
        root, corpus.pair, layout=Layout(train_overlap="keep")
    )  # it is never scored
    splits = {name: list(split.sentences) for name, split in external.splits.items()}
    train = splits[TRAIN] + (splits[TEST] if TEST in external.random_splits else [])
    if detect_swapped_languages(train, corpus.pair)[0] > 0.5:
        raise InputError(
            f"In {root}, {pair.source} and {pair.target} seem swapped. Rename its columns."
        )
    held_out = _collect_held_out_pairs(corpus)

    def is_unseen(sentence: Sentence) -> bool:
        return held_out.isdisjoint(key for pair in sentence.pairs for key in (pair, ("", pair[1])))

    train, tuning = ([*filter(is_unseen, part)] for part in (train, splits[VALIDATION]))
    if not (train and tuning):
        raise InputError(
            f"--data holds out all of the {VALIDATION if train else TRAIN} split of {root}. "
            "Without --out-of-domain, `synthesise` learns from --data's own translations."
        )
    if pair != corpus.pair:
        train, tuning = _reverse_sentences(train), _reverse_sentences(tuning)
    return PhraseCorpus.from_splits(pair, Split(train, len(train)), Split(tuning, len(tuning)))


def build_reversed_text(corpus: Corpus) -> PhraseCorpus | None:
    """Return the genuine translations of an unnormalised `corpus`, source and target swapped."""
    pair, splits = corpus.pair.reverse, []
    for name in (TRAIN, VALIDATION):
        rows = [s for s in corpus.splits.get(name, Split([], 0)).sentences if s.is_genuine]
        sources = normalise_lines((sentence.target for sentence in rows), pair.source)
        targets = normalise_lines((sentence.source for sentence in rows), pair.target)
        reversed_rows = [Sentence(*x, "", 0) for x in zip(sources, targets, strict=True) if all(x)]
        splits.append(Split(reversed_rows, len(reversed_rows)))
    return PhraseCorpus.from_splits(pair, *splits) if all(splits) else None


def _reverse_sentences(sentences: list[Sentence]) -> list[Sentence]:
    return [Sentence(target, s.source, s.image, s.row) for s in sentences for target in s.targets]


def _collect_held_out_pairs(corpus: Corpus) -> set[tuple[str, str]]:
    """Return comparison keys. The source key is empty for a row that has no source."""
    rows = [s for name in corpus.splits.keys() - {TRAIN} for s in corpus.splits[name].sentences]
    sources = normalise_lines((s.source for s in rows for _ in s.targets), corpus.pair.source)
    targets = normalise_lines((target for s in rows for target in s.targets), corpus.pair.target)
    return set(
        zip(map(compute_comparison_key, sources), map(compute_comparison_key, targets), strict=True)
    )
