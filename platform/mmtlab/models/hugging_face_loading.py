"""Loads a `transformers` encoder-decoder and its tokenizer, and checks their language pair."""

import json
import re
from pathlib import Path
from typing import Any

import torch

from mmtlab.corpus.parallel import Pair
from mmtlab.text.hugging_face import (
    HuggingFaceTokenizer,
    LanguagePrompt,
    find_language_token,
    is_same_language,
)
from mmtlab.text.languages import canonicalise_language
from mmtlab.text.lines import read_text
from mmtlab.utils.errors import InputError
from mmtlab.vision import hub

_MARIAN_NAME = re.compile(r"opus-mt-(?:tc-big-|tc-base-)?([a-z]{2}-[a-z]{2})/?$")


def infer_pair(name: str) -> Pair | None:
    """Return the pair in the name of a bilingual Marian model."""
    match = _MARIAN_NAME.search(name.lower())
    return Pair(*match[1].split("-")) if match else None


def resolve_language_prompt(
    name: str, pair: Pair, prefix: str | None = None, codes: tuple[str, str] | None = None
) -> LanguagePrompt:
    """Find what makes the model `name` translate `pair`, unless `prefix` or `codes` gives it.

    Raise `InputError` if the model is missing, is not an encoder-decoder or lacks a language.
    """
    source, target = codes or (pair.source, pair.target)
    if named_pair := infer_pair(name):
        _check_languages(f"By its name, {name}", (named_pair.source, named_pair.target), pair)
    config = hub.read_model_config(name)
    if not config.get("is_encoder_decoder"):
        raise InputError(
            f"{name} is not a translation model: its type, {config.get('model_type')}, is not an "
            "encoder-decoder."
        )
    language_tokens: tuple[str, ...] = ()
    if str(config.get("model_type")).endswith("t5"):
        if prefix is None:
            prefix = _find_t5_prefix(name, config, source, target)
    elif hasattr(type(tokenizer := _load_library_tokenizer(name)), "src_lang"):
        tokens = {*getattr(tokenizer, "lang_token_to_id", ()), *tokenizer.all_special_tokens}
        tokens.update(tokenizer.get_added_vocab())
        language_tokens = tuple(find_language_token(name, x, tokens) for x in (source, target))
    elif config.get("model_type") == "marian" and prefix is None:
        if codes is None:
            _check_languages(name, (tokenizer.source_lang, tokenizer.target_lang), pair)
        if tokenizer.supported_language_codes:
            prefix = find_language_token(name, target, tokenizer.supported_language_codes)
    return LanguagePrompt(f"{prefix.strip()} " if prefix else "", language_tokens)


def load_pretrained_tokenizer(name: str, prompt: LanguagePrompt) -> HuggingFaceTokenizer:
    file = hub.find_model_directory(name) / "generation_config.json"
    configs = (json.loads(read_text(file)) if file.is_file() else {}, hub.read_model_config(name))
    keys = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
    start_id = next((x[key] for key in keys for x in configs if x.get(key) is not None), 0)
    return HuggingFaceTokenizer(_load_library_tokenizer(name), prompt, start_id)


def load_network(name: str, weights_digest: str | None = None) -> Any:
    """Load the `AutoModelForSeq2SeqLM` in float32 and evaluation mode."""
    network, report = hub.load_pretrained(
        "AutoModelForSeq2SeqLM", name, weights_digest, dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):  # the library has initialised them randomly
        raise InputError(
            f"{name} lacks {len(missing)} of a translation model's weights, such as {missing[0]}."
        )
    return network


def create_empty_network(name: str) -> Any:
    """Build the `AutoModelForSeq2SeqLM` on the meta device, where weights have only shapes."""
    config = hub.load_pretrained("AutoConfig", name)
    import transformers

    try:
        with torch.device("meta"):
            return transformers.AutoModelForSeq2SeqLM.from_config(config, trust_remote_code=False)
    except ValueError:
        raise InputError(
            f"{name} is not a translation model: its type, {config.model_type}, is not a "
            "text-to-text encoder-decoder."
        ) from None


def _load_library_tokenizer(name: str) -> Any:
    directory = hub.find_model_directory(name)
    try:
        tokenizer = hub.load_pretrained("AutoTokenizer", name)
    except TypeError:  # a file's path was None
        raise InputError(f"{name} lacks its tokenizer's files.") from None
    file_names = tokenizer.vocab_files_names.values()
    # Without them, the library builds an empty vocabulary.
    if file_names and not any(Path(directory, file).is_file() for file in file_names):
        raise InputError(f"{name} lacks its tokenizer's files: {' or '.join(file_names)}.")
    return tokenizer


def _find_t5_prefix(name: str, config: dict[str, Any], source: str, target: str) -> str:
    tasks = config.get("task_specific_params") or {}
    task = f"translation_{canonicalise_language(source)}_to_{canonicalise_language(target)}"
    if prefix := tasks.get(task, {}).get("prefix"):
        return str(prefix)
    if not tasks and f"<2{target}>" in _load_library_tokenizer(name).get_vocab():  # MADLAD-400
        return f"<2{target}>"
    pairs = [x.split("_", 1)[1].replace("_to_", "-") for x in tasks if x.startswith("translation_")]
    raise InputError(
        f"{name} lists no task for {source}-{target}{', only ' * bool(pairs)}{', '.join(pairs)}. "
        "If it can translate that, give its instruction, or '' for none, as --prefix, or in a "
        "study as synthesis.prefix."
    )


def _check_languages(subject: str, languages: tuple[str | None, ...], pair: Pair) -> None:
    """Compare the `languages` that have an ISO 639-1 code. Others can name a language group."""
    for language, expected in zip(languages, (pair.source, pair.target), strict=True):
        is_single = language and language.isalpha() and len(canonicalise_language(language)) == 2
        if language and is_single and not is_same_language(language, expected):
            raise InputError(
                f"{subject} translates {'-'.join(map(str, languages))}. This needs {pair}."
            )
