"""Writes the files that runs read: text, subwords and features."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from mmtlab.cluster.executor import Executor
from mmtlab.corpus.parallel import TRAIN, VALIDATION, Split
from mmtlab.evaluation.bleu import select_bleu_tokeniser
from mmtlab.models.fusion.registry import find_variant
from mmtlab.models.spec import BaseModelSpec, ModelSettings, ModelSpec
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.probes.adversaries import AdversaryGenerator
from mmtlab.storage import (
    compute_digest,
    compute_file_digest,
    is_absent,
    read_record,
    write_record,
)
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_settings import (
    FeatureSource,
    is_setting_enabled,
    list_feature_sources,
    resolve_pretraining,
)
from mmtlab.studies.data.base_model import prepare_base_model
from mmtlab.studies.data.conditions import UNMODIFIED, ConditionWriter, InputCondition
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.studies.data.lengths import check_long_row_count, count_long_rows
from mmtlab.text.masking import mask_sentences
from mmtlab.training.data import FeatureChunks, PreparedData, SplitFiles
from mmtlab.training.run import Run, RunSpec
from mmtlab.training.settings import TrainingSettings
from mmtlab.utils.hardware import Precision
from mmtlab.vision.alignment import Aligner, AlignmentSpec
from mmtlab.vision.categories import Categories, read_class_names, select_detected_categories
from mmtlab.vision.feature_spec import Features, FeatureSpec, parse_features, resolve_feature_spec
from mmtlab.vision.store import FeatureStore

ProgressCallback = Callable[[int, int], None]  # takes the completed count and the total count


@dataclass(frozen=True)
class PreparedStudy:
    """The stored inputs and the execution options that all runs of a study share."""

    output_directory: OutputDirectory
    workers: int  # per run
    base_model: BaseModelSpec | None
    subwords_key: str
    vocabulary_sizes: tuple[int, int]  # source and target
    text_keys: dict[str, str]  # by split
    feature_keys: dict[FeatureSource, dict[str, str]]  # by source and split
    image_shapes: dict[FeatureSource, tuple[int, ...]]
    feature_specs: dict[FeatureSource, FeatureSpec]  # empty with precomputed features
    precision: Precision
    blank_images: bool
    whole_words: bool
    pretraining_text_key: str | None
    condition_writer: ConditionWriter
    alignment: AlignmentSpec | None
    # Returns the key of a split's category features.
    write_aligned_features: Callable[[str, InputCondition], str] | None
    masked_text_key: str | None  # the training text with masked sources
    negative_text_key: str | None  # the training text with adversarial sources
    bleu_tokeniser: str  # for the validation BLEU that selects epochs and trials
    long_row_count: int  # training rows past training.max_length

    def create_run(self, spec: RunSpec) -> Run:
        return Run(self.output_directory.runs_directory, self.output_directory.data_directory, spec)

    def get_split_files(
        self, source: FeatureSource | None, split: str, condition: InputCondition = UNMODIFIED
    ) -> SplitFiles:
        files = SplitFiles(
            self.text_keys[split], self.feature_keys[source][split] if source else None
        )
        if (
            self.write_aligned_features
            and source
            and source.kind is Features.CATEGORIES
            and condition != UNMODIFIED
        ):
            files = replace(files, features=self.write_aligned_features(split, condition))
            condition = replace(condition, shuffle_seed=None)
        return self.condition_writer.apply_condition(files, split, condition)

    def get_training_files(
        self, source: FeatureSource | None, training: TrainingSettings, condition: InputCondition
    ) -> SplitFiles:
        return replace(
            self.get_split_files(source, TRAIN, condition),
            masked=self.masked_text_key if training.masked_share else None,
            negatives=self.negative_text_key if training.margin_weight else None,
        )

    def find_feature_source(self, run: Run) -> FeatureSource | None:
        """Return the source of the features that `run`'s model translates with, if it reads any."""
        return self.find_training_source(run) if run.spec.blueprint.image_shape else None

    def find_training_source(self, run: Run) -> FeatureSource | None:
        if find_variant(run.spec.blueprint.variant).features is Features.CATEGORIES:
            return next(
                source for source in self.feature_keys if source.kind is Features.CATEGORIES
            )
        train_key = run.spec.train.features
        return next(
            (source for source, files in self.feature_keys.items() if files[TRAIN] == train_key),
            None,
        )

    def get_feature_spec(self, run: Run) -> FeatureSpec | None:
        return self.feature_specs.get(source) if (source := self.find_feature_source(run)) else None

    def get_alignment_spec(self, run: Run) -> AlignmentSpec | None:
        source = self.find_feature_source(run)
        return self.alignment if source and source.kind is Features.CATEGORIES else None

    def create_model_spec(
        self, variant: str, model: ModelSettings, source: FeatureSource | None
    ) -> ModelSpec:
        shape = self.image_shapes[source] if source else ()
        has_blanks = (
            self.blank_images and source is not None and source.kind is not Features.CATEGORIES
        )
        spec = ModelSpec(
            variant, model, *self.vocabulary_sizes, shape, has_blanks, self.whole_words
        )
        spec = replace(spec, base_model=self.base_model)
        if find_variant(variant).training_only:
            return replace(spec, image_shape=(), training_image_shape=shape)
        return spec


