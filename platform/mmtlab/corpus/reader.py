"""Reads a corpus in any layout: Multi30k's, tables, or line-aligned files."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field, replace
from functools import partial

from mmtlab.corpus.cells import clear_missing_value
from mmtlab.corpus.columns import Columns
from mmtlab.corpus.layouts import find_corpus_files
from mmtlab.corpus.leakage import TrainOverlap, remove_leaks
from mmtlab.corpus.multi30k import find_task_directory, read_held_out_sentences, read_multi30k
from mmtlab.corpus.parallel import TRAIN, VALIDATION, Caption, Corpus, Pair, Sentence, Split
from mmtlab.corpus.splitting import (
    TEST,
    compute_row_fingerprint,
    create_random_split,
    parse_split_name,
    remove_synthetic_leaks,
    restore_split,
)
from mmtlab.storage import StoragePath
from mmtlab.text.lines import check_line
from mmtlab.text.normalise import Normaliser, clean_line, normalise_lines
from mmtlab.utils.errors import InputError, create_unknown_name_error
from mmtlab.utils.settings import NonNegativeInt, validated_dataclass

_UNSPLIT = ""
_MAX_SPLITS, _MAX_REFERENCES = 20, 100

DigestImages = Callable[[list[str]], Mapping[str, str]]  # from names to their files' digests


@validated_dataclass
class Layout:
    columns: Columns = field(default_factory=Columns)
    split_seed: NonNegativeInt = 0
    train_overlap: TrainOverlap = "drop"


def read_corpus(
    root: StoragePath,
    pair: Pair,
    test_splits: Sequence[str] | None = None,
    layout: Layout | None = None,
    cased: bool = False,
    raw: bool = False,
    monolingual: bool = False,
    *,
    digest_images: DigestImages | None = None,
    random_split_rows: Mapping[str, Sequence[str]] | None = None,
    normaliser: Normaliser | None = None,
) -> Corpus:
    """Read the corpus at `root`. `raw` skips normalising a custom layout, which is much faster.

    With `monolingual` too, a sentence needs no source, and the corpus no validation split. Its
    training rows are not yet pairs, so none is removed as a leak.

    Without `digest_images`, images are compared by name only. `random_split_rows` is an earlier
    random split, which is reused if the corpus has its rows. `normaliser` is a stored model's
    preprocessing, which replaces the current one.
    """
    normaliser = normaliser or partial(normalise_lines, cased=cased)
    layout = layout or Layout()
    removes_leaks = layout.train_overlap == "drop" and not monolingual

    def compute_digests(splits: Iterable[Sequence[Sentence]]) -> Mapping[str, str]:
        names = [s.image for split in splits for s in split if s.image] if digest_images else []
        return digest_images(names) if digest_images and names else {}

    if find_task_directory(root):
        corpus = read_multi30k(root, pair, test_splits, cased, monolingual, normaliser)
        if corpus.generated or not (
            removes_leaks and (held_out := read_held_out_sentences(corpus))
        ):
            return corpus
        digests = compute_digests(
            [held_out, *(split.sentences for split in corpus.splits.values())]
        )
        return remove_leaks(replace(corpus, image_digests=digests), held_out)
    rows_by_split, incomplete_counts = _read_sentences_by_split(
        root, pair, layout.columns, monolingual
    )
    if is_unsplit := _UNSPLIT in rows_by_split:
        rows_by_split, incomplete_counts = (
            {TRAIN: rows_by_split[_UNSPLIT]},
            {TRAIN: incomplete_counts[_UNSPLIT]},
        )
    elif TRAIN not in rows_by_split:
        raise InputError(
            f"{root} has no training sentence. Its splits: {', '.join(rows_by_split)}."
        )
    rows_by_split = {name: [] for name in incomplete_counts} | rows_by_split
    missing_splits = (
        (VALIDATION, TEST) if is_unsplit else (VALIDATION,) * (VALIDATION not in rows_by_split)
    )
    random_splits = (
        missing_splits if any(sentence.is_genuine for sentence in rows_by_split[TRAIN]) else ()
    )
    if missing_splits and not (random_splits or monolingual):
        raise InputError(
            f"{root} has no {VALIDATION} split, and synthetic rows are never held out. Add rows "
            f"with real translations, whose splits are {VALIDATION} and {TEST}."
        )
    digests = compute_digests(rows_by_split.values()) if random_splits or removes_leaks else {}
    if random_splits:
        restored = None
        if random_split_rows and random_split_rows.keys() == {*random_splits}:
            restored = restore_split(rows_by_split[TRAIN], random_split_rows)
        rows_by_split |= restored or create_random_split(
            rows_by_split[TRAIN], random_splits, layout.split_seed, digests
        )
    row_count = sum(map(len, rows_by_split.values()))
    if any(sentence.synthetic for split in rows_by_split.values() for sentence in split):
        rows_by_split = remove_synthetic_leaks(rows_by_split)
    dropped_count = row_count - sum(map(len, rows_by_split.values()))
    available_splits = sorted(name for name in rows_by_split if name not in (TRAIN, VALIDATION))
    for name in test_splits or ():
        if name not in available_splits:
            raise create_unknown_name_error("test split", name, available_splits)
    fingerprints = {
        name: sorted(map(compute_row_fingerprint, rows_by_split[name])) for name in random_splits
    }
    if not raw:
        rows_by_split = {
            name: _normalise_sentences(split, pair, normaliser)
            for name, split in rows_by_split.items()
        }
    splits, selected = (
        {},
        (TRAIN, VALIDATION, *(available_splits if test_splits is None else test_splits)),
    )
    for name in filter(rows_by_split.__contains__, selected):
        sentences = (
            _expand_references(rows_by_split[name])
            if name == TRAIN
            else _merge_references(rows_by_split[name])
        )
        splits[name] = Split(sentences, len(sentences) + incomplete_counts.get(name, 0))
    corpus = Corpus(
        root,
        pair,
        splits,
        cased=cased,
        has_custom_layout=True,
        random_split_rows=fingerprints,
        dropped_synthetic_count=dropped_count,
        image_digests=digests,
    )
    kept = {name: list(split.sentences) for name, split in splits.items()}
    corpus = corpus.select_sentences(kept, "it has no sentence with text in both languages")
    if not removes_leaks:
        return corpus
    return remove_leaks(
        corpus, [s for name in rows_by_split if name != TRAIN for s in rows_by_split[name]]
    )


def _read_sentences_by_split(
    root: StoragePath, pair: Pair, columns: Columns, monolingual: bool
) -> tuple[dict[str, list[Sentence]], dict[str, int]]:
    """Return each split's complete sentences, and each split's number of incomplete rows."""
    rows_by_split, incomplete_counts = defaultdict(list), defaultdict[str, int](int)
    names: dict[str, str] = {}
    for file, file_split, captions in find_corpus_files(root, pair, columns, monolingual):
        for caption in captions:
            split = file_split or _UNSPLIT
            if caption.split is not None:
                if caption.split not in names:
                    names[caption.split] = parse_split_name(caption.split) or ""
                if not (split := names[caption.split]) or len(names) > _MAX_SPLITS:
                    raise InputError(
                        f"{file}, line {caption.line}: the split is {caption.split[:60]!r}. Use "
                        f"train, val, test, or up to {_MAX_SPLITS} names such as test_2020."
                    )
                if file_split and not file_split.startswith(split):
                    raise InputError(
                        f"{file}, line {caption.line}: the split is {split}, but the file's name "
                        f"says {file_split}."
                    )
                split = file_split or split
            if caption.synthetic and split not in (TRAIN, _UNSPLIT):
                raise InputError(
                    f"{file}, line {caption.line}: a synthetic row is in {split}, where it would "
                    "make the scores meaningless. Move it to train, or give it a real translation."
                )
            sentence = _parse_caption(file, caption)
            if sentence and (sentence.source or monolingual):
                rows_by_split[split].append(sentence)
            else:
                incomplete_counts[split] += 1
    if not rows_by_split:
        raise InputError(f"{root} has no sentence with text in both languages.")
    return dict(rows_by_split), incomplete_counts


def _parse_caption(file: StoragePath, caption: Caption) -> Sentence | None:
    for text in (caption.source, *caption.targets, caption.image or ""):
        check_line(text, file, caption.line)
    source, *targets = (
        clear_missing_value(clean_line(x)) for x in (caption.source, *caption.targets)
    )
    if not (targets := [*filter(None, targets)]):
        return None
    image, row = clear_missing_value(caption.image or ""), caption.line - 1
    return Sentence(source, targets[0], image, row, (*targets[1:],), caption.synthetic)


def _normalise_sentences(
    sentences: Sequence[Sentence], pair: Pair, normaliser: Normaliser
) -> list[Sentence]:
    sources = normaliser((sentence.source for sentence in sentences), pair.source)
    targets = iter(normaliser((x for s in sentences for x in s.targets), pair.target))
    normalised = []
    for sentence, source in zip(sentences, sources, strict=True):
        # A line of nothing but control characters ends up blank.
        kept = [target for _ in sentence.targets if (target := next(targets))]
        if source and kept:
            normalised.append(
                replace(sentence, source=source, target=kept[0], extra_references=(*kept[1:],))
            )
    return normalised


def _expand_references(sentences: Sequence[Sentence]) -> list[Sentence]:
    return [
        replace(sentence, target=target, extra_references=())
        if sentence.extra_references
        else sentence
        for sentence in sentences
        for target in sentence.targets
    ]


def _merge_references(sentences: Sequence[Sentence]) -> list[Sentence]:
    """Merge the rows with equal source and image into one sentence with several references."""
    merged: dict[tuple[object, str], Sentence] = {}
    for index, sentence in enumerate(sentences):
        existing = merged.setdefault(key := (sentence.source or index, sentence.image), sentence)
        _, *extra_references = dict.fromkeys((*existing.targets, *sentence.targets))
        if len(extra_references) >= _MAX_REFERENCES:
            raise InputError(
                f"{existing.source[:60]!r} has more than {_MAX_REFERENCES} references."
            )
        merged[key] = replace(existing, extra_references=(*extra_references,))
    return list(merged.values())
