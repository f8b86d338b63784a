"""A phrase-based model in a directory: `phrases.json`, and Thot's tables in a zip."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING
from zipfile import BadZipFile

from pydantic import ValidationError

from mmtlab.corpus.parallel import Pair
from mmtlab.phrase_based.settings import PhraseSettings, check_installed
from mmtlab.storage import StoragePath, copy_file, get_local_file, read_record
from mmtlab.text.normalise import normalise_lines
from mmtlab.utils.errors import InputError
from mmtlab.utils.settings import validated_dataclass

if TYPE_CHECKING:
    from mmtlab.phrase_based.decoder import Decoder

MANIFEST, TABLES = "phrases.json", "tables.zip"  # the manifest is written last


@validated_dataclass
class PhraseManifest:
    pair: Pair
    settings: PhraseSettings
    weights: tuple[float, ...]
    tuning: tuple[float, ...]  # BLEU on the tuning text, before tuning and after each round
    script_aware: bool = False  # see `normalise_lines`; False in models from before 0.8.0


def is_phrase_model(directory: StoragePath) -> bool:
    return (directory / MANIFEST).is_file()


@dataclass(frozen=True)
class PhraseModel:
    directory: StoragePath

    @cached_property
    def manifest(self) -> PhraseManifest:
        try:
            return PhraseManifest(**read_record(self.directory / MANIFEST))
        except (OSError, ValidationError) as error:
            raise InputError(f"The model {self.directory} is damaged: {error}") from None

    def translate(self, sentences: Sequence[str]) -> list[str]:
        """Translate raw `sentences` to lowercased, tokenised text."""
        language, script_aware = self.manifest.pair.source, self.manifest.script_aware
        return self.translate_normalised(
            normalise_lines(sentences, language, script_aware=script_aware)
        )

    def translate_normalised(self, sentences: Sequence[str]) -> list[str]:
        return self._decoder.translate_lines(sentences, self.manifest.weights)

    def copy_to(self, directory: StoragePath) -> None:
        for name in (TABLES, MANIFEST):
            copy_file(self.directory / name, directory / name)

    @cached_property
    def _decoder(self) -> Decoder:
        check_installed()
        from mmtlab.phrase_based.decoder import Decoder

        with TemporaryDirectory() as temporary_directory:
            try:
                shutil.unpack_archive(
                    get_local_file(self.directory / TABLES), temporary_directory, "zip"
                )
            except (OSError, BadZipFile) as error:
                raise InputError(f"The model {self.directory} is damaged: {error}") from None
            return Decoder(Path(temporary_directory), self.manifest.settings)
