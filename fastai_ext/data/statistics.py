"""Statistics over all the pixels of a data set."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from fastai_ext.base.targets import IgnoreIndex, ignore_index_for
from fastai_ext.data.splits import counts_own_pixels
from fastai_ext.errors import InputError
from fastai_ext.metrics.confusion import ConfusionMatrix

__all__ = ["class_pixels", "dataset_mean_and_std"]


def _samples(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        return iter(dataset)
    return (dataset[index] for index in range(len(dataset)))


def _pixels(item: Any) -> Tensor:
    """Return the tensor of a tensor, an array or one of fastai's items."""
    return torch.as_tensor(item if isinstance(item, Tensor | np.ndarray) else item.data)


def dataset_mean_and_std(dataset: Any) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and standard deviation, over all pixels pooled, in one pass.

    Args:
        dataset: `(C,H,W)` images of any size, or tuples that start with one. They may be tensors,
            arrays or fastai's items.

    Returns:
        Two float32 `(C,)` tensors in the images' own units, so 0-255 for uint8.

    Raises:
        InputError: The data set is empty, or its images differ in their number of channels.
    """
    count, mean, squares = 0, torch.zeros((), dtype=torch.float64), torch.zeros(())
    for index, sample in enumerate(_samples(dataset)):
        image = _pixels(sample[0] if isinstance(sample, tuple | list) else sample).cpu().double()
        values = image.reshape(len(image) if image.ndim > 2 else 1, -1)
        if count and len(values) != len(mean):
            raise InputError(
                f"Image {index} has {len(values)} channels, and those before it {len(mean)}. "
                "Convert them all to one mode."
            )
        # Merging centred sums avoids the cancellation in E[x²] - E[x]².
        own_variance, own_mean = torch.var_mean(values, 1, correction=0)
        added, gap = values.shape[1], own_mean - mean
        squares = squares + own_variance * added + gap**2 * (count * added / (count + added))
        count += added
        mean = mean + gap * (added / count)
    if not count:
        raise InputError("The data set is empty, so it has no mean. Check its folder.")
    return mean.float(), (squares / count).sqrt().float()


def class_pixels(dataset: Any, n_classes: int, *, ignore_index: IgnoreIndex = "auto") -> np.ndarray:
    """Count the pixels of each class in a data set of `(image, mask)`.

    Args:
        dataset: Pairs with integer masks. A split from `open_dataset` isn't read again: it answers
            from its scan, with its own classes and ignore label. Your own data set can answer
            too, with a method `class_pixels()`.
        n_classes: The number of classes.
        ignore_index: The label that isn't counted, or None to count all. "auto" is 255, unless
            that is a class.

    Returns:
        An int64 array of `(n_classes,)`.

    Raises:
        InputError: A mask has a label that is neither a class nor `ignore_index`.
    """
    if counts_own_pixels(dataset):
        return dataset.class_pixels()
    counts = ConfusionMatrix(n_classes, ignore_index=ignore_index_for(n_classes, ignore_index))
    in_planes = np.zeros(n_classes, np.int64)
    for _, item in _samples(dataset):
        if (mask := _pixels(item)).ndim == 3 and len(mask) == n_classes > 1:  # they overlap
            in_planes += (mask == 1).sum((1, 2)).numpy(force=True)
        else:
            counts.update(mask, mask)
    return counts.intersection + in_planes
