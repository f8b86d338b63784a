"""`mmtlab selftest`."""

import sys
from argparse import Namespace

from rich import box
from rich.table import Table

from mmtlab.api.selftest import check_variants_use_images
from mmtlab.cli.display import create_console, display_progress
from mmtlab.cli.overrides import parse_overrides


def run_command(options: Namespace) -> int:
    overrides = parse_overrides(options)
    with display_progress() as listener:
        results = check_variants_use_images(overrides, options.architectures, listener)

    columns = ("variant", "in", "text only", "true images", "shuffled", "verdict")
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for result in results:
        scores = (result.text_only_bleu, result.true_images_bleu, result.shuffled_images_bleu)
        cells = ("" if result.run_failure else f"{score:.1f}" for score in scores)
        verdict = f"FAILS: {result.failure_reason}" if result.failure_reason else "sees"
        table.add_row(result.label, result.architecture, *cells, verdict)
    pass_count = sum(not result.failure_reason for result in results)
    console = create_console(sys.stdout)
    console.print("BLEU on the demo corpus's test split", style="bold")
    console.print(table)
    for result in results:
        if term := result.loss_term:
            console.print(
                f"{result.label} ({result.architecture}) is training-only. Its loss term is "
                f"{term.true_images_loss:.2f} with true images, {term.shuffled_images_loss:.2f} "
                "with shuffled."
            )
    console.print(f"{pass_count} of {len(results)} see.")
    return int(pass_count < len(results))
