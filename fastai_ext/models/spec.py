"""What training and prediction need from a model, whatever its architecture."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.models.defaults import Defaults

__all__ = ["ModelSpec", "Segmenter"]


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


class Segmenter(Protocol):
    """A uniform interface to a segmentation model. `as_segmenter(model)` returns one.

    It refers to the model and doesn't replace it. The model itself is what is trained, saved and
    handed to the user, so its attributes and state-dict keys stay as they are.
    """

    @property
    def spec(self) -> ModelSpec | None:
        """What rebuilds the model, or None if only the user's own code can."""

    @property
    def preprocessing(self) -> Preprocessing:
        """The normalisation that the model expects."""

    @property
    def backbone(self) -> nn.Module | None:
        """The part that a file of backbone weights is loaded into, if there is one."""

    @property
    def defaults(self) -> Defaults | None:
        """The rates for a fit that is given none, if the backbone can't take the head's rate."""

    def logits(self, images: Tensor, *, coarse: bool = False) -> Tensor:
        """Map normalised `(B,bands,H,W)` images to `(B,C,h,w)` logits.

        With `coarse`, the model may skip its last upsampling, which the caller then does.
        """

    def classifiers(self, n_classes: int) -> list[nn.Module]:
        """Return the layers that have one or several rows of weights for each class, in order."""

    def layer_groups(self) -> list[nn.Sequential]:
        """Return flat groups for `Learner(layer_groups=...)`, with the head in the last one."""

    def freeze_stages(self, n: int) -> None:
        """Stop training the stem and the first `n` of the backbone's four stages."""
