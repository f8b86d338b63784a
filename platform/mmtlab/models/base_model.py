"""Pins the Hugging Face encoder-decoder that the architecture `pretrained` tunes, and loads it."""

import functools
from pathlib import Path
from typing import Any

from mmtlab.corpus.parallel import Pair
from mmtlab.models.hugging_face_loading import (
    load_network,
    load_pretrained_tokenizer,
    resolve_language_prompt,
)
from mmtlab.models.spec import BaseModelSpec, ModelSettings
from mmtlab.text.hugging_face import HuggingFaceTokenizer, LanguagePrompt
from mmtlab.utils.errors import InputError
from mmtlab.vision import hub


def resolve_base_model(settings: ModelSettings, pair: Pair) -> BaseModelSpec:
    """Pin `settings.pretrained`. Raise `InputError` unless it is a translator for `pair`."""
    name = settings.pretrained
    assert name is not None
    try:
        prompt = resolve_language_prompt(name, pair, settings.prefix, settings.codes)
    except InputError as error:  # it names the settings of synthesis
        raise InputError(str(error).replace("synthesis.", "model.")) from None
    is_local = Path(name).expanduser().is_dir()
    return BaseModelSpec(
        name=str(Path(name).expanduser().absolute()) if is_local else name,
        revision=None if is_local else hub.find_model_directory(name).name,
        weights_digest=hub.compute_model_digest(name),
        prefix=prompt.prefix,
        language_tokens=prompt.language_tokens,
        config_digest=hub.compute_config_digest(name) if is_local else None,
    )


def find_base_directory(spec: BaseModelSpec) -> str:
    """Return the directory of the pinned revision, which is downloaded if it is not cached."""
    if spec.revision is None and not Path(spec.name).is_dir():
        raise InputError(
            f"The base model's directory {spec.name} does not exist. Only the trained weights are "
            "stored, so restore the base model at that path."
        )
    if spec.config_digest and spec.config_digest != hub.compute_config_digest(spec.name):
        raise InputError(
            f"{spec.name} has another config or tokenizer than this model was trained with."
        )
    return str(hub.find_model_directory(spec.name, spec.revision))


@functools.lru_cache(4)
def load_base_tokenizer(spec: BaseModelSpec) -> HuggingFaceTokenizer:
    prompt = LanguagePrompt(spec.prefix, spec.language_tokens)
    return load_pretrained_tokenizer(find_base_directory(spec), prompt)


def load_base_network(spec: BaseModelSpec) -> Any:
    """Return the network that all of a process's translators share. Do not modify it."""
    directory = find_base_directory(spec)
    modification_time = max(file.stat().st_mtime_ns for file in Path(directory).iterdir())
    return _load_cached_network(directory, spec.weights_digest, modification_time)


@functools.lru_cache(1)
def _load_cached_network(directory: str, weights_digest: str, modification_time: int) -> Any:
    return load_network(directory, weights_digest)
