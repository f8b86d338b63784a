"""A model under training: its parameters, optimisers and moving average."""

import copy
import zlib
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mmtlab.models.fusion.registry import find_variant
from mmtlab.models.translator import Translator, copy_sharing_parameters
from mmtlab.training.batches import Batch, Examples
from mmtlab.training.cuda_graphs import CudaGraphRunner
from mmtlab.training.muon import Muon, select_hidden_matrices
from mmtlab.training.objective import compute_objective
from mmtlab.training.process_group import ProcessGroup
from mmtlab.training.settings import TrainingSettings
from mmtlab.utils.hardware import Precision, get_dtype

Weights = dict[str, Tensor]  # a state dict without frozen parameters

_STEPS_PER_AVERAGE = 4  # consecutive steps differ too little to justify an update each
_MUON_COST = 6  # of updating a parameter, relative to AdamW
_GPU_LENGTH_MULTIPLE = 3  # padding to this reduces the number of CUDA graphs


class TrainState:
    """Keeps float32 master parameters, and computes with a copy that is cast once per step.

    A frozen parameter has no gradient, optimiser state or average, and is not in `state_dict`.
    All copies of the model share it, except that a `precision` other than its own casts it once.
    """

    def __init__(
        self,
        model: Translator[Any],
        settings: TrainingSettings,
        precision: Precision,
        steps_per_epoch: int,
        process_group: ProcessGroup,
    ) -> None:
        self.model, self.step_count = model, 0
        self._settings, self._steps_per_epoch = settings, steps_per_epoch
        self._process_group, dtype = process_group, get_dtype(precision)
        named_parameters = model.named_parameters(remove_duplicate=False)
        self._frozen = {name: x for name, x in named_parameters if not x.requires_grad}
        self.frozen_checksum = _compute_checksum(list(self._frozen.values()))

        is_averaged = settings.average_epochs or settings.average_checkpoints
        self.averaged_model = _copy_model(model) if is_averaged else model
        self._compute_model = _copy_model(model).to(dtype)
        self._parameters = _list_trainable_parameters(model)
        self._averaged_parameters = _list_trainable_parameters(self.averaged_model)
        self._compute_parameters = _list_trainable_parameters(self._compute_model)
        self._recent_parameters: deque[list[Tensor]] = deque(maxlen=settings.average_checkpoints)
        process_group.share_parameters(self._compute_parameters)

        matrices = select_hidden_matrices(model) if settings.optimiser == "muon" else []
        muon_parameters = set(matrices)
        costs = [x.numel() * (_MUON_COST if x in muon_parameters else 1) for x in self._parameters]
        self._shard = process_group.assign_parameter_shard(costs)
        self._gradient = _allocate_flat_gradient(self._parameters[self._shard])
        # Frozen parameters are listed too, because checkpoints identify parameters by position.
        # An optimiser skips any parameter without a gradient, as are those of other shards.
        base_parameters: list[Tensor] = [x for x in model.parameters() if x not in muon_parameters]
        self._optimisers = {"optimiser": _create_base_optimiser(base_parameters, settings)}
        if matrices:
            self._optimisers["muon"] = Muon(matrices, settings.weight_decay, dtype)

        # A graph replay would skip collectives, and a plugin's Python branches and random draws.
        variant = find_variant(model.spec.variant)
        self._changes_objective = variant.changes_objective
        is_static = process_group.size == 1 and variant.is_built_in and not self._changes_objective
        is_capturable = model.device.type == "cuda" and model.supports_cuda_graphs
        self._graph_runner = CudaGraphRunner() if is_capturable and is_static else None

    def train_step(self, examples: Examples, rows: list[int]) -> Tensor:
        """Update the parameters on the global batch `rows`. Return this rank's summed loss."""
        settings = self._settings
        loss = self.compute_gradients(examples, rows)
        squared_norms = self._process_group.all_gather(self._gradient @ self._gradient)
        norm = torch.stack(squared_norms).sum().sqrt()
        self._gradient.mul_((settings.clip_norm / norm).clamp(max=1))
        for optimiser in self._optimisers.values():
            optimiser.param_groups[0]["lr"] = self.learning_rate
            optimiser.step()
        self.step_count = step = self.step_count + 1
        is_average_due = step % _STEPS_PER_AVERAGE == 0 or step % self._steps_per_epoch == 0
        if is_average_due and settings.average_epochs and not settings.average_checkpoints:
            self._update_average()
        return loss

    def compute_gradients(self, examples: Examples, rows: list[int]) -> Tensor:
        """Set the master parameters' gradients to those of the global batch's mean token loss."""
        settings, device = self._settings, self._compute_model.device
        token_count = torch.full((), float(examples.count_target_tokens(rows)), device=device)
        if not (local_rows := self._process_group.shard_rows(rows)):
            return self._run_forward_backward(token_count)
        negative_rows = local_rows if settings.margin_weight else ()
        length_multiple = _GPU_LENGTH_MULTIPLE if self._graph_runner else 1
        batch = examples.create_batch(
            local_rows * settings.forward_pass_count, device, negative_rows, length_multiple
        )
        if self._changes_objective:
            local_indices = self._process_group.shard_rows(list(range(len(rows))))
            hook_inputs = examples.create_hook_inputs(rows, local_indices, device)
            return self._run_forward_backward(
                token_count, batch.source, batch.target, batch.features, hook_inputs
            )
        features = () if batch.features is None else (batch.features,)
        tensors = (token_count, batch.source, batch.target, *features)
        if self._graph_runner:
            return self._graph_runner(self._run_forward_backward, *tensors)
        return self._run_forward_backward(*tensors)

    def _run_forward_backward(self, global_token_count: Tensor, *batch: Any) -> Tensor:
        """`batch` is the fields of a `Batch`, and is empty on a rank that has no rows."""
        model, shard = self._compute_model.train(), self._shard
        _copy_tensors(self._parameters[shard], self._compute_parameters[shard])
        self._process_group.all_gather(None)  # a barrier: every rank has cast its shard
        cross_entropy = torch.zeros((), device=model.device)
        if batch:
            loss, cross_entropy = compute_objective(model, Batch(*batch), self._settings)
            (loss / global_token_count).backward()
        gradients = [
            torch.zeros_like(x) if x.grad is None else x.grad for x in self._compute_parameters
        ]
        self._process_group.all_reduce_sum(gradients, self._gradient, shard)
        model.zero_grad()
        return cross_entropy.detach()

    @property
    def learning_rate(self) -> float:
        settings = self._settings
        total_steps = settings.epochs * self._steps_per_epoch
        warmup_factor = (self.step_count + 1) / max(1.0, settings.warmup * total_steps)
        decay_factors = {
            "constant": 1.0,
            "linear": 1 - self.step_count / total_steps,
            "inverse_sqrt": warmup_factor**-0.5,
        }
        return settings.learning_rate * min(warmup_factor, decay_factors[settings.schedule])

    def is_finite(self) -> bool:
        norm = torch.nn.utils.get_total_norm(self._parameters[self._shard])
        return all(self._process_group.all_gather(bool(norm.isfinite())))

    @torch.no_grad()
    def end_epoch(self) -> None:
        """Synchronise the ranks, all of which must call this, and update the checkpoint average."""
        self._gather_shards()
        for model in (self.model, self.averaged_model):
            _copy_fusion_buffers(self._compute_model, model)
        if (recent := self._recent_parameters).maxlen:
            recent.append([parameter.clone() for parameter in self._parameters])
            for average, *snapshots in zip(self._averaged_parameters, *recent, strict=True):
                average.copy_(torch.stack(snapshots).mean(0))

    def _gather_shards(self) -> None:
        """Fetch the parameters, averages and optimiser states that other ranks update."""
        parameters, averages = self._parameters, self._averaged_parameters
        optimiser_states = {
            parameter: optimiser.state[parameter]
            for optimiser in self._optimisers.values()
            for parameter in optimiser.param_groups[0]["params"]
        }
        local_shard = {
            index: (parameter.data, averages[index].data, optimiser_states[parameter])
            for index, parameter in enumerate(parameters[self._shard], self._shard.start)
        }
        for shard in self._process_group.all_gather(local_shard):
            if shard is not local_shard:
                for index, (parameter, average, optimiser_state) in shard.items():
                    parameters[index].copy_(parameter)
                    averages[index].copy_(average)
                    optimiser_states[parameters[index]].update(optimiser_state)

    def prepare_validation_model(self) -> Translator[Any]:
        """Return the averaged model in the compute precision. It is valid until the next step."""
        _copy_tensors(self._averaged_parameters, self._compute_parameters)
        return self._compute_model.eval()

    def copy_averaged_weights(self) -> Weights:
        return copy.deepcopy(self._get_weights(self.averaged_model))

    def load_weights(self, weights: Weights) -> None:
        """Load a result of `copy_averaged_weights` into `model`."""
        self.model.load_state_dict(self._frozen | weights)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.step_count,
            "model": self._get_weights(self.model),
            "average": self._get_weights(self.averaged_model),
            **{name: optimiser.state_dict() for name, optimiser in self._optimisers.items()},
            "recent": list(self._recent_parameters),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Also accepts a `state` that includes frozen parameters, as those before 0.8.0 do."""
        self.step_count = state["steps"]
        self.averaged_model.load_state_dict(self._frozen | state["average"])
        self.load_weights(state["model"])
        for name in self._frozen.keys() & state["model"].keys():
            self._compute_model.get_parameter(name).copy_(self._frozen[name])
        _copy_fusion_buffers(self.model, self._compute_model)
        for name, optimiser in self._optimisers.items():
            optimiser.load_state_dict(state[name])
        for snapshot in state.get("recent", ()):
            if len(snapshot) > len(self._parameters):
                pairs = zip(snapshot, self.model.parameters(), strict=True)
                snapshot = [value for value, parameter in pairs if parameter.requires_grad]
            self._recent_parameters.append([value.to(self.model.device) for value in snapshot])

    def _get_weights(self, model: nn.Module) -> Weights:
        return {name: x for name, x in model.state_dict().items() if name not in self._frozen}

    @torch.no_grad()
    def _update_average(self) -> None:
        # The window is at most a tenth of the steps so far, because early parameters are poor.
        window = min(self._settings.average_epochs * self._steps_per_epoch, self.step_count / 10)
        weight = min(1.0, _STEPS_PER_AVERAGE / window)
        shard = self._shard
        torch._foreach_lerp_(self._averaged_parameters[shard], self._parameters[shard], weight)


def _list_trainable_parameters(model: nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _copy_model(model: Translator[Any]) -> Translator[Any]:
    """Return a deep copy whose frozen parameters share their storage with those of `model`."""
    frozen = (parameter for parameter in model.parameters() if not parameter.requires_grad)
    return copy_sharing_parameters(model, frozen)


def _compute_checksum(tensors: Sequence[Tensor]) -> list[int]:
    return [zlib.crc32(x.cpu().flatten().view(torch.uint8).numpy().data) for x in tensors]


def _allocate_flat_gradient(parameters: Sequence[Tensor]) -> Tensor:
    """Return one vector, of which the gradient of each of `parameters` becomes a view."""
    sizes = [parameter.numel() for parameter in parameters]
    gradient = parameters[0].new_zeros(sum(sizes))
    for parameter, view in zip(parameters, gradient.split(sizes), strict=True):
        parameter.grad = view.view_as(parameter)
    return gradient


@torch.no_grad()
def _copy_tensors(sources: list[Tensor], targets: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def _copy_fusion_buffers(source: Translator[Any], target: Translator[Any]) -> None:
    """Copy the buffers that forward passes update, such as a batch norm's running statistics."""
    for value, buffer in zip(source.fusion.buffers(), target.fusion.buffers(), strict=True):
        buffer.copy_(value)


def _create_base_optimiser(
    parameters: Sequence[Tensor], settings: TrainingSettings
) -> torch.optim.Optimizer:
    if settings.optimiser == "adadelta":
        return torch.optim.Adadelta(parameters)
    betas, weight_decay = (0.9, settings.beta2), settings.weight_decay
    return torch.optim.AdamW(parameters, betas=betas, weight_decay=weight_decay, fused=True)
