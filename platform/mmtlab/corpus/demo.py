"""A generated corpus of drawn scenes, in Multi30k's layout.

The source caption names a shape, its size and its position. The target caption adds the colours of
the shape and of the background, which only the image shows.
"""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from mmtlab.corpus.multi30k import GENERATED_MARKER_FILE
from mmtlab.corpus.parallel import TRAIN, VALIDATION, Pair
from mmtlab.storage import (
    write_atomically,
    write_lines,
    write_text,
)
from mmtlab.storage.code_keys import compute_code_key
from mmtlab.utils.errors import create_unknown_name_error

SPLIT_SIZES = {TRAIN: 800, VALIDATION: 100, "test": 100}
LANGUAGES = ("en", "de", "fr")
CATEGORIES, FRAGMENTS_TABLE = "categories.tsv", "out-of-domain.tsv"
_IMAGE_SIZE = 224

# Each row: how it is drawn, then its words in English, German and French. All the German and
# French nouns are masculine, so one form of each adjective serves.
_SHAPES = [
    (60, "circle", "Kreis", "cercle"),
    (4, "block", "Block", "bloc"),
    (3, "wedge", "Keil", "triangle"),
]
_RADII = [(42, "small", "kleiner", "petit"), (62, "large", "großer", "grand")]
_POSITIONS = [
    ((78, 112), "on the left", "links", "à gauche"),
    ((146, 112), "on the right", "rechts", "à droite"),
    ((112, 78), "at the top", "oben", "en haut"),
    ((112, 146), "at the bottom", "unten", "en bas"),
]
_COLOURS = [
    ((220, 30, 30), "red", "roter", "rouge"),
    ((30, 160, 50), "green", "grüner", "vert"),
    ((30, 70, 220), "blue", "blauer", "bleu"),
    ((245, 210, 20), "yellow", "gelber", "jaune"),
]
_BACKGROUNDS = [
    ((15, 15, 15), "black", "schwarzem", "noir"),
    ((240, 240, 240), "white", "weißem", "blanc"),
    ((250, 160, 200), "pink", "rosafarbenem", "rose"),
]
_SOURCE_TEMPLATES = (
    "A {size} {shape} lies {position}.",
    "Ein {size} {shape} liegt {position}.",
    "Un {size} {shape} est {position}.",
)
_TARGET_TEMPLATES = (
    "A {size} {colour} {shape} on {background} lies {position}.",
    "Ein {size} {colour} {shape} auf {background} Grund liegt {position}.",
    "Un {size} {shape} {colour} sur fond {background} est {position}.",
)
# Out-of-domain text: fragments of the source and target templates, never a whole caption.
_FRAGMENT_TEMPLATES = [
    (
        ("A {size} {shape}", "Ein {size} {shape}", "Un {size} {shape}"),
        ("A {size} {colour} {shape}", "Ein {size} {colour} {shape}", "Un {size} {shape} {colour}"),
    ),
    (
        (
            "A {shape} lies {position}.",
            "Ein {shape} liegt {position}.",
            "Un {shape} est {position}.",
        ),
        (
            "A {shape} on {background} lies {position}.",
            "Ein {shape} auf {background} Grund liegt {position}.",
            "Un {shape} sur fond {background} est {position}.",
        ),
    ),
]
_CATEGORY_TEMPLATES = ("{colour} {shape} on {background}",)


@dataclass(frozen=True)
class _Scene:
    image: Image.Image
    words: dict[str, list[str]]

    def format_caption(self, templates: tuple[str, ...], language: str) -> str:
        column = LANGUAGES.index(language)
        return templates[column].format(**{slot: w[column] for slot, w in self.words.items()})


def ensure_demo_corpus(cache: Path, pair: Pair) -> Path:
    """Return the demo corpus's directory, generating it on first use. Images are in `images/`."""
    for language in (pair.source, pair.target):
        if language not in LANGUAGES:
            raise create_unknown_name_error("language of the demo corpus", language, LANGUAGES)
    directory = cache / "demo" / f"{pair}-{compute_code_key('demo_corpus')}"
    if not directory.exists():
        with write_atomically(directory) as temporary_path:
            write_demo(temporary_path, pair, SPLIT_SIZES)
    return directory


def write_demo(directory: Path, pair: Pair, sizes: Mapping[str, int]) -> None:
    (directory / "images").mkdir(parents=True)
    write_text(directory / GENERATED_MARKER_FILE, "Drawn and captioned by mmtlab. Not real data.\n")
    categories = ["image\tcategory"]
    for split, size in sizes.items():
        rng = random.Random(split)
        names, sources, targets = [], [], []
        for index in range(size):
            scene = _draw_scene(rng)
            names.append(f"{split}-{index:04}.jpg")
            sources.append(scene.format_caption(_SOURCE_TEMPLATES, pair.source))
            targets.append(scene.format_caption(_TARGET_TEMPLATES, pair.target))
            categories.append(f"{names[-1]}\t{scene.format_caption(_CATEGORY_TEMPLATES, 'en')}")
            scene.image.save(directory / "images" / names[-1], quality=90)
        for name, lines in (
            (f"image_splits/{split}.txt", names),
            (f"raw/{split}.{pair.source}", sources),
            (f"raw/{split}.{pair.target}", targets),
        ):
            write_lines(directory / name, lines)
    write_lines(directory / CATEGORIES, categories)
    rng, rows = random.Random(FRAGMENTS_TABLE), [f"{pair.source}\t{pair.target}"]
    for source_templates, target_templates in _FRAGMENT_TEMPLATES * 150:
        scene = _draw_scene(rng)
        source = scene.format_caption(source_templates, pair.source)
        rows.append(f"{source}\t{scene.format_caption(target_templates, pair.target)}")
    write_lines(directory / FRAGMENTS_TABLE, rows)


def _draw_scene(rng: random.Random) -> _Scene:
    words = {}
    sides, *words["shape"] = rng.choice(_SHAPES)
    radius, *words["size"] = rng.choice(_RADII)
    centre, *words["position"] = rng.choice(_POSITIONS)
    fill, *words["colour"] = rng.choice(_COLOURS)
    background, *words["background"] = rng.choice(_BACKGROUNDS)

    def add_jitter(values: tuple[int, ...], max_offset: int) -> tuple[int, ...]:
        return tuple(min(255, value + rng.randint(-max_offset, max_offset)) for value in values)

    image = Image.new("RGB", (_IMAGE_SIZE, _IMAGE_SIZE), add_jitter(background, 12))
    outline = (*add_jitter(centre, 6), radius + rng.randint(-4, 4))
    ImageDraw.Draw(image).regular_polygon(outline, sides, rng.uniform(0, 360), add_jitter(fill, 15))
    return _Scene(image, words)
