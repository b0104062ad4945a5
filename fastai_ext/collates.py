"""Collates that resize: each takes a list of `(image, target)`, and can be pickled."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import cv2
import numpy as np
import torch
from fastai.basic_data import DataBunch
from fastai.core import ItemBase
from fastai.vision.image import Image, ImagePoints, ImageSegment, ResizeMethod
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import default_collate

from fastai_ext.base.ops import resize, round2nearest_multiple
from fastai_ext.base.rng import shared_choice
from fastai_ext.compat.connections import FollowsLearner
from fastai_ext.data.loading.workers import in_shared_memory, single_thread_in_worker
from fastai_ext.errors import InputError, some
from fastai_ext.imaging.preprocessing import Preprocessing, as_array, resize_labels, resize_pixels
from fastai_ext.inference.learner_card import card_of, stated_label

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
_MOST_COORDINATES = 8  # of a box, by its corners


def _tensors_in(item: Any) -> Any:
    """Return an item or an array as a tensor, and several in a plain list or dict."""
    if isinstance(item, ItemBase):
        return _tensors_in(item.data)
    if isinstance(item, Mapping):
        return {name: _tensors_in(part) for name, part in item.items()}
    if isinstance(item, list | tuple):
        return [_tensors_in(part) for part in item]
    return torch.as_tensor(item) if isinstance(item, np.ndarray) else item


def _unzipped(samples: Sequence[Sample]) -> tuple[list[Tensor], list[Any]]:
    """Return the images and the targets, as tensors."""
    single_thread_in_worker()
    pairs = [_tensors_in((image, target)) for image, target in samples]
    return [image for image, _ in pairs], [target for _, target in pairs]


def _is_map_of(target: Any, image: Tensor) -> bool:
    """Return whether a target has a value for each pixel, at the image's size or another scale."""
    if not isinstance(target, Tensor) or target.ndim not in (2, 3):
        return False
    (height, width), (rows, columns) = image.shape[-2:], target.shape[-2:]
    is_scaled = abs(rows * width - columns * height) <= height + width  # to within a pixel
    is_whole = (rows, columns) == (height, width)
    return is_whole or (is_scaled and min(rows, columns) > _MOST_COORDINATES)


def _collate_targets(
    targets: list[Any], image: Tensor, stack_maps: Callable[[list[Tensor]], Tensor]
) -> Any:
    """Stack the maps among the targets, each with a channel axis. `image` is the first sample's."""

    def collate(*parts: Any) -> Any:
        first = parts[0]
        if _is_map_of(first, image) or (isinstance(first, Tensor) and first.ndim == 3):
            return stack_maps([part.unsqueeze(0) if part.ndim == 2 else part for part in parts])
        if not isinstance(first, Tensor | Number | str | np.generic):
            raise InputError(
                f"A target is a {type(first).__name__}, which fastai can't move to a device. "
                "Return tensors and numbers, alone or in a tuple or a dict."
            )
        return default_collate(list(parts))

    return tree_map(collate, *targets)


def _as_float(image: Tensor) -> Tensor:
    return image / 255 if image.dtype == torch.uint8 else image.float()


def _require_one_size(tensors: list[Tensor]) -> None:
    if len(sizes := dict.fromkeys(tuple(tensor.shape[-2:]) for tensor in tensors)) > 1:
        raise InputError(f"A batch mixes the sizes {some(sizes)}. Build the data with val_bs=1.")


def _stack_whole(tensors: list[Tensor]) -> Tensor:
    _require_one_size(tensors)
    return torch.stack(tensors)


def _stack_masks_as_int64(maps: list[Tensor]) -> Tensor:
    stacked = _stack_whole(maps)
    return stacked if stacked.is_floating_point() else stacked.long()


