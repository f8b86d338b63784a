"""Random state that belongs to one trainer."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class RandomState:
    """A private state for torch's default generators on the CPU and on `device`.

    The state is swapped into those generators, and not passed to each operation, because
    `nn.Dropout` and `nn.init` in plugins accept no generator. So it is not thread-safe.
    """

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._states = [generator.get_state() for generator in self._generators]

    @contextmanager
    def activate_generators(self) -> Iterator[None]:
        """Seed and draw from this state in the block, and then restore the caller's state."""
        caller_states = self._swap_states(self._states)
        try:
            yield
        finally:
            self._states = self._swap_states(caller_states)

    def _swap_states(self, states: list[Tensor]) -> list[Tensor]:
        previous_states = [generator.get_state() for generator in self._generators]
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)
        return previous_states
