"""`mmtlab translate`."""

import sys
from argparse import Namespace

from mmtlab.api.image_files import ImageFiles
from mmtlab.api.translation import FileTranslator
from mmtlab.cli.system_options import parse_system_options
from mmtlab.models.plugins import load_plugins
from mmtlab.utils.hardware import configure_memory_management


def run_command(options: Namespace) -> None:
    configure_memory_management()
    load_plugins(*options.plugin)
    image_files = ImageFiles(
        images=options.images or (),
        image_list=options.image_list,
        features=options.features,
        categories=options.categories,
        missing_images=options.missing_images or "stop",
    )
    translator = FileTranslator(
        options.systems, parse_system_options(options), options.input, image_files
    )
    if options.score:
        scores = translator.score_lines(options.score)
        lines = ["" if score is None else f"{score:.4f}" for score in scores]
    elif options.n_best is not None:
        lines = [
            f"{line_number}\t{score:.4f}\t{translation}"
            for line_number, hypotheses in enumerate(translator.search_n_best(options.n_best), 1)
            for translation, score in hypotheses
        ]
    else:
        lines = translator.translate_lines()
    sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())
    sys.stdout.flush()
