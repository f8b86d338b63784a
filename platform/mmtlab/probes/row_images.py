"""Finds the images of a test set's rows, and leaves out the rows that have none."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mmtlab.corpus.parallel import Pair
from mmtlab.decoding.feature_extractor import ImageInputs
from mmtlab.probes.ambiguity import ContrastiveTestSet, LexicalTestSet
from mmtlab.storage import StoragePath
from mmtlab.systems.protocols import create_images
from mmtlab.utils.errors import InputError
from mmtlab.vision.categories import Annotations
from mmtlab.vision.images import scan_images

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageLocations:
    directories: Sequence[StoragePath] = ()
    categories: StoragePath | None = None
    drops_missing: bool = False

    def find_images(self, names: Sequence[str]) -> tuple[ImageInputs, str]:
        """Return the inputs for `names`, and an error message if any of them is missing.

        A missing image has the source None and no categories.
        """
        images = categories = None
        nonblank_names, messages = list(filter(None, names)), []
        if self.directories:
            scan = scan_images(nonblank_names, self.directories)
            images = [scan.files[name].path if name in scan.files else None for name in names]
            messages.append(scan.format_error_message(self.directories) if scan.errors else "")
        if self.categories:
            annotations = Annotations(self.categories)
            categories = list(map(annotations.get_categories, names))
            messages.append(annotations.describe_missing_images(nonblank_names))
        return ImageInputs(images, (), categories), " ".join(filter(None, messages))

    def select_rows(
        self,
        names: Sequence[str],
        reads_images: bool,
        filter_rows: Callable[[list[int]], list[int]] = list,
    ) -> tuple[list[int], ImageInputs]:
        """Return the rows whose images exist, and their inputs. Text-only models get those too.

        `filter_rows` removes further rows that are invalid without the dropped ones.
        """
        inputs, error_message = self.find_images(names)
        rows = list(range(len(names)))
        if error_message and self.drops_missing:
            if inputs.images is not None:
                rows = [row for row in rows if inputs.images[row]]
            if self.categories:
                annotations = Annotations(self.categories)
                rows = [row for row in rows if names[row] in annotations]
            if not (rows := filter_rows(rows)):
                raise InputError(error_message)
            _logger.warning(f"Using {len(rows):,} of {len(names):,} rows, which have images.")
        elif error_message and reads_images:
            raise InputError(f"{error_message} --missing-images drop leaves their sentences out.")
        return rows, inputs.select_rows(rows)

    def read_contrastive_set(
        self, directory: StoragePath, pair: Pair, reads_images: bool
    ) -> ContrastiveTestSet:
        test_set = ContrastiveTestSet.from_directory(directory, pair)
        rows, inputs = self.select_rows(
            test_set.image_names, reads_images, test_set.select_complete_pairs
        )
        return test_set.select_rows(rows, create_images(inputs))

    def read_lexical_set(self, file: StoragePath, pair: Pair, reads_images: bool) -> LexicalTestSet:
        test_set = LexicalTestSet.from_file(file, pair)
        rows, inputs = self.select_rows(test_set.image_names, reads_images)
        return test_set.select_rows(rows, create_images(inputs))
