"""Back-translates a monolingual corpus's training captions into synthetic sources."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from mmtlab.cluster.executor import Executor
from mmtlab.corpus.audit import list_split_warnings
from mmtlab.corpus.parallel import TRAIN, Corpus, Pair, Sentence, Split, compute_comparison_key
from mmtlab.corpus.reader import Layout, read_corpus
from mmtlab.decoding.feature_extractor import ImageInputs
from mmtlab.outputs.status import ProgressListener, Status
from mmtlab.phrase_based.settings import check_installed
from mmtlab.phrase_based.training import PhraseTrainingJob
from mmtlab.storage import (
    StoragePath,
    compute_digest,
    read_record,
    write_record,
)
from mmtlab.storage.code_keys import compute_code_key
from mmtlab.studies.config.settings import DataSettings, StudySettings
from mmtlab.studies.data.images import ImageScanner, attach_image_inputs, get_image_directories
from mmtlab.studies.data.phrase_texts import build_reversed_text, read_out_of_domain_text
from mmtlab.studies.data.reading import get_corpus_root
from mmtlab.studies.systems import resolve_system
from mmtlab.systems.checks import load_checked_system
from mmtlab.systems.protocols import create_images
from mmtlab.systems.resolution import HUB_SCHEME, is_bare_model_name
from mmtlab.systems.settings import SystemOptions
from mmtlab.systems.specs import StoredModelSpec, SystemSpec
from mmtlab.text.normalise import clean_line, detokenise_lines
from mmtlab.utils.errors import InputError
from mmtlab.vision.images import ImageFile

_CAPTIONS_PER_SHARD = 256  # the maximum that an interruption loses, per worker

Shard = Sequence[tuple[str, ImageFile | None]]
_logger = logging.getLogger(__name__)


def read_monolingual_corpus(settings: DataSettings) -> Corpus:
    """Read the corpus without normalisation, allowing rows that have no source."""
    root, pair = get_corpus_root(settings), Pair.parse(settings.pair)
    layout = Layout(settings.columns, settings.split_seed)
    return read_corpus(
        root,
        pair,
        settings.test_splits,
        layout,
        cased=True,
        raw=True,
        monolingual=True,
        digest_images=ImageScanner(settings).digest_images,
    )


@dataclass(frozen=True)
class SourceSynthesiser:
    """Translates captions into sources. `from_settings` validates every input beforehand."""

    corpus: Corpus
    row_indices: list[int]  # of the training split
    system: SystemSpec | PhraseTrainingJob
    images: dict[str, ImageFile]
    cache_directory: StoragePath

    @classmethod
    def from_settings(
        cls, settings: StudySettings, corpus: Corpus, every_row: bool
    ) -> SourceSynthesiser:
        rows = [
            index
            for index, s in enumerate(corpus.splits[TRAIN].sentences)
            if every_row or not s.source
        ]
        if not rows:
            raise InputError(
                f"Every training row of {corpus.root} has {corpus.pair.source} already. Add "
                "--replace to translate them anyway."
            )
        system, images = _select_system(settings, corpus, can_use_corpus=not every_row), {}
        if not isinstance(system, PhraseTrainingJob) and system.reads_images:
            if not get_image_directories(corpus, settings):
                raise InputError("This translator reads images too. Give --images.")
            images = attach_image_inputs(corpus, settings).images
            if settings.missing_images == "drop":
                rows = [
                    index for index in rows if corpus.splits[TRAIN].sentences[index].image in images
                ]
        return cls(corpus, rows, system, images, settings.cache / "synthetic")

    @property
    def translator_description(self) -> str:
        """A description that contains no path."""
        if isinstance(self.system, PhraseTrainingJob):
            return f"a phrase-based system trained on {len(self.system.text.train):,} sentences"
        return self.system.description

    def list_data_warnings(self) -> list[str]:
        splits, pair = self.corpus.splits.items(), self.corpus.pair
        return [
            line
            for name, split in splits
            for line in list_split_warnings(name, split.sentences, pair)
        ]

    def synthesise_sources(self, executor: Executor, listener: ProgressListener) -> Corpus:
        """Return the corpus with synthetic sources. Cached shards make this resumable."""
        for line in self.list_data_warnings():
            _logger.warning(line)
        translator, train = self._prepare_translator(executor, listener), self.corpus.splits[TRAIN]

        def get_translator_input(sentence: Sentence) -> tuple[str, ImageFile | None]:
            return sentence.target, self.images.get(sentence.image)

        captions = list(
            dict.fromkeys(get_translator_input(train.sentences[row]) for row in self.row_indices)
        )
        starts = range(0, len(captions), _CAPTIONS_PER_SHARD)
        directory = self.cache_directory / compute_digest(
            translator.key, compute_code_key("synthesis")
        )
        batches = (captions[start : start + _CAPTIONS_PER_SHARD] for start in starts)
        shards = {directory / _get_shard_file_name(shard): shard for shard in batches}
        if missing_files := [file for file in shards if not file.is_file()]:
            done, pending_shards = 0, [shards[file] for file in missing_files]
            listener.show_status(
                status := Status("translating captions", done, sum(map(len, pending_shards)))
            )
            create_worker = partial(_create_shard_translator, translator)
            for index, lines in executor.map_shards(
                create_worker, pending_shards, translator.is_neural
            ):
                write_record(missing_files[index], {"translations": lines})
                listener.show_status(replace(status, done=(done := done + len(lines))))
        lines_by_shard = (read_record(file)["translations"] for file in shards)
        translations = dict(zip(captions, chain.from_iterable(lines_by_shard), strict=True))
        sentences = list(train.sentences)
        for row in self.row_indices:
            source = translations[get_translator_input(sentences[row])]
            sentences[row] = replace(sentences[row], source=source, synthetic=bool(source))
        splits = self.corpus.splits | {TRAIN: Split(sentences, train.original_count)}
        return replace(self.corpus, splits=splits)

    def _prepare_translator(self, executor: Executor, listener: ProgressListener) -> SystemSpec:
        if not isinstance(job := self.system, PhraseTrainingJob):
            return job
        if not job.completion_file.is_file():
            listener.show_status(Status("training a phrase-based system to translate the captions"))
            list(executor.map_jobs(PhraseTrainingJob.write_outputs, [job], gpu=False))
        return StoredModelSpec.from_directories([job.model.directory])


def compute_copied_word_fraction(corpus: Corpus) -> float:
    """Return the fraction of the synthetic sources' words that also occur in their captions."""
    copied_count = word_count = 0
    for sentence in (s for s in corpus.splits[TRAIN].sentences if s.synthetic):
        words, caption = (
            [*map(compute_comparison_key, x.split())] for x in (sentence.source, sentence.target)
        )
        copied_count, word_count = (
            copied_count + sum(word in caption for word in words),
            word_count + len(words),
        )
    return copied_count / max(1, word_count)


