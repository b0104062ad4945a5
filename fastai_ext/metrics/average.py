"""A running average."""

import math

from torch import Tensor

from fastai_ext.base.devices import widest_float

__all__ = ["RunningAverage"]


class RunningAverage:
    """The weighted mean of a stream of values. Only reading `.value` waits for a GPU."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all values."""
        self.total: float | Tensor = 0.0
        self.count: float = 0

    def update(self, value: float | Tensor, weight: float = 1) -> None:
        """Add a value to the mean.

        Args:
            value: A number or a one-element tensor.
            weight: How much it counts, such as the size of its batch.
        """
        if isinstance(value, Tensor):
            value = value.detach().to(widest_float(value))
        self.total = self.total + value * weight
        self.count += weight

    @property
    def value(self) -> float:
        """The mean so far, or NaN before the first value."""
        return float(self.total) / self.count if self.count else math.nan
