"""Locates and validates a corpus's visual inputs: images, precomputed features or annotations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mmtlab.corpus.parallel import TRAIN, Corpus
from mmtlab.evaluation.meteor.resources import find_resources
from mmtlab.probes.adversaries import read_ratings
from mmtlab.storage import StoragePath, read_record, write_record
from mmtlab.studies.config.settings import DataSettings, StudySettings
from mmtlab.studies.config.variant_settings import list_feature_sources
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.utils.errors import InputError
from mmtlab.vision.categories import Annotations
from mmtlab.vision.feature_spec import Features
from mmtlab.vision.images import ImageFile, ImageScanCache, ImageScanResult, scan_images
from mmtlab.vision.precomputed import FeatureFile, get_official_feature_file

_MISSING_IMAGES_HINT = (
    "--missing-images drop leaves their sentences out, for every system alike, and blank keeps "
    "them without an image."
)


class ImageScanner:
    """Scans a study's images. Splitting and then checking the corpus reads each file once."""

    def __init__(self, settings: DataSettings) -> None:
        self._settings = settings
        self._result: ImageScanResult | None = None

    def digest_images(self, names: Sequence[str]) -> Mapping[str, str]:
        """Return the digest of each readable file under --images, by name."""
        directories = self._settings.images
        return self._scan_images(names, directories).file_digests if directories else {}

    def scan_corpus(
        self, corpus: Corpus, directories: Sequence[StoragePath]
    ) -> tuple[dict[str, ImageFile], str]:
        """Return the readable images by name, and an error message if there are others."""
        names = [sentence.image for split in corpus.splits.values() for sentence in split.sentences]
        result = self._scan_images(names, directories).select_names(names)
        return result.files, result.format_error_message(directories) if result.errors else ""

    def _scan_images(
        self, names: Sequence[str], directories: Sequence[StoragePath]
    ) -> ImageScanResult:
        if (result := self._result) and all(x in result.files or x in result.errors for x in names):
            return result
        file = self._settings.cache / "readable-images.json"
        old_record = read_record(file) if file.is_file() else {}
        scan_cache = ImageScanCache(
            set(old_record.get("digests", ())), dict(old_record.get("on_s3", {}))
        )
        self._result = scan_images(
            ["", *names], directories, scan_cache
        )  # "" is a row with no image
        if (
            new_record := {
                "digests": sorted(scan_cache.readable_digests),
                "on_s3": scan_cache.s3_digests,
            }
        ) != old_record:
            write_record(file, new_record)
        return self._result


def list_required_feature_kinds(settings: StudySettings) -> list[Features]:
    """List the kinds that come from images or from --features, and not from annotations."""
    kinds = {source.kind for source in list_feature_sources(settings)}
    if settings.categories.file:
        kinds.discard(Features.CATEGORIES)
    return [kind for kind in Features if kind in kinds]


def get_image_directories(corpus: Corpus, settings: DataSettings) -> tuple[StoragePath, ...]:
    return settings.images or ((corpus.root / "images",) if corpus.generated else ())


def attach_image_inputs(
    corpus: Corpus,
    settings: StudySettings,
    need_images: bool = True,
    scanner: ImageScanner | None = None,
) -> StudyInputs:
    """Locate the corpus's visual inputs, and validate the other files that `settings` names."""
    if corpus.has_custom_layout and settings.features:
        raise InputError("--features belongs to Multi30k's layout. Give your own corpus --images.")
    has_image_names = any(sentence.image for sentence in corpus.splits[TRAIN].sentences)
    if not has_image_names and (
        settings.images or (need_images and list_feature_sources(settings))
    ):
        raise InputError(
            f"{corpus.root} names no images. Add an image column or list, name the column with "
            "--set columns.image=NAME, or use `--variants text` without --images."
        )
    inputs = _locate_image_inputs(corpus, settings, need_images, scanner or ImageScanner(settings))
    inputs = _attach_annotations(inputs, settings)
    inputs.resolve_verdict_split(settings.verdict.split)
    find_resources(settings.meteor_resources, corpus.pair.target)
    if settings.concreteness:
        read_ratings(settings.concreteness)
    return inputs