def resolve_precision(settings: StudySettings, executor: Executor) -> Precision:
    """Resolve `auto` once per output directory, so that another host retrains nothing."""
    if settings.precision != "auto":
        return settings.precision
    precision_file = OutputDirectory(settings.output_directory).precision_file
    if not is_absent(precision_file):
        precision: Precision = read_record(precision_file)["precision"]
        return precision
    return executor.precision


def check_networks(settings: StudySettings) -> None:
    for source in (source for source in list_feature_sources(settings) if source.network):
        parse_features(source.apply_to(settings.backbone), source.kind)


def extract_features(
    settings: StudySettings,
    inputs: StudyInputs,
    source: FeatureSource,
    executor: Executor,
    on_progress: ProgressCallback,
) -> tuple[FeatureStore, int]:
    """Add the corpus's missing images to the store. Return it, and the number extracted."""
    feature_spec = resolve_feature_spec(
        source.apply_to(settings.backbone), source.kind, resolve_precision(settings, executor)
    )
    store = FeatureStore(settings.cache, feature_spec)
    stored_digests = store.list_digests()
    new_images = {
        image.digest: image
        for image in inputs.images.values()
        if image.digest not in stored_digests
    }
    if new_images:
        done_count = 0
        on_progress(done_count, len(new_images))
        for added_count in executor.extract_features(store, list(new_images.values())):
            done_count += added_count
            on_progress(done_count, len(new_images))
    return store, len(new_images)


