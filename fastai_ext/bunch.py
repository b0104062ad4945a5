"""Turn a checked data set into a fastai DataBunch on the fast path."""

import inspect
import os
import pickle
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from fastai.core import defaults
from fastai.data_block import LabelList, LabelLists, PreProcessor
from fastai.vision.data import ImageDataBunch, SegmentationItemList, SegmentationLabelList
from fastai.vision.image import Image, ImageSegment
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastai_ext.base.devices import cuda_fault, default_device
from fastai_ext.base.files import PathLike
from fastai_ext.base.targets import PartialLabel
from fastai_ext.collates import StackPairs, set_collates
from fastai_ext.compat.connections import FollowsLearner, loss_layers
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.data.fitting import fitted, has_channel_files, pixel_type_of, source_size_of
from fastai_ext.data.loading.augment import Augmentation
from fastai_ext.data.loading.cache import CachedPairs
from fastai_ext.data.loading.decoded import DecodedPairs
from fastai_ext.data.loading.pipeline import TrainingPairs, Transform
from fastai_ext.data.loading.sampling import EpochSampler
from fastai_ext.data.loading.tiles import (
    Tiles,
    count_crops,
    is_large,
    training_tiles,
    validation_tiles,
)
from fastai_ext.data.loading.workers import LastingLoader
from fastai_ext.data.seen import images_of
from fastai_ext.data.splits import CheckedSplit, CustomSplit
from fastai_ext.errors import DataError, Fault, InputError
from fastai_ext.imaging.card import ModelCard
from fastai_ext.imaging.decoding import read_image
from fastai_ext.imaging.palette import as_picture
from fastai_ext.imaging.preprocessing import (
    IMAGENET,
    Preprocessing,
    as_array,
    as_tensor,
    enlargement_fault,
)
from fastai_ext.inference.learner_card import note_seen
from fastai_ext.losses.pixels import CrossEntropyLoss, SegmentationLoss
from fastai_ext.models.foreign import Segmenter

__all__ = ["segmentation_bunch", "typical_side"]


class _Bands(Image):
    """An image of any depth and bands, which is shown as RGB."""

    def _picture(self) -> Image:
        return Image(as_tensor(as_picture(as_array(self.data.detach().cpu()))) / 255)

    def show(self, *args: Any, **kwargs: Any) -> None:
        self._picture().show(*args, **kwargs)

    def _repr_image_format(self, format_str: str) -> bytes:
        return self._picture()._repr_image_format(format_str)


def _as_image(photo: Tensor) -> Image:
    if photo.dtype != torch.uint8:
        return _Bands(photo)
    return (Image if len(photo) == 3 else _Bands)(photo / 255)


def _photo_at(pairs: Any, index: int) -> Image:
    return _as_image(pairs[int(index)][0])


def _mask_at(pairs: Any, index: int) -> ImageSegment:
    mask = pairs[int(index)][1]
    return ImageSegment(mask.reshape(-1, *mask.shape[-2:]).float())


class PhotoReader(PreProcessor):
    """Takes the preprocessing into an export, which keeps nothing of a list but its processors."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.preprocessing = preprocessing

    def process(self, ds: Any) -> None:
        pass


class PhotoList(SegmentationItemList):
    """The inputs as fastai shows and exports them. Exported Learners refer to it by name."""

    def open(self, fn: Any) -> Image:
        readers = (it for it in self.processor or () if isinstance(it, PhotoReader))
        read = next((reader.preprocessing.read for reader in readers), read_image)
        return _as_image(as_tensor(read(fn)))

    def reconstruct(self, t: Tensor) -> Image:
        return (Image if len(t) == 3 else _Bands)(t.float().clamp(0, 1))

    def process_one(self, item: Any, processor: Any = None) -> Any:
        """Let `learn.predict` take a path: fastai's `open_image` would cut a deep file to bytes."""
        is_path = isinstance(item, str | os.PathLike)
        return super().process_one(self.open(item) if is_path else item, processor)


class PlaneList(SegmentationLabelList):
    """The masks of classes that overlap. Exported Learners refer to it by name."""

    overlapping = True

    def analyze_pred(self, pred: Tensor, thresh: float = 0.5) -> Tensor:
        return (pred >= thresh).long()


