"""`mmtlab synthesise`."""

from argparse import Namespace

from mmtlab.api.data import SynthesisJob
from mmtlab.cli.display import display_progress
from mmtlab.cli.overrides import parse_overrides
from mmtlab.corpus.parallel import TRAIN, Corpus
from mmtlab.studies.data.summary import describe_splits
from mmtlab.studies.data.synthesis import compute_copied_word_fraction


def run_command(options: Namespace) -> None:
    overrides = parse_overrides(options)
    job = SynthesisJob.from_settings(options.table, options.config, overrides, options.replace)
    if options.dry_run:
        _print_plan(job)
        return
    with display_progress() as listener:
        corpus = job.write_table(listener)
    _print_summary(job, corpus)


def _print_plan(job: SynthesisJob) -> None:
    synthesiser, splits = job.synthesiser, describe_splits(job.check_inputs())
    print(synthesiser.corpus.root, *splits, *synthesiser.list_data_warnings(), sep="\n")
    print(
        f"{len(synthesiser.row_indices):,} training rows would get their "
        f"{synthesiser.corpus.pair.source} from {synthesiser.translator_description}."
    )


def _print_summary(job: SynthesisJob, corpus: Corpus) -> None:
    source, target, sentences = (
        corpus.pair.source,
        corpus.pair.target,
        corpus.splits[TRAIN].sentences,
    )
    synthetic_count = sum(sentences[row].synthetic for row in job.synthesiser.row_indices)
    print(
        f"Wrote {job.table}. {synthetic_count:,} training rows got their {source} from "
        f"{job.synthesiser.translator_description}."
    )
    print(f"It copied {compute_copied_word_fraction(corpus):.0%} of their words from the captions.")
    for name, split in corpus.splits.items():
        if omitted_count := split.original_count - len(split):
            print(f"{omitted_count:,} rows of {name} have no {target}, and were not written.")
        if blank_count := split.sources.count(""):
            print(
                f"{blank_count:,} rows of {name} have no {source}, and a study will leave them out."
            )
    if len(corpus.splits) == 1:
        print("Before you train, add rows with real translations, in the splits val and test.")
