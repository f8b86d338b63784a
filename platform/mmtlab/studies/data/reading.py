"""Reads and validates a study's corpus and images, before any training."""

from collections.abc import Sequence
from dataclasses import replace

from mmtlab.corpus.demo import ensure_demo_corpus
from mmtlab.corpus.parallel import TRAIN, Corpus, Pair, Split
from mmtlab.corpus.parallel_text import read_parallel_text
from mmtlab.corpus.reader import DigestImages, Layout, read_corpus
from mmtlab.corpus.splitting import sample_sentences
from mmtlab.storage import StoragePath, get_host_cache
from mmtlab.studies.config.settings import PRETRAIN_ON_IMAGELESS_ROWS, DataSettings, StudySettings
from mmtlab.studies.data.images import ImageScanner, attach_image_inputs
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.studies.data.phrase_texts import build_phrase_texts
from mmtlab.text.masking import mask_sentences
from mmtlab.utils.errors import InputError


def read_inputs(
    settings: StudySettings, need_images: bool = True, raw: bool = False
) -> StudyInputs:
    """Read the inputs. `raw` skips normalising a custom corpus, and is only for validation."""
    is_raw = raw and not (settings.mask or settings.pretrain)
    scanner = ImageScanner(settings)
    corpus = _read_study_corpus(settings, settings.test_splits, is_raw, scanner.digest_images)
    inputs = attach_image_inputs(corpus, settings, need_images, scanner)
    if settings.pretrain:
        inputs = _attach_pretraining_text(inputs, corpus, settings)
    corpus = inputs.corpus
    if settings.train_size:
        corpus = _subsample_training_split(corpus, settings.train_size)
        names = {sentence.image for split in corpus.splits.values() for sentence in split.sentences}
        images = {name: file for name, file in inputs.images.items() if name in names}
        inputs = replace(inputs, images=images)  # so that no other image's features are extracted
    corpus = _mask_corpus(corpus, settings.mask) if settings.mask else corpus
    return replace(
        inputs, corpus=corpus, phrase_texts=build_phrase_texts(settings, corpus, inputs.corpus)
    )


def get_corpus_root(settings: DataSettings) -> StoragePath:
    if settings.data is None and (settings.images or settings.features):
        raise InputError("--images and --features need --data, the corpus that they belong to.")
    return settings.data or ensure_demo_corpus(get_host_cache(), Pair.parse(settings.pair))


def _subsample_training_split(corpus: Corpus, size: int) -> Corpus:
    train = corpus.splits[TRAIN]
    sentences = sample_sentences(train.sentences, size)
    subsample = Split(sentences, train.original_count - len(train) + len(sentences))
    return replace(corpus, splits=corpus.splits | {TRAIN: subsample})


def _read_study_corpus(
    settings: DataSettings,
    test_splits: Sequence[str] | None,
    raw: bool,
    digest_images: DigestImages,
) -> Corpus:
    root, pair, cased = (
        get_corpus_root(settings),
        Pair.parse(settings.pair),
        settings.case == "keep",
    )
    layout = Layout(settings.columns, settings.split_seed, settings.train_overlap)
    return read_corpus(root, pair, test_splits, layout, cased, raw, digest_images=digest_images)


def _mask_corpus(corpus: Corpus, kind: str) -> Corpus:
    def mask_split(split: Split) -> Split:
        return split.replace_sources(mask_sentences(split.sources, kind))

    splits = {name: mask_split(split) for name, split in corpus.splits.items()}
    pretraining = corpus.pretraining and mask_split(corpus.pretraining)
    return replace(corpus, splits=splits, pretraining=pretraining, unmasked=corpus)


def _attach_pretraining_text(
    inputs: StudyInputs, corpus: Corpus, settings: DataSettings
) -> StudyInputs:
    if isinstance(settings.pretrain, tuple):
        text = read_parallel_text(settings.pretrain, corpus.pair, corpus.cased)
    else:
        text = _select_imageless_rows(inputs, corpus.splits[TRAIN])
    # Exclude the pairs of every test split, including those that `test_splits` omits.
    splits = corpus.splits
    if settings.test_splits is not None:
        splits = _read_study_corpus(settings, None, False, lambda _: corpus.image_digests).splits
    rows = (s for name in splits.keys() - {TRAIN} for s in splits[name].sentences)
    held_out = {pair for sentence in rows for pair in sentence.pairs}
    corpus = replace(inputs.corpus, pretraining=text)
    return replace(inputs, corpus=corpus.filter_pretraining(lambda s: held_out.isdisjoint(s.pairs)))


def _select_imageless_rows(inputs: StudyInputs, train: Split) -> Split:
    sentences = [s for s in train.sentences if not inputs.has_image(TRAIN, s)]
    if not (sentences and inputs.images):
        raise InputError(
            f"--pretrain {PRETRAIN_ON_IMAGELESS_ROWS} needs --images, and training sentences that "
            "are not among them. Give it two files of parallel text instead."
        )
    return Split(sentences, len(sentences))
