from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from bundles import write_image_bundle
from mmtlab.decoding.bundle import Bundle
from mmtlab.utils.errors import InputError

STORED_BUNDLE = Path(__file__).parents[1] / "stored/format-1/model"
SENTENCES = ["A small circle lies on the left.", "", "A big square lies on the right."]
INDEX = [2, 7, 0]  # as after filtering and shuffling; positions must be used, not labels


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return Bundle.load(write_image_bundle(tmp_path_factory.mktemp("bundle")))


def test_pandas_columns_give_the_results_of_lists():
    bundle = Bundle.load(STORED_BUNDLE)
    features = np.eye(7, dtype=np.float16)[[2, 1, 0]] + np.eye(7, dtype=np.float16)[5]
    expected = bundle.translate(SENTENCES, features=[features])
    assert len(set(expected)) == 3
    table = pd.DataFrame({"en": SENTENCES, "de": expected, "features": list(features)}, INDEX)
    table = table.replace({"en": {"": None}, "de": {"": None}})
    columns = {"features": [table["features"]]}
    for sources in (table["en"], table["en"].astype("string"), table["en"].to_numpy()):
        assert bundle.translate(sources, **columns) == expected
    assert bundle.translate(table["en"], features=[pd.DataFrame(features, INDEX)]) == expected
    assert bundle.n_best(table["en"], 2, **columns) == bundle.n_best(SENTENCES, 2, None, [features])
    assert bundle.score(table["en"], table["de"], **columns) == bundle.score(
        SENTENCES, expected, features=[features]
    )


def test_pil_images_give_the_scores_of_their_files(bundle, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(40, 60, 4), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # rotated by 90 degrees
    paths = [tmp_path / name for name in ("alpha.png", "palette.png", "rotated.jpg")]
    Image.fromarray(pixels).save(paths[0])
    Image.fromarray(pixels[..., :3]).quantize(4).save(paths[1])
    Image.fromarray(pixels[..., :3]).save(paths[2], exif=exif)
    sources, targets = SENTENCES[:1] * 3, ["Ein Kreis."] * 3
    expected = bundle.score(sources, targets, paths)
    assert len(set(expected)) == 3

    images = [Image.open(path) for path in paths]
    assert bundle.score(sources, targets, images) == expected
    assert [image.size for image in images] == [(60, 40)] * 3
    column = pd.Series([images[0], paths[1].read_bytes(), str(paths[2])], INDEX)
    assert bundle.score(sources, targets, column) == expected
    assert bundle.translate(sources, images) == bundle.translate(sources, paths)


@pytest.mark.parametrize(
    ("sentences", "images", "message"),
    [
        ("A dog.", None, "`sentences` must be a list"),
        (pd.DataFrame({"en": ["A dog."]}), None, "not one DataFrame"),
        ([17], None, r"sentences\[0\] must be a string, not int"),
        (["A dog."], Image.new("RGB", (8, 8)), "`images` must be a list"),
        (["A dog."], [np.zeros((8, 8, 3))], r"images\[0\] must be a path"),
        (["A dog."], pd.Series([np.nan]), "needs an image for every sentence"),
        (["A dog."], [Image.new("RGB", (1, 500))], "Cannot read the image: 1 × 500"),
    ],
)
def test_invalid_argument_raises_input_error(bundle, sentences, images, message):
    with pytest.raises(InputError, match=message):
        bundle.translate(sentences, images)
