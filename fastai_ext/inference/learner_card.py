"""Work out a model's card from any Learner, as far as its data and its loss tell."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor, nn

from fastai_ext.base.targets import NO_LABEL, IgnoreIndex
from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.losses.pixels import SegmentationLoss

__all__ = ["LearnerCard", "card_of", "loss_layers", "stated_label", "with_submodules"]

_UNNORMALISED = Preprocessing(mean=(0.0,) * 3, std=(1.0,) * 3)


@dataclass(frozen=True, kw_only=True)
class LearnerCard:
    """The fields of a `ModelCard` that a Learner can tell. A user's Learner may leave any open.

    Args:
        classes: The data's classes, or None if it names none.
        ignore_index: The label that the loss leaves out, or else the data's, or else "auto".
        pad_label: That label, if it is safe to pad with: the whole loss is known to leave it out.
        preprocessing: How validation images are prepared, or None if by a user's own code.
    """

    classes: list[str] | None
    ignore_index: IgnoreIndex
    pad_label: int | None
    preprocessing: Preprocessing | None


def card_of(learn: Any) -> LearnerCard:
    """Return what a Learner's data and loss say of its model's input and output."""
    layers, of_data = loss_layers(learn.loss_func), stated_label(learn.data)
    # torch's default is no label that anyone chose, unless the data has it.
    unstated = {None} if of_data == NO_LABEL else {None, NO_LABEL}
    of_loss = next((label for label in map(stated_label, layers) if label not in unstated), None)
    of_terms = set(map(stated_label, with_submodules(layers))) - unstated
    of_one_term = of_terms.pop() if len(of_terms) == 1 else None  # within a user's own module
    stated = [label for label in (of_loss, of_one_term, of_data) if label is not None]
    classes = getattr(learn.data, "classes", None)
    return LearnerCard(
        classes=list(map(str, classes)) if isinstance(classes, Collection) else None,
        ignore_index=stated[0] if stated else "auto",
        pad_label=of_loss,
        preprocessing=_preprocessing_in(vars(learn.data).get("valid_dl")),
    )


def stated_label(owner: Any) -> int | None:
    """Return the ignore label of a DataBunch or of one layer of a loss, if it has one."""
    label = getattr(owner, "ignore_index", None)
    if isinstance(owner, SegmentationLoss):
        label = owner.ignored
    elif isinstance(owner, partial):
        label = owner.keywords.get("ignore_index", label)
    return int(label) if isinstance(label, Integral) else None


def loss_layers(loss: Any) -> list[Any]:
    """Return a loss and those within it, as in a flattened loss, mixup or a `partial`."""
    inner = next(filter(callable, (getattr(loss, name, None) for name in ("func", "crit"))), None)
    return [loss] if inner is None else [loss, *loss_layers(inner)]


def with_submodules(layers: list[Any]) -> list[Any]:
    """Return the layers of a loss and every module in them, as a user's sum of several has."""
    parts = (layer.modules() if isinstance(layer, nn.Module) else [layer] for layer in layers)
    return [module for modules in parts for module in modules]


def _preprocessing_in(loader: Any) -> Preprocessing | None:
    """Return a `Preprocessing` that does to images what a loader does, if there is one."""
    if not (hasattr(loader, "dl") and hasattr(loader, "tfms")):
        return None
    dataset, collate = (getattr(loader.dl, name, None) for name in ("dataset", "collate_fn"))
    lists = vars(dataset) if _is_a(dataset, "LabelList") else {}  # fastai's data block
    if any(_name(getattr(step, "tfm", step)) != "crop_pad" for step in lists.get("tfms") or ()):
        return None
    found = _UNNORMALISED if _is_a(lists.get("x"), "ImageList") else None
    for step in loader.tfms:
        if isinstance(step, Preprocessing):
            found = step
        elif hasattr(type(step), "preprocessing_in"):  # the adapter, which lies in a higher layer
            found = step.preprocessing_in(loader)
        elif _name(getattr(step, "func", None)) == "_normalize_batch":
            mean, std = step.keywords["mean"], step.keywords["std"]
            found = _normalised_again(found or _UNNORMALISED, mean, std)
        elif _name(step) != "batch_to_half":
            return None
    size = getattr(collate, "short_size", (lists.get("tfmargs") or {}).get("size"))
    if found is None or found.size is not None or size is None:
        return found
    return replace(found, size=int(min(size[-2:]) if isinstance(size, tuple | list) else size))


def _is_a(value: Any, name: str) -> bool:
    """Go by the names of its classes, since this layer doesn't import fastai."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def _name(function: Any) -> str:
    return getattr(function, "__name__", "")


def _normalised_again(first: Preprocessing, mean: Tensor, std: Tensor) -> Preprocessing:
    """Append fastai's `normalize`, which is one more shift and scale."""
    more_mean, more_std = mean.flatten().tolist(), std.flatten().tolist()
    first = first.for_bands(max(len(more_mean), len(more_std), first.bands))
    # `resize` repeats, as one value stands for every band.
    shift = np.add(first.mean, np.resize(more_mean, first.bands) * first.std)
    scale = np.resize(more_std, first.bands) * first.std
    return replace(first, mean=tuple(shift.tolist()), std=tuple(scale.tolist()))
