"""Reads the sentences, images and test sets of a probe from files."""

import logging
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mmtlab.api.arguments import PathArgument, parse_optional_path, parse_paths
from mmtlab.api.image_files import ImageFiles, check_image_list, read_image_names
from mmtlab.corpus.demo import CATEGORIES, ensure_demo_corpus
from mmtlab.corpus.parallel import TRAIN, VALIDATION, Pair, Sentence
from mmtlab.corpus.reader import Layout, read_corpus
from mmtlab.corpus.stored_split import StoredSplit
from mmtlab.decoding.feature_extractor import ImageInputs
from mmtlab.evaluation.clusters import compute_clusters, digest_feature_rows
from mmtlab.evaluation.metrics import References
from mmtlab.probes.ambiguity import ContrastiveTestSet, LexicalTestSet
from mmtlab.probes.data import ProbeData
from mmtlab.storage import StoragePath, compute_file_digest, get_host_cache, parse_storage_path
from mmtlab.systems.protocols import create_images
from mmtlab.text.lines import read_aligned_lines, read_lines
from mmtlab.utils.errors import InputError
from mmtlab.utils.settings import override_settings
from mmtlab.vision.feature_spec import Features
from mmtlab.vision.images import scan_images
from mmtlab.vision.precomputed import FeatureFile, get_official_feature_file

MAX_SENTENCES = 20_000  # their features are held in memory
_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ProbeFiles(ImageFiles):
    """The files that `run_probes` reads, named as the options of `mmtlab probe`.

    With none of `data`, `input`, `contrastive` and `lexical`, the demo corpus is probed.

    Attributes:
        data: A corpus, in any layout that a study reads.
        split: The split of `data`. Default: `val`.
        overrides: `columns.NAME` or `split_seed`, if the study set them.
        input: A file of source sentences, instead of `data`.
        references: One or more files of references for `input`.
        image_list: A file with the image name of each line of `input`.
        images: One or more directories or archives that contain the images.
        features: One or more `.npy` files with a row per sentence, or their official directory.
        categories: Annotations of the images' objects, for the variant `explicit`.
        missing_images: `stop` raises an error for a missing image; `drop` omits its sentences.
        contrastive: A directory in CoMMuTE's layout.
        lexical: A file of ambiguous words in the MLT layout.
    """

    data: PathArgument | None = None
    split: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    input: PathArgument | None = None
    references: PathArgument | Sequence[PathArgument] = ()
    contrastive: PathArgument | None = None
    lexical: PathArgument | None = None


@dataclass(frozen=True)
class SystemProfile:
    """The properties of a probed system that determine how its input is read."""

    pair: Pair
    cased: bool
    normalise_lines: Callable[[Iterable[str], str], list[str]]
    reads_images: bool
    stored_splits: Sequence[StoredSplit] = ()  # of the studies that trained it


@dataclass(frozen=True)
class ProbeText:
    sources: list[str]
    references: list[list[str]]
    image_names: list[str]
    feature_rows: Sequence[int]  # each sentence's index in `features`
    features: list[FeatureFile]
    training_targets: Sequence[str] = ()  # for Meteor's function words
    has_image_names: bool = True
    line_count: int = 0  # of the files, including the rows that are not used

    def select_rows(self, rows: Sequence[int]) -> ProbeText:
        return replace(
            self,
            sources=[self.sources[row] for row in rows],
            references=[[lines[row] for row in rows] for lines in self.references],
            image_names=[self.image_names[row] for row in rows],
            feature_rows=[self.feature_rows[row] for row in rows],
        )


def read_contrastive_set(files: ProbeFiles, profile: SystemProfile) -> ContrastiveTestSet | None:
    if not files.contrastive:
        return None
    directory = parse_storage_path(files.contrastive)
    return files.locations.read_contrastive_set(directory, profile.pair, profile.reads_images)


def read_lexical_set(files: ProbeFiles, profile: SystemProfile) -> LexicalTestSet | None:
    if not files.lexical:
        return None
    file = parse_storage_path(files.lexical)
    return files.locations.read_lexical_set(file, profile.pair, profile.reads_images)


def read_probe_data(files: ProbeFiles, profile: SystemProfile) -> ProbeData:
    """Read `files.input` or `files.data`, without the rows that the system was trained on."""
    return create_probe_data(*read_held_out_text(files, profile), profile)


def read_held_out_text(
    files: ProbeFiles, profile: SystemProfile, selects_rows: bool = True
) -> tuple[ProbeText, ImageInputs]:
    """Without `selects_rows`, return every row, and look up no image."""
    if files.input:
        text = _read_text_files(files, files.input, profile)
    else:
        text, files = read_corpus_split(files, profile)
    if not selects_rows:
        return text, ImageInputs()
    if len(text.sources) > MAX_SENTENCES:
        raise InputError(
            f"A test set can have up to {MAX_SENTENCES:,} sentences. Give it a sample."
        )
    if files.split != TRAIN:
        text = _remove_training_rows(text, profile.stored_splits, parse_paths(files.images))
    rows, inputs = files.locations.select_rows(text.image_names, profile.reads_images)
    return text.select_rows(rows), inputs


def create_probe_data(text: ProbeText, inputs: ImageInputs, profile: SystemProfile) -> ProbeData:
    features = ImageInputs(features=text.features).select_rows(list(text.feature_rows)).features
    return ProbeData(
        profile.pair,
        text.sources,
        References(
            text.references, profile.pair.target, None, text.training_targets, profile.cased
        ),
        text.image_names,
        create_images(replace(inputs, features=features)),
        find_clusters(text, inputs),
    )


