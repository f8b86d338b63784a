"""Checks a corpus, extracts its image features, or synthesises its sources, without training."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from mmtlab.api.arguments import PathArgument, parse_optional_path
from mmtlab.corpus.parallel import Corpus
from mmtlab.corpus.writing import check_table_name, write_table
from mmtlab.outputs.status import ProgressListener, Status
from mmtlab.storage import S3Path, StoragePath, get_host_cache, parse_storage_path
from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_settings import list_feature_sources
from mmtlab.studies.data.images import (
    attach_image_inputs,
    check_feature_values,
    list_required_feature_kinds,
)
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.studies.data.lengths import estimate_long_rows
from mmtlab.studies.data.preparation import check_networks, extract_features
from mmtlab.studies.data.reading import read_inputs
from mmtlab.studies.data.synthesis import SourceSynthesiser, read_monolingual_corpus
from mmtlab.studies.execution import create_study_executor
from mmtlab.utils.errors import InputError

_logger = logging.getLogger(__name__)


def check_data(settings: StudySettings) -> StudyInputs:
    """Read and validate the raw corpus, and any images or features that `settings` name."""
    inputs = read_inputs(settings, need_images=False, raw=True)
    if settings.images and not settings.features:
        check_networks(settings)
    check_feature_values(inputs)
    return estimate_long_rows(inputs, settings)


def cache_features(settings: StudySettings, listener: ProgressListener) -> None:
    """Extract into `settings.cache` the image features that the variants read."""
    if settings.features or not list_required_feature_kinds(settings):
        raise InputError(
            "There is nothing to extract with --features, or for variants that read no image."
        )
    inputs = read_inputs(settings)

    def report_progress(done_count: int, total_count: int) -> None:
        listener.show_status(Status("extracting features", done_count, total_count))

    with create_study_executor(settings, get_host_cache() / "ray.log") as executor:
        executor.check_resources([settings.cache])
        for source in list_feature_sources(settings):
            if source.network:
                store, count = extract_features(settings, inputs, source, executor, report_progress)
                _logger.info(
                    f"{store.spec}: extracted {count:,} of {len(inputs.images):,} images. "
                    f"All are in {store.directory}"
                )


@dataclass(frozen=True)
class SynthesisJob:
    """Writes a corpus with synthetic sources to the new file `table`."""

    table: StoragePath
    settings: StudySettings
    synthesiser: SourceSynthesiser

    @classmethod
    def from_settings(
        cls,
        table: PathArgument,
        config: PathArgument | None,
        overrides: Mapping[str, Any],
        replace_sources: bool,
    ) -> Self:
        check_table_name(table := parse_storage_path(table))
        if table.exists():
            raise InputError(
                f"{table} exists, and may have been edited. Remove it, or name another."
            )
        overrides = {**overrides, "variants": "text"}
        if isinstance(table, S3Path):  # the default cache is then in the same bucket
            overrides["out"] = table
        settings = build_settings(overrides, parse_optional_path(config))
        if settings.out_of_domain and settings.synthesis.translator:
            raise InputError("Give either --out-of-domain or --translator.")
        corpus = read_monolingual_corpus(settings)
        return cls(
            table, settings, SourceSynthesiser.from_settings(settings, corpus, replace_sources)
        )

    def check_inputs(self) -> StudyInputs:
        return attach_image_inputs(self.synthesiser.corpus, self.settings, need_images=False)

    def write_table(self, listener: ProgressListener) -> Corpus:
        """Return the corpus that was written."""
        settings = replace(self.settings, workers=1)
        with create_study_executor(settings, get_host_cache() / "ray.log") as executor:
            executor.check_resources([settings.cache])
            corpus = self.synthesiser.synthesise_sources(executor, listener)
            write_table(self.table, corpus)
        return corpus
