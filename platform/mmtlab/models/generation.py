"""The parts of a `transformers` generation config that determine a beam search's result."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

_UNSET_MAX_LENGTH = 20  # the library's default, which older releases saved with a model
MAX_RELATIVE_POSITIONS = 512  # of a model whose config has no limit


@dataclass(frozen=True)
class GenerationSettings:
    max_positions: int  # the number of tokens that the model can read
    max_new_tokens: int | None
    length_penalty: float
    early_stopping: bool | str
    forced_end_id: int | None
    # Applies the logits processors, given the sources and each hypothesis's prefix and scores.
    process_scores: Callable[[Tensor, Tensor, Tensor], Tensor]

    @classmethod
    def from_network(cls, network: Any, start_id: int, forced_first_id: int | None) -> Self:
        config = copy.deepcopy(network.generation_config)
        config.update(**config._get_default_generation_params(), defaults_only=True)
        config.do_sample, config.guidance_scale = False, None
        if forced_first_id is not None:
            config.forced_bos_token_id = forced_first_id
        # The search applies it, since each sentence has its own length limit.
        forced_end_id, config.forced_eos_token_id = config.forced_eos_token_id, None
        if config.decoder_start_token_id is None:  # unused here, but validated
            config.decoder_start_token_id = start_id
        has_max_length = config.max_length != _UNSET_MAX_LENGTH

        def process_scores(source: Tensor, prefixes: Tensor, scores: Tensor) -> Tensor:
            network._prepare_special_tokens(config, True, scores.device)
            processors = network._get_logits_processor(config, 1, source, device=scores.device)
            processed: Tensor = processors(prefixes, scores)
            return processed

        return cls(
            getattr(network.config, "max_position_embeddings", None) or MAX_RELATIVE_POSITIONS,
            config.max_new_tokens or (config.max_length - 1 if has_max_length else None),
            config.length_penalty,
            config.early_stopping,
            forced_end_id,
            process_scores,
        )

    def compute_max_new_tokens(self, source_lengths: Tensor) -> Tensor:
        """Return the config's limit, or else one that depends on each source alone."""
        limits = 3 * source_lengths + 10
        if self.max_new_tokens is not None:
            limits = torch.full_like(source_lengths, self.max_new_tokens)
        return limits.clamp(max=self.max_positions)
