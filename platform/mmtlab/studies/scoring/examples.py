"""Encodes the report's images: the thumbnails of its examples, and its attention maps."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from PIL import Image, ImageOps
from torch import Tensor

from mmtlab.reporting.content import AttentionMap, Example
from mmtlab.reporting.examples import sample_indices
from mmtlab.reporting.thumbnails import THUMBNAIL_SIZE, encode_image, encode_thumbnail
from mmtlab.studies.config.variant_spec import VariantSpec
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.studies.data.preparation import PreparedStudy
from mmtlab.studies.scoring.attention import AttentionJob
from mmtlab.studies.scoring.ensembles import SystemEvaluations
from mmtlab.studies.scoring.jobs import NeuralEvaluationJob
from mmtlab.text.normalise import unescape_line
from mmtlab.vision.feature_spec import Features, get_crop_fraction
from mmtlab.vision.images import open_image

_ATTENTION_SENTENCE_COUNT = 3
_MAX_MASK_ALPHA = 225  # of 255


def add_example_images(
    examples: Sequence[Example], inputs: StudyInputs, split: str
) -> list[Example]:
    """Return `examples` of `split` with their line numbers, image names and thumbnails."""
    sentences = inputs.corpus.splits[split].sentences

    def add_image(example: Example) -> Example:
        sentence = sentences[example.index]
        image = inputs.images.get(sentence.image)
        thumbnail = (
            encode_thumbnail(open_image(image.path, draft=THUMBNAIL_SIZE)) if image else None
        )
        return example.model_copy(
            update={
                "line_number": sentence.row + 1,
                "image_name": sentence.image,
                "thumbnail": thumbnail,
            }
        )

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(add_image, examples))


def plan_attention_jobs(
    evaluated: SystemEvaluations, inputs: StudyInputs, prepared: PreparedStudy, split: str
) -> list[AttentionJob]:
    """Plan a job for the first seed of each variant that reads spatial features."""
    sentences = inputs.corpus.splits[split].sentences
    rows_with_image = [
        row for row, sentence in enumerate(sentences) if sentence.image in inputs.images
    ]
    rows = tuple(sample_indices(rows_with_image, _ATTENTION_SENTENCE_COUNT))
    first_seeds: dict[str, NeuralEvaluationJob] = {}
    for system, by_split in evaluated.items():
        feature_source = prepared.find_feature_source(system.members[0])
        if (
            system.seed is not None
            and feature_source
            and feature_source.kind is Features.SPATIAL
            and rows
        ):
            first_seeds.setdefault(system.name, by_split[split])
    return [
        AttentionJob(job, rows)
        for label, job in first_seeds.items()
        if not VariantSpec.parse(label).is_control
    ]


def draw_attention_maps(
    jobs: Sequence[AttentionJob], inputs: StudyInputs, prepared: PreparedStudy, split: str
) -> Iterator[AttentionMap]:
    """Yield a map for each sentence of the finished `jobs` whose regions form a square grid."""
    sentences = inputs.corpus.splits[split].sentences
    for job in jobs:
        [run] = job.evaluation.members
        size = round(THUMBNAIL_SIZE[0] / get_crop_fraction(prepared.get_feature_spec(run)))
        for row, result in job.read_weights().items():
            if math.sqrt(result.weights.shape[1]).is_integer():
                image = open_image(inputs.images[sentences[row].image].path)
                crop = ImageOps.crop(
                    ImageOps.fit(image, (size, size)), (size - THUMBNAIL_SIZE[0]) // 2
                )
                masks = zip(
                    (unescape_line(word, job.evaluation.cased) for word in result.words),
                    map(_encode_attention_mask, result.weights),
                    strict=True,
                )
                yield AttentionMap(
                    variant=run.label,
                    side=result.side,
                    image=encode_image(crop, "JPEG"),
                    masks=list(masks),
                )


def _encode_attention_mask(weights: Tensor) -> str:
    grid = (_MAX_MASK_ALPHA * (1 - weights / weights.max())).view(math.isqrt(len(weights)), -1)
    mask = Image.new("L", list(grid.shape))
    mask.putalpha(Image.fromarray(grid.byte().numpy()))
    return encode_image(mask, "PNG")
