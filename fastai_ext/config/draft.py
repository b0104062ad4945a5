"""A plan while it is being made, as the rules see it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fastai_ext.config.budget import CONVOLUTIONAL, FOUNDATION, Budget, Cost
from fastai_ext.config.plan import Plan
from fastai_ext.config.statistics import Statistics
from fastai_ext.data.loading.augment import Augmentation
from fastai_ext.data.loading.tiles import count_crops
from fastai_ext.models.catalogue import Kind, kind_of

__all__ = ["Choice", "Draft"]


class Choice(NamedTuple):
    """A value for an open key. One without a reason isn't worth telling."""

    value: Any
    reason: str = ""


@dataclass(frozen=True)
class Draft(Plan):
    """The plan so far, and what the rules go by."""

    data: Statistics
    device: torch.device
    budget: Budget | None  # where the run has a time

    @property
    def is_foundation(self) -> bool:
        """Whether the backbone is a pretrained plain transformer."""
        model = self.config.model
        is_trained = (model.pretrained or model.weights) and not model.custom
        return bool(is_trained) and kind_of(model.backbone) is Kind.PLAIN_TRANSFORMER

    @property
    def cost(self) -> Cost:
        return FOUNDATION if self.is_foundation else CONVOLUTIONAL

    def scored_pixels(self, size: int | str) -> float:
        """Return the pixels that are predicted to validate and to test the model."""
        passes = 1 if self.config.unlabelled is None else 2
        return passes * self.data.pixels_in("val", size) + self.data.pixels_in("test", size)

    @property
    def side(self) -> int:
        """The shorter side at which the model sees a typical image."""
        size = self.config.data.size
        return size if isinstance(size, int) else self.data.side

    @property
    def crop(self) -> tuple[int, int]:
        return Augmentation(crop=self.config.augmentation.crop).crop_shape(self.side)

    @property
    def is_thin(self) -> bool:
        """Whether thin structures get small crops. Only the U-Net sees no further than those."""
        model = self.config.model
        is_unet = model.architecture == "unet" and not model.custom
        may_crop = is_unet and self.is_open("augmentation.crop")
        return may_crop and self.data.thin_finding(self.side) is not None

    @property
    def batches(self) -> int:
        """The number of batches in one pass over the data."""
        train, is_tiled = self.data.train, self.config.data.coverage == "area"
        crops = count_crops(train.shapes, self.crop) if is_tiled else len(train)
        return crops // self.config.data.batch_size

    @property
    def epoch_batches(self) -> int:
        """The number of batches in an epoch, in which a small set is repeated."""
        return max(self.batches, int(self.config.data.min_batches), 1)
