"""Translates or scores the sentences of a file with any system."""

import logging
import math
from collections.abc import Sequence

from mmtlab.api.arguments import PathArgument
from mmtlab.api.image_files import ImageFiles, check_image_list, read_listed_images
from mmtlab.decoding.bundle import ScoredTranslation
from mmtlab.storage import parse_storage_path
from mmtlab.studies.systems import resolve_system
from mmtlab.systems.checks import CheckedScoringSystem, load_checked_system
from mmtlab.systems.protocols import create_images
from mmtlab.systems.settings import SystemOptions
from mmtlab.text.lines import align_lines, read_lines
from mmtlab.utils.errors import InputError

_logger = logging.getLogger(__name__)


class FileTranslator:
    """Applies the system that `arguments` name to `source_file`."""

    def __init__(
        self,
        arguments: Sequence[str],
        options: SystemOptions,
        source_file: PathArgument,
        image_files: ImageFiles,
    ) -> None:
        check_image_list(image_files)
        system = resolve_system(arguments, options)
        self._spec, self._source_file = system.spec, parse_storage_path(source_file)
        if options.beam and not self._spec.is_neural:
            raise InputError(f"--beam does not apply to {self._spec.description}. Omit it.")
        self._sources = read_lines(self._source_file)
        inputs = read_listed_images(
            image_files, self._sources, self._source_file, self._spec.reads_images
        )
        self._images = create_images(inputs)
        if options.guidance and self._sources and not image_files.images:
            raise InputError("--guidance needs images: give --images and --image-list.")
        if self._images is None and self._spec.reads_images and not system.stored_model:
            _logger.warning("No --images, so %s gets only the text.", self._spec.description)

    def translate_lines(self) -> list[str]:
        return load_checked_system(self._spec).translate(self._sources, self._images)

    def search_n_best(self, count: int) -> list[list[ScoredTranslation]]:
        if not (search := getattr(load_checked_system(self._spec), "search_n_best", None)):
            raise InputError(
                f"--n-best does not apply to {self._spec.description}, which returns its best "
                "translation alone."
            )
        return list(search(self._sources, self._images, count))

    def score_lines(self, target_file: PathArgument) -> list[float | None]:
        """Return the system's score of each target, or None for a blank source."""
        sources, paths = self._sources, [self._source_file, parse_storage_path(target_file)]
        _, targets = align_lines([sources, read_lines(paths[1])], paths, blank_ends=True)
        targets = (targets + [""] * len(sources))[: len(sources)]
        if not isinstance(system := load_checked_system(self._spec), CheckedScoringSystem):
            raise InputError(
                f"--score does not apply to {self._spec.description}, which has no `score` method."
            )
        scores = system.score(sources, targets, self._images)
        return [None if math.isnan(score) else score for score in scores]
