"""What a model is built from."""

from dataclasses import dataclass, field
from typing import Any

__all__ = ["ModelSpec"]


@dataclass(frozen=True)
class ModelSpec:
    """The plain JSON values from which a model is built. A predictor file stores them.

    Args:
        architecture: A key of `ARCHITECTURES`. It is never an import path.
        n_classes: The number of channels of the logits.
        options: The architecture's own arguments, such as `backbone` and `width`.
        in_channels: The number of bands in an image.
    """

    architecture: str
    n_classes: int
    options: dict[str, Any] = field(default_factory=dict)
    in_channels: int = 3
