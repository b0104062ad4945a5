"""How a prediction may differ from the way that its model was validated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from fastai_ext.base.limits import LARGEST_SCALE
from fastai_ext.errors import InputError
from fastai_ext.imaging.preprocessing import IMAGENET, Preprocessing

__all__ = ["AS_TRAINED", "PredictOptions"]


@dataclass(frozen=True)
class PredictOptions:
    """The options of `Predictor.predict`, which describes each.

    Raises:
        InputError: An option is out of range.
    """

    flip: bool = False
    scales: Sequence[float] = (1.0,)
    window: int | None = None
    overlap: float = 0.25
    size: int | Literal["native"] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "scales", scales := tuple(self.scales))
        if not scales or not all(0 < zoom <= LARGEST_SCALE for zoom in scales):
            raise InputError(f"scales={[*scales]} must be numbers above 0, up to {LARGEST_SCALE}.")
        if not 0 <= self.overlap < 1:
            raise InputError(f"overlap={self.overlap} must be at least 0 and below 1.")
        self.applied_to(IMAGENET)  # which checks the lengths

    def changed(self) -> dict[str, Any]:
        """Return the options that don't have their default, by name."""
        return {name: it for name, it in vars(self).items() if it != getattr(AS_TRAINED, name)}

    def applied_to(self, preprocessing: Preprocessing) -> Preprocessing:
        """Return a model's preprocessing with the size and the window that these ask for."""
        steps = replace(preprocessing, window=self.window or preprocessing.window)
        if self.size is None:
            return steps
        size = None if self.size == "native" else self.size
        return replace(steps, size=size, longest=None, shape=None)


AS_TRAINED = PredictOptions()
