"""Systems whose outputs can be worked out by hand, for `FILE.py:CLASS`, and their test sets.

Row n shows the colour `COLOURS[n % 2]`, which only its image reveals. Each call appends its
requests to `calls.jsonl` in the working directory.
"""

import json
import math
import os
import signal
from pathlib import Path

from PIL import Image

COLOURS = ("rot", "blau")
PAIR_COUNT = 20
ROWS = range(2 * PAIR_COUNT)


def get_source(row):
    return f"The ball of Kim's team {row // 2} has a colour."


def get_target(source, colour):
    return f"Der Ball von Kims Team {source.split()[5]} ist {colour}."


def read_colour(image):
    red, _, blue = image.convert("RGB").getpixel((0, 0))
    return COLOURS[blue > red]


def write_lines(file, lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{line}\n" for line in lines))


def write_test_sets(directory):
    """Write `pairs/` in CoMMuTE's layout, whose files are also a parallel set, and `words.txt`."""
    (images := directory / "pairs/images").mkdir(parents=True)
    for row in ROWS:
        pixel = (0, row, 255) if row % 2 else (255, row, 0)
        Image.new("RGB", (8, 8), pixel).save(images / f"{row}.png")
    columns = {
        "src.en": map(get_source, ROWS),
        "correct.de": [get_target(get_source(row), COLOURS[row % 2]) for row in ROWS],
        "incorrect.de": [get_target(get_source(row), COLOURS[1 - row % 2]) for row in ROWS],
        "img.order": [f"{row}.png" for row in ROWS],
    }
    for name, lines in columns.items():
        write_lines(directory / "pairs/en-de" / name, lines)
    write_lines(
        directory / "words.txt",
        (f"colour | {COLOURS[row % 2]} | {get_source(row)} | ein ball | {row}.png" for row in ROWS),
    )


def read_calls():
    """Return the class, source, target and image name of each request so far."""
    file = Path("calls.jsonl")
    return [tuple(json.loads(x)) for x in file.read_text().splitlines()] if file.exists() else []


class TextOnly:
    reads_images = False

    def translate(self, sources, images):
        colours = self._read_colours(sources, [None] * len(sources), images)
        return list(map(get_target, sources, colours, strict=True))

    def score(self, sources, targets, images):
        colours = self._read_colours(sources, targets, images)
        return [-1.0 if x in target else -3.0 for x, target in zip(colours, targets, strict=True)]

    def _read_colours(self, sources, targets, images):
        names = [Path(image.source).name for image in images] if images else [""] * len(sources)
        with Path("calls.jsonl").open("a") as file:
            for row in zip(sources, targets, names, strict=True):
                print(json.dumps([type(self).__name__, *row]), file=file)
        return [read_colour(image.open()) for image in images] if images else ["rot"] * len(sources)


class Multimodal(TextOnly):
    reads_images = True


class Faulty(Multimodal):
    """Its `score` has the fault that the variable FAULT names."""

    def score(self, sources, targets, images):
        match os.environ.get("FAULT"):
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "nan":
                return [math.nan] * len(sources)
            case "count":
                return [-1.0]
            case "loss":
                return [3.0] * len(sources)
        return super().score(sources, targets, images)
