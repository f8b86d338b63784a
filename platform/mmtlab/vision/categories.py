"""The object categories of each image, from annotations or from a detector's confidences."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from mmtlab.corpus.image_names import strip_caption_number
from mmtlab.corpus.tables import read_columns
from mmtlab.storage import StoragePath, list_files
from mmtlab.text.lines import read_text
from mmtlab.utils.errors import InputError
from mmtlab.vision.hub import find_model_directory

Categories = Sequence[str]  # of one image

_MENTION = re.compile(r"\[/EN#\d+/(\S+)")
_NO_OBJECT = ("notvisual", "other", "n/a", "")


class Annotations:
    """A table of images and categories, or the Sentences directory of Flickr30k Entities."""

    def __init__(self, path: StoragePath) -> None:
        self.path = path
        self._categories_by_image: dict[str, set[str]] = {}
        for image, names in (
            _read_flickr_entities(path) if path.is_dir() else _read_category_table(path)
        ):
            categories = self._categories_by_image.setdefault(_get_image_key(image), set())
            categories |= {" ".join(name.lower().split()) for name in names} - {*_NO_OBJECT}

    def __contains__(self, image: str) -> bool:
        return _get_image_key(image) in self._categories_by_image

    def get_categories(self, image: str) -> Categories:
        return sorted(self._categories_by_image.get(_get_image_key(image), ()))

    def describe_missing_images(self, images: Sequence[str]) -> str:
        if not (missing := [name for name in dict.fromkeys(images) if name not in self]):
            return ""
        return (
            f"{self.path} lacks {len(missing):,} of {len(set(images)):,} images. The first: "
            f"{', '.join(missing[:5])}. Give an image with no object a row with no category."
        )


def _get_image_key(image: str) -> str:
    """Return `image` case-folded and without its extension, which annotations often omit."""
    path = PurePosixPath(strip_caption_number(image).replace("\\", "/").casefold())
    return re.sub(r"\.(jpe?g|png|webp|gif|bmp|tiff?)$", "", str(path))


def _read_category_table(path: StoragePath) -> list[tuple[str, list[str]]]:
    rows = read_columns(path, ("image", "images"), ("category", "categories", "label", "labels"))
    for line in (line for line, (image, _) in rows.items() if not image):
        raise InputError(f"{path}, line {line}: no image is named.")
    return [(image, re.split(r"[,;|]", names)) for image, names in rows.values()]


def _read_flickr_entities(directory: StoragePath) -> list[tuple[str, list[str]]]:
    sentences_directory = (
        directory / "Sentences" if (directory / "Sentences").is_dir() else directory
    )
    files = [
        e.path
        for e in list_files(sentences_directory)
        if re.fullmatch(r"[^.].*\.txt", e.path.name.lower())
    ]
    annotations = [
        (f.name[:-4], "/".join(_MENTION.findall(read_text(f))).split("/")) for f in files
    ]
    if not any(any(types) for _, types in annotations):
        raise InputError(
            f"{directory} has no Flickr30k Entities sentences, such as [/EN#1/people …]."
        )
    return annotations


def read_class_names(detector: str) -> Mapping[str, str]:
    names: dict[str, str] = json.loads(read_text(find_model_directory(detector) / "config.json"))[
        "id2label"
    ]
    return names


def select_detected_categories(
    confidences: Sequence[float], names: Mapping[str, str], min_confidence: float
) -> Categories:
    result = {
        names[str(n)].lower() for n, value in enumerate(confidences) if value >= min_confidence
    }
    return sorted(result - {*_NO_OBJECT})
