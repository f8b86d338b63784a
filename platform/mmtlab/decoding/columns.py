"""Converts the per-sentence arguments of `Bundle`'s methods, such as pandas columns, to lists."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from mmtlab.decoding.feature_extractor import ImageInputs, PrecomputedFeatures
from mmtlab.storage import StoragePath
from mmtlab.text.lines import check_lines
from mmtlab.utils.errors import InputError
from mmtlab.vision.categories import Categories
from mmtlab.vision.images import ImageSource, InMemoryImage
from mmtlab.vision.precomputed import FeatureFile

Images = Iterable[ImageSource | Image.Image | None]


def convert_sentences(column: Iterable[str], parameter: str) -> list[str]:
    """Return the rows in positional order. A missing value becomes an empty sentence."""
    sentences = _convert_column(column, parameter)
    for index, sentence in enumerate(sentences):
        if not isinstance(sentence, str):
            _check_missing(sentence, f"{parameter}[{index}]", "a string")
            sentences[index] = ""
    check_lines(sentences, f"the {parameter}")
    return sentences


def convert_image_inputs(
    images: Images | None,
    features: Iterable[PrecomputedFeatures],
    categories: Iterable[Categories] | None,
) -> ImageInputs:
    return ImageInputs(
        None if images is None else _convert_images(images),
        list(map(_convert_features, features)),
        None if categories is None else _convert_column(categories, "categories"),
    )


def _convert_images(column: Images) -> list[ImageSource | None]:
    images = _convert_column(column, "images")
    wrappers: dict[int, InMemoryImage] = {}  # so that a repeated image is embedded once
    for index, image in enumerate(images):
        if isinstance(image, Image.Image):
            images[index] = wrappers.setdefault(id(image), InMemoryImage(image))
        elif not isinstance(image, str | bytes | StoragePath | InMemoryImage):
            _check_missing(image, f"images[{index}]", "a path, a file's bytes or a PIL image")
            images[index] = None
    return images


def _convert_features(table: Any) -> PrecomputedFeatures:
    if isinstance(table, FeatureFile):
        return table
    array = np.asarray(table)
    return np.array(array.tolist()) if array.dtype == object else array  # a column of arrays


def _convert_column(column: Any, parameter: str) -> list[Any]:
    is_scalar = isinstance(column, str | bytes) or not isinstance(column, Iterable)
    if is_scalar or isinstance(column, Mapping) or hasattr(column, "columns"):
        raise InputError(
            f"`{parameter}` must be a list or one column with a row for each sentence, "
            f"not one {'string' if isinstance(column, str) else type(column).__name__}."
        )
    return list(column)


def _check_missing(value: object, name: str, expected: str) -> None:
    """Raise `InputError` unless `value` is None, NaN or `pandas.NA`."""
    if value is None:
        return
    import pandas as pd  # slow to import

    if pd.isna(value) is not True:
        raise InputError(f"{name} must be {expected}, not {type(value).__name__}.")