def prepare_study(
    settings: StudySettings, inputs: StudyInputs, executor: Executor, on_progress: ProgressCallback
) -> PreparedStudy:
    output_directory = OutputDirectory(settings.output_directory)
    data, splits = PreparedData(output_directory.data_directory), inputs.corpus.splits
    check_networks(settings)  # validate every network before extracting with any
    alignment = None
    if any(source.kind is Features.CATEGORIES for source in list_feature_sources(settings)):
        alignment = AlignmentSpec.from_settings(settings.categories)
    text_keys = {name: data.add_text(split) for name, split in splits.items()}
    training_sets = [(splits[TRAIN], settings.training)]
    if pretraining_split := inputs.corpus.pretraining:
        training_sets.append((pretraining_split, resolve_pretraining(settings).training))
    sentences = [sentence for split, _ in training_sets for sentence in split.sentences]
    if base_model := prepare_base_model(settings, inputs.corpus, executor):
        subwords_key = data.add_base_model(base_model)
    else:
        subwords_key = data.add_subwords(
            Split(sentences, len(sentences)), settings.subwords, inputs.corpus.cased
        )
    tokenizer, target_vocabulary_size = data.load_tokenizer(subwords_key), 0
    long_row_counts = []
    for (split, training), role in zip(training_sets, ("training", "pretraining"), strict=False):
        examples = data.load_examples(SplitFiles(data.add_text(split), None), tokenizer)
        target_vocabulary_size = max(target_vocabulary_size, examples.target_vocabulary_size)
        long_row_counts.append(
            count_long_rows(examples.sources, examples.targets, training.max_length)
        )
        check_long_row_count(long_row_counts[-1], len(split), training.max_length, role)

    precision = resolve_precision(settings, executor)
    if settings.precision == "auto":
        write_record(output_directory.precision_file, {"precision": precision})
    feature_keys: dict[FeatureSource, dict[str, str]] = {}
    condition_writer = ConditionWriter(data, inputs, subwords_key)
    feature_specs, write_aligned_features = {}, None
    for source in list_feature_sources(settings):
        store = (
            extract_features(settings, inputs, source, executor, on_progress)[0]
            if source.network
            else None
        )
        if store:
            feature_specs[source] = store.spec
        files = feature_keys[source] = {}
        if alignment and source.kind is Features.CATEGORIES:
            categories = _load_categories(inputs, store, alignment.confidence)
            write_aligned_features = partial(
                condition_writer.write_aligned_features, Aligner(alignment), categories
            )
            files |= {name: write_aligned_features(name, UNMODIFIED) for name in splits}
            continue
        for name, split in splits.items():  # the training split comes first
            key, chunks = (
                _read_cached_features(inputs, store, name)
                if store
                else _read_precomputed_features(inputs, source, name)
            )
            files[name] = data.add_features(
                key, len(split), chunks, shape_template=files.get(TRAIN)
            )
    training, train_sources = settings.training, splits[TRAIN].sources
    masked_text_key = negative_text_key = None
    if is_setting_enabled(settings, "training.masked_share"):
        masked_text_key = condition_writer.write_text(
            TRAIN, mask_sentences(train_sources, training.masked_words)
        )
    if is_setting_enabled(settings, "training.margin_weight") and training.negatives != "images":
        negative_text_key = condition_writer.write_text(
            TRAIN,
            AdversaryGenerator(train_sources, settings.concreteness).generate_sentences(
                training.negatives
            ),
        )
    return PreparedStudy(
        output_directory=output_directory,
        workers=settings.workers,
        base_model=base_model,
        subwords_key=subwords_key,
        vocabulary_sizes=(len(tokenizer), target_vocabulary_size),
        text_keys=text_keys,
        feature_keys=feature_keys,
        image_shapes={
            source: data.get_feature_shape(files[TRAIN]) for source, files in feature_keys.items()
        },
        feature_specs=feature_specs,
        precision=precision,
        blank_images=settings.missing_images == "blank",
        whole_words=tokenizer.is_word_level,
        pretraining_text_key=data.add_text(pretraining_split) if pretraining_split else None,
        condition_writer=condition_writer,
        alignment=alignment,
        write_aligned_features=write_aligned_features,
        masked_text_key=masked_text_key,
        negative_text_key=negative_text_key,
        long_row_count=long_row_counts[0],
        bleu_tokeniser=select_bleu_tokeniser(
            inputs.corpus.pair.target, inputs.corpus.cased, splits[VALIDATION].targets
        ),
    )


def _load_categories(
    inputs: StudyInputs, store: FeatureStore | None, min_confidence: float
) -> dict[str, Categories]:
    """Return the annotated or detected categories, by image name."""
    if store is None:
        assert inputs.annotations
        sentences = (s for split in inputs.corpus.splits.values() for s in split.sentences)
        return {s.image: inputs.annotations.get_categories(s.image) for s in sentences}
    images, classes = list(inputs.images), read_class_names(store.spec.backbone)
    return {
        images[index]: select_detected_categories(confidences, classes, min_confidence)
        for indices, chunk in store.read_chunks([image.digest for image in inputs.images.values()])
        for index, confidences in zip(indices, chunk.tolist(), strict=True)
    }


def _read_precomputed_features(
    inputs: StudyInputs, source: FeatureSource, split: str
) -> tuple[str, FeatureChunks]:
    files = inputs.feature_files[source.kind]
    rows = [sentence.row for sentence in inputs.corpus.splits[split].sentences]
    if split not in files:
        return compute_digest(files[TRAIN].shape[1:], len(rows)), ()
    key = compute_digest(compute_file_digest(files[split].path), rows)
    return key, files[split].read_chunks(rows)


def _read_cached_features(
    inputs: StudyInputs, store: FeatureStore, split: str
) -> tuple[str, FeatureChunks]:
    images = inputs.get_image_digests(split)
    return compute_digest(store.spec.key, images), store.read_chunks(images)
