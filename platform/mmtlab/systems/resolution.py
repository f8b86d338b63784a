"""Creates the spec of a stored model, of `hf:NAME` or of `FILE.py:CLASS`.

`studies/systems.py` resolves every `SYSTEM` argument. It adds studies and registered models.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mmtlab.corpus.parallel import Pair
from mmtlab.models.hugging_face_loading import infer_pair
from mmtlab.storage import StoragePath, parse_storage_path
from mmtlab.systems.hugging_face import HuggingFaceSpec
from mmtlab.systems.image_text import ImageTextSpec, is_image_text_model
from mmtlab.systems.settings import DEFAULT_PAIR, SystemOptions
from mmtlab.systems.specs import StoredModelSpec, SystemSpec
from mmtlab.systems.user_class import ClassSpec
from mmtlab.utils.errors import InputError

HUB_SCHEME, REGISTRY_SCHEME = "hf:", "models:"
_CLASS_PATTERN = re.compile(r"(?P<file>.+\.py)(?::(?P<name>[^:/]*))?")


@dataclass(frozen=True)
class NamedSystem:
    """A resolved system. The seeds of one variant share its `name`."""

    name: str
    spec: SystemSpec
    pair: Pair
    seed: int | None = None
    # The stored model whose normalisation the translations have. None: they are raw, cased text.
    stored_model: StoredModelSpec | None = None
    # The names of other systems of its study, if they exist.
    baseline: str | None = None  # the text-only variant, or an ensemble's text-only counterpart
    control: str | None = None  # the same variant, trained on wrong images
    is_control: bool = False  # trained on wrong images, and to be evaluated with wrong images

    @property
    def label(self) -> str:
        return self.name if self.seed is None else f"{self.name}-seed{self.seed}"


def is_external_system(argument: str) -> bool:
    """Whether `argument` is `hf:NAME` or `FILE.py:CLASS`."""
    return argument.lower().startswith(HUB_SCHEME) or bool(_CLASS_PATTERN.fullmatch(argument))


def is_bare_model_name(argument: str) -> bool:
    """Whether `argument` can only be a Hugging Face model's name or directory, without `hf:`."""
    if is_external_system(argument) or argument.startswith(REGISTRY_SCHEME):
        return False
    directory = parse_storage_path(argument)
    is_path = directory.is_dir() or argument.count("/") > 1  # a name on the Hub has at most one
    return not is_path or (directory / "config.json").is_file()


def resolve_external_system(argument: str, options: SystemOptions) -> NamedSystem:
    """Resolve an `argument` for which `is_external_system` is true."""
    if argument.lower().startswith(HUB_SCHEME):
        return _resolve_hub_model(argument[len(HUB_SCHEME) :].strip(), options)
    match = _CLASS_PATTERN.fullmatch(argument)
    if not (match and match["name"]):
        raise InputError(f"{argument} names no class. Give FILE.py:CLASS.")
    spec = ClassSpec.from_file(parse_storage_path(match["file"]), match["name"], options)
    _check_pair(argument, spec.pair, options)
    return NamedSystem(spec.class_name, spec, spec.pair)


def resolve_stored_model(
    name: str, directories: Sequence[StoragePath], options: SystemOptions
) -> NamedSystem:
    """Resolve a phrase-based model, or the ensemble of the bundles in `directories`."""
    spec = StoredModelSpec.from_directories(directories, options.beam)
    _check_pair(str(directories[0]), spec.pair, options)
    return NamedSystem(name, spec, spec.pair, stored_model=spec)


def _resolve_hub_model(name: str, options: SystemOptions) -> NamedSystem:
    if not name:
        raise InputError("hf: names no model. Give hf:NAME, as in hf:google-t5/t5-small.")
    pair = options.pair or infer_pair(name) or DEFAULT_PAIR
    spec_class = ImageTextSpec if is_image_text_model(name) else HuggingFaceSpec
    return NamedSystem(Path(name).name, spec_class.from_name(name, pair, options), pair)


def _check_pair(argument: str, pair: Pair, options: SystemOptions) -> None:
    if options.pair not in (None, pair):
        raise InputError(
            f"{argument} translates {pair}, and this command's systems must translate "
            f"{options.pair}."
        )
