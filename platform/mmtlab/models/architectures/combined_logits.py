"""A pretrained translator that decodes and scores together with its frozen base model."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mmtlab.models.architectures.pretrained import PretrainedTranslator


@dataclass(frozen=True)
class CombinedState:
    adapted: Any
    base: Any

    def reorder_hypotheses(self, parents: Tensor) -> CombinedState:
        return CombinedState(*(x.reorder_hypotheses(parents) for x in (self.adapted, self.base)))

    def select_sentences(self, rows: Tensor) -> CombinedState:
        return CombinedState(*(x.select_sentences(rows) for x in (self.adapted, self.base)))


class CombinedLogitsTranslator(PretrainedTranslator):
    """Applies `Fusion.combine_logits`, as classifier-free guidance needs. Training does not."""

    def encode_source(self, source: Tensor, features: Tensor | None) -> Any:
        base_state = self.get_base_translator().encode_source(source, None)
        return CombinedState(super().encode_source(source, features), base_state)

    def decode_step(
        self, state: Any, previous: Tensor, rows: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        logits, adapted_state = super().decode_step(state.adapted, previous)
        base_logits, base_state = self.get_base_translator().decode_step(state.base, previous)
        combined = self.fusion.combine_logits(logits, base_logits)
        if rows is not None:
            combined = combined.flatten(0, 1)[rows, None]
        return combined, CombinedState(adapted_state, base_state)

    def compute_forced_logits(
        self, source: Tensor, features: Tensor | None, previous: Tensor
    ) -> Tensor:
        return self.fusion.combine_logits(
            super().compute_forced_logits(source, features, previous),
            self.get_base_translator().compute_forced_logits(source, None, previous),
        )