class _Pairs(LabelList):
    """A data set of tensor pairs, with the lists by which fastai shows, predicts and exports."""

    is_fixed = False
    hides_partial_labels = False  # from a loss that doesn't know them

    def __init__(
        self, pairs: Any, split: CheckedSplit | Tiles, card: ModelCard, root: Path
    ) -> None:
        self.pairs, self.is_fixed, self.ignore_index = pairs, split.is_fixed, card.ignore_index
        paths = (
            split.image_paths if isinstance(split, CheckedSplit) and split.images_are_files else []
        )
        x = PhotoList(paths or range(len(split)), path=root, ignore_empty=True)
        if not paths:
            x.open = partial(_photo_at, split)  # type: ignore[method-assign]
        y = (PlaneList if card.overlapping else SegmentationLabelList)(
            range(len(pairs)), classes=card.classes
        )
        y.open = partial(_mask_at, split)
        y.loss_func = CrossEntropyLoss(ignore_index=card.ignore_index)
        super().__init__(x, y)
        processor = y._processor(y)
        processor.palette = card.palette
        self.process([PhotoReader(card.preprocessing)], processor)

    def __len__(self) -> int:
        return len(self.pairs) if self.item is None else 1

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if self.item is not None:
            return self.item, 0
        image, mask = self.pairs[index]
        if self.hides_partial_labels:
            mask = mask.masked_fill(mask >= self.c, self.ignore_index)
        return image, mask

    def fingerprint(self) -> tuple | None:
        """Return what decides the samples, or None if a user's code could change them unseen."""
        return (self.pairs, self.hides_partial_labels) if self.is_fixed else None

    def new(self, x: Any, y: Any, **kwargs: Any) -> LabelList:
        return LabelList(x, y)  # for `add_test`

    def __repr__(self) -> str:
        return f"{len(self)} pairs of {self.c} classes"


class _Crops(_Pairs):
    """The training pairs, whose samples also depend on the augmentation."""

    pairs: TrainingPairs

    def fingerprint(self) -> tuple | None:
        if not self.is_fixed or inspect.isroutine(self.pairs.transform):
            return None
        try:
            settings = replace(self.pairs, pairs=None), self.hides_partial_labels
            return self.pairs.pairs, pickle.dumps(settings)
        except (pickle.PicklingError, AttributeError, TypeError):  # it holds a lambda, say
            return None


class _Bunch(ImageDataBunch, FollowsLearner):
    """Normalises for its Learner's model, and keeps its batches stackable at any batch size."""

    card: ModelCard
    splits: dict[str, CheckedSplit]  # whole images, before any crop or tile
    group: str | None = None  # the pattern that finds a patient or a video in an image's name
    follows_model = False  # whether its normalisation was left open
    partial_labels: Mapping[int, PartialLabel] = {}  # in the masks of sets that lack some classes

    @property
    def preprocessing(self) -> Preprocessing:
        return self.card.preprocessing

    def _show_partial_labels(self, shown: bool) -> None:
        for loader in (*self.dls, self.valid_dl) if self.partial_labels else ():
            if isinstance(pairs := loader.dl.dataset, _Pairs):
                pairs.hides_partial_labels = not shown

    def _follow(self, learn: Any) -> None:
        self._show_partial_labels(isinstance(loss_layers(learn.loss_func)[-1], SegmentationLoss))
        if not self.follows_model:
            return
        model, before = getattr(learn.model, "module", learn.model), self.preprocessing
        wanted = Segmenter(model).preprocessing
        if not (isinstance(wanted, Preprocessing) and getattr(model, "sets_normalisation", True)):
            wanted = IMAGENET
        wanted = wanted.for_bands(before.bands)
        now = replace(before, mean=wanted.mean, std=wanted.std, gain=wanted.gain, bgr=wanted.bgr)
        if now != before:
            self.card = replace(self.card, preprocessing=now)
            for steps in (self.dl_tfms, *(loader.tfms for loader in (*self.dls, self.valid_dl))):
                steps[:] = [now if step is before else step for step in steps]

    def _trains(self, model: Any) -> None:
        if "splits" in vars(self):  # an export has none
            note_seen(model, images_of(self.splits["train"]))

    @property
    def batch_size(self) -> int:
        return self.train_dl.batch_size

    @batch_size.setter
    def batch_size(self, bs: int) -> None:
        self.train_dl.batch_size = self.train_dl.dl.sampler.bs = bs
        if self.valid_dl.batch_size > 1:
            self.valid_dl.batch_size = bs


