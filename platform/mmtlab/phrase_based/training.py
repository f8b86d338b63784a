"""Trains and tunes one phrase-based model, into a content-addressed directory."""

import shutil
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from mmtlab.corpus.parallel import Pair, Sentence, Split
from mmtlab.evaluation.metrics import References
from mmtlab.phrase_based.model import MANIFEST, TABLES, PhraseManifest, PhraseModel
from mmtlab.phrase_based.settings import MAX_SENTENCE_WORDS, PhraseSettings
from mmtlab.storage import StoragePath, compute_digest, copy_file, write_record
from mmtlab.storage.code_keys import compute_code_key
from mmtlab.text.languages import check_word_segmentation
from mmtlab.utils.errors import InputError

_MAX_TRAINING_SENTENCES, _MAX_TUNING_SENTENCES, _N_BEST_SIZE = 2_000_000, 1000, 100


@dataclass(frozen=True)
class PhraseCorpus:
    """Lowercased, tokenised training and tuning text."""

    pair: Pair
    train: Split
    tuning: Split

    @classmethod
    def from_splits(cls, pair: Pair, train: Split, validation: Split) -> PhraseCorpus:
        if len(train) > _MAX_TRAINING_SENTENCES:
            raise InputError(
                f"A phrase-based system takes up to {_MAX_TRAINING_SENTENCES:,} sentences, and "
                f"this corpus has {len(train):,}. Give it a subset."
            )
        for lines in (train.sources, train.targets):
            check_word_segmentation(lines, "A phrase-based system")
        training, tuning = ([*filter(_is_short, split.sentences)] for split in (train, validation))
        if not (training and tuning):
            raise InputError(
                f"A phrase-based system needs sentences of at most {MAX_SENTENCE_WORDS} words, "
                "in both train and val. Give each sentence a row of its own."
            )
        tuning = tuning[:: -(-len(tuning) // _MAX_TUNING_SENTENCES)]
        return cls(pair, Split(training, len(train)), Split(tuning, len(validation)))

    @cached_property
    def digest(self) -> str:
        return compute_digest(self.pair, self.train.digest, self.tuning.digest)


@dataclass(frozen=True)
class PhraseTrainingJob:
    parent_directory: StoragePath
    text: PhraseCorpus
    settings: PhraseSettings
    seed: int  # of the word aligner and of tuning

    @cached_property
    def model(self) -> PhraseModel:
        code = compute_code_key("phrase_based"), version("sil-thot")
        return PhraseModel(
            self.parent_directory / compute_digest(self.text.digest, self.settings, self.seed, code)
        )

    @property
    def completion_file(self) -> StoragePath:
        return self.model.directory / MANIFEST

    def write_outputs(self) -> None:
        from mmtlab.phrase_based.decoder import LANGUAGE_MODEL, TABLE, Decoder, split_escaped_words
        from mmtlab.phrase_based.language_model import write_language_model
        from mmtlab.phrase_based.phrase_table import write_phrase_table
        from mmtlab.phrase_based.tuning import tune_weights

        text, settings = self.text, self.settings
        sources, targets = (
            [*map(split_escaped_words, lines)] for lines in (text.train.sources, text.train.targets)
        )
        with TemporaryDirectory() as temporary_directory:
            (tables_directory := Path(temporary_directory, "tables")).mkdir()
            write_phrase_table(
                tables_directory / TABLE, sources, targets, settings.longest, self.seed
            )
            write_language_model(tables_directory / LANGUAGE_MODEL, targets, settings.order)
            search_n_best = partial(
                Decoder(tables_directory, settings).search_n_best,
                text.tuning.sources,
                count=_N_BEST_SIZE,
            )
            references = References(text.tuning.references, text.pair.target)
            weights, scores = tune_weights(search_n_best, references, settings.rounds, self.seed)
            copy_file(
                Path(shutil.make_archive(str(tables_directory), "zip", tables_directory)),
                self.model.directory / TABLES,
            )
        manifest = PhraseManifest(text.pair, settings, (*weights,), (*scores,), script_aware=True)
        write_record(self.completion_file, vars(manifest))


def _is_short(sentence: Sentence) -> bool:
    return max(sentence.source.count(" "), sentence.target.count(" ")) < MAX_SENTENCE_WORDS
