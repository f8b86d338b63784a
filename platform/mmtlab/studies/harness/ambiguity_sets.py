"""Reads a contrastive or a lexical test set, with its images, for an evaluation."""

from dataclasses import replace

from mmtlab.corpus.parallel import Pair
from mmtlab.probes.ambiguity import ContrastiveTestSet, LexicalTestSet
from mmtlab.probes.row_images import ImageLocations
from mmtlab.storage import StoragePath
from mmtlab.studies.harness.test_sets import EvaluationSet, LineIndices
from mmtlab.systems.protocols import create_images


def _find_contrastive_images(directory: StoragePath, pair: Pair) -> StoragePath | None:
    """Return the `images` directory of CoMMuTE's layout, given its root or a pair's directory."""
    roots = [directory, *[directory.parent] * (directory.name == str(pair))]
    return next((root / "images" for root in roots if (root / "images").is_dir()), None)


def read_contrastive_evaluation_set(
    directory: StoragePath, pair: Pair, cased: bool, locations: ImageLocations, reads_images: bool
) -> EvaluationSet:
    """If the set has its own `images` directory, the pairs that are complete in it are used."""
    if own_images := _find_contrastive_images(directory, pair):
        locations = replace(locations, directories=[own_images], drops_missing=True)
    whole_set = ContrastiveTestSet.from_directory(directory, pair)
    rows, inputs = locations.select_rows(
        whole_set.image_names, reads_images, whole_set.select_complete_pairs
    )
    name = directory.parent.name if directory.name == str(pair) else directory.name
    test_set = EvaluationSet.from_contrastive_set(
        name or "contrastive", whole_set.select_rows(rows, create_images(inputs)), pair, cased
    )
    return replace(test_set, lines=LineIndices(rows, len(whole_set.sources)))


def read_lexical_evaluation_set(
    file: StoragePath, pair: Pair, locations: ImageLocations, reads_images: bool
) -> EvaluationSet:
    whole_set = LexicalTestSet.from_file(file, pair)
    rows, inputs = locations.select_rows(whole_set.image_names, reads_images)
    test_set = EvaluationSet.from_lexical_set(
        file.stem, whole_set.select_rows(rows, create_images(inputs)), pair
    )
    return replace(test_set, lines=LineIndices(rows, len(whole_set.sources)))
