"""The options of `evaluate`, and the data options that it shares with `probe`."""

from argparse import ArgumentParser
from pathlib import Path

from mmtlab.cli.options import (
    CONCRETENESS_HELP,
    MASKS_HELP,
    METEOR_HELP,
    SYSTEM_HELP,
    add_image_options,
    add_names_option,
    add_set_option,
    add_system_options,
)


def add_test_set_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data", metavar="PATH", help="a corpus, as for sweep; default: the demo corpus"
    )
    add_set_option(
        parser, "columns.NAME, as the study had it; split_seed for a bundle from before 0.8.0"
    )
    parser.add_argument("--input", metavar="FILE", help="sentences, in place of --data")
    parser.add_argument(
        "--ref", nargs="+", action="extend", metavar="FILE", help="their references"
    )
    add_image_options(parser, "drop", "leave their sentences out")
    parser.add_argument("--contrastive", metavar="DIR", help="a set in CoMMuTE's layout")
    parser.add_argument("--lexical", metavar="FILE", help="ambiguous words, in the MLT layout")
    parser.add_argument("--concreteness", metavar="FILE", help=CONCRETENESS_HELP)
    parser.add_argument("--meteor-resources", type=Path, metavar="DIR", help=METEOR_HELP)
    parser.add_argument("--seed", type=int, default=0, help="of adversaries and shuffles")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def add_evaluation_options(parser: ArgumentParser) -> None:
    parser.add_argument("systems", nargs="*", metavar="SYSTEM", help=SYSTEM_HELP)
    add_system_options(parser)
    add_test_set_options(parser)
    parser.add_argument(
        "--split",
        dest="splits",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="one or more splits of --data; default: val",
    )
    parser.add_argument(
        "--out", metavar="DIR", help="the output directory; default: one under runs/"
    )
    parser.add_argument(
        "--baseline", metavar="NAME", help="default: a text-only counterpart, text, or the first"
    )
    add_names_option(
        parser, "--probes", f"also edit the sources: noun, num, np, prep, progressive, {MASKS_HELP}"
    )
    add_names_option(parser, "--metric", "bleu, chrf, ter or meteor; default: all")
    parser.add_argument(
        "--case",
        choices=["lower", "keep"],
        type=str.lower,
        help="the scoring protocol; default: keep, unless a system's output is lowercased",
    )
    parser.add_argument(
        "--shuffles",
        type=int,
        default=5,
        metavar="N",
        help="derangements of the images, or 0 for no wrong images; default: %(default)s",
    )
    parser.add_argument(
        "--max-workers", type=int, metavar="N", help="Ray workers; on one host, 1 needs no Ray"
    )
    group = parser.add_argument_group("systems that cannot be called from Python")
    group.add_argument("--export", metavar="DIR", help="write every request, and run no system")
    group.add_argument("--text-only", action="store_true", help="export no images")
    group.add_argument(
        "--import",
        dest="imports",
        nargs="+",
        action="extend",
        metavar="NAME=PATH",
        help="an answered export, or a file of translations; NAME:TEST_SET=FILE selects the set",
    )