def typical_side(shapes: list[tuple[int, int]]) -> int:
    """Return the median of the shorter sides."""
    return round(median(map(min, shapes)))


def _fitted_preprocessing(
    given: Preprocessing, splits: dict[str, CheckedSplit], size: int | None, stretch: bool | None
) -> Preprocessing:
    """Return the preprocessing with the data's bands and levels, at `size` if that is given."""
    if isinstance(size, tuple | list):
        raise InputError(f"size={size} must be one length. For a crop, use Augmentation(crop=...).")
    size = given.size if size is None else size
    if splits["train"].is_region and size is not None:
        raise InputError(
            "The two regions of one image would be scaled differently. Leave size out (in a "
            "config, set data.size=native), or scale the image's file."
        )
    preprocessing = fitted(given, splits["train"], stretch)
    return replace(preprocessing, size=size, source_size=source_size_of(splits.values()))


def _check_scaling(split: CheckedSplit, preprocessing: Preprocessing) -> None:
    paths, remedy = split.image_paths, "Lower the size, or remove the pair."
    if faults := [
        Fault(str(paths[index]) if paths else split.pair_name(index), finding, remedy)
        for index, shape in enumerate(split.shapes)
        if (finding := enlargement_fault(shape, preprocessing.shape_for(*shape)))
    ]:
        raise DataError(faults)


def _sources(
    dataset: SegmentationData,
    splits: dict[str, CheckedSplit],
    tile_shapes: dict[str, tuple[int, int]],
    cache_mb: int,
) -> dict[str, Dataset]:
    """Return what each split's pairs are read from: the decoded file, the cache, or the split."""
    sources: dict[str, Dataset] = {**splits, **dataset.splits}
    budget = cache_mb << 20
    for name, split in splits.items():
        if split.partial_labels:
            sources[name] = split = split.with_partial_labels()
        if not split.is_fixed:
            continue
        tile = tile_shapes.get(name)
        if large := [i for i, shape in enumerate(split.shapes) if tile and is_large(shape, tile)]:
            sources[name] = DecodedPairs(split, large)
        elif budget and name in ("train", "val"):
            sources[name] = cached = CachedPairs(split, budget)
            budget -= cached.nbytes
    return sources


def _usual_device() -> torch.device:
    """Return fastai's default device, unless that is a GPU which torch can't use."""
    device = torch.device(defaults.device)
    return default_device() if device.type == "cuda" and cuda_fault(device.index) else device


