"""16 JPEG pairs to a normalised 288x384 batch, with affine and lighting changes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import albumentations
import cv2
import numpy as np
import torch
from albumentations.pytorch import ToTensorV2
from fastai.vision import SegmentationItemList, get_transforms, imagenet_stats
from torch.utils.data import default_collate

import fastai_ext as fx
from benchmarks.measure import Setting, race, report
from fastai_ext.data.pair import Pair
from fastai_ext.data.splits import Split

SHAPE, BS = (288, 384), 16
Batches = Callable[[], Any]


def ours(dataset: fx.SegmentationData, varied: bool, cache_mb: int = 0) -> Batches:
    changes = fx.Augmentation(crop=SHAPE, scale=(1, 1.1), rotate=10, brightness=0.2, saturation=0)
    if not varied:
        changes = replace(changes, scale=(1, 1), rotate=0, flip=0, brightness=0, contrast=0)
    options = {"augmentation": changes, "cache_mb": cache_mb, "num_workers": 0, "device": "cpu"}
    data = fx.segmentation_bunch(dataset, bs=BS, size=SHAPE[0], **options)
    return lambda: next(iter(data.train_dl))


def stock_fastai(pairs: list[Pair], classes: list[str], varied: bool) -> Batches:
    masks = {pair.image: pair.mask for pair in pairs}
    data = (
        SegmentationItemList(list(masks))
        .split_none()
        .label_from_func(masks.get, classes=classes)
        .transform(get_transforms(max_warp=None) if varied else None, size=SHAPE, tfm_y=True)
        .databunch(bs=BS, num_workers=0, device=torch.device("cpu"))
        .normalize(imagenet_stats)
    )
    return lambda: next(iter(data.train_dl))


def with_albumentations(pairs: list[Pair], varied: bool) -> Batches:
    changes = [
        albumentations.HorizontalFlip(),
        albumentations.Affine(scale=(1, 1.1), rotate=(-10, 10), fill_mask=255, p=1),
        albumentations.RandomBrightnessContrast(p=1),
    ]
    steps = [albumentations.Resize(*SHAPE), *changes * varied, albumentations.Normalize()]
    transform = albumentations.Compose([*steps, ToTensorV2()])

    def sample(pair: Pair) -> tuple[torch.Tensor, torch.Tensor]:
        image = cv2.imread(str(pair.image), cv2.IMREAD_COLOR_RGB)
        done = transform(image=image, mask=cv2.imread(str(pair.mask), cv2.IMREAD_UNCHANGED))
        return done["image"], done["mask"].long()

    return lambda: default_collate([sample(pair) for pair in pairs])


def check_same_pairs(batch: Any, other: Any) -> None:
    """Each sample must have its twin in the other batch, but for the half pixel of a resize."""
    images, masks = other[0], other[1].view(BS, *SHAPE)
    for image, mask in zip(*batch, strict=True):
        gap, twin = (images - image).abs().mean((1, 2, 3)).min(0)
        np.testing.assert_array_less([gap, (masks[twin] != mask).float().mean()], 0.04)


def run(setting: Setting) -> None:
    dataset = fx.open_dataset(setting.data)
    whole = dataset["train"]
    some = Split(dict(zip(whole.pairs[:BS], whole.facts, strict=False)), whole.reader)
    dataset = replace(dataset, splits={"train": some, "val": some})

    def rivals(varied: bool) -> dict[str, Batches]:
        return {
            "fastai": stock_fastai(some.pairs, dataset.classes, varied),
            "albumentations": with_albumentations(some.pairs, varied),
            "ours": ours(dataset, varied),
            "ours, cached": ours(dataset, varied, cache_mb=32),
        }

    expected, *others = (batches() for batches in rivals(varied=False).values())
    for batch in others:
        check_same_pairs(batch, expected)

    in_use = {}  # as in training, a batch lives until the next has been made

    def kept(batches: Batches) -> Batches:
        return lambda: in_use.update({batches: batches()})

    times = race({name: kept(batches) for name, batches in rivals(varied=True).items()}, 21)
    report("from files", times, ("fastai", "ours"), at_least=4)
    report("from files", times, ("albumentations", "ours"), at_least=1)
    report("from the cache", times, ("fastai", "ours, cached"), at_least=8)