def read_corpus_split(files: ProbeFiles, profile: SystemProfile) -> tuple[ProbeText, ProbeFiles]:
    """Return the split's text, and `files` with a generated corpus's own images and categories."""
    if files.references or files.image_list:
        raise InputError("--ref and --image-list go with --input.")
    if not files.data and (files.images or files.features):
        raise InputError("--images and --features need --data or --input, for their sentences.")
    pair, split_name = profile.pair, files.split or VALIDATION
    root = parse_optional_path(files.data) or ensure_demo_corpus(get_host_cache(), pair)
    layout = override_settings(Layout(), files.overrides)
    stored_split = next(iter(profile.stored_splits), None)
    if not stored_split or stored_split.overlap_kept:  # as in the study
        layout = replace(layout, train_overlap="keep")
    corpus = read_corpus(
        root,
        pair,
        [] if split_name in (TRAIN, VALIDATION) else [split_name],
        layout,
        profile.cased,
        random_split_rows=stored_split.random_split_rows if stored_split else None,
        normaliser=profile.normalise_lines,
    )
    if not files.data:
        _logger.warning("No --data or --input, so this is the demo corpus.")
        files = replace(files, categories=files.categories or root / CATEGORIES)
    if corpus.generated:
        files = replace(files, images=files.images or root / "images")
    split, feature_paths = corpus.splits[split_name], list[StoragePath]()
    for path in parse_paths(files.features):
        official_files = (
            get_official_feature_file(path, split_name, kind)
            for kind in (Features.POOLED, Features.SPATIAL)
        )
        feature_paths += [x for x in official_files if x.is_file()] if path.is_dir() else [path]
    text = ProbeText(
        split.sources,
        split.references,
        [sentence.image for sentence in split.sentences],
        [sentence.row for sentence in split.sentences],
        [FeatureFile(path, split.original_count) for path in feature_paths],
        corpus.splits[TRAIN].targets,
        has_image_names=any(sentence.image for sentence in split.sentences),
        line_count=split.original_count,
    )
    return text, files


def find_clusters(text: ProbeText, inputs: ImageInputs) -> list[int]:
    """Group the rows of `text`, and of `inputs`, by image name and content."""
    content_keys: Sequence[Hashable] = ()
    if inputs.images is not None:
        digests: dict[object, str] = {
            image: compute_file_digest(image)
            for image in set(inputs.images)
            if isinstance(image, StoragePath)
        }
        content_keys = [digests.get(image) for image in inputs.images]
    elif text.features and not text.has_image_names:
        content_keys = digest_feature_rows(text.features[0], list(text.feature_rows))
    return compute_clusters(text.image_names, content_keys)


def _read_text_files(
    files: ProbeFiles, source_file: PathArgument, profile: SystemProfile
) -> ProbeText:
    if files.data or files.split or not files.references:
        raise InputError("--input needs --ref, and replaces --data and --split.")
    check_image_list(files)
    paths = [parse_storage_path(source_file), *parse_paths(files.references)]
    sources, *reference_sets = read_aligned_lines(paths, blank_ends=True)
    for number, (source, reference) in enumerate(zip(sources, reference_sets[0], strict=True), 1):
        if bool(source) != bool(reference):
            blank_file, other_file = paths[bool(source)], paths[not source]
            raise InputError(f"{blank_file}, line {number}: blank, unlike {other_file}.")
    names = [f"line {number}" for number in range(1, len(sources) + 1)]
    if files.image_list:
        names = read_image_names(files.image_list, sources, paths[0], allow_blank=False)
    if not (rows := [row for row, source in enumerate(sources) if source]):
        raise InputError(f"{paths[0]} is empty.")

    def normalise_rows(lines: Sequence[str], language: str) -> list[str]:
        return profile.normalise_lines((lines[row] for row in rows), language)

    return ProbeText(
        normalise_rows(sources, profile.pair.source),
        [normalise_rows(lines, profile.pair.target) for lines in reference_sets],
        [names[row] for row in rows],
        rows,
        [FeatureFile(path, len(read_lines(paths[0]))) for path in parse_paths(files.features)],
        has_image_names=bool(files.image_list),
        line_count=len(sources),
    )


def _remove_training_rows(
    text: ProbeText, stored_splits: Sequence[StoredSplit], image_directories: Sequence[StoragePath]
) -> ProbeText:
    rows = zip(text.sources, text.image_names, *text.references, strict=True)
    sentences = [
        Sentence(source, target, image, 0, (*filter(None, extra_references),))
        for source, image, target, *extra_references in rows
    ]
    image_digests, training_rows = {}, set[int]()
    if image_directories and any(split.training_images for split in stored_splits):
        image_digests = scan_images(text.image_names, image_directories).file_digests
    for split in stored_splits:
        indices = split.find_training_rows(sentences, image_digests)
        # A published test split stays whole despite a few repeats, so its scores are comparable.
        if not split.overlap_kept or 2 * len(indices) > len(sentences):
            training_rows |= indices
    if not training_rows:
        return text
    message = (
        f"{len(training_rows):,} of the {len(sentences):,} rows repeat a pair or an image that the "
        "model was trained on"
    )
    if not (held_out_rows := [row for row in range(len(sentences)) if row not in training_rows]):
        raise InputError(f"{message}. Give held-out rows, or --data with --split train.")
    _logger.warning("%s, and are left out.", message)
    return text.select_rows(held_out_rows)