def _select_system(
    settings: StudySettings, corpus: Corpus, can_use_corpus: bool
) -> SystemSpec | PhraseTrainingJob:
    name, pair = settings.synthesis.translator, corpus.pair.reverse
    if name is None:
        check_installed()
        text = None
        if settings.out_of_domain:
            text = read_out_of_domain_text(settings.out_of_domain, pair, corpus)
        elif can_use_corpus:
            text = build_reversed_text(corpus)
        if text is None:
            raise InputError(
                "Give --out-of-domain, parallel text to train a phrase-based system on, or a "
                "--translator: a bundle, or a Hugging Face translation model."
            )
        return PhraseTrainingJob(
            settings.cache / "phrases", text, settings.phrases, settings.first_seed
        )
    synthesis = settings.synthesis
    options = SystemOptions(pair, synthesis.beam, prefix=synthesis.prefix, codes=synthesis.codes)
    return resolve_system(HUB_SCHEME * is_bare_model_name(name) + name, options).spec


def _get_shard_file_name(shard: Shard) -> str:
    return f"{compute_digest([(caption, image and image.digest) for caption, image in shard])}.json"


def _create_shard_translator(translator: SystemSpec) -> Callable[[Shard], list[str]]:
    system = load_checked_system(translator)

    def translate_shard(shard: Shard) -> list[str]:
        images = create_images(ImageInputs([image.path if image else None for _, image in shard]))
        lines = system.translate([caption for caption, _ in shard], images)
        if isinstance(translator, StoredModelSpec) and not translator.cased:
            lines = detokenise_lines(lines, translator.pair.target)
        return list(map(clean_line, lines))

    return translate_shard
