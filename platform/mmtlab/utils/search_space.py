"""Search spaces: the values that each searched setting may take."""

from typing import Any, Self

from pydantic import model_validator

from mmtlab.utils.settings import validated_dataclass


@validated_dataclass
class Range:
    """The inclusive interval from `low` to `high`: integers for an integer setting, else floats."""

    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 on a log scale")
        return self

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}" + (" (log)" if self.log else "")


Dimension = Range | tuple[Any, ...]  # a range, or a list of choices
SearchSpace = dict[str, Dimension]


def get_boundary_values(dimension: Dimension) -> tuple[Any, ...]:
    return (dimension.low, dimension.high) if isinstance(dimension, Range) else dimension