class ScaleJitterCollate(FollowsLearner):
    """Draw one of `sizes` for each batch, and fit every sample into a square of that size.

    A sample's longer side is scaled to the size, and it is centred. Images become float
    `(B,3,S,S)`, and masks int64 `(B,1,S,S)`. A float map, such as depth, stays float, and like a
    mask takes the nearest value. Targets may come in a tuple or a dict.

    The padding is black, with the label that the Learner's loss leaves out. Where none is
    known, or a target is a float map, the sample is mirrored into it instead.

    Args:
        sizes: The lengths S to draw from, in pixels, or a single one.
        pad_label: Always pad with black, and give the masks this label. Float maps beside them
            get 0.

    Raises:
        InputError: `sizes` is empty or one is below 1, or a target holds points or boxes.
    """

    sizes_images = True
    _ignore_index: int | None = None

    def __init__(self, sizes: int | Iterable[int], *, pad_label: int | None = None) -> None:
        self.sizes = [int(size) for size in (sizes if isinstance(sizes, Iterable) else [sizes])]
        if not self.sizes or min(self.sizes) < 1:
            raise InputError(f"sizes must be one or more lengths in pixels, not {self.sizes}.")
        self.pad_label = pad_label

    def _follow(self, learn: Any) -> None:
        self._ignore_index = card_of(learn).pad_label

    def _paddings(self, targets: list[Any], image: Tensor) -> tuple[int | None, int | None]:
        """Return the values round masks and round float maps. None stands for a mirror."""
        floats = [target.is_floating_point() for target in targets if _is_map_of(target, image)]
        if self.pad_label is None:
            return None if any(floats) else self._ignore_index, None
        return self.pad_label, self.pad_label if all(floats) else 0

    def __call__(self, samples: Sequence[Sample]) -> tuple[Tensor, Any]:
        size = shared_choice(self.sizes)
        for image, target in samples:
            _refuse_coordinates(target, _tensors_in(image))
        # `.data` would make a full-size int64 copy of labels that fastai keeps as floats.
        if is_plain := all(_is_plain_mask(target) for _, target in samples):
            samples = [(image, target.px) for image, target in samples]
        images, targets = _unzipped(samples)
        label, number = self._paddings([] if is_plain else tree_leaves(targets[0]), images[0])
        boxes = [_centred_box(image.shape[-2:], size) for image in images]
        batch = np.empty((len(images), len(images[0]), size, size), np.float32)
        for canvas, image, box in zip(batch, images, boxes, strict=True):
            _paste_image(canvas, _as_float(image).detach(), box)
            _pad(canvas, box, None if label is None else 0)

        def stack_maps(maps: list[Tensor]) -> Tensor:
            is_mask = is_plain or not maps[0].is_floating_point()
            # numpy has no bfloat16.
            maps = [part.float() if part.dtype == torch.bfloat16 else part for part in maps]
            dtype = torch.int64 if is_mask else maps[0].dtype
            stacked = torch.empty(len(maps), len(maps[0]), size, size, dtype=dtype)
            for canvas, part, box in zip(stacked.numpy(), maps, boxes, strict=True):
                planes = canvas[:, box[0], box[1]]
                planes[:] = resize_labels(part.numpy(), planes.shape[1:])
                _pad(canvas, box, label if is_mask else number)
            return stacked

        stacked = _collate_targets(targets, images[0], stack_maps)
        return in_shared_memory((torch.from_numpy(batch), stacked))


ScaleJitter = ScaleJitterCollate


def _is_plain_mask(target: Any) -> bool:
    return getattr(type(target), "data", None) is ImageSegment.data


def _refuse_coordinates(target: Any, image: Tensor) -> None:
    """Refuse points and boxes, which would stay behind as the image moves."""
    others = [leaf for leaf in tree_leaves(target) if not isinstance(leaf, ImageSegment)]
    for part in tree_leaves(_tensors_in(others)):
        if isinstance(part, Tensor) and part.ndim >= 2 and not _is_map_of(part, image):
            raise InputError(
                f"A target has the shape {tuple(part.shape)}, and ScaleJitter can move only maps "
                f"of the image's shape, {tuple(image.shape[-2:])}. For points or boxes, use "
                "fastai's transforms with tfm_y=True."
            )


