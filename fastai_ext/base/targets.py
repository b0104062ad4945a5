"""Read a user's targets and outputs as the losses and the metrics need them."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastai_ext.base.ops import is_traced
from fastai_ext.errors import InputError

__all__ = [
    "NO_LABEL",
    "IgnoreIndex",
    "PartialLabel",
    "class_scores",
    "first_target",
    "has_planes",
    "ignore_index_for",
    "is_labelled",
    "logits_in",
    "scored_labels",
    "top_labels",
    "usual_ignore_index",
    "whole_labels",
]

IgnoreIndex = int | Literal["auto"] | None
NO_LABEL = -100  # torch's own default, which no class has
_LOGITS_NAMES = ("object", "out", "logits")  # MultiTaskUPerNet's, torchvision's and transformers'


class PartialLabel(NamedTuple):
    """The background of a set that lacks some classes: `stand_in`, or one of those."""

    lacking: list[int]
    stand_in: int  # the background, or where there is none, the commonest of the lacking classes


def usual_ignore_index(n_classes: int) -> int:
    """Return the ignore label of data that states none: 255, unless that is a class."""
    return 255 if n_classes <= 255 else NO_LABEL


def ignore_index_for(n_classes: int, given: IgnoreIndex = "auto") -> int | None:
    """Return the label that isn't counted, if any: the one given, or for "auto" the usual one."""
    if given == "auto":
        return usual_ignore_index(n_classes)
    if isinstance(given, str):
        raise InputError(f"ignore_index must be a label, None or 'auto', not {given!r}.")
    return given


def is_labelled(labels: Tensor, ignore_index: int | None) -> Tensor:
    """Return which of the int64 `labels` aren't ignored."""
    if ignore_index is None:
        return torch.ones_like(labels, dtype=torch.bool)
    return labels != ignore_index


def first_target(target: Any) -> Any:
    """Return the first of several targets, which may have names, or the only one."""
    if isinstance(target, Mapping):
        return next(iter(target.values()))
    return target[0] if isinstance(target, list | tuple) else target


def whole_labels(target: Any) -> Tensor:
    """Return a target as integers. Floats must be whole, as the masks for a BCE loss are."""
    if not isinstance(target, Tensor):
        raise InputError(f"The target is a {type(target).__name__}. Pass its mask, as a tensor.")
    if not target.is_floating_point():
        return target
    labels = target.long()
    if not is_traced(target) and (labels != target).any():
        raise InputError(
            f"The target holds {float(target[labels != target][0]):g}, which is no class id. For "
            "a depth map or soft labels, use a loss and a metric of your own, or put the mask "
            "first among the targets."
        )
    return labels


def logits_in(output: Any) -> Tensor:
    """Return a model's output, or the logits in its dict, dataclass or named tuple."""
    if isinstance(output, Tensor):
        return output
    for name in _LOGITS_NAMES:
        found = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if isinstance(found, Tensor):
            return found
    raise InputError(
        f"The model returned a {type(output).__name__}. It must return (B,C,h,w) logits, as a "
        "tensor or under the name 'logits', 'out' or 'object'. Only ConfusionMatrixClbk takes "
        "any output, with a pred_func that picks the labels."
    )


def class_scores(output: Any) -> Tensor:
    """Return logits with a channel for each class. A single one is class 1's, against 0."""
    logits = logits_in(output)
    if logits.ndim < 2 or logits.shape[1] != 1:
        return logits
    return torch.cat([torch.zeros_like(logits), logits], 1)


def has_planes(target: Any, logits: Tensor) -> bool:
    """Return whether a target has a plane for each of several channels, so that classes overlap."""
    is_map = isinstance(target, Tensor) and target.ndim == logits.ndim == 4
    return is_map and target.shape[1] == logits.shape[1] > 1


def top_labels(planes: Tensor) -> Tensor:
    """Return `(C,H,W)` planes as `(H,W)` labels to show: the smaller class on top, or -1."""
    labels, inside = planes.new_full(planes.shape[1:], -1, dtype=torch.int32), planes == 1
    for label in inside.sum((1, 2)).argsort(descending=True, stable=True).tolist():
        labels.masked_fill_(inside[label], label)
    return labels


def scored_labels(
    target: Tensor, predicted: Tensor, partial: Mapping[int, PartialLabel], ignore_index: int
) -> Tensor:
    """Replace partial labels. A predicted class that the set lacks is neither right nor wrong."""
    for label, (lacking, stand_in) in partial.items():
        may_be_right = torch.isin(predicted.long(), torch.tensor(lacking, device=predicted.device))
        here = target == label
        target = target.masked_fill(here, stand_in)
        target.masked_fill_(here & may_be_right.view_as(target), ignore_index)
    return target
