"""The command line's grammar. Defaults and validation belong to the settings."""

from argparse import SUPPRESS, ArgumentParser
from pathlib import Path
from typing import Any

from mmtlab import __version__
from mmtlab.cli.evaluation_options import add_evaluation_options, add_test_set_options
from mmtlab.cli.options import (
    GUIDANCE_HELP,
    MASKS_HELP,
    add_address_options,
    add_corpus_options,
    add_data_options,
    add_dry_run_option,
    add_image_options,
    add_metric_options,
    add_names_option,
    add_out_of_domain_option,
    add_output_directory_argument,
    add_override_options,
    add_reference_options,
    add_setting_option,
    add_synthesis_options,
    add_system_argument,
    add_training_options,
)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="mmtlab", description="Experiments in multimodal machine translation."
    )
    parser.add_argument("--version", action="version", version=f"mmtlab {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    sweep = _add_command(commands, "sweep", "search, train, ensemble and compare variants")
    add_data_options(sweep)
    add_training_options(sweep)
    sweep.add_argument(
        "--phrase-based",
        dest="setting:phrase_based",
        action="store_true",
        default=SUPPRESS,
        help="also train a phrase-based system on the same text",
    )
    add_out_of_domain_option(sweep)
    guidance_help = f"also, for the text variant, {GUIDANCE_HELP}"
    add_setting_option(sweep, "--guidance", "MODEL", guidance_help, name="guidance.model")
    weight_help = "the weight of its logit; default: the best on validation"
    add_setting_option(sweep, "--guidance-weight", "W", weight_help, name="guidance.weight")

    sheffield = _add_command(commands, "sheffield", "the study of Madhyastha et al. (2017)")
    add_data_options(sheffield)
    add_training_options(sheffield)

    sparse = _add_command(commands, "sparse", "Chapter 4 of Dutta Chowdhury (2019)")
    add_data_options(sparse)
    add_training_options(sparse)
    add_synthesis_options(sparse)
    add_setting_option(
        sparse, "--sizes", "N", "numbers of training sentences to plot scores for", nargs="+"
    )

    adversarial = _add_command(commands, "adversarial", "Chapter 5 of Dutta Chowdhury (2019)")
    add_data_options(adversarial)
    add_training_options(adversarial)

    selftest = _add_command(commands, "selftest", "check that variants use their image")
    add_setting_option(
        selftest, "--variants", "NAME", "default: a plugin's, or else all", nargs="+"
    )
    add_names_option(
        selftest,
        "--architectures",
        "gru, lstm, transformer or pretrained; default: each of the first three that a variant "
        "fits, or else pretrained",
    )
    add_setting_option(selftest, "--out", "DIR", "where to keep its runs; default: in the cache")
    add_override_options(selftest)

    train = _add_command(commands, "train", "train one variant, into OUT/model")
    add_setting_option(train, "--variant", "NAME", "the variant to train", name="variants")
    train.add_argument("--from-run", metavar="ID", help="repeat this MLflow run")
    add_data_options(train, variants=False)
    add_training_options(train)

    retrain = _add_command(
        commands, "retrain", "retrain if anything changed, and promote if the gate passes"
    )
    retrain.add_argument("--name", default="mmtlab", help="in the registry; default: %(default)s")
    retrain.add_argument("--sweep", metavar="OUT", help="the sweep whose best settings to use")
    retrain.add_argument("--gate", metavar="SPLIT", help="the test split to freeze and evaluate on")
    retrain.add_argument("--margin", metavar="BLEU", help="how far below the champion still passes")
    retrain.add_argument(
        "--rollback",
        nargs="?",
        const=0,
        type=int,
        metavar="VERSION",
        help="only move the alias back; default: to the champion before this one",
    )
    add_data_options(retrain)
    add_training_options(retrain)

    extract = _add_command(commands, "extract", "extract image features into the cache")
    add_data_options(extract)

    synthesise = _add_command(
        commands, "synthesise", "generate sources for target-language captions"
    )
    add_corpus_options(synthesise)
    add_synthesis_options(synthesise)
    add_dry_run_option(synthesise)
    synthesise.add_argument(
        "--out", dest="table", required=True, metavar="FILE", help="a new .tsv, .csv or .jsonl"
    )
    synthesise.add_argument(
        "--replace", action="store_true", help="also for training rows that have a source"
    )

    data = commands.add_parser("data", help="fetch or check a corpus")
    data_commands = data.add_subparsers(required=True, metavar="COMMAND")
    check = _add_command(data_commands, "check", "validate and summarise a corpus", "data")
    add_data_options(check)
    check.add_argument("--json", action="store_true", help="print the summary as JSON")
    fetch = _add_command(data_commands, "fetch", "download a public resource", "data")
    fetch.add_argument("name", choices=["multi30k", "meteor", "english"], type=str.lower)
    fetch.add_argument(
        "--out", type=Path, metavar="DIR", help="default: data/multi30k, or the cache"
    )
    fetch.add_argument("--mirror", metavar="URL", help="another server with the same files")

    translate = _add_command(commands, "translate", "translate raw text")
    add_system_argument(translate)
    translate.add_argument("--input", required=True, metavar="FILE", help="a sentence per line")
    add_image_options(translate, "blank", "for a model that was trained so, translate without them")
    output = translate.add_mutually_exclusive_group()
    output.add_argument("--n-best", type=int, metavar="N", help="list N scored translations each")
    output.add_argument("--score", metavar="FILE", help="score these translations instead")

    serve = _add_command(commands, "serve", "translate over HTTP")
    add_system_argument(serve)
    add_address_options(serve, 8000)
    serve.add_argument(
        "--refresh",
        type=float,
        default=60,
        metavar="SECONDS",
        help="how often to check if an alias has moved, or 0; default: %(default)s",
    )

    score = _add_command(commands, "score", "score translations against references")
    score.add_argument("--hyp", required=True, metavar="FILE", help="the translations")
    add_reference_options(score, required=True)
    add_metric_options(score, "all")
    score.add_argument("--json", action="store_true", help="print the scores as JSON")

    compare = _add_command(commands, "compare", "test systems against a baseline")
    compare.add_argument(
        "systems",
        nargs="*",
        metavar="SYSTEM",
        help="an output directory, a FILE, or NAME=FILE; give a NAME once for each seed, or use *",
    )
    add_reference_options(compare, required=False)
    compare.add_argument(
        "--image-list", metavar="FILE", help="an image name per line; the image is the test's unit"
    )
    compare.add_argument("--baseline", metavar="NAME", help="default: text, or else the first")
    compare.add_argument(
        "--split", metavar="NAME", help="of directories; default: their first test split"
    )
    add_metric_options(compare, "bleu and chrf")
    compare.add_argument(
        "--scores",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="per-sentence scores from elsewhere, such as COMET's, as FILE or NAME=FILE",
    )
    compare.add_argument("--score-name", metavar="NAME", help="their metric; default: score")
    compare.add_argument("--lower-is-better", action="store_true", help="if they count errors")
    compare.add_argument(
        "--format",
        choices=["markdown", "latex", "paper", "csv", "json"],
        default="markdown",
        type=str.lower,
        help="paper: LaTeX with marks and a caption, for all test splits; default: %(default)s",
    )

    add_evaluation_options(_add_command(commands, "evaluate", "score any systems on test sets"))

    probe = _add_command(commands, "probe", "test how a model uses images and words")
    add_system_argument(probe)
    add_names_option(
        probe,
        "--probes",
        f"awareness, noun, num, np, prep, progressive, {MASKS_HELP}; default: all that apply",
    )
    add_test_set_options(probe)
    probe.add_argument("--split", metavar="NAME", help="of --data; default: val")
    probe.add_argument(
        "--export", metavar="DIR", help="write each probe's sources and translations"
    )

    status = _add_command(commands, "status", "show a sweep's progress and failures")
    add_output_directory_argument(status)
    ui = _add_command(commands, "ui", "open a sweep in MLflow's UI")
    add_output_directory_argument(ui)
    ui.add_argument("--port", type=int, default=5000, help="default: %(default)s")
    ui.add_argument("--no-browser", action="store_true", help="only print the address")
    metrics = _add_command(commands, "metrics", "serve metrics to Prometheus")
    metrics.add_argument(
        "directories",
        nargs="*",
        metavar="DIR",
        help="output directories, or their parents; default: runs",
    )
    add_address_options(metrics, 9464)
    clean = _add_command(commands, "clean", "remove what no result needs")
    add_output_directory_argument(clean)
    clean.add_argument("--dry-run", action="store_true", help="only show the disk use")
    clean.add_argument(
        "--history",
        action="store_true",
        help="also remove the results, bundles and final runs that later commands superseded",
    )
    return parser


def _add_command(commands: Any, name: str, summary: str, package: str = "") -> ArgumentParser:
    """Add the command whose handler is the module `name` in `package`, below `commands/`."""
    description = f"{summary[0].upper()}{summary[1:]}."
    parser: ArgumentParser = commands.add_parser(
        name, help=summary, description=description, allow_abbrev=False
    )
    parser.set_defaults(handler=f"{package}.{name}" if package else name)
    return parser
