"""Loads a `SYSTEM` argument, to translate and score lists of sentences."""

from collections.abc import Iterable, Sequence
from typing import Any

from mmtlab.api.arguments import PathArgument, convert_to_strings
from mmtlab.decoding.columns import Images, convert_image_inputs, convert_sentences
from mmtlab.studies.systems import resolve_system
from mmtlab.systems.checks import CheckedScoringSystem, load_checked_system
from mmtlab.systems.protocols import Image, create_images
from mmtlab.systems.resolution import NamedSystem
from mmtlab.systems.settings import SystemOptions
from mmtlab.utils.errors import InputError


class LoadedSystem:
    """A system that `load_system` returns.

    Attributes:
        name: The name of its model, directory or class.
        pair: Its languages, such as `en-de`.
        can_score: Whether `score` is available.
    """

    def __init__(self, system: NamedSystem) -> None:
        self.name, self.pair, self.can_score = system.label, str(system.pair), system.spec.can_score
        self._system = load_checked_system(system.spec)

    def translate(self, sentences: Iterable[str], images: Images | None = None) -> list[str]:
        """Translate raw sentences.

        Args:
            sentences: A list or a pandas column. A blank or missing value gives an empty string.
            images: A path, a file's bytes or a PIL image for each sentence.

        Returns:
            One translation per sentence. A stored model's have the form of its training targets.

        Raises:
            InputError: An argument is invalid, or the system's output is.
        """
        return self._system.translate(
            convert_sentences(sentences, "sentences"), _wrap_images(images)
        )

    def score(
        self, sentences: Iterable[str], translations: Iterable[str], images: Images | None = None
    ) -> list[float]:
        """Score given translations.

        Args:
            sentences: As for `translate`.
            translations: One raw translation per sentence.
            images: As for `translate`.

        Returns:
            The mean log-probability per token of each translation, or NaN for a blank sentence.
            With `guidance`, the guided score per source word.

        Raises:
            InputError: The system cannot score, or an argument or the system's output is invalid.
        """
        if not isinstance(self._system, CheckedScoringSystem):
            raise InputError(f"{self.name} translates only: it has no `score` method.")
        sources = convert_sentences(sentences, "sentences")
        targets = convert_sentences(translations, "translations")
        if len(targets) != len(sources):
            raise InputError(f"{len(sources):,} sentences came with {len(targets):,} translations.")
        return self._system.score(sources, targets, _wrap_images(images))


def load_system(system: PathArgument | Sequence[PathArgument], **options: Any) -> LoadedSystem:
    """Load any system that `mmtlab translate` accepts.

    Args:
        system: A stored model, a study's directory, `models:/NAME@champion`, `hf:NAME`,
            `FILE.py:CLASS`, or a list of bundles that form an ensemble.
        options: The command's system options, such as `pair`, `beam`, `prompt`, `prefix`,
            `codes`, `guidance` and `guidance_weight`.

    Returns:
        The system, on the best available device.

    Raises:
        InputError: If the system is missing or does not translate `pair`, or an option is invalid.
    """
    return LoadedSystem(resolve_system(convert_to_strings(system), SystemOptions.parse(**options)))


def _wrap_images(images: Images | None) -> list[Image] | None:
    return create_images(convert_image_inputs(images, (), None))
