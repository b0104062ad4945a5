"""Collates that resize: each takes a list of `(image, target)`, and can be pickled."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from fastai.basic_data import DataBunch
from fastai.core import ItemBase
from fastai.vision.image import Image, ImageSegment, ResizeMethod
from torch import Tensor
from torch.utils.data import default_collate

from fastai_ext.data.loading.pipeline import single_thread_in_worker, stack_images
from fastai_ext.data.loading.workers import in_shared_memory
from fastai_ext.errors import InputError, some
from fastai_ext.ops import resize, round2nearest_multiple
from fastai_ext.preprocessing import Preprocessing, as_array, resize_labels, resize_pixels
from fastai_ext.rng import shared_choice

__all__ = [
    "ScaleJitter",
    "ScaleJitterCollate",
    "StackPairs",
    "UperNetValResize",
    "resize_sample",
    "set_collates",
]

Sample = tuple[Any, Any]
Collate = Callable[[Sequence[Sample]], Any]
Box = tuple[slice, slice]


def _data(item: Any) -> Any:
    """Return the tensor or tensors in a fastai item, or what is no item as it is."""
    if isinstance(item, ItemBase):
        return _data(item.data)
    if isinstance(item, list | tuple):
        return [_data(part) for part in item]
    return torch.as_tensor(item) if isinstance(item, np.ndarray) else item


def _as_float(image: Tensor) -> Tensor:
    return image / 255 if image.dtype == torch.uint8 else image.float()


def _is_mask(target: Any) -> bool:
    return isinstance(target, Tensor) and target.ndim >= 2


def _with_channel(mask: Tensor) -> Tensor:
    return mask.unsqueeze(0) if mask.ndim == 2 else mask


def _collate_targets(targets: list[Any], stack_masks: Callable[[list[Tensor]], Tensor]) -> Any:
    """Stack the masks among the targets. Other labels, and `predict`'s dummy, go as usual."""
    if isinstance(targets[0], list):
        return [_collate_targets(list(parts), stack_masks) for parts in zip(*targets, strict=True)]
    if _is_mask(targets[0]):
        return stack_masks([_with_channel(mask) for mask in targets])
    return default_collate(targets)


def _require_one_size(tensors: list[Tensor]) -> None:
    if len(sizes := dict.fromkeys(tuple(tensor.shape[-2:]) for tensor in tensors)) > 1:
        raise InputError(f"A batch mixes the sizes {some(sizes)}. Build the data with val_bs=1.")


def _stack_whole(masks: list[Tensor]) -> Tensor:
    _require_one_size(masks)
    return torch.stack(masks)


class ScaleJitterCollate:
    """Draw one of `sizes` for each batch, and fit every sample into a square of that size.

    A sample's longer side is scaled to the size, and it is centred on black. The result is float
    `(B,3,S,S)` and int64 `(B,1,S,S)`.

    Args:
        sizes: The lengths S to draw from, in pixels, or a single one.
        pad_label: The label around the masks.

    Raises:
        InputError: `sizes` is empty, or one is below 1.
    """

    def __init__(self, sizes: int | Iterable[int], *, pad_label: int = 0) -> None:
        self.sizes = [int(size) for size in (sizes if isinstance(sizes, Iterable) else [sizes])]
        if not self.sizes or min(self.sizes) < 1:
            raise InputError(f"sizes must be one or more lengths in pixels, not {self.sizes}.")
        self.pad_label = pad_label

    def __call__(self, samples: Sequence[Sample]) -> tuple[Tensor, Any]:
        single_thread_in_worker()
        size = shared_choice(self.sizes)
        images = [_as_float(_data(image)).detach() for image, _ in samples]
        boxes = [_centred_box(image.shape[-2:], size) for image in images]
        batch = np.empty((len(images), len(images[0]), size, size), np.float32)
        for canvas, image, box in zip(batch, images, boxes, strict=True):
            _paste_image(canvas, image, box)

        def stack_masks(masks: list[Tensor]) -> Tensor:
            stacked = np.empty((len(masks), len(masks[0]), size, size), np.int64)
            for canvas, mask, box in zip(stacked, masks, boxes, strict=True):
                _paste_mask(canvas, mask.numpy(), box, self.pad_label)
            return torch.from_numpy(stacked)

        targets = [target.px if _is_plain_mask(target) else _data(target) for _, target in samples]
        return in_shared_memory((torch.from_numpy(batch), _collate_targets(targets, stack_masks)))


ScaleJitter = ScaleJitterCollate


def _is_plain_mask(target: Any) -> bool:
    """Return whether `.data` is just `.px` made int64, a full-size copy that we can spare."""
    return getattr(type(target), "data", None) is ImageSegment.data


