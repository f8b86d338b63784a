"""Picklable descriptions of translation systems, which workers load."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

from mmtlab.corpus.parallel import Pair
from mmtlab.decoding.bundle import Bundle
from mmtlab.decoding.manifest import Manifest, StoredBundle, merge_manifests
from mmtlab.phrase_based.model import PhraseManifest, PhraseModel, is_phrase_model
from mmtlab.phrase_based.settings import check_installed
from mmtlab.storage import StoragePath, compute_digest, compute_file_digest
from mmtlab.systems.protocols import TranslationSystem
from mmtlab.systems.stored import BundleSystem, PhraseBasedSystem
from mmtlab.text.normalise import normalise_lines
from mmtlab.utils.errors import InputError


class SystemSpec(Protocol):
    @property
    def key(self) -> str:
        """A digest of the files and settings that determine the system's outputs."""

    @property
    def description(self) -> str:
        """A name for messages, which contains no path."""

    @property
    def reads_images(self) -> bool: ...

    @property
    def can_score(self) -> bool:
        """Whether `load_system` returns a `ScoringSystem`."""

    @property
    def is_neural(self) -> bool:
        """Whether a worker should run it on a GPU."""

    def load_system(self) -> TranslationSystem:
        """Load the system. `load_checked_system` also validates what it returns."""


@dataclass(frozen=True)
class StoredModelSpec:
    """A bundle, an ensemble of bundles, or a phrase-based model.

    It reads raw text, and its translations have the form that `normalise_lines` gives.
    """

    directories: tuple[StoragePath, ...]
    manifest: Manifest | PhraseManifest
    beam: int | None = None  # None: the bundle's own width

    @classmethod
    def from_directories(cls, directories: Sequence[StoragePath], beam: int | None = None) -> Self:
        if not any(map(is_phrase_model, directories)):
            bundles = [StoredBundle.read_directory(directory) for directory in directories]
            return cls(tuple(directories), merge_manifests(bundles), beam)
        if len(directories) > 1:
            raise InputError("A phrase-based model translates alone, and not in an ensemble.")
        check_installed()
        return cls(tuple(directories), PhraseModel(directories[0]).manifest)

    @property
    def pair(self) -> Pair:
        return self.manifest.pair

    @property
    def is_neural(self) -> bool:
        return isinstance(self.manifest, Manifest)

    @property
    def can_score(self) -> bool:
        return self.is_neural

    @property
    def reads_images(self) -> bool:
        members = self.manifest.members if isinstance(self.manifest, Manifest) else ()
        return any(member.blueprint.image_shape for member in members)

    @property
    def cased(self) -> bool:
        return isinstance(self.manifest, Manifest) and self.manifest.cased

    def normalise_lines(self, lines: Iterable[str], language: str) -> list[str]:
        """Normalise `lines` as the model's training text was."""
        if isinstance(self.manifest, Manifest):
            return self.manifest.normalise_lines(lines, language)
        return normalise_lines(lines, language, script_aware=self.manifest.script_aware)

    @property
    def description(self) -> str:
        names = " + ".join(directory.name for directory in self.directories)
        return f"the {'bundle' if self.is_neural else 'phrase-based model'} {names}"

    @cached_property
    def key(self) -> str:
        digests = [
            sorted(compute_file_digest(file) for file in directory.glob("*") if file.is_file())
            for directory in self.directories
        ]
        return compute_digest(*digests, self.beam or 0)

    def load_system(self) -> TranslationSystem:
        if self.is_neural:
            return BundleSystem(Bundle.load(*self.directories), self.beam)
        return PhraseBasedSystem(PhraseModel(self.directories[0]))
