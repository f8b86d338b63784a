"""The embedding, readout and initialisation code of the GRU and LSTM translators."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from mmtlab.models.ops.dropout import apply_dropout
from mmtlab.models.translator import DecodingState, Translator


def initialise_chrono_bias(gate_bias: Tensor) -> None:
    """Initialise `gate_bias` for time constants of 2 to 16 steps (Tallec and Ollivier, 2018).

    With zero biases, the decoder's initial state decays within three tokens.
    """
    gate_bias.uniform_(1, 15).log_()


class RecurrentBase[State: DecodingState](Translator[State]):
    target_embedding: nn.Embedding
    readout: nn.Linear

    def get_output_layer(self) -> tuple[Tensor, Tensor]:
        return self.output.weight, self.output.bias

    @torch.no_grad()
    def initialise_output_bias(self, counts: Tensor) -> None:
        # Otherwise the first steps fit the token frequencies by saturating the readout's tanh,
        # which stalls training in a wide model.
        self.output.bias.copy_((counts + 1).log().log_softmax(0))

    def _add_output_layer(self) -> None:
        self.output = nn.Linear(self.settings.embedding, self.spec.target_vocabulary)
        if self.settings.tied_output:
            self.output.weight = self.target_embedding.weight

    def _initialise_layers(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Embedding):
                self._initialise_matrix(layer.weight)
            if isinstance(layer, nn.Linear) and layer.bias is not None:
                nn.init.zeros_(layer.bias)
        self._initialise_cells()

    @abstractmethod
    def _initialise_cells(self) -> None: ...

    def _initialise_matrix(self, weight: Tensor) -> None:
        is_gaussian = self.settings.initialisation == "gaussian"
        nn.init.normal_(weight, std=0.01 if is_gaussian else weight.shape[1] ** -0.5)

    def _embed_target(self, previous: Tensor, image: Tensor) -> Tensor:
        return self.fusion.target_embeddings(
            self._apply_dropout(self.target_embedding(previous)), image
        )

    def _compute_readout(self, parts: list[Tensor], image: Tensor) -> Tensor:
        return self._apply_dropout(
            self.fusion.readout(self.readout(torch.cat(parts, -1)), image).tanh()
        )

    def _apply_dropout(self, values: Tensor) -> Tensor:
        shared_over_time = self.settings.dropout_masks == "per_sentence"
        return apply_dropout(values, self.settings.dropout * self.training, shared_over_time)
