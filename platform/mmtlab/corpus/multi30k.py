"""Reads task 1 of a Multi30k checkout."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mmtlab.corpus.fetch import read_multi30k_checksums
from mmtlab.corpus.image_names import strip_caption_number
from mmtlab.corpus.parallel import TRAIN, VALIDATION, Corpus, Pair, Sentence, Split
from mmtlab.storage import StoragePath
from mmtlab.text.lines import read_aligned_lines
from mmtlab.text.normalise import Normaliser, clean_line, normalise_lines
from mmtlab.utils.errors import InputError, create_unknown_name_error

GENERATED_MARKER_FILE = "GENERATED"
OFFICIAL_SPLITS = (
    TRAIN,
    VALIDATION,
    "test_2016_flickr",
    "test_2017_flickr",
    "test_2017_mscoco",
    "test_2018_flickr",
)


def read_multi30k(
    root: StoragePath,
    pair: Pair,
    test_splits: Sequence[str] | None = None,
    cased: bool = False,
    monolingual: bool = False,
    normaliser: Normaliser | None = None,
) -> Corpus:
    """Read train, validation and `test_splits`; by default, all that have both languages.

    If `monolingual`, a split needs no sources.
    """
    if not (task_directory := find_task_directory(root)):
        raise InputError(f"{root} has no data/task1/image_splits directory, as Multi30k does.")
    available_splits = _list_test_splits(task_directory)
    for name in test_splits or ():
        if name not in available_splits:
            raise create_unknown_name_error("test split", name, available_splits)

    splits, skipped = {}, {}
    required_languages = (pair.target,) if monolingual else (pair.source, pair.target)
    for name in (TRAIN, VALIDATION, *(available_splits if test_splits is None else test_splits)):
        missing_languages = [
            code
            for code in required_languages
            if not _find_text_file(task_directory, name, code, cased)
        ]
        if not missing_languages:
            splits[name] = _read_split(task_directory, name, pair, cased, normaliser)
        elif name in available_splits and test_splits is None:
            skipped[name] = f"it has no {missing_languages[0]} text"
        else:
            expected_files = " or ".join(
                _list_text_file_names(name, missing_languages[0], cased)[:-1]
            )
            raise InputError(f"{task_directory} has no {expected_files}. Check --pair and --data.")
    corpus = Corpus(
        root, pair, splits, skipped, (task_directory / GENERATED_MARKER_FILE).exists(), cased=cased
    )
    corpus = replace(corpus, is_official_multi30k=_is_official_training_split(splits[TRAIN]))
    complete = {
        name: [s for s in split.sentences if s.target and (s.source or monolingual)]
        for name, split in splits.items()
    }
    return corpus.select_sentences(complete, "it has no sentence with text in both languages")


def read_held_out_sentences(corpus: Corpus) -> list[Sentence]:
    """Return the held-out sentences that training must not repeat, of unselected test splits too.

    Multi30k's official splits stay as published, so they are exempt.
    """
    task_directory, pair, sentences = (
        find_task_directory(corpus.root),
        corpus.pair,
        list[Sentence](),
    )
    assert task_directory
    for name in (VALIDATION, *_list_test_splits(task_directory)):
        if corpus.is_official_multi30k and name in OFFICIAL_SPLITS:
            continue
        if name in corpus.splits:
            sentences += corpus.splits[name].sentences
        elif all(
            _find_text_file(task_directory, name, x, corpus.cased)
            for x in (pair.source, pair.target)
        ):
            sentences += _read_split(task_directory, name, pair, corpus.cased).sentences
    return sentences


def _list_test_splits(task_directory: StoragePath) -> list[str]:
    lists = (task_directory / "image_splits").glob("[!.]*.txt")
    return sorted({path.stem for path in lists} - {TRAIN, VALIDATION})


def _is_official_training_split(train: Split) -> bool:
    image_list = "".join(f"{sentence.image}\n" for sentence in train.sentences)
    expected = read_multi30k_checksums()["data/task1/image_splits/train.txt"]
    return hashlib.sha256(image_list.encode()).hexdigest() == expected


def find_task_directory(root: StoragePath) -> StoragePath | None:
    directories = (root / "data" / "task1", root / "task1", root)
    return next(
        (directory for directory in directories if (directory / "image_splits").is_dir()), None
    )


def _list_text_file_names(split: str, language: str, cased: bool) -> list[str]:
    raw = [f"raw/{split}.{language}.gz", f"raw/{split}.{language}"]
    # Published scores are computed on tok/, which sacremoses reproduces closely but not exactly.
    return raw if cased else [f"tok/{split}.lc.norm.tok.{language}", *raw]


def _find_text_file(
    task_directory: StoragePath, split: str, language: str, cased: bool
) -> StoragePath | None:
    files = (task_directory / name for name in _list_text_file_names(split, language, cased))
    return next((file for file in files if file.is_file()), None)


def _read_split(
    task_directory: StoragePath,
    name: str,
    pair: Pair,
    cased: bool,
    normaliser: Normaliser | None = None,
) -> Split:
    normaliser = normaliser or partial(normalise_lines, cased=cased)
    paths = {
        code: path
        for code in (pair.source, pair.target)
        if (path := _find_text_file(task_directory, name, code, cased))
    }
    image_list = task_directory / "image_splits" / f"{name}.txt"
    *files, entries = read_aligned_lines([*paths.values(), image_list])
    texts = {
        code: normaliser(lines, code) if path.parent.name == "raw" else [*map(clean_line, lines)]
        for (code, path), lines in zip(paths.items(), files, strict=True)
    }
    sources, targets = texts.get(pair.source, [""] * len(entries)), texts[pair.target]
    sentences: list[Sentence] = []
    for line, (source, target, entry) in enumerate(zip(sources, targets, entries, strict=True), 1):
        if entry:
            sentences.append(
                Sentence(source, target, strip_caption_number(entry), row=len(sentences))
            )
        elif source or target:
            raise InputError(f"{image_list}, line {line}: blank. Name that sentence's image.")
    return Split(sentences, original_count=len(sentences))
