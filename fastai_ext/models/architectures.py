"""The table of architectures that a config can build and a predictor file can rebuild."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from fastai_ext.models import smp
from fastai_ext.models.catalogue import without_sources
from fastai_ext.models.spec import ModelSpec, Segmenter
from fastai_ext.models.unet import UNet, UNetSegmenter
from fastai_ext.models.upernet import UPerNet, UPerNetSegmenter

__all__ = ["ARCHITECTURES", "SEGMENTERS", "Architecture", "build_from_spec"]


class Architecture(NamedTuple):
    """One row of `ARCHITECTURES`.

    Args:
        build: Called as `build(n_classes, pretrained=..., **spec.options)`, and with
            `in_channels=` where the images aren't RGB.
        keys: The keys of a config's `model` section that become options.
    """

    build: Callable[..., nn.Module]
    keys: tuple[str, ...] = ("backbone",)


_BACKBONE = ("backbone", "backbone_options")
ARCHITECTURES = {
    "upernet": Architecture(UPerNet, (*_BACKBONE, "width", "detail")),
    "unet": Architecture(UNet, (*_BACKBONE, "width")),
    **{
        f"smp:{name}": Architecture(partial(smp.SmpNetwork, name=name), _BACKBONE)
        for name in smp.NAMES
    },
}

# What returns the `Segmenter` for an instance of exactly that class.
SEGMENTERS: dict[type, Callable[[Any], Segmenter]] = {
    UPerNet: UPerNetSegmenter,
    UNet: UNetSegmenter,
    smp.SmpNetwork: smp.SmpSegmenter,
}


def build_from_spec(spec: ModelSpec, *, pretrained: bool = False) -> nn.Module:
    """Build the model that `spec` describes. `pretrained` downloads its backbone's weights."""
    options = dict(spec.options)
    if spec.in_channels != 3:
        options["in_channels"] = spec.in_channels
    if not pretrained and (stored := options.get("backbone_options")):
        options["backbone_options"] = without_sources(stored)  # a predictor needs no other file
    return ARCHITECTURES[spec.architecture].build(spec.n_classes, pretrained=pretrained, **options)
