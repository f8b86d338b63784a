"""Collects the contrastive pairs that a report shows, with each system's outputs."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from mmtlab.outputs.evaluation import (
    CONTRASTIVE_ACCURACY,
    GENERATION_ACCURACY,
    SystemRows,
    TestSetRows,
)
from mmtlab.reporting.content import ContrastiveOutput, ContrastivePair, ContrastiveRow
from mmtlab.reporting.examples import sample_indices, select_first_seeds
from mmtlab.reporting.thumbnails import THUMBNAIL_SIZE, encode_thumbnail
from mmtlab.vision.images import ImageSource, open_image

_MAX_PAIRS = 200


def create_contrastive_pairs(
    rows: TestSetRows, images: Mapping[str, ImageSource], systems: Collection[str] = ()
) -> list[ContrastivePair]:
    """Group `rows` by source, with each system's first seed. `images` is by image name.

    If `systems` is not empty, the other systems are omitted.
    """
    indices_by_source = defaultdict(list)
    for index, source in enumerate(rows.sources):
        indices_by_source[source].append(index)
    groups, outputs = list(indices_by_source.items()), select_first_seeds(rows)
    outputs = {name: x for name, x in outputs.items() if not systems or name in systems}

    def create_row(index: int) -> ContrastiveRow:
        image = images.get(rows.images[index])
        return ContrastiveRow(
            image_name=rows.images[index],
            thumbnail=encode_thumbnail(open_image(image, draft=THUMBNAIL_SIZE)) if image else None,
            correct_target=rows.references[index][0],
            outputs={name: _create_output(output, index) for name, output in outputs.items()},
        )

    return [
        ContrastivePair(source=groups[index][0], rows=list(map(create_row, groups[index][1])))
        for index in sample_indices(range(len(groups)), _MAX_PAIRS)
    ]


def _create_output(output: SystemRows, index: int) -> ContrastiveOutput:
    contrastive, generation = (
        output.values[metric][index] if metric in output.values else None
        for metric in (CONTRASTIVE_ACCURACY, GENERATION_ACCURACY)
    )
    return ContrastiveOutput(
        translation=output.translations[index] if output.translations else None,
        contrastive_accuracy=contrastive,
        generation_accuracy=generation,
    )
