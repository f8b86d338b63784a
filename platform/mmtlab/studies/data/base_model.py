"""Pins a study's pretrained translator, and checks that it can be tuned."""

from dataclasses import replace

from mmtlab.cluster.executor import Executor
from mmtlab.corpus.parallel import TRAIN, Corpus
from mmtlab.decoding.translate import TokenIds
from mmtlab.models.architectures.hugging_face import is_supported_network
from mmtlab.models.architectures.pretrained import check_token_count
from mmtlab.models.base_model import load_base_network, load_base_tokenizer, resolve_base_model
from mmtlab.models.spec import BaseModelSpec
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_settings import resolve_variants
from mmtlab.training.memory import check_training_memory
from mmtlab.utils.errors import InputError

_MAX_UNKNOWN_SHARE = 0.05  # of a held-out split's tokens, in either language


def prepare_base_model(
    settings: StudySettings, corpus: Corpus, executor: Executor
) -> BaseModelSpec | None:
    """Return None for the other architectures."""
    if not settings.model.pretrained:
        return None
    base_model = resolve_base_model(settings.model, corpus.pair)
    if executor.is_local:
        _check_memory(settings, base_model, executor)
    network, tokenizer = load_base_network(base_model), load_base_tokenizer(base_model)
    if not is_supported_network(network, tokenizer.special_tokens):
        raise InputError(
            f"model.pretrained={base_model.name} has the model type {network.config.model_type}, "
            "whose layers mmtlab cannot run. Use T5, Marian, BART, mBART, M2M-100 or NLLB."
        )
    languages = corpus.pair.source, corpus.pair.target
    for name, split in corpus.splits.items():
        if name != TRAIN:  # whose rows past training.max_length are dropped
            sides = tokenizer.encode(split.sources), tokenizer.encode_targets(split.targets)
            for text, source, target in zip(split.sources, *sides, strict=True):
                subject = f"In the split {name}, the row that begins {text[:40]!r}"
                check_token_count(network, max(len(source), len(target) + 1), subject)
            for language, token_ids in zip(languages, sides, strict=True):
                _check_unknown_share(base_model, f"the {language} text of {name}", token_ids)
    return base_model


def _check_unknown_share(base_model: BaseModelSpec, subject: str, token_ids: TokenIds) -> None:
    unknown_id = load_base_tokenizer(base_model).special_tokens.unknown_id
    unknown_count = sum(ids.count(unknown_id) for ids in token_ids)
    if (share := unknown_count / max(1, sum(map(len, token_ids)))) > _MAX_UNKNOWN_SHARE:
        raise InputError(
            f"model.pretrained={base_model.name} cannot encode {subject}: {share:.0%} of its "
            f"tokens are unknown, and the limit is {_MAX_UNKNOWN_SHARE:.0%}. Use a model that "
            "has that language."
        )


def _check_memory(settings: StudySettings, base_model: BaseModelSpec, executor: Executor) -> None:
    """Check each tuning method that a search may choose, at the largest batch size."""
    variants = resolve_variants(settings)
    run_count = min(executor.max_concurrent_runs, settings.seeds * len(variants))
    tunings = {x for variant in variants for x in variant.get_extreme_values("model.tuning")}
    batch_size = max(max(x.get_extreme_values("training.batch_size")) for x in variants)
    for tuning in sorted(tunings):
        check_training_memory(
            base_model,
            replace(settings.model, tuning=tuning),
            replace(settings.training, batch_size=batch_size),
            settings.workers,
            settings.workers * run_count,
        )
