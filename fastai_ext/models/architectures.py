"""The table of architectures that a config can build and a predictor file can rebuild."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from fastai_ext.models.catalogue import without_sources
from fastai_ext.models.network import Network
from fastai_ext.models.smp import NAMES, SmpNetwork
from fastai_ext.models.spec import ModelSpec
from fastai_ext.models.unet import UNet
from fastai_ext.models.upernet import UPerNet

__all__ = ["ARCHITECTURES", "Architecture", "build_from_spec"]


class Architecture(NamedTuple):
    """One row of `ARCHITECTURES`.

    Args:
        network: Called as `network(n_classes, pretrained=..., in_channels=..., **spec.options)`.
        keys: The keys of a config's `model` section that become options.
        fixed: More arguments, where several rows share a class.
    """

    network: type[Network]
    keys: tuple[str, ...]
    fixed: Mapping[str, Any] = {}


_BACKBONE = ("backbone", "backbone_options")
ARCHITECTURES = {
    "upernet": Architecture(UPerNet, (*_BACKBONE, "width", "detail")),
    "unet": Architecture(UNet, (*_BACKBONE, "width")),
    **{f"smp:{name}": Architecture(SmpNetwork, _BACKBONE, {"name": name}) for name in NAMES},
}


def build_from_spec(spec: ModelSpec, *, pretrained: bool = False) -> nn.Module:
    """Build the model that `spec` describes. `pretrained` downloads its backbone's weights."""
    row = ARCHITECTURES[spec.architecture]
    options = {**spec.options, **row.fixed, "in_channels": spec.in_channels}
    if not pretrained and (stored := spec.options.get("backbone_options")):
        options["backbone_options"] = without_sources(stored)  # a predictor needs no other file
    return row.network(spec.n_classes, pretrained=pretrained, **options)