def _centred_box(shape: Sequence[int], size: int) -> Box:
    lengths = [max(round(length * size / max(shape)), 1) for length in shape]
    rows, columns = (slice((size - length) // 2, (size + length) // 2) for length in lengths)
    return rows, columns


def _pad(canvas: np.ndarray, box: Box, value: int | None) -> None:
    """Fill a `(C,S,S)` canvas round the box with a value, or for None by mirroring."""
    rows, columns = box
    if value is None:
        margins = [(span.start, canvas.shape[-1] - span.stop) for span in box]
        canvas[:] = np.pad(canvas[:, rows, columns], [(0, 0), *margins], "symmetric")
    else:
        canvas[:, : rows.start] = canvas[:, rows.stop :] = value
        canvas[:, rows, : columns.start] = canvas[:, rows, columns.stop :] = value


def _paste_image(canvas: np.ndarray, image: Tensor, box: Box) -> None:
    planes = canvas[:, box[0], box[1]]
    if image.is_contiguous() or len(image) > 4:  # OpenCV averages at most 4 channels at once
        for plane, source in zip(planes, image.numpy(), strict=True):
            plane[:] = resize_pixels(source, plane.shape)
    else:  # fastai keeps a decoded file's channels last
        cv2.split(resize_pixels(as_array(image), planes.shape[1:]), list(planes))


def _mirrored_sizes(shape: Sequence[int], size: int | Sequence[int]) -> list[tuple[int, ...]]:
    """Return the sizes by which to reach `size`: torch mirrors only once at a time."""
    goal = (size, size) if isinstance(size, int) else tuple(size)
    scale = min(wanted / length for wanted, length in zip(goal, shape, strict=True))
    lengths, sizes = np.maximum(np.multiply(shape, scale).astype(int), 1), [goal]
    while ((lengths := 2 * lengths) < goal).any():
        sizes.insert(-1, tuple(np.minimum(lengths, goal).tolist()))
    return sizes


def resize_sample(
    sample: Sample,
    size: int | tuple[int, int],
    resize_method: ResizeMethod = ResizeMethod.PAD,
    *,
    pad_label: int | None = None,
) -> Sample:
    """Fit a pair of fastai items into `size`, by default centred and mirrored into the padding.

    Args:
        sample: An `Image` and its target: an `ImageSegment`, another item, or a list or dict of
            them.
        size: The `(height, width)` of the result, or one length for a square.
        resize_method: fastai's way to reach another aspect ratio: pad, crop or squish.
        pad_label: Pad with black instead, and give each `ImageSegment` this label there.

    Returns:
        The image and the target, as fastai items.

    Raises:
        InputError: `pad_label` is neither None nor 0 for a target that is no `ImageSegment`.
    """
    image, target = sample
    # A mirror would show objects that have no point or box.
    has_points = any(isinstance(leaf, ImagePoints) for leaf in tree_leaves(target))
    mirrors = pad_label is None and not has_points
    in_steps = mirrors and resize_method == ResizeMethod.PAD
    sizes = _mirrored_sizes(image.size, size) if in_steps else [size]
    options = {"resize_method": resize_method, "padding_mode": "reflection" if mirrors else "zeros"}

    def fitted(item: Any) -> Any:
        for step in sizes:
            item = item.apply_tfms([], size=step, **options)
        return item

    def resized(item: Any, label: int | None) -> Any:
        if isinstance(item, Mapping):
            return {name: resized(part, label) for name, part in item.items()}
        if isinstance(item, list | tuple):
            return getattr(item, "_make", type(item))(resized(part, label) for part in item)
        if type(item) in (Image, ImageSegment):
            item = type(item)(item.px.float())  # fastai can only warp floats
        if not label:
            return fitted(item)
        if not isinstance(item, ImageSegment):
            raise InputError(f"A {type(item).__name__} can't be padded with {label}. Leave it out.")
        return type(item)(fitted(type(item)(item.px - label)).px + label)

    return resized(image, None), resized(target, pad_label)


class UperNetValResize:
    """Resize images as UPerNet's authors validate. As a collate, it leaves targets as they are.

    The shorter side is scaled to `short_size`, or less if the longer would pass `max_size`. Each
    side is then rounded up to a multiple of `padding_constant`.

    Args:
        padding_constant: The multiple, in pixels. Images are stretched to it, and not padded.
        short_size: The length of the shorter side, in pixels.
        max_size: The limit on the longer side, in pixels.
    """

    kept_on_export = sizes_images = True

    def __init__(
        self, padding_constant: int = 32, *, short_size: int = 450, max_size: int = 1000
    ) -> None:
        if min(padding_constant, short_size, max_size) < 1:
            raise InputError("padding_constant, short_size and max_size must all be 1 or more.")
        self.padding_constant = padding_constant
        self.short_size, self.max_size = short_size, max_size

    @property
    def resizing(self) -> dict[str, Any]:
        """The fields of a `Preprocessing` that resizes alike."""
        return {
            "size": self.short_size,
            "longest": self.max_size,
            "multiple": self.padding_constant,
        }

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
        images, targets = _unzipped(samples)
        batch = self.resize(_stack_whole([_as_float(image) for image in images]))
        stacked = _collate_targets(targets, images[0], _stack_masks_as_int64)
        return in_shared_memory((batch, stacked))


class StackPairs:
    """Stack pairs in their own dtypes. With `preprocessing`, images are scaled and masks aren't."""

    kept_on_export = True

    def __init__(self, preprocessing: Preprocessing | None = None) -> None:
        self.preprocessing = preprocessing

    @property
    def sizes_images(self) -> bool:
        """Whether the images are scaled."""
        return self.preprocessing is not None and self.preprocessing.resizes

    def __call__(self, samples: Sequence[Sample]) -> tuple[Tensor, Any]:
        images, targets = _unzipped(samples)
        _require_one_size(images)
        stacked = _collate_targets(targets, images[0], _stack_whole)
        if self.preprocessing is not None:
            images = [self.preprocessing.resize(image) for image in images]
        return in_shared_memory((_stack_images(images), stacked))


def _stack_images(images: list[Tensor]) -> Tensor:
    """Stack `(C,H,W)` images of one size into a contiguous batch: uint8 if all are, else float."""
    are_bytes = all(image.dtype == torch.uint8 for image in images)
    dtype = torch.uint8 if are_bytes else torch.float32
    batch = torch.empty(len(images), *images[0].shape, dtype=dtype)
    for planes, image in zip(batch, images, strict=True):
        if are_bytes and len(image) <= 4 and as_array(image).flags.c_contiguous:
            cv2.split(as_array(image), list(planes.numpy()))  # several times torch's strided copy
        else:
            planes.copy_(image if are_bytes else _as_float(image))
    return batch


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
        if isinstance(collate, ScaleJitterCollate):  # until a Learner says more
            collate._ignore_index = stated_label(data)
    return data
