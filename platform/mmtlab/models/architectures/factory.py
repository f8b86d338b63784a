"""Builds a translator from its spec, and validates variants and settings per architecture."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from mmtlab.models.architectures.combined_logits import CombinedLogitsTranslator
from mmtlab.models.architectures.conditional_gru import ConditionalGruTranslator
from mmtlab.models.architectures.lstm import LstmTranslator
from mmtlab.models.architectures.pretrained import PretrainedTranslator
from mmtlab.models.architectures.transformer import TransformerTranslator
from mmtlab.models.fusion.registry import find_variant
from mmtlab.models.spec import ModelSettings, ModelSpec
from mmtlab.models.translator import Translator
from mmtlab.text.tokenizer import SpecialTokens
from mmtlab.utils.errors import InputError

_HOOK_DESCRIPTIONS = {
    "encoder_state": "sets a recurrent encoder's first state",
    "decoder_state": "sets a recurrent decoder's first state",
    "decoder_context": "extends the conditional GRU",
}


class Architecture(NamedTuple):
    title: str
    translator: Callable[[ModelSpec, SpecialTokens], Translator[Any]]
    unsupported_hooks: tuple[str, ...] = ()


ARCHITECTURES = {
    "gru": Architecture("GRU", ConditionalGruTranslator),
    "lstm": Architecture("LSTM", LstmTranslator, ("decoder_context",)),
    "transformer": Architecture("Transformer", TransformerTranslator, tuple(_HOOK_DESCRIPTIONS)),
    "pretrained": Architecture("pretrained", PretrainedTranslator, tuple(_HOOK_DESCRIPTIONS)),
}


def build_translator(spec: ModelSpec, special_tokens: SpecialTokens) -> Translator[Any]:
    """Build the model of `spec` for a tokenizer's `special_tokens`.

    Call `initialise_weights` or load a `state_dict` before using it.
    """
    if find_variant(spec.variant).overrides_hook("combine_logits"):
        return CombinedLogitsTranslator(spec, special_tokens)
    return ARCHITECTURES[spec.settings.architecture].translator(spec, special_tokens)


def describe_incompatibility(variant: str, architecture: str) -> str | None:
    """Describe the first requirement of `variant` that `architecture` lacks, or return None."""
    if find_variant(variant).needs_pretrained and architecture != "pretrained":
        return "adapts a frozen pretrained translator"
    unsupported = filter(
        find_variant(variant).overrides_hook, ARCHITECTURES[architecture].unsupported_hooks
    )
    return next((_HOOK_DESCRIPTIONS[hook] for hook in unsupported), None)


def check_buildable(variant: str, settings: ModelSettings) -> None:
    """Raise `InputError` if `variant` cannot be built with `settings`."""
    architecture = settings.architecture
    if reason := describe_incompatibility(variant, architecture):
        alternatives = " or ".join(
            name for name in ARCHITECTURES if not describe_incompatibility(variant, name)
        )
        raise InputError(
            f"{variant} has no {ARCHITECTURES[architecture].title} form: it {reason}. "
            f"Use it with model.architecture={alternatives}."
        )
    if (architecture == "pretrained") != bool(settings.pretrained):
        raise InputError(
            "model.architecture=pretrained and model.pretrained=NAME require each other. NAME is "
            "an encoder-decoder on the Hugging Face Hub, or its directory."
        )
    if settings.tuning == "full" and find_variant(variant).needs_pretrained:
        raise InputError(f"{variant} needs a frozen translator. Use model.tuning=adapters or lora.")
    if architecture == "transformer" and settings.embedding % math.lcm(2, settings.heads):
        raise InputError(
            f"A Transformer's model.embedding ({settings.embedding}) must be even, and a multiple "
            f"of model.heads ({settings.heads})."
        )
    if architecture == "lstm" and (settings.hidden % 2 or settings.recurrent_dropout):
        raise InputError("An LSTM needs an even model.hidden, and model.recurrent_dropout=0.")
