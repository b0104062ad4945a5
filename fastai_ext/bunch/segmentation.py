"""Turn a checked data set into a fastai DataBunch on the fast path."""

import inspect
import pickle
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch
from fastai.core import defaults
from fastai.data_block import LabelList, LabelLists
from fastai.vision.data import ImageDataBunch, SegmentationItemList, SegmentationLabelList
from fastai.vision.image import Image, ImageSegment
from torch import Tensor
from torch.utils.data import DataLoader

from fastai_ext.bunch.collates import StackPairs, set_collates
from fastai_ext.data.dataset import SegmentationData, Split
from fastai_ext.data.loading.augment import Augmentation
from fastai_ext.data.loading.cache import CachedPairs
from fastai_ext.data.loading.pipeline import TrainingPairs, Transform
from fastai_ext.data.loading.sampling import EpochSampler
from fastai_ext.data.loading.workers import LastingLoader
from fastai_ext.errors import InputError
from fastai_ext.files import PathLike
from fastai_ext.images import read_image
from fastai_ext.losses.pixels import CrossEntropyLoss
from fastai_ext.preprocessing import IMAGENET, Preprocessing, as_tensor

__all__ = ["pair_shapes", "segmentation_bunch", "typical_side"]


def _as_image(photo: Tensor) -> Image:
    return Image(photo / 255 if photo.dtype == torch.uint8 else photo)


def _photo_at(pairs: Any, index: int) -> Image:
    return _as_image(pairs[int(index)][0])


def _mask_at(pairs: Any, index: int) -> ImageSegment:
    return ImageSegment(pairs[int(index)][1].unsqueeze(0).float())


class PhotoList(SegmentationItemList):
    """The inputs as fastai shows and exports them. Exported Learners refer to it by name."""

    def open(self, fn: Any) -> Image:
        return _as_image(as_tensor(read_image(fn)))

    def reconstruct(self, t: Tensor) -> Image:
        return Image(t.float().clamp(0, 1))


class _Pairs(LabelList):
    """A data set of tensor pairs, with the lists by which fastai shows, predicts and exports."""

    def __init__(self, pairs: Any, dataset: SegmentationData) -> None:
        self.pairs = pairs
        whole = pairs.pairs if isinstance(pairs, TrainingPairs) else pairs
        whole = whole.split if isinstance(whole, CachedPairs) else whole
        if isinstance(whole, Split):
            x = PhotoList(
                [pair.image for pair in whole.pairs], path=dataset.root, ignore_empty=True
            )
        else:
            x = PhotoList(range(len(pairs)), path=dataset.root, ignore_empty=True)
            x.open = partial(_photo_at, whole)  # type: ignore[method-assign]
        y = SegmentationLabelList(range(len(pairs)), classes=dataset.classes)
        y.open = partial(_mask_at, whole)
        y.loss_func = CrossEntropyLoss(ignore_index=dataset.ignore_index)
        super().__init__(x, y)
        processor = y._processor(y)
        processor.palette = dataset.palette
        self.process([], processor)

    def __len__(self) -> int:
        return len(self.pairs) if self.item is None else 1

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.pairs[index] if self.item is None else (self.item, 0)

    def fingerprint(self) -> tuple | None:
        """Return what decides the samples, or None if a user's code could change them unseen."""
        crops = self.pairs if isinstance(self.pairs, TrainingPairs) else None
        source = self.pairs if crops is None else crops.pairs
        if not isinstance(source, Split | CachedPairs):
            return None
        if crops is None:
            return (source,)
        if inspect.isroutine(crops.transform):
            return None
        try:
            return source, pickle.dumps(replace(crops, pairs=None))
        except (pickle.PicklingError, AttributeError, TypeError):  # it holds a lambda, say
            return None

    def new(self, x: Any, y: Any, **kwargs: Any) -> LabelList:
        return LabelList(x, y)  # for `add_test`

    def __repr__(self) -> str:
        return f"{len(self)} pairs of {self.c} classes"


class _Bunch(ImageDataBunch):
    """Keeps its batches stackable when the batch size changes."""

    @property
    def batch_size(self) -> int:
        return self.train_dl.batch_size

    @batch_size.setter
    def batch_size(self, bs: int) -> None:
        self.train_dl.batch_size = self.train_dl.dl.sampler.bs = bs
        if self.valid_dl.batch_size > 1:
            self.valid_dl.batch_size = bs


