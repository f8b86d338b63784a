"""Chapter 4 of Dutta Chowdhury (2019): does the image help when the training text is synthetic?

The study writes a corpus with synthetic sources, and sweeps it. The ceiling and each other
training size are sweeps of their own, in folders within its own.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from mmtlab.cluster.executor import Executor
from mmtlab.corpus.columns import Columns
from mmtlab.corpus.demo import FRAGMENTS_TABLE
from mmtlab.corpus.parallel import TRAIN, VALIDATION, Corpus
from mmtlab.corpus.writing import write_table
from mmtlab.models.fusion.registry import BASELINE
from mmtlab.outputs.directory import lock_output_directory
from mmtlab.outputs.results import StudyResults
from mmtlab.outputs.status import STATUS, ProgressListener, Status
from mmtlab.storage import StoragePath, write_record
from mmtlab.studies.config.loader import build_settings, merge_user_settings
from mmtlab.studies.config.settings import StudySettings, add_output_suffix
from mmtlab.studies.data.images import attach_image_inputs, get_image_directories
from mmtlab.studies.data.phrase_texts import read_out_of_domain_text
from mmtlab.studies.data.preparation import check_networks
from mmtlab.studies.data.reading import get_corpus_root, read_inputs
from mmtlab.studies.data.synthesis import (
    SourceSynthesiser,
    compute_copied_word_fraction,
    read_monolingual_corpus,
)
from mmtlab.studies.execution import open_executor
from mmtlab.studies.papers.sparse_results import (
    CEILING,
    complete_sparse_results,
    get_size_directory_name,
)
from mmtlab.studies.plan import describe_plan
from mmtlab.studies.runner import run_stages
from mmtlab.studies.study_types import StudyType
from mmtlab.utils.errors import InputError

SPARSE = StudyType("sparse", has_synthesis=True)
_DEFAULTS = {
    "variants": (BASELINE, "img_d", "img_e"),
    "trials": 0,
    "phrase_based": True,
    "training.stop_on": "loss",
    "training.patience": 10,
}
_SYNTHETIC_TABLE, _CEILING_TABLE = "synthetic.tsv", "corpus.tsv"
_MAX_EPOCHS = 50  # so that patience is what ends a run


def load_sparse_settings(options: Mapping[str, Any], config: StoragePath | None) -> StudySettings:
    said = merge_user_settings(options, config)
    is_cpu = said.get("data") and str(said.get("preset", "cpu")).lower() == "cpu"
    recipe = _DEFAULTS | {"training.epochs": _MAX_EPOCHS} if is_cpu else _DEFAULTS
    settings = add_output_suffix(build_settings(options, config, recipe), "sparse")
    if settings.features or settings.case == "keep" or BASELINE not in settings.variants:
        raise InputError(
            f"This study needs --images and not --features, --case lower, and {BASELINE} among its "
            "--variants."
        )
    out = settings.output_directory
    if settings.data in (out / _SYNTHETIC_TABLE, out / CEILING / _CEILING_TABLE):
        raise InputError(f"This study would replace {settings.data}. Choose another --out.")
    if settings.data or settings.out_of_domain:
        return settings
    return replace(settings, out_of_domain=get_corpus_root(settings) / FRAGMENTS_TABLE)


class SparseStudy:
    def __init__(self, settings: StudySettings) -> None:
        """Checks all the input, so that nothing is refused after hours of work."""
        self._settings, self._corpus = settings, read_monolingual_corpus(settings)
        self._inputs = attach_image_inputs(_drop_synthetic_evaluation_rows(self._corpus), settings)
        check_networks(settings)
        self._synthesis = SourceSynthesiser.from_settings(settings, self._corpus, every_row=True)
        if settings.out_of_domain and settings.synthesis.translator:
            read_out_of_domain_text(settings.out_of_domain, self._corpus.pair, self._corpus)
        train = self._inputs.corpus.splits[TRAIN]
        size = min(len(train), settings.train_size or len(train))
        if max(settings.sizes, default=0) > size:
            raise InputError(f"--sizes can be at most {size:,}, the number of training sentences.")
        self._sizes = sorted({*settings.sizes} - {size})
        self._has_ceiling = 2 * sum(s.is_genuine for s in train.sentences) > len(train)

    def describe_plan(self) -> list[str]:
        seeds, source = self._settings.seeds, self._corpus.pair.source
        lines = [
            *self._synthesis.list_data_warnings(),
            *describe_plan(self._settings, SPARSE, self._inputs),
        ]
        lines.append(
            f"First     training's {source} is made by {self._synthesis.translator_description}"
        )
        if self._settings.phrase_based:
            lines.append(f"Besides   {seeds} runs of each phrase-based system")
        if self._has_ceiling:
            lines.append(f"Besides   {seeds} runs of {BASELINE} on the corpus's own {source}")
        return lines + [f"Besides   the same study on {size:,} sentences" for size in self._sizes]

    def run(self, watcher: ProgressListener) -> StudyResults:
        settings, out = self._settings, self._settings.output_directory
        with (
            open_executor(settings) as compute,
            lock_output_directory(out, SPARSE.command, _SYNTHETIC_TABLE) as folder_id,
        ):
            write_record(out / STATUS, Status("translating captions").to_record())
            write_table(
                out / _SYNTHETIC_TABLE, made := self._synthesis.synthesise_sources(compute, watcher)
            )
            settings = self._create_table_settings(out / _SYNTHETIC_TABLE)
            parts = {}
            for name, (part, design) in self._plan_substudies(settings).items():
                watcher.show_message(f"starting {name}")
                write_record(out / STATUS, Status(f"sweeping {part.output_directory}").to_record())
                with lock_output_directory(
                    part.output_directory, design.command, _CEILING_TABLE
                ) as part_id:
                    if name == CEILING:
                        write_table(
                            part.output_directory / _CEILING_TABLE,
                            _drop_synthetic_rows(self._corpus),
                        )
                    parts[name] = self._run_sweep(part, design, part_id, compute, watcher).to_dict()
            if parts:
                watcher.show_message("starting the study on all of the synthetic text")
            origin = {
                "translator": self._synthesis.translator_description,
                "copied": compute_copied_word_fraction(made),
            }
            design = replace(
                SPARSE, complete_results=partial(complete_sparse_results, settings, parts, origin)
            )
            return self._run_sweep(settings, design, folder_id, compute, watcher)

    def _create_table_settings(self, table: StoragePath) -> StudySettings:
        settings, images = self._settings, get_image_directories(self._corpus, self._settings)
        if (
            self._corpus.generated or self._corpus.is_official_multi30k
        ):  # which a table does not record
            settings = replace(settings, train_overlap="keep")
        return replace(settings, data=table, images=images, columns=Columns(), test_splits=None)

    def _plan_substudies(self, whole: StudySettings) -> dict[str, tuple[StudySettings, StudyType]]:
        out, lean = whole.output_directory, replace(whole, out_of_domain=None, sizes=())
        parts = {
            get_size_directory_name(size): (
                replace(lean, out=out / get_size_directory_name(size), train_size=size),
                SPARSE,
            )
            for size in self._sizes
        }
        if self._has_ceiling:
            own = replace(lean, data=out / CEILING / _CEILING_TABLE, out=out / CEILING)
            own = replace(own, variants=(BASELINE,), phrase_based=False)
            parts[CEILING] = own, replace(SPARSE, has_verdicts=False)
        return parts

    def _run_sweep(
        self,
        settings: StudySettings,
        design: StudyType,
        folder_id: str,
        compute: Executor,
        watcher: ProgressListener,
    ) -> StudyResults:
        watcher.show_status(Status("checking the data"))
        inputs = read_inputs(settings)
        inputs = replace(inputs, corpus=replace(inputs.corpus, generated=self._corpus.generated))
        return run_stages(settings, design, inputs, folder_id, compute, watcher)


def _drop_synthetic_evaluation_rows(corpus: Corpus) -> Corpus:
    kept = {
        name: [sentence for sentence in split.sentences if name == TRAIN or sentence.is_genuine]
        for name, split in corpus.splits.items()
    }
    if not kept.get(VALIDATION):
        raise InputError(
            f"{corpus.root} has no {VALIDATION} rows with {corpus.pair.source}, and synthetic text "
            "is never scored on. Have some captions translated, for the splits val and test."
        )
    return corpus.select_sentences(kept, f"it has no {corpus.pair.source} text")


def _drop_synthetic_rows(corpus: Corpus) -> Corpus:
    kept = {n: [s for s in x.sentences if not s.synthetic] for n, x in corpus.splits.items()}
    return corpus.select_sentences(kept, "it is all synthetic")
