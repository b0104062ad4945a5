"""Take a sample's targets apart for a collate: maps, which follow the image, and other labels."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from fastai.core import ItemBase
from fastai.vision.image import ImagePoints, ImageSegment
from torch import Tensor
from torch.utils.data import default_collate

from fastai_ext.errors import InputError

__all__ = ["collate_targets", "is_map_of", "leaves_of", "refuse_coordinates", "tensors_in"]

_MOST_COORDINATES = 8  # of a box, by its corners


def tensors_in(item: Any) -> Any:
    """Return the tensor or tensors in a fastai item, or what is no item as it is."""
    if isinstance(item, ItemBase):
        return tensors_in(item.data)
    if isinstance(item, Mapping):
        return {name: tensors_in(part) for name, part in item.items()}
    if isinstance(item, list | tuple):
        return [tensors_in(part) for part in item]
    return torch.as_tensor(item) if isinstance(item, np.ndarray) else item


def leaves_of(target: Any) -> list[Any]:
    """Return the single targets in a dict, list or tuple of them."""
    if not isinstance(target, Mapping | list | tuple):
        return [target]
    parts = target.values() if isinstance(target, Mapping) else target
    return [leaf for part in parts for leaf in leaves_of(part)]


def is_map_of(target: Any, image: Tensor) -> bool:
    """Return whether a target has a value for each pixel, at the image's size or another scale."""
    if not isinstance(target, Tensor) or target.ndim not in (2, 3):
        return False
    (height, width), (rows, columns) = image.shape[-2:], target.shape[-2:]
    is_scaled = abs(rows * width - columns * height) <= height + width  # to within a pixel
    return (rows, columns) == (height, width) or (
        is_scaled and min(rows, columns) > _MOST_COORDINATES
    )


def refuse_coordinates(target: Any, image: Tensor) -> None:
    """Refuse points and boxes, which ScaleJitter would leave behind as it moves the image."""
    for leaf in leaves_of(target):
        if isinstance(leaf, ImagePoints):
            raise _not_a_map(f"an {type(leaf).__name__}", image)
        if isinstance(leaf, ImageSegment):
            continue
        for part in leaves_of(tensors_in(leaf)):
            if isinstance(part, Tensor) and part.ndim >= 2 and not is_map_of(part, image):
                raise _not_a_map(f"of the shape {tuple(part.shape)}", image)


def _not_a_map(finding: str, image: Tensor) -> InputError:
    return InputError(
        f"A target is {finding}, and ScaleJitter can move only maps of the image's shape, "
        f"{tuple(image.shape[-2:])}. For points or boxes, use fastai's transforms with tfm_y=True."
    )


def collate_targets(
    targets: Sequence[Any], image: Tensor, stack_maps: Callable[[list[Tensor]], Tensor]
) -> Any:
    """Stack the maps among the targets, each with a channel axis. `image` is the first sample's."""
    first = targets[0]
    if isinstance(first, dict):
        parts = {name: [target[name] for target in targets] for name in first}
        return {name: collate_targets(own, image, stack_maps) for name, own in parts.items()}
    if isinstance(first, list):
        return [collate_targets(own, image, stack_maps) for own in zip(*targets, strict=True)]
    if is_map_of(first, image) or (isinstance(first, Tensor) and first.ndim == 3):
        return stack_maps([part.unsqueeze(0) if part.ndim == 2 else part for part in targets])
    if not isinstance(first, Tensor | Number | str | np.generic):
        raise InputError(
            f"A target is a {type(first).__name__}, which fastai can't move to a device. Return "
            "tensors and numbers, alone or in a tuple or a dict."
        )
    return default_collate(list(targets))
