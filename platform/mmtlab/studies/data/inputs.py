"""A study's corpus and images, once they are read and checked."""

from dataclasses import dataclass, field

from mmtlab.corpus.parallel import TRAIN, VALIDATION, Corpus, Sentence
from mmtlab.corpus.stored_split import StoredSplit
from mmtlab.evaluation.clusters import compute_clusters, digest_feature_rows
from mmtlab.evaluation.meteor.resources import find_resources
from mmtlab.evaluation.metrics import References
from mmtlab.phrase_based.training import PhraseCorpus
from mmtlab.studies.config.settings import DataSettings
from mmtlab.utils.errors import create_unknown_name_error
from mmtlab.vision.categories import Annotations
from mmtlab.vision.feature_spec import Features
from mmtlab.vision.images import ImageFile
from mmtlab.vision.precomputed import FeatureFile


@dataclass(frozen=True)
class StudyInputs:
    corpus: Corpus
    images: dict[str, ImageFile] = field(default_factory=dict)  # by name
    feature_files: dict[Features, dict[str, FeatureFile]] = field(default_factory=dict)  # by split
    annotations: Annotations | None = None
    phrase_texts: dict[str, PhraseCorpus] = field(default_factory=dict)  # by the system's name
    long_row_count: int = 0  # training rows past training.max_length, once they are counted

    def create_stored_split(self) -> StoredSplit:
        digests = {name: image.digest for name, image in self.images.items()}
        return StoredSplit.from_corpus(self.corpus, digests)

    def resolve_verdict_split(self, requested: str | None) -> str:
        """Return `requested`, or else the first test split, or else the validation split."""
        held_out = [name for name in self.corpus.splits if name != TRAIN]
        if requested and requested not in held_out:
            raise create_unknown_name_error("verdict.split", requested, held_out)
        return requested or next((name for name in held_out if name != VALIDATION), VALIDATION)

    def create_references(self, split: str, settings: DataSettings) -> References:
        corpus, language = self.corpus, self.corpus.pair.target
        resources = find_resources(settings.meteor_resources, language)
        reference_sets, training = corpus.splits[split].references, corpus.splits[TRAIN].targets
        return References(reference_sets, language, resources, training, corpus.cased)

    def get_image_identities(self, split: str) -> list[str]:
        """Return a key per sentence that is equal for equal images, and empty for no image."""
        if self.images and not self.feature_files:
            return self.get_image_digests(split)
        sentences = self.corpus.splits[split].sentences
        return [s.image * (not self.feature_files or self.has_image(split, s)) for s in sentences]

    def find_clusters(self, split: str) -> list[int]:
        """Group the sentences of `split` by image name and content, for statistical tests."""
        sentences = self.corpus.splits[split].sentences
        names = [sentence.image for sentence in sentences]
        files = [by_split[split] for by_split in self.feature_files.values() if split in by_split]
        if files and not any(names):
            rows = [sentence.row for sentence in sentences]
            return compute_clusters(names, digest_feature_rows(files[0], rows))
        return compute_clusters(names, self.get_image_digests(split))

    def has_image(self, split: str, sentence: Sentence) -> bool:
        if self.feature_files:
            return all(split in files for files in self.feature_files.values())
        return sentence.image in self.images

    def get_image_digests(self, split: str) -> list[str]:
        """Return a digest per sentence, which is empty for a sentence with no image."""
        images = (self.images.get(s.image) for s in self.corpus.splits[split].sentences)
        return [image.digest if image else "" for image in images]

    def count_blank_images(self, split: str) -> int:
        """Count the sentences of `split` that multimodal models read without an image."""
        sentences = self.corpus.splits[split].sentences if self.images or self.feature_files else ()
        return sum(not self.has_image(split, sentence) for sentence in sentences)
