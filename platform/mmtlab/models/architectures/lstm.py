"""A bidirectional LSTM encoder, and an LSTM decoder with global attention (Luong et al., 2015)."""

import warnings
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from mmtlab.models.architectures.recurrent_base import RecurrentBase, initialise_chrono_bias
from mmtlab.models.observations import observe
from mmtlab.models.ops.attention import create_padding_bias
from mmtlab.models.ops.directions import SequenceReverser
from mmtlab.models.ops.matmul import Linear
from mmtlab.models.spec import ModelSpec
from mmtlab.text.tokenizer import SpecialTokens

# The warning's remedy has no effect in bfloat16, where torch copies the weights for cuDNN on every
# call.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


@dataclass(frozen=True)
class LstmState:
    hidden: Tensor  # (batch, beam, hidden)
    cell: Tensor
    # The other fields have one row per sentence, shared by all of its hypotheses.
    annotations: Tensor  # (batch, time, hidden)
    keys: Tensor
    attention_bias: Tensor  # (batch, 1, time): 0, or -inf at padding
    image: Tensor

    def reorder_hypotheses(self, parents: Tensor) -> LstmState:
        hidden, cell = (x.take_along_dim(parents[..., None], 1) for x in (self.hidden, self.cell))
        return replace(self, hidden=hidden, cell=cell)

    def select_sentences(self, rows: Tensor) -> LstmState:
        return LstmState(*(part[rows] for part in vars(self).values()))


class LstmTranslator(RecurrentBase[LstmState]):
    """Has no input feeding, so teacher forcing is a single call of the decoder LSTM."""

    def __init__(self, spec: ModelSpec, special_tokens: SpecialTokens) -> None:
        embedding, hidden = spec.settings.embedding, spec.settings.hidden
        super().__init__(spec, special_tokens, hidden=hidden, context=hidden)
        inputs = embedding + self.fusion.extra_source_width
        self.source_embedding = nn.Embedding(spec.source_vocabulary, embedding)
        self.forwards = nn.LSTM(inputs, hidden // 2, batch_first=True)
        self.backwards = nn.LSTM(inputs, hidden // 2, batch_first=True)
        self.bridge = nn.Linear(hidden, hidden)
        self.target_embedding = nn.Embedding(spec.target_vocabulary, embedding)
        self.decoder = nn.LSTM(embedding, hidden, batch_first=True)
        self.key = nn.Linear(hidden, hidden, bias=False)
        self.readout = Linear(2 * hidden, embedding)
        self._add_output_layer()

    def _initialise_cells(self) -> None:
        for lstm in (self.forwards, self.backwards, self.decoder):
            input_weight, recurrent_weight, *biases = (
                weight.detach() for weight in lstm.parameters()
            )
            self._initialise_matrix(input_weight)
            for gate in recurrent_weight.chunk(4):
                nn.init.orthogonal_(gate)
            for bias in biases:
                bias.zero_()
        if self.settings.initialisation == "scaled":
            _, forget_bias, _, _ = self.decoder.get_parameter("bias_ih_l0").detach().chunk(4)
            initialise_chrono_bias(forget_bias)

    def forward(self, source: Tensor, features: Tensor | None, previous: Tensor) -> Tensor:
        state = self.encode_source(source, features)
        initial_state = (state.hidden.transpose(0, 1), state.cell.transpose(0, 1))
        hiddens, _ = self.decoder(self._embed_target(previous, state.image), initial_state)
        return self._compute_attended_readout(hiddens, state)

    def encode_source(self, source: Tensor, features: Tensor | None) -> LstmState:
        fusion = self.fusion
        image = self.compute_image(features, source)
        embedded = self._apply_dropout(self.source_embedding(source))
        embedded, mask = fusion.source_embeddings(embedded, self.create_source_mask(source), image)
        zeros = embedded.new_zeros(2, len(source), self.settings.hidden // 2)
        initial_state, reverser = fusion.encoder_state(zeros, image), SequenceReverser(mask)
        forwards, _ = self.forwards(embedded, (initial_state[:1], zeros[:1]))
        backwards, _ = self.backwards(
            reverser.reverse_sequences(embedded), (initial_state[1:], zeros[1:])
        )
        annotations, summary = reverser.concatenate_directions(forwards, backwards)
        annotations, mask = self.fuse_encoder_output(annotations, mask, image)
        annotations = self._apply_dropout(annotations)
        hidden = fusion.decoder_state(self.bridge(summary), image).tanh()[:, None]
        attention_bias = create_padding_bias(mask, hidden)[:, None]
        keys = self.key(annotations)
        return LstmState(hidden, torch.zeros_like(hidden), annotations, keys, attention_bias, image)

    def decode_readout(
        self, state: LstmState, previous: Tensor, rows: Tensor | None
    ) -> tuple[Tensor, LstmState]:
        embedded = self._embed_target(previous, state.image).flatten(0, 1)[:, None]
        previous_state = (state.hidden.flatten(0, 1)[None], state.cell.flatten(0, 1)[None])
        hidden, cell = (
            part.view_as(state.hidden) for part in self.decoder(embedded, previous_state)[1]
        )
        readout = self._compute_attended_readout(hidden, state)
        return readout, replace(state, hidden=hidden, cell=cell)

    def _compute_attended_readout(self, hiddens: Tensor, state: LstmState) -> Tensor:
        """Return the readouts for the decoder states `hiddens` (batch, time or beam, hidden)."""
        weights = (hiddens @ state.keys.mT + state.attention_bias).softmax(-1)
        observe("source_attention", weights)
        return self._compute_readout([hiddens, weights @ state.annotations], state.image)
