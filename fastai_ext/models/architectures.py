"""The table of architectures that a config can build and a predictor file can rebuild."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from fastai_ext.models.spec import ModelSpec, Segmenter
from fastai_ext.models.upernet import UPerNet, UPerNetSegmenter

__all__ = ["ARCHITECTURES", "Architecture", "build_from_spec"]


class Architecture(NamedTuple):
    """One row of `ARCHITECTURES`.

    Args:
        model_class: Called as `model_class(n_classes, pretrained=..., **spec.options)`, and with
            `in_channels=` where the images aren't RGB.
        segmenter: Returns the `Segmenter` for an instance of exactly that class.
    """

    model_class: type[nn.Module]
    segmenter: Callable[[Any], Segmenter]


ARCHITECTURES = {
    "upernet": Architecture(UPerNet, UPerNetSegmenter),
}


def build_from_spec(spec: ModelSpec, *, pretrained: bool = False) -> nn.Module:
    """Build the model that `spec` describes. `pretrained` downloads its backbone's weights."""
    model_class = ARCHITECTURES[spec.architecture].model_class
    bands = {} if spec.in_channels == 3 else {"in_channels": spec.in_channels}
    return model_class(spec.n_classes, pretrained=pretrained, **bands, **spec.options)