def segmentation_bunch(
    dataset: SegmentationData,
    *,
    bs: int = 8,
    size: int | None = None,
    augmentation: Augmentation | None = None,
    transform: Transform | None = None,
    preprocessing: Preprocessing | None = None,
    stretch: bool | None = None,
    group_by_orientation: bool = False,
    tiles: bool = False,
    min_batches: int = 0,
    cache_mb: int = 0,
    val_bs: int | None = None,
    num_workers: int = min(defaults.cpus, 8),
    seed: int | None = None,
    device: torch.device | str | None = None,
    path: PathLike = ".",
) -> ImageDataBunch:
    """Make a DataBunch that trains on random crops, and validates whole images on whole masks.

    Args:
        dataset: The result of `open_dataset`, or a `SegmentationData` of your own data sets.
        bs: The number of crops in a training batch.
        size: The shorter side at which the model sees images. None keeps `preprocessing`'s.
        augmentation: How the crops are varied. By default, `Augmentation()`. Classes that are
            named for a side, such as `left_lung`, are mirrored only if you set `flip`.
        transform: Your own albumentations pipeline or torchvision v2 transform, run first.
        preprocessing: The normalisation. By default that of the Learner's model, if it has a
            `.preprocessing`, and else ImageNet's.
        stretch: Give `preprocessing` the `levels` of images that are deeper than a byte. By
            default yes, unless you pass a `preprocessing` and the images are RGB that fills a
            quarter of 0-1 or more.
        group_by_orientation: Batch portrait images together, and turn their crop upright.
        tiles: Make an epoch cover the images' area, and not one crop of each. The images must be
            unscaled. To validate in tiles too, give `preprocessing` a `window`.
        min_batches: The least number of batches in an epoch. A small set is repeated to fill it.
        cache_mb: Megabytes of shared memory in which to keep decoded pairs.
        val_bs: The validation batch size. By default `bs`, or 1 where the images differ in size.
        num_workers: The number of processes that load batches, or 0 to load in this one.
        seed: Fixes order and augmentation. Without it they follow torch's generator.
        device: Where batches are put. By default, fastai's default device.
        path: Where the Learner saves.

    Returns:
        A DataBunch of normalised float `(B,C,H,W)` images and int64 `(B,1,H,W)` masks. Its
        `.preprocessing` says how it scales and normalises them, and its `.card` also holds the
        classes, their palette and the ignore label. Where classes overlap, masks are `(B,C,H,W)`.

    Raises:
        InputError: `bs` exceeds an epoch, a pair of your own has the wrong shape, an image would
            be enlarged past the limit, or the cache doesn't fit into shared memory.
    """
    if dataset.overlapping and len(dataset.classes) < 2:
        raise InputError("A single class can't overlap with another. Leave overlapping out.")
    augmentation = (augmentation or Augmentation()).for_classes(dataset.classes)
    splits = {name: checked_split(dataset, name) for name in ("train", *dataset)}
    splits.setdefault("val", CustomSplit([], len(dataset.classes), dataset.ignore_index))
    follows_model = preprocessing is None
    preprocessing = _fitted_preprocessing(preprocessing or IMAGENET, splits, size, stretch)
    window, ignore_index = preprocessing.window, dataset.ignore_index
    if (tiles or window) and preprocessing.size is not None:
        raise InputError("Tiles and windows are cut from unscaled images. Leave size out.")
    for name in ("val", "train") if transform else ("val",):  # a crop alone scales only its part
        _check_scaling(splits[name], preprocessing)
    shapes = splits["train"].shapes
    crop = augmentation.crop_shape(preprocessing.size or typical_side(shapes or [(1, 1)]))
    count = count_crops(shapes, crop) if tiles else len(shapes)
    if bs < 1 or not count or (bs > count and not min_batches):
        raise InputError(
            f"The batch size {bs} must be from 1 to the {count} training "
            f"{'crops' if tiles else 'images'}."
        )
    tile_shapes = dict.fromkeys(splits, (window, window)) if window else {}
    sources = _sources(dataset, splits, tile_shapes | ({"train": crop} if tiles else {}), cache_mb)
    card = ModelCard(
        classes=dataset.classes,
        ignore_index=ignore_index,
        palette=dataset.palette,
        preprocessing=preprocessing,
        overlapping=dataset.overlapping,
        channel_files=has_channel_files(splits["train"]),
        pixel_type=pixel_type_of(splits["train"]),
    )

    def cropped() -> DataLoader:
        source, train = sources["train"], splits["train"]
        split: CheckedSplit | Tiles = train
        if tiles:
            source = split = training_tiles(train, source, crop, augmentation, ignore_index)
        portrait = [high > wide for high, wide in split.shapes] if group_by_orientation else None
        sampler = EpochSampler(len(split), seed, portrait, bs, min_batches)
        crops = TrainingPairs(source, augmentation, preprocessing, crop, ignore_index, transform)
        pairs = _Crops(crops, split, card, dataset.root)
        return LastingLoader(pairs, bs, sampler=sampler, drop_last=True, num_workers=num_workers)

    def whole(name: str) -> DataLoader:
        source = sources[name]
        split: CheckedSplit | Tiles = splits[name]
        if window:
            source = split = validation_tiles(splits[name], source, window, ignore_index)
        is_one_size = len(set(split.shapes)) == 1
        pairs = _Pairs(source, split, card, dataset.root)
        loader = LastingLoader if name == "val" else DataLoader
        return loader(pairs, val_bs or (bs if is_one_size else 1), num_workers=num_workers)

    data = _Bunch(
        cropped(),
        whole("val"),
        fix_dl=whole("train"),
        test_dl=whole("test") if "test" in sources else None,
        device=_usual_device() if device is None else torch.device(device),
        dl_tfms=[preprocessing],
        path=path,
        no_check=True,
    )
    data.card, data.splits, data.follows_model = card, splits, follows_model
    data.group = dataset.manifest.options.group if dataset.manifest else None
    data.partial_labels = splits["train"].partial_labels
    data._show_partial_labels(False)
    data.label_list = LabelLists(path, data.train_ds, data.valid_ds)
    return set_collates(data, train=StackPairs(), valid=StackPairs(preprocessing))
