"""Finds the images, features and categories of the sentences in a file."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mmtlab.api.arguments import PathArgument, parse_optional_path, parse_paths
from mmtlab.corpus.image_names import strip_caption_number
from mmtlab.decoding.feature_extractor import ImageInputs
from mmtlab.probes.row_images import ImageLocations
from mmtlab.storage import StoragePath, parse_storage_path
from mmtlab.text.lines import align_lines, read_lines
from mmtlab.utils.errors import InputError
from mmtlab.vision.precomputed import FeatureFile

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ImageFiles:
    """The image options of `translate` and `probe`. `ProbeFiles` documents the fields."""

    images: PathArgument | Sequence[PathArgument] = ()
    image_list: PathArgument | None = None
    features: PathArgument | Sequence[PathArgument] = ()
    categories: PathArgument | None = None
    missing_images: Literal["stop", "drop", "blank"] = "stop"

    @property
    def locations(self) -> ImageLocations:
        categories = parse_optional_path(self.categories)
        return ImageLocations(parse_paths(self.images), categories, self.missing_images == "drop")


def check_image_list(files: ImageFiles) -> None:
    if bool(files.image_list) != bool(files.images or files.categories):
        raise InputError(
            "--image-list goes together with --images or --categories: the names, and where to "
            "find them."
        )


def read_listed_images(
    files: ImageFiles, sentences: list[str], source_file: StoragePath, reads_images: bool
) -> ImageInputs:
    """Return the image inputs of `sentences`, which are the lines of `source_file`."""
    allow_blank = files.missing_images == "blank"
    features = [FeatureFile(path, len(sentences)) for path in parse_paths(files.features)]
    if not (files.image_list and reads_images):
        return ImageInputs([None] * len(sentences) if allow_blank else None, features)
    names = read_image_names(files.image_list, sentences, source_file, allow_blank)
    inputs, error_message = files.locations.find_images(names)
    if error_message and not allow_blank:
        raise InputError(error_message)
    if error_message:
        _logger.warning("%s They are read as blanks.", error_message)
    return ImageInputs(inputs.images, features, inputs.categories)


def read_image_names(
    image_list: PathArgument, sentences: list[str], source_file: StoragePath, allow_blank: bool
) -> list[str]:
    """Return each sentence's image name, or "" for a blank sentence."""
    path = parse_storage_path(image_list)
    _, entries = align_lines([sentences, read_lines(path)], [source_file, path], blank_ends=True)
    names = [
        strip_caption_number(entries[row]) if line else "" for row, line in enumerate(sentences)
    ]
    for row, name in enumerate(names):
        if sentences[row] and not (name or allow_blank):
            raise InputError(f"{path}, line {row + 1}: blank. Name that sentence's image.")
    return names
