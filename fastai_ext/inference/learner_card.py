"""Work out a model's card from any Learner, as far as its data and its loss tell."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor, nn

from fastai_ext.base.targets import NO_LABEL, IgnoreIndex
from fastai_ext.imaging.card import ImageSet
from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.losses.pixels import SegmentationLoss

__all__ = [
    "UNNORMALISED",
    "LearnerCard",
    "card_of",
    "is_a",
    "loss_layers",
    "name_of",
    "note_seen",
    "noted_as_seen",
    "sizes_in",
    "stated_label",
    "with_submodules",
]

UNNORMALISED = Preprocessing(mean=(0.0,) * 3, std=(1.0,) * 3)


@dataclass(frozen=True, kw_only=True)
class LearnerCard:
    """The fields of a `ModelCard` that a Learner can tell. A user's Learner may leave any open.

    Args:
        classes: The data's classes, or None if it names none.
        ignore_index: The label that the loss leaves out, or else the data's, or else "auto".
        pad_label: That label, if it is safe to pad with: the whole loss is known to leave it out.
        preprocessing: How validation images are prepared, or None if by a user's own code.
        obstacle: The name of the transform of those that no `Preprocessing` can repeat.
    """

    classes: list[str] | None
    ignore_index: IgnoreIndex
    pad_label: int | None
    preprocessing: Preprocessing | None
    obstacle: str | None = None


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
    loader = vars(learn.data).get("valid_dl")
    obstacle = _unknown_transform(loader)
    return LearnerCard(
        classes=list(map(str, classes)) if isinstance(classes, Collection) else None,
        ignore_index=stated[0] if stated else "auto",
        pad_label=of_loss,
        preprocessing=None if obstacle else _preprocessing_in(loader),
        obstacle=obstacle,
    )


def noted_as_seen(model: nn.Module, kind: str = "trained_on") -> ImageSet | None:
    """Return the images that a model is known to have been trained on, or the "unlabelled" ones."""
    note = vars(model).get(kind)
    return ImageSet(**note) if note else None


def note_seen(model: nn.Module, images: ImageSet, *, has_masks: bool = True) -> None:
    """Add to those, in plain values, so that a pickled model doesn't need the pack for them."""
    seen, bare = (noted_as_seen(model, kind) or ImageSet() for kind in ("trained_on", "unlabelled"))
    vars(model)["trained_on"] = asdict(images | seen)
    vars(model)["unlabelled"] = asdict(bare - images if has_masks else bare | (images - seen))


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


def _lists_in(loader: Any) -> dict[str, Any]:
    """Return the attributes of a loader's data set, if that is from fastai's data block."""
    dataset = getattr(getattr(loader, "dl", None), "dataset", None)
    return vars(dataset) if is_a(dataset, "LabelList") else {}


def _is_ours(step: Any) -> bool:
    # The adapter lies in a higher layer.
    return isinstance(step, Preprocessing) or hasattr(type(step), "preprocessing_in")


def _unknown_transform(loader: Any) -> str | None:
    items = (name_of(getattr(step, "tfm", step)) for step in _lists_in(loader).get("tfms") or ())
    batches = (name_of(step) for step in getattr(loader, "tfms", ()) if not _is_ours(step))
    known = "crop_pad", "_normalize_batch", "batch_to_half", "_half_if_the_model_is"
    return next((name for name in (*items, *batches) if name not in known), None)


def _preprocessing_in(loader: Any) -> Preprocessing | None:
    """Return a `Preprocessing` that does what a loader's known transforms do, if they say so."""
    if not (hasattr(loader, "dl") and hasattr(loader, "tfms")):
        return None
    lists = _lists_in(loader)
    found = UNNORMALISED if is_a(lists.get("x"), "ImageList") else None
    for step in loader.tfms:
        if _is_ours(step):
            found = step if isinstance(step, Preprocessing) else step.preprocessing_in(loader)
        elif name_of(step) == "_normalize_batch":
            mean, std = step.keywords["mean"], step.keywords["std"]
            found = _normalised_again(found or UNNORMALISED, mean, std)
    return found if found is None or found.resizes else replace(found, **sizes_in(loader))


def sizes_in(loader: Any) -> dict[str, Any]:
    """Return the fields of a `Preprocessing` that resizes as a loader's collate or data block."""
    if sizes := getattr(getattr(loader.dl, "collate_fn", None), "resizing", None):
        return sizes
    arguments = _lists_in(loader).get("tfmargs") or {}
    if (size := arguments.get("size")) is None:
        return {}
    is_pair = np.ndim(size) > 0
    shape = tuple(map(int, size[-2:] if is_pair else (size, size)))
    method = getattr(arguments.get("resize_method"), "name", "SQUISH" if is_pair else "CROP")
    side, items = min(shape), _lists_in(loader)["x"]
    if method == "CROP" and shape[0] != shape[1] and len(items.items):  # it covers both sides
        sides = items[0].shape[-2:]
        side = round(min(sides) * max(np.divide(shape, sides)))
    # A prediction is of the whole image, at the scale of the part that validation crops or pads.
    by_method: dict[str, dict[str, Any]] = {
        "CROP": {"size": side},
        "PAD": {"size": min(shape), "longest": max(shape)},
        "SQUISH": {"size": min(shape), "shape": shape},
    }
    return by_method.get(method, {})


def is_a(value: Any, name: str) -> bool:
    """Go by the names of its classes, since this layer doesn't import fastai."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def name_of(function: Any) -> str:
    """Return the name of a function, of the one in a `partial`, or of an object's class."""
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__name__", type(function).__name__)


def _normalised_again(first: Preprocessing, mean: Tensor, std: Tensor) -> Preprocessing:
    """Append fastai's `normalize`, which is one more shift and scale."""
    more_mean, more_std = mean.flatten().tolist(), std.flatten().tolist()
    first = first.for_bands(max(len(more_mean), len(more_std), first.bands))
    # `resize` repeats, as one value stands for every band.
    shift = np.add(first.mean, np.resize(more_mean, first.bands) * first.std)
    scale = np.resize(more_std, first.bands) * first.std
    return replace(first, mean=tuple(shift.tolist()), std=tuple(scale.tolist()))
