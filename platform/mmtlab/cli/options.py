"""The options that several commands share."""

from argparse import SUPPRESS, ArgumentParser
from pathlib import Path
from typing import Any

GUIDANCE_HELP = (
    "rank translations with this image-text model, such as "
    "google/siglip-base-patch16-256-multilingual"
)
_PLUGIN_HELP = "a Python file or an entry point with variants of your own; can be repeated"
_CATEGORIES_HELP = (
    "for explicit: a table of images and categories, or Flickr30k Entities' directory"
)
SYSTEM_HELP = "a bundle, a study's directory, models:/NAME@champion, hf:NAME or FILE.py:CLASS"
MASKS_HELP = "colours, people, entities, or after_K for all but the first K"
CONCRETENESS_HELP = "Brysbaert's ratings, for the noun adversary; default: WordNet decides"
METEOR_HELP = (
    "Meteor 1.5's release, or a directory of LANGUAGE.words files; default: the fetched one"
)


def add_system_argument(parser: ArgumentParser) -> None:
    """Add the argument and the options of a command that runs one system."""
    parser.add_argument(
        "systems",
        nargs="+",
        metavar="SYSTEM",
        help=f"{SYSTEM_HELP}; several bundles make an ensemble",
    )
    add_system_options(parser)


def add_system_options(parser: ArgumentParser) -> None:
    """Add `--plugin`, and an option for each field of `SystemOptions`."""
    group = parser.add_argument_group("system options")
    group.add_argument(
        "--pair", metavar="SRC-TGT", help="the languages; default: a stored model's, or else en-de"
    )
    group.add_argument("--beam", type=int, metavar="N", help="default: the system's own")
    group.add_argument(
        "--prompt",
        metavar="TEXT",
        help="for an image-text-to-text model: its instruction, which contains {source}",
    )
    group.add_argument(
        "--prefix", metavar="TEXT", help="for an encoder-decoder: text to prepend to each source"
    )
    group.add_argument(
        "--codes",
        nargs=2,
        metavar=("SRC", "TGT"),
        help="for a multilingual encoder-decoder: its own codes, such as eng_Latn deu_Latn",
    )
    group.add_argument("--guidance", metavar="MODEL", help=GUIDANCE_HELP)
    group.add_argument(
        "--guidance-weight", type=float, metavar="W", help="the weight of its logit; default: 2"
    )
    group.add_argument("--plugin", action="append", default=[], metavar="FILE", help=_PLUGIN_HELP)


def add_image_options(parser: ArgumentParser, missing_policy: str, policy_help: str) -> None:
    parser.add_argument("--image-list", metavar="FILE", help="an image name per line")
    parser.add_argument("--images", nargs="+", metavar="DIR", help="where the images are")
    parser.add_argument(
        "--features",
        nargs="+",
        default=[],
        metavar="NPY",
        help="a row per line, for models trained on precomputed features",
    )
    parser.add_argument("--categories", metavar="FILE", help=_CATEGORIES_HELP)
    parser.add_argument(
        "--missing-images",
        choices=["stop", missing_policy],
        type=str.lower,
        help=f"{missing_policy}: {policy_help}",
    )


def add_reference_options(parser: ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--ref",
        nargs="+",
        action="extend",
        required=required,
        metavar="FILE",
        help="one or more files of references",
    )
    parser.add_argument(
        "--lang", required=required, metavar="CODE", help="their language, such as de"
    )
    parser.add_argument(
        "--case",
        choices=["lower", "keep"],
        type=str.lower,
        help="keep: standard sacreBLEU, on the text as it is",
    )


def add_metric_options(parser: ArgumentParser, default: str) -> None:
    add_names_option(
        parser,
        "--metric",
        f"bleu, chrf, ter or meteor; default: {default}, and meteor if it has its resources",
    )
    parser.add_argument("--meteor-resources", type=Path, metavar="DIR", help=METEOR_HELP)


def add_address_options(parser: ArgumentParser, port: int) -> None:
    parser.add_argument(
        "--host", default="127.0.0.1", help="beyond loopback, MMTLAB_TOKEN must be set"
    )
    parser.add_argument("--port", type=int, default=port, help="default: %(default)s")


def add_setting_option(
    parser: ArgumentParser, flag: str, metavar: str, summary: str, **keywords: Any
) -> None:
    """Add an option that overrides the setting `name`, which defaults to the flag's name."""
    name = keywords.pop("name", flag[2:].replace("-", "_"))
    if "nargs" in keywords:
        keywords["action"] = "extend"
    parser.add_argument(
        flag, dest=f"setting:{name}", default=SUPPRESS, metavar=metavar, help=summary, **keywords
    )


