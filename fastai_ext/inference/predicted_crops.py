"""An endless, repeatable series of crops of unlabelled images, with predicted masks."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastai_ext.base.distributed import group_rank, group_size
from fastai_ext.base.rng import derive_seed, seeded
from fastai_ext.data.loading.augment import Augmentation
from fastai_ext.data.loading.pipeline import TrainingPairs
from fastai_ext.data.loading.sampling import Draw
from fastai_ext.inference.photos import Photos, read_photo
from fastai_ext.inference.teacher import UNKNOWN, Box, Teacher

__all__ = ["PredictedCrops"]

# Predicting must stay the smaller part of the work, and a teacher is slower than its student.
_OWN_USES, _TEACHER_USES = 4, 32  # crops from each mask
_IN_USE = 32  # views at a time
_LARGE = 1024  # pixels a side, above which an unscaled image is seen in parts
_PARTS_IN_A_ROW = 32  # of one large image, which is decoded once for them


class _View(NamedTuple):
    """A photo, or a part of a large one."""

    photo: int
    box: Box


def _spans(length: int, longest: float) -> list[slice]:
    ends = np.linspace(0, length, max(math.ceil(length / longest), 1) + 1).astype(int).tolist()
    return list(map(slice, ends, ends[1:]))


class PredictedCrops:
    """This rank's crops, by their numbers. A view is labelled when its first crop is due.

    Attributes:
        seed: Decides the order and the augmentation.
        labelling: Returns the context in which masks are predicted.
    """

    def __init__(self, photos: Photos, teacher: Teacher, augmentation: Augmentation) -> None:
        self.teacher, self.card, self._photos = teacher, teacher.student.card, photos.usable
        self.uses = _TEACHER_USES if teacher.other else _OWN_USES
        self.seed = 0
        self.labelling: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._augmentation = augmentation.for_classes(self.card.classes)
        if teacher.other is None:  # a model learns from its own masks only on harder views
            self._augmentation = replace(
                self._augmentation, brightness=0.5, contrast=0.5, saturation=0.6
            )
        self._read = lru_cache(1)(partial(read_photo, card=self.card))
        self._order = lru_cache(2)(self._views)
        self._pairs: dict[int, tuple[str, Tensor | None, Tensor]] = {}  # by the view's number

    def state_dict(self) -> dict[int, tuple[str, Tensor]]:
        """Return the masks that have crops left to give. A teacher would give the same again."""
        if self.teacher.is_fixed:
            return {}
        return {number: (digest, mask) for number, (digest, _, mask) in self._pairs.items()}

    def load_state_dict(self, state: dict[int, tuple[str, Tensor]]) -> None:
        """Restore the `state` that `state_dict` returned."""
        self._pairs = {key: (digest, None, mask.cpu()) for key, (digest, mask) in state.items()}

    def _views(self, seed: int, number: int) -> list[_View]:
        """Return all the views, in the order of one pass over them."""
        rng, runs = np.random.default_rng(derive_seed(seed, "order", number)), []
        longest = math.inf if self.card.preprocessing.resizes else _LARGE
        for place, photo in enumerate(self._photos):
            rows, columns = (_spans(length, longest) for length in photo.shape)
            views = [_View(place, (down, across)) for down in rows for across in columns]
            views = [views[it] for it in rng.permutation(len(views))]
            runs += [
                views[it : it + _PARTS_IN_A_ROW] for it in range(0, len(views), _PARTS_IN_A_ROW)
            ]
        return [view for it in rng.permutation(len(runs)) for view in runs[it]]

    @property
    def n_views(self) -> int:
        """The number of masks that it takes to label every image."""
        return len(self._order(self.seed, 0))

    def _pair(self, number: int) -> tuple[Tensor, Tensor]:
        """Return this rank's view of that number at the model's size, and its mask."""
        digest, image, mask = self._pairs.get(number, (None, None, torch.empty(0)))
        if image is None:
            passes, place = divmod(number * group_size() + group_rank(), self.n_views)
            view = self._order(self.seed, passes)[place]
            photo = self._photos[view.photo]
            whole = self._read(photo.files)
            image = self.card.preprocessing.resize(whole[:, *view.box]).contiguous()
            if digest != photo.digest or mask.shape[-2:] != image.shape[1:]:
                key = view.photo, *(span.start for span in view.box)
                with seeded(0), self.labelling():  # whatever a model draws, a kept mask doesn't
                    mask = torch.from_numpy(self.teacher.label(key, whole, view.box)).short()
            self._pairs[number] = photo.digest, image, mask
        return image, mask

    def crop(self, number: int, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """Return a varied crop, and its mask, which is `UNKNOWN` outside the image."""
        (newest, use), gap = divmod(number, self.uses), _IN_USE // self.uses
        self._pairs.pop(newest - _IN_USE, None)
        pair = self._pair(newest - use * gap % (newest + 1))
        steps = replace(self.card.preprocessing, size=None, longest=None)
        crops = TrainingPairs([pair], self._augmentation, steps, (shape[0], shape[1]), UNKNOWN)
        return crops[Draw(0, derive_seed(self.seed, "crop", number, group_rank()))]

    @cached_property
    def seconds_a_mask(self) -> float:
        """The time that labelling a view takes."""
        for number in (-2, -1):  # the first also prepares the weights
            start = perf_counter()
            self._pair(number)
            del self._pairs[number]
        return perf_counter() - start