def _attach_annotations(inputs: StudyInputs, settings: StudySettings) -> StudyInputs:
    corpus, file = inputs.corpus, settings.categories.file
    if not (
        file
        and any(source.kind is Features.CATEGORIES for source in list_feature_sources(settings))
    ):
        return inputs
    annotations = Annotations(file)
    error_message = annotations.describe_missing_images(
        [s.image for x in corpus.splits.values() for s in x.sentences]
    )
    if error_message and settings.missing_images == "stop":
        raise InputError(f"{error_message} Or {_MISSING_IMAGES_HINT}")
    if settings.missing_images == "drop":
        selected = {
            n: [s for s in x.sentences if s.image in annotations] for n, x in corpus.splits.items()
        }
        corpus = corpus.select_sentences(selected, f"{file} has none of its images")
    elif not any(sentence.image in annotations for sentence in corpus.splits[TRAIN].sentences):
        raise InputError(error_message)
    return replace(inputs, corpus=corpus, annotations=annotations)


def _locate_image_inputs(
    corpus: Corpus, settings: StudySettings, need_images: bool, scanner: ImageScanner
) -> StudyInputs:
    directories = get_image_directories(corpus, settings)
    kinds = list_required_feature_kinds(settings)
    if settings.features and Features.CATEGORIES in kinds:
        raise InputError("A detector needs --images. With --features, give --categories.")
    if settings.features:
        # Beside precomputed features, images only illustrate the report, and may be incomplete.
        inputs = _attach_feature_files(corpus, settings.features, kinds, settings)
        image_files = (
            scanner.scan_corpus(inputs.corpus, directories)[0] if directories and kinds else {}
        )
        return StudyInputs(inputs.corpus, image_files, inputs.feature_files)
    if directories:
        return _attach_image_files(corpus, *scanner.scan_corpus(corpus, directories), settings)
    if kinds and need_images:
        raise InputError(
            "These variants need images: give --images a directory of them, or --features a "
            "directory of precomputed .npy files. `--variants text` needs neither."
        )
    return StudyInputs(corpus)


def _attach_image_files(
    corpus: Corpus, image_files: dict[str, ImageFile], error_message: str, settings: DataSettings
) -> StudyInputs:
    if error_message and settings.missing_images == "stop":
        raise InputError(
            f"{error_message} Add them to --images, or choose --test-splits; or "
            f"{_MISSING_IMAGES_HINT}"
        )
    sentences_with_images = {
        name: [sentence for sentence in split.sentences if sentence.image in image_files]
        for name, split in corpus.splits.items()
    }
    if settings.missing_images == "blank" and sentences_with_images[TRAIN]:
        return StudyInputs(corpus, image_files)
    return StudyInputs(
        corpus.select_sentences(sentences_with_images, "none of its images was found"), image_files
    )


def _attach_feature_files(
    corpus: Corpus, directory: StoragePath, kinds: list[Features], settings: DataSettings
) -> StudyInputs:
    if not directory.is_dir():
        example = get_official_feature_file(directory, TRAIN, Features.POOLED).name
        raise InputError(
            f"{directory} is not a directory. Give --features the one that has {example}."
        )
    # With no image variant, the pooled files still decide which splits are used.
    paths = {
        name: [
            get_official_feature_file(directory, name, kind) for kind in kinds or [Features.POOLED]
        ]
        for name in corpus.splits
    }
    missing_files = {
        name: path for name, files in paths.items() for path in files if not path.is_file()
    }
    if missing_files and settings.missing_images == "stop":
        raise InputError(
            f"{directory} lacks {', '.join(path.name for path in missing_files.values())}. "
            f"Add the files, or choose --test-splits; or {_MISSING_IMAGES_HINT}"
        )
    selected = {
        name: [] if name in missing_files else list(s.sentences)
        for name, s in corpus.splits.items()
    }
    if settings.missing_images == "drop" or TRAIN in missing_files:
        corpus = corpus.select_sentences(selected, f"{directory} has no features for it")
    files = {
        kind: {
            name: FeatureFile(
                get_official_feature_file(directory, name, kind), split.original_count, kind
            )
            for name, split in corpus.splits.items()
            if name not in missing_files
        }
        for kind in kinds
    }
    for by_split in files.values():
        for file in by_split.values():
            if file.shape[1:] != (expected := by_split[TRAIN].shape[1:]):
                raise InputError(
                    f"{file.path} has rows of shape {file.shape[1:]}, and the training features "
                    f"{expected}. Every split needs features from the same network."
                )
    return StudyInputs(corpus, feature_files=files)


def check_feature_values(inputs: StudyInputs) -> None:
    for by_split in inputs.feature_files.values():
        for name, file in by_split.items():
            for _ in file.read_chunks(
                [sentence.row for sentence in inputs.corpus.splits[name].sentences]
            ):
                pass  # reading validates each chunk