def pair_shapes(pairs: Any) -> list[tuple[int, int]]:
    """Return each pair's height and width: from the scan, or else by reading them all."""
    if isinstance(pairs, Split):
        return pairs.shapes
    return [_checked_shape(index, *pairs[index]) for index in range(len(pairs))]


def _checked_shape(index: int, image: Tensor, mask: Tensor) -> tuple[int, int]:
    are_tensors = isinstance(image, Tensor) and isinstance(mask, Tensor)
    if not are_tensors or mask.ndim != 2 or image.shape != (3, *mask.shape):
        found = " and ".join(
            f"{type(it).__name__} {tuple(getattr(it, 'shape', ()))}" for it in (image, mask)
        )
        raise InputError(f"Pair {index} is {found}. Return tensors of (3,H,W) and (H,W).")
    return mask.shape[0], mask.shape[1]


def typical_side(shapes: list[tuple[int, int]]) -> int:
    """Return the median of the shorter sides."""
    return round(median(map(min, shapes)))


def segmentation_bunch(
    dataset: SegmentationData,
    *,
    bs: int = 8,
    size: int | None = None,
    augmentation: Augmentation | None = None,
    transform: Transform | None = None,
    preprocessing: Preprocessing = IMAGENET,
    group_by_orientation: bool = False,
    cache_mb: int = 0,
    val_bs: int | None = None,
    num_workers: int = min(defaults.cpus, 8),
    seed: int | None = None,
    device: torch.device | str | None = None,
    path: PathLike = ".",
) -> ImageDataBunch:
    """Make a DataBunch that trains on random crops, and validates whole images on whole masks.

    Args:
        size: The shorter side at which the model sees images. None keeps `preprocessing`'s.
        transform: Your own albumentations pipeline or torchvision v2 transform, run first.
        preprocessing: The model's normalisation, such as `model.preprocessing`.
        group_by_orientation: Batch portrait images together, and turn their crop upright.
        cache_mb: Memory for decoded pairs, which workers share.
        val_bs: By default `bs`, or 1 where the images differ in size.
        seed: Fixes order and augmentation. Without it they follow torch's generator.
        path: Where the Learner saves.
    """
    train, augmentation = dataset["train"], augmentation or Augmentation()
    shapes = pair_shapes(train)
    if not 1 <= bs <= len(shapes):
        raise InputError(
            f"The batch size {bs} must be from 1 to the {len(shapes)} training images."
        )
    if isinstance(size, tuple | list):
        raise InputError(f"size={size} must be one side. For a crop, use Augmentation(crop=...).")
    if size is not None:
        preprocessing = replace(preprocessing, size=size)
    sources, budget = {"val": [], **dataset.splits}, cache_mb << 20
    val_shapes = {name: pair_shapes(it) for name, it in sources.items() if name != "train"}
    for name in ("train", "val") if budget else ():
        if isinstance(split := sources[name], Split):
            sources[name] = cached = CachedPairs(split, budget)
            budget -= cached.nbytes

    def whole(name: str, shapes: list[tuple[int, int]]) -> DataLoader:
        own_bs = val_bs or (bs if len(set(shapes)) == 1 else 1)
        kind = LastingLoader if name == "val" else DataLoader
        return kind(_Pairs(sources[name], dataset), own_bs, num_workers=num_workers)

    crop = augmentation.crop_shape(preprocessing.size or typical_side(shapes))
    portrait = [height > width for height, width in shapes] if group_by_orientation else None
    crops = TrainingPairs(
        sources["train"], augmentation, preprocessing, crop, dataset.ignore_index, transform
    )
    sampler = EpochSampler(len(shapes), seed, portrait, bs)
    data = _Bunch(
        LastingLoader(
            _Pairs(crops, dataset), bs, sampler=sampler, drop_last=True, num_workers=num_workers
        ),
        whole("val", val_shapes["val"]),
        fix_dl=whole("train", shapes),
        test_dl=whole("test", val_shapes["test"]) if "test" in sources else None,
        device=None if device is None else torch.device(device),
        dl_tfms=[preprocessing],
        path=path,
        no_check=True,
    )
    data.label_list = LabelLists(path, data.train_ds, data.valid_ds)
    return set_collates(data, train=StackPairs(), valid=StackPairs(preprocessing))