def _centred_box(shape: Sequence[int], size: int) -> Box:
    lengths = [max(round(length * size / max(shape)), 1) for length in shape]
    rows, columns = (slice((size - length) // 2, (size + length) // 2) for length in lengths)
    return rows, columns


def _inside(canvas: np.ndarray, box: Box, padding: int) -> np.ndarray:
    """Fill a `(C,S,S)` canvas around the box, and return the view of the box."""
    rows, columns = box
    canvas[:, : rows.start] = canvas[:, rows.stop :] = padding
    canvas[:, rows, : columns.start] = canvas[:, rows, columns.stop :] = padding
    return canvas[:, rows, columns]


def _paste_image(canvas: np.ndarray, image: Tensor, box: Box) -> None:
    planes = _inside(canvas, box, 0)
    if image.is_contiguous() or len(image) > 4:  # OpenCV averages at most 4 channels at once
        for plane, source in zip(planes, image.numpy(), strict=True):
            plane[:] = resize_pixels(source, plane.shape)
    else:  # fastai keeps a decoded file's channels last
        cv2.split(resize_pixels(as_array(image), planes.shape[1:]), list(planes))


def _paste_mask(canvas: np.ndarray, mask: np.ndarray, box: Box, pad_label: int) -> None:
    planes = _inside(canvas, box, pad_label)
    planes[:] = resize_labels(mask, planes.shape[1:])


def resize_sample(
    sample: Sample, size: int | tuple[int, int], resize_method: ResizeMethod = ResizeMethod.PAD
) -> Sample:
    """Fit a pair of fastai items into `size`, by default centred on black.

    Args:
        sample: An `Image` and its target: an `ImageSegment`, a list of them, or another item.
        size: The `(height, width)` of the result, or one length for a square.
        resize_method: fastai's way to reach another aspect ratio: pad, crop or squish.

    Returns:
        The image and the target, as fastai items.
    """

    def resized(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return type(item)(map(resized, item))
        if type(item) in (Image, ImageSegment) and not item.px.is_floating_point():
            item = type(item)(item.px.float())  # fastai can only warp floats
        return item.apply_tfms([], size=size, resize_method=resize_method, padding_mode="zeros")

    image, target = sample
    return resized(image), resized(target)


class UperNetValResize:
    """Resize images as UPerNet's authors validate. As a collate, it leaves targets as they are.

    The shorter side is scaled to `short_size`, or less if the longer would pass `max_size`. Each
    side is then rounded up to a multiple of `padding_constant`.

    Args:
        padding_constant: The multiple, in pixels. Images are stretched to it, and not padded.
        short_size: The length of the shorter side, in pixels.
        max_size: The limit on the longer side, in pixels.
    """

    kept_on_export = True

    def __init__(
        self, padding_constant: int = 32, *, short_size: int = 450, max_size: int = 1000
    ) -> None:
        if min(padding_constant, short_size, max_size) < 1:
            raise InputError("padding_constant, short_size and max_size must all be 1 or more.")
        self.padding_constant, self.short_size, self.max_size = (
            padding_constant,
            short_size,
            max_size,
        )

    def resize(self, batch: Tensor) -> Tensor:
        """Resize a batch bilinearly.

        Args:
            batch: `(B,C,H,W)` floats.
        """
        shape, multiple = batch.shape[-2:], self.padding_constant
        scale = min(self.short_size / min(shape), self.max_size / max(shape))
        scaled = [max(int(length * scale), 1) for length in shape]
        return resize(batch, [round2nearest_multiple(length, multiple) for length in scaled])

    def __call__(self, samples: Sequence[Sample]) -> tuple[Tensor, Any]:
        images = _stack_whole([_as_float(_data(image)) for image, _ in samples])
        targets = [_data(target) for _, target in samples]
        stacked = _collate_targets(targets, lambda masks: _stack_whole(masks).long())
        return in_shared_memory((self.resize(images), stacked))


class StackPairs:
    """Stack pairs in their own dtypes. With `preprocessing`, images are scaled and masks aren't."""

    kept_on_export = True

    def __init__(self, preprocessing: Preprocessing | None = None) -> None:
        self.preprocessing = preprocessing

    def __call__(self, samples: Sequence[Sample]) -> tuple[Tensor, Any]:
        single_thread_in_worker()
        images = [_data(image) for image, _ in samples]
        _require_one_size(images)
        if self.preprocessing is not None:
            images = [self.preprocessing.resize(image) for image in images]
        targets = _collate_targets([_data(target) for _, target in samples], _stack_whole)
        return in_shared_memory((stack_images(images), targets))


def set_collates(
    data: DataBunch, *, train: Collate | None = None, valid: Collate | None = None
) -> DataBunch:
    """Set the collates of `data` so that they survive `dl.new()` and a new batch size.

    Args:
        data: The DataBunch, which is changed in place.
        train: The collate for training batches. None keeps the present one.
        valid: The collate for validation, the test set, the unshuffled training set and
            `learn.predict`. None keeps the present ones.

    Returns:
        `data` itself.
    """
    evaluation = [data.valid_dl, data.fix_dl, data.single_dl, data.test_dl]
    for loaders, collate in (([data.train_dl], train), (evaluation, valid)):
        for loader in loaders:
            if loader is not None and collate is not None:
                loader.collate_fn = loader.dl.collate_fn = collate
    return data
