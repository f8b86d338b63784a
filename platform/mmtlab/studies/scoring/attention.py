"""The job that computes a model's image attention for a few sentences, for the report."""

from dataclasses import dataclass
from functools import cached_property

import torch

from mmtlab.decoding.translate import EnsembleMember
from mmtlab.probes.attention import ImageAttention, compute_image_attention
from mmtlab.storage import StoragePath, compute_digest, read_record, write_record
from mmtlab.storage.code_keys import compute_code_key
from mmtlab.studies.scoring.jobs import NeuralEvaluationJob, load_run_model


@dataclass(frozen=True)
class AttentionJob:
    evaluation: NeuralEvaluationJob  # of a single model
    rows: tuple[int, ...]

    @cached_property
    def completion_file(self) -> StoragePath:
        key = compute_digest(self.rows, compute_code_key("attention_maps"))
        return self.evaluation.directory / f"attention-{key}.json"

    def write_outputs(self) -> None:
        [run], [files] = self.evaluation.members, self.evaluation.files
        member = EnsembleMember(load_run_model(run), run.data.load_features(files))
        tokenizer = run.load_tokenizer()
        sources, hypotheses = self.evaluation.read_sources(), self.evaluation.read_hypotheses()
        entries = [
            (row, result.side, result.words, result.weights.tolist())
            for row in self.rows
            if (
                result := compute_image_attention(
                    member, row, sources[row], hypotheses[row], tokenizer
                )
            )
        ]
        write_record(self.completion_file, {"sentences": entries})

    def read_weights(self) -> dict[int, ImageAttention]:
        """Read the weights of the rows in which the model attended to its image at every token."""
        return {
            row: ImageAttention(side, words, torch.tensor(weights))
            for row, side, words, weights in read_record(self.completion_file)["sentences"]
        }