def add_corpus_options(parser: ArgumentParser) -> None:
    add_setting_option(
        parser,
        "--data",
        "PATH",
        "a table, a directory of tables or aligned files, or Multi30k; default: the demo corpus",
    )
    add_setting_option(
        parser,
        "--images",
        "DIR",
        "directories or archives that hold the images, at any depth",
        nargs="+",
    )
    add_setting_option(parser, "--pair", "SRC-TGT", "the languages, such as en-de")
    add_setting_option(parser, "--missing-images", "HOW", "stop, drop or blank", type=str.lower)
    parser.add_argument("--config", metavar="FILE", help="settings and search spaces, as YAML")
    add_override_options(parser)


def add_data_options(parser: ArgumentParser, variants: bool = True) -> None:
    add_corpus_options(parser)
    add_setting_option(parser, "--features", "DIR", "a directory of precomputed .npy features")
    add_setting_option(parser, "--categories", "FILE", _CATEGORIES_HELP, name="categories.file")
    add_setting_option(parser, "--mask", "WORDS", f"mask these in every source: {MASKS_HELP}")
    add_setting_option(parser, "--concreteness", "FILE", CONCRETENESS_HELP)
    add_setting_option(parser, "--meteor-resources", "DIR", METEOR_HELP)
    add_setting_option(
        parser, "--case", "HOW", "lower, or keep for cased, untokenised text", type=str.lower
    )
    add_setting_option(parser, "--test-splits", "NAME", "default: all that the pair has", nargs="*")
    add_setting_option(
        parser, "--train-size", "N", "train on a sample of N sentences; default: all"
    )
    pretrain_help = (
        "text to train on first: the source's file and the target's, or the word unpictured"
    )
    add_setting_option(parser, "--pretrain", "FILE", pretrain_help, nargs="+")
    preset_help = "demo, cpu, thesis, sheffield, tiny, best or pretrained; default: cpu, or demo"
    add_setting_option(parser, "--preset", "NAME", preset_help)
    if variants:
        variants_help = "such as text, img_d, hierattn, or init_dec@resnet152:pooled; or all"
        add_setting_option(parser, "--variants", "NAME", variants_help, nargs="+")
    add_setting_option(parser, "--out", "DIR", "the output directory; default: one under runs/")


def add_out_of_domain_option(parser: ArgumentParser) -> None:
    add_setting_option(
        parser, "--out-of-domain", "PATH", "parallel text for a phrase-based system, as --data"
    )


def add_synthesis_options(parser: ArgumentParser) -> None:
    add_out_of_domain_option(parser)
    translator_help = f"{SYSTEM_HELP}; default: a phrase-based system"
    add_setting_option(
        parser, "--translator", "MODEL", translator_help, name="synthesis.translator"
    )


def add_override_options(parser: ArgumentParser) -> None:
    add_setting_option(parser, "--plugin", "FILE", _PLUGIN_HELP, name="plugins", action="append")
    add_set_option(parser, "any setting, such as training.learning_rate=0.001")


def add_set_option(parser: ArgumentParser, help_text: str) -> None:
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help=help_text
    )


def add_training_options(parser: ArgumentParser) -> None:
    add_setting_option(parser, "--trials", "N", "search trials per variant; 0 for no search")
    add_setting_option(parser, "--seeds", "N", "final runs per variant")
    add_setting_option(parser, "--epochs", "N", "the maximum per run", name="training.epochs")
    add_setting_option(parser, "--workers", "N", "data-parallel workers per run")
    limit_help = "the maximum number of workers in total; default: all that are available"
    add_setting_option(parser, "--max-workers", "N", limit_help, name="cluster.max_workers")
    add_setting_option(parser, "--contrastive", "DIR", "also score on a set in CoMMuTE's layout")
    add_setting_option(parser, "--lexical", "FILE", "also score on a set in the MLT layout")
    add_dry_run_option(parser)


def add_dry_run_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--dry-run", action="store_true", help="check the input, print the plan and stop"
    )


def add_output_directory_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "directory", nargs="?", metavar="OUT", help="default: the latest under runs/"
    )
    parser.add_argument("--out", metavar="OUT", help="the same, as an option")


def add_names_option(parser: ArgumentParser, flag: str, summary: str) -> None:
    """Add an option that takes several names, case-insensitively."""
    parser.add_argument(
        flag, nargs="+", action="extend", type=str.lower, metavar="NAME", help=summary
    )
