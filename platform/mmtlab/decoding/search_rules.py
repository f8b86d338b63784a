"""How beam search scores tokens, ends hypotheses, ranks them and stops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmtlab.models.generation import GenerationSettings
from mmtlab.models.translator import Translator

# The stopping rule's margin. Final tokens have high probability and raise the mean score, so
# without it translations are too short.
_LOOKAHEAD_TOKENS = 4
_PRUNING_MARGIN = 3.0  # in log-probability, below the best hypothesis of the same length


def compute_length_limit(source_length: Tensor) -> Tensor:
    return 2 * source_length + 10


class SearchRule:
    """The rule for models that mmtlab trains from scratch: hypotheses rank by their mean score.

    A sentence is finished once its best active hypothesis could not outscore the `n_best` ended
    ones even if its next `_LOOKAHEAD_TOKENS` tokens had probability 1.
    """

    truncates = False  # whether a hypothesis at the length limit can lack the end token

    def __init__(self, model: Translator[Any], beam_width: int, n_best: int) -> None:
        pad_id, unknown_id, start_id, end_id = model.special_tokens
        self.beam_width = beam_width
        self.ended_count = n_best  # of the ended hypotheses that a sentence keeps
        # No active hypothesis continues with these.
        self.banned_ids = [pad_id, start_id, end_id]
        self.banned_ids += [unknown_id] * (not model.spec.writes_unknown)

    def compute_length_limits(self, source_lengths: Tensor) -> Tensor:
        """Return the maximum number of tokens before the last step's."""
        return compute_length_limit(source_lengths)

    def compute_log_probabilities(
        self, logits: Sequence[Tensor], source: Tensor, prefixes: Tensor, at_limit: Tensor
    ) -> Tensor:
        """Return the next token's scores (batch, beam, vocabulary), from each model's `logits`."""
        if len(logits) == 1:
            float_logits = logits[0].float()
            return torch.log_softmax(float_logits, -1, out=float_logits)
        total = logits[0].softmax(-1, dtype=torch.float32)
        for member_logits in logits[1:]:
            total += member_logits.softmax(-1, dtype=torch.float32)
        return total.div_(len(logits)).log_()

    def find_pruned(self, scores: Tensor) -> Tensor:
        """Mark the hypotheses (batch, beam) that are not continued. An n-best list needs all."""
        return scores < scores[:, :1] - (_PRUNING_MARGIN if self.ended_count == 1 else torch.inf)

    def find_ended(self, end_scores: Tensor, scores: Tensor, at_limit: Tensor) -> Tensor:
        """Mark each hypothesis whose end token would rank within the next beam, of `scores`."""
        return (end_scores >= scores[:, -1:]) | at_limit[:, None]

    def normalise_scores(self, scores: Tensor, length: int) -> Tensor:
        return scores / length

    def find_unfinished(
        self, best_active: Tensor, worst_ended: Tensor, length: int, length_limits: Tensor
    ) -> Tensor:
        return best_active / (length + _LOOKAHEAD_TOKENS * (self.beam_width > 1)) > worst_ended


class GenerateRule(SearchRule):
    """The rule of `transformers`' `generate`, under a model's generation config."""

    truncates = True

    def __init__(
        self, model: Translator[Any], beam_width: int, n_best: int, settings: GenerationSettings
    ) -> None:
        super().__init__(model, beam_width, max(beam_width, n_best))
        self.banned_ids = [model.special_tokens.end_id]
        self._settings = settings

    def compute_length_limits(self, source_lengths: Tensor) -> Tensor:
        return self._settings.compute_max_new_tokens(source_lengths) - 1

    def compute_log_probabilities(
        self, logits: Sequence[Tensor], source: Tensor, prefixes: Tensor, at_limit: Tensor
    ) -> Tensor:
        def process_scores(scores: Tensor) -> Tensor:
            rows = self._settings.process_scores(
                source, prefixes.flatten(0, 1), scores.flatten(0, 1)
            )
            return rows.view_as(scores)

        arguments = (source, prefixes, at_limit)
        if self.beam_width == 1:  # `generate`'s greedy search processes logits
            processed = [process_scores(member_logits.float()) for member_logits in logits]
            scores = super().compute_log_probabilities(processed, *arguments)
        else:
            scores = process_scores(super().compute_log_probabilities(logits, *arguments))
        if self._settings.forced_end_id is not None and at_limit.any():
            scores[at_limit] = -torch.inf
            scores[..., self._settings.forced_end_id].masked_fill_(at_limit[:, None], 0)
        return scores

    def find_pruned(self, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores, dtype=torch.bool)

    def find_ended(self, end_scores: Tensor, scores: Tensor, at_limit: Tensor) -> Tensor:
        """Unlike the base rule, rank end tokens against each other too."""
        ranked = torch.cat([scores, end_scores], 1).topk(scores.shape[1]).values
        return end_scores >= ranked[:, -1:]

    def normalise_scores(self, scores: Tensor, length: int) -> Tensor:
        return scores / float(length**self._settings.length_penalty)

    def find_unfinished(
        self, best_active: Tensor, worst_ended: Tensor, length: int, length_limits: Tensor
    ) -> Tensor:
        early_stopping, penalty = self._settings.early_stopping, self._settings.length_penalty
        if early_stopping is True or self.beam_width == 1:
            return worst_ended.isneginf()
        if early_stopping == "never" and penalty > 0:
            return best_active / (length_limits + 1).pow(penalty) > worst_ended
        return self.normalise_scores(best_active, length) > worst_ended


def create_search_rule(model: Translator[Any], beam_width: int, n_best: int) -> SearchRule:
    """Follow `generate` if `model` has the attribute `generation`, as a pretrained one does."""
    if (settings := getattr(model, "generation", None)) is None:
        return SearchRule(model, beam_width, n_best)
    return GenerateRule(model, beam_width, n_best, settings)
