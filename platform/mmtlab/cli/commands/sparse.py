"""`mmtlab synthesise` and `mmtlab sparse`."""

from argparse import Namespace
from dataclasses import replace

from mmtlab.cli.commands.study import get_config_path, parse_overrides
from mmtlab.cli.display import display_progress
from mmtlab.corpus.parallel import TRAIN
from mmtlab.corpus.writing import check_table_name, write_table
from mmtlab.storage import S3Path, get_host_cache, parse_storage_path
from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.data.images import attach_image_inputs
from mmtlab.studies.data.summary import describe_splits
from mmtlab.studies.data.synthesis import (
    SourceSynthesiser,
    compute_copied_word_fraction,
    read_monolingual_corpus,
)
from mmtlab.studies.execution import create_study_executor
from mmtlab.utils.errors import InputError


def synthesise(options: Namespace) -> None:
    check_table_name(table := parse_storage_path(options.table))
    if table.exists():
        raise InputError(f"{table} exists, and may have been edited. Remove it, or name another.")
    beside = {"out": table} if isinstance(table, S3Path) else {}  # where the cache then goes
    given = parse_overrides(options) | beside | {"variants": "text"}
    settings = build_settings(given, get_config_path(options))
    if settings.out_of_domain and settings.synthesis.translator:
        raise InputError("Give either --out-of-domain or --translator.")
    synthesis = SourceSynthesiser.from_settings(
        settings, read_monolingual_corpus(settings), options.replace
    )
    corpus, translator = synthesis.corpus, synthesis.translator_description
    language, rows = corpus.pair.source, synthesis.row_indices
    if options.dry_run:
        inputs = attach_image_inputs(corpus, settings, need_images=False)
        print(corpus.root, *describe_splits(inputs), *synthesis.list_data_warnings(), sep="\n")
        print(f"{len(rows):,} training rows would get their {language} from {translator}.")
        return
    machines = create_study_executor(replace(settings, workers=1), get_host_cache() / "ray.log")
    with machines as compute, display_progress() as watcher:
        compute.check_resources([settings.cache])
        write_table(table, corpus := synthesis.synthesise_sources(compute, watcher))
    made = sum(corpus.splits[TRAIN].sentences[row].synthetic for row in rows)
    print(f"Wrote {table}. {made:,} training rows got their {language} from {translator}.")
    print(f"It copied {compute_copied_word_fraction(corpus):.0%} of their words from the captions.")
    for name, split in corpus.splits.items():
        if omitted := split.original_count - len(split):
            print(f"{omitted:,} rows of {name} have no {corpus.pair.target}, and were not written.")
        if blank := split.sources.count(""):
            print(f"{blank:,} rows of {name} have no {language}, and a study will leave them out.")
    if len(corpus.splits) == 1:
        print("Before you train, add rows with real translations, in the splits val and test.")


def sparse(options: Namespace) -> int:
    from mmtlab.cli.summary import run_and_print
    from mmtlab.studies.papers.sparse import (  # MLflow is slow to import
        SparseStudy,
        load_sparse_settings,
    )

    study = SparseStudy(
        settings := load_sparse_settings(parse_overrides(options), get_config_path(options))
    )
    if options.dry_run:
        print("\n".join(study.describe_plan()))
        return 0
    return run_and_print(study.run, settings.output_directory, "models")
