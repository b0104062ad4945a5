"""How a model is best trained, where the user doesn't say."""

import math
from typing import NamedTuple

from fastai_ext.models.catalogue import Kind

__all__ = ["Defaults", "carried_defaults", "defaults_for", "group_rates"]


class Defaults(NamedTuple):
    """The values of the config's keys of these names, and the rate that earns a warning."""

    lr: float
    backbone_lr_factor: float
    layer_decay: float = 1.0
    frozen_stages: int = 0
    highest_backbone_lr: float = math.inf


_CONVOLUTIONAL = Defaults(1e-2, 0.15)
_FROM_SCRATCH = Defaults(6e-3, 0.05)
_PRETRAINED = {
    Kind.CONVOLUTIONAL: _CONVOLUTIONAL._replace(frozen_stages=1),
    Kind.STAGED_TRANSFORMER: Defaults(6e-3, 0.02, 1.0, 1, highest_backbone_lr=1e-3),
    Kind.PLAIN_TRANSFORMER: Defaults(6e-3, 0.02, 0.9, 2, highest_backbone_lr=1e-3),
}


def defaults_for(kind: Kind, pretrained: bool) -> Defaults:
    """Return the defaults for a kind of backbone."""
    if pretrained:
        return _PRETRAINED[kind]
    return _CONVOLUTIONAL if kind is Kind.CONVOLUTIONAL else _FROM_SCRATCH


def carried_defaults(kind: Kind, pretrained: bool) -> Defaults | None:
    """Return what a model carries for `fit_and_log`, if its backbone can't take the head's rate."""
    return defaults_for(kind, pretrained) if pretrained or kind is not Kind.CONVOLUTIONAL else None


def group_rates(groups: int, lr: float, backbone_factor: float, layer_decay: float) -> list[float]:
    """Return a rate for each of so many layer groups, of which the last is the head."""
    return [*(lr * backbone_factor * layer_decay**depth for depth in range(groups - 1)[::-1]), lr]
