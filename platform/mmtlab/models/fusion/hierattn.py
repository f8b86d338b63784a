from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from mmtlab.models.fusion.base import DecoderStep, Fusion, Sizes
from mmtlab.models.fusion.registry import IMAGE_DROPOUT, variant
from mmtlab.models.observations import observe
from mmtlab.models.ops.attention import Attention, Memory
from mmtlab.models.ops.deferred_linear import DeferredGradientLinear
from mmtlab.vision.feature_spec import Features


@dataclass(frozen=True)
class _RegionMemory:
    memory: Memory
    query: DeferredGradientLinear
    text: DeferredGradientLinear
    image: DeferredGradientLinear

    def __getitem__(self, rows: Tensor) -> _RegionMemory:
        return replace(self, memory=self.memory[rows])


@variant("hierattn", features=Features.SPATIAL, layer="grid", space=IMAGE_DROPOUT)
class HierarchicalAttentionFusion(Fusion):
    """β = softmax_k(vᵀ tanh(W s′ + U_k c_k)); c = Σ β_k P_k c_k (Libovický and Helcl, 2017)."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self._widths = (sizes.hidden, sizes.context)
        self.attention = Attention(sizes.hidden, sizes.image)
        self.query = nn.Linear(sizes.hidden, sizes.hidden)
        self.text = nn.Linear(sizes.context, sum(self._widths), bias=False)  # U above P
        self.image = nn.Linear(sizes.image, sum(self._widths), bias=False)
        self.score = nn.Linear(sizes.hidden, 1, bias=False)

    def initialise(self) -> None:
        # The text context's projection starts as the identity, as a pretrained decoder expects.
        nn.init.eye_(self.text.weight[self._widths[0] :])

    def decoder_memory(self, image: Tensor) -> _RegionMemory:
        layers = map(DeferredGradientLinear.from_layer, (self.query, self.text, self.image))
        return _RegionMemory(self.attention.over(image), *layers)

    def decoder_context(self, context: Tensor, step: DecoderStep, memory: _RegionMemory) -> Tensor:
        attended, weights = memory.memory.read(step.proposal)
        stacked = torch.stack([memory.text(context), memory.image(attended)])  # (2, batch, beam, …)
        keys, values = stacked.split_with_sizes(self._widths, -1)
        modality_weights = self.score((keys + memory.query(step.proposal)).tanh()).softmax(0)
        observe("image_attention", weights)
        observe("image_attention_share", modality_weights[1])
        return torch.sum(modality_weights * values, 0)
