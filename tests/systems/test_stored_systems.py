import math
from types import SimpleNamespace

import numpy as np
import pytest

from mmtlab.decoding.feature_extractor import ImageInputs
from mmtlab.systems.protocols import collate_images, create_images
from mmtlab.systems.stored import BundleSystem

INPUTS = ImageInputs(["a.jpg", None, "c.jpg"], [np.eye(3)], [["dog"], [], ["cat"]])


def test_reordered_images_reach_a_bundle_with_their_features_and_categories():
    bundle = SimpleNamespace(translate=lambda *arguments: arguments)
    images = create_images(INPUTS)
    arguments = BundleSystem(bundle, 7).translate(["x", "y"], [images[2], images[1]])
    sources, files, [features], beam, categories = arguments
    assert (sources, files, beam, categories) == (["x", "y"], ["c.jpg", None], 7, [["cat"], []])
    assert features.tolist() == [[0, 0, 1], [0, 1, 0]]


def test_features_are_copied_only_for_a_selection_of_rows():
    images = create_images(INPUTS)
    assert collate_images(images) is INPUTS
    assert collate_images(images[:2]).images == ["a.jpg", None]


def test_absent_images_stay_distinct_from_blank_images():
    assert create_images(ImageInputs()) is None
    assert collate_images(create_images(ImageInputs([None]))).images == [None]
    [image] = create_images(ImageInputs(features=[np.ones((1, 2))]))
    assert (image.open(), collate_images([image, image]).images) == (None, None)


def test_images_of_different_inputs_cannot_be_collated():
    with pytest.raises(ValueError, match="one call to create_images"):
        collate_images([*create_images(INPUTS), *create_images(ImageInputs(["d.jpg"]))])


def test_empty_source_scores_nan():
    bundle = SimpleNamespace(score=lambda *_: [-1.5, None])
    score, empty_score = BundleSystem(bundle).score(["x", ""], ["y", ""], None)
    assert score == -1.5
    assert math.isnan(empty_score)
