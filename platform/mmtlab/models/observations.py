"""Collects attention maps and gate values from a model's forward pass."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_observations: ContextVar[dict[str, list[Tensor]] | None] = ContextVar("observations", default=None)


def is_observed() -> bool:
    return _observations.get() is not None


def observe(name: str, values: Tensor, mask: Tensor | None = None) -> None:
    """Record a tensor for the enclosing `observing` block, if there is one.

    Args:
        name: The key under which `values` is appended.
        values: The tensor to record. It is detached.
        mask: A boolean source mask (batch, time). If given, padding positions are dropped.
    """
    if (observations := _observations.get()) is not None:
        observations[name].append(values.detach() if mask is None else values.detach()[mask])


def observe_image_share(image: Tensor, text: Tensor, mask: Tensor | None = None) -> None:
    """Record ‖image‖ / (‖image‖ + ‖text‖) as `image_share`, for two vectors that are summed."""
    if is_observed():
        image_norm, text_norm = (torch.linalg.vector_norm(part, dim=-1) for part in (image, text))
        observe("image_share", (image_norm / (image_norm + text_norm)).nan_to_num(), mask)


@contextmanager
def observing() -> Iterator[dict[str, list[Tensor]]]:
    """Collect the tensors that models pass to `observe` inside the block.

    Yields:
        A dictionary from each name to a list with one tensor per call.
    """
    observations: dict[str, list[Tensor]] = defaultdict(list)
    token = _observations.set(observations)
    try:
        yield observations
    finally:
        _observations.reset(token)
