"""Learn from images without masks, in the second part of a fit."""

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from fastai.basic_train import Learner
from torch import Tensor

from fastai_ext.base.devices import Precision
from fastai_ext.base.distributed import group_rank, group_size, leads_group
from fastai_ext.base.files import PathLike
from fastai_ext.base.rng import derive_seed, seeded
from fastai_ext.callbacks.averaging import AveragedWeights
from fastai_ext.data.loading.augment import Augmentation
from fastai_ext.data.loading.pipeline import TrainingPairs
from fastai_ext.data.loading.sampling import Draw
from fastai_ext.errors import InputError
from fastai_ext.imaging.card import ImageSet
from fastai_ext.imaging.preprocessing import resize_labels
from fastai_ext.inference.from_learner import original_pairs
from fastai_ext.inference.learner_card import card_of, note_seen
from fastai_ext.inference.photos import Photos, open_photos, read_photo
from fastai_ext.inference.predictor import Predictor
from fastai_ext.inference.teacher import UNKNOWN, Box, Teacher
from fastai_ext.loop.fit import current_fit
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.history import Monitor, say
from fastai_ext.loop.order import Order
from fastai_ext.schedules import Restarted

__all__ = ["UnlabelledImages"]

# Predicting must stay the smaller part of the work, and a teacher is slower than its student.
_OWN_USES, _TEACHER_USES = 4, 16  # crops from each mask
_IN_USE = 32  # views at a time
_LARGE = 1024  # pixels a side, above which an unscaled image is seen in parts
_PARTS_IN_A_ROW = 32  # of one large image, which is decoded once for them
_DECAY = 0.99  # of the averaged weights, with which a model labels for itself
_STRONG = {"brightness": 0.5, "contrast": 0.5, "saturation": 0.6}


class _View(NamedTuple):
    """A photo, or a part of a large one."""

    photo: int
    box: Box


def _spans(length: int, longest: float) -> list[slice]:
    ends = np.linspace(0, length, max(math.ceil(length / longest), 1) + 1).astype(int).tolist()
    return list(map(slice, ends, ends[1:]))


def _box(shape: torch.Size, rng: np.random.Generator) -> Tensor:
    """Return an `(H,W)` mask that is true in a random box over 20% to 50% of it."""
    area, ratio = rng.uniform(0.2, 0.5), math.exp(rng.uniform(-0.7, 0.7))
    height, width = (
        int(side * (area * it) ** 0.5) for side, it in zip(shape, (ratio, 1 / ratio), strict=True)
    )
    top, left = rng.integers(0, [max(shape[0] - height, 0) + 1, max(shape[1] - width, 0) + 1])
    inside = torch.zeros(shape, dtype=torch.bool)
    inside[top : top + height, left : left + width] = True
    return inside


@dataclass
class _Start:
    """The first epoch of the second part, which stays when a run is lengthened."""

    epoch: int = 0

    def state_dict(self) -> int:
        return self.epoch

    def load_state_dict(self, state: int) -> None:
        self.epoch = state


class UnlabelledImages(FitCallback):
    """After a first part on the labels alone, add crops with predicted masks to every batch.

    Each part has the whole schedule, and ends with a validation. So where the predicted masks
    don't help, the best model is that of the first part.
    """

    _order = Order.UNLABELLED

    def __init__(
        self,
        learn: Learner,
        images: PathLike | Photos,
        teacher: Predictor | None,
        schedule: Callable[[int, int], float],
        precision: Precision,
        ema: float | None,
    ) -> None:
        student = Predictor.from_learner(learn)
        student.precision, self.card = precision, student.card
        self._ignored = card_of(learn).pad_label
        self.teacher = Teacher(student, teacher, may_doubt=self._ignored is not None)
        self.average = None if teacher or ema else AveragedWeights(learn, _DECAY)
        if not isinstance(images, Photos):
            names = vars(learn.data).get("splits", ["train"] + ["val"] * (not learn.data.empty_val))
            splits = {name: original_pairs(learn, name, self.card) for name in names}
            images = open_photos(images, self.card, splits, vars(learn.data).get("group"))
        self.photos, self._start = images, _Start()
        self.schedule = Restarted(
            schedule=schedule, at=self._first_step, peak=1 if teacher else 0.5
        )
        own = vars(learn.data.train_ds).get("pairs")
        usual = own.augmentation if isinstance(own, TrainingPairs) else Augmentation()
        self._augmentation = replace(usual.for_classes(self.card.classes), **_STRONG)  # type: ignore[arg-type]
        self._uses = _TEACHER_USES if teacher else _OWN_USES
        self._read = lru_cache(1)(partial(read_photo, card=self.card))
        self._pairs: dict[int, tuple[str, Tensor | None, Tensor]] = {}  # by the view's number
        self._order_of: tuple[int, list[_View]] = -1, []
        self._labelling_seconds: float | None = None

    @property
    def first_epoch(self) -> int:
        """The first epoch with predicted masks."""
        return self._start.epoch if self.photos.usable else self._epochs

    def on_train_begin(self, **kwargs: Any) -> None:
        self._fit = fit = current_fit()
        other, self._epochs = self.teacher.other, fit.epochs
        # A model's own masks are only as good as the labels have made it.
        self._start.epoch = round(fit.epochs / 3) if other else max(fit.epochs * 2 // 3, 1)
        fit.register("unlabelled", self._start, shared=True)
        if self.first_epoch >= fit.epochs:
            cause = "A single epoch is too few" if self.photos.usable else "No image is left"
            warnings.warn(
                f"{cause} to learn from unlabelled images, so only the labels are used.",
                stacklevel=2,
            )
        taught = (
            (other.card.trained_on or ImageSet()) - other.card.unlabelled if other else ImageSet()
        )
        note_seen(self.teacher.student.model, taught)
        note_seen(self.teacher.student.model, self.photos.images, has_masks=False)
        fit.at("epoch_begin", Order.TARGET, self._begin_epoch)
        if leads_group():
            say(str(self.photos))

    def _first_step(self) -> int:
        batches = len(self._fit.learn.data.train_dl)
        return self.first_epoch * math.ceil(batches / self._fit.batches_per_step)

    def _begin_epoch(self) -> None:
        if self.average and self._fit.average:
            self._fit.average.first_epoch = self.first_epoch
        if self._fit.position.epoch == self.first_epoch - 1:
            self._fit.state["skip_validate"] = False
        if self.first_epoch < self._fit.epochs:  # or early stopping could end the first part
            self._fit.history.patience_from = max(self._fit.history.patience_from, self.first_epoch)

    def state_dict(self) -> dict[int, tuple[str, Tensor]]:
        """Return the masks that have crops left to give. A teacher would give the same again."""
        if self.teacher.is_fixed:
            return {}
        return {number: (digest, mask) for number, (digest, _, mask) in self._pairs.items()}

    def load_state_dict(self, state: dict[int, tuple[str, Tensor]]) -> None:
        """Restore the `state` that `state_dict` returned."""
        self._pairs = {key: (digest, None, mask.cpu()) for key, (digest, mask) in state.items()}

    def _views(self, number: int) -> list[_View]:
        """Return all the views, in the order of one pass over them."""
        rng, runs = np.random.default_rng(self._seed("order", number)), []
        longest = math.inf if self.card.preprocessing.resizes else _LARGE
        for place, photo in enumerate(self.photos.usable):
            rows, columns = (_spans(length, longest) for length in photo.shape)
            views = [_View(place, (down, across)) for down in rows for across in columns]
            views = [views[it] for it in rng.permutation(len(views))]
            runs += [
                views[it : it + _PARTS_IN_A_ROW] for it in range(0, len(views), _PARTS_IN_A_ROW)
            ]
        return [view for it in rng.permutation(len(runs)) for view in runs[it]]

    def _seed(self, *parts: int | str) -> int:
        return derive_seed(self._fit.shared_parts["batches"].state_dict()["seed"], *parts)

    def _view(self, number: int) -> _View:
        if not self._order_of[1]:
            self._order_of = 0, self._views(0)
        passes, place = divmod(number * group_size() + group_rank(), len(self._order_of[1]))
        if passes != self._order_of[0]:
            self._order_of = passes, self._views(passes)
        return self._order_of[1][place]

    def _pair(self, number: int) -> tuple[Tensor, Tensor]:
        """Return this rank's view of that number at the model's size, and its mask."""
        digest, image, mask = self._pairs.get(number, (None, None, torch.empty(0)))
        if image is None:
            photo = self.photos.usable[(view := self._view(number)).photo]
            whole = self._read(photo.files)
            image = self.card.preprocessing.resize(whole[:, *view.box]).contiguous()
            if digest != photo.digest or mask.shape[-2:] != image.shape[1:]:
                key = view.photo, *(span.start for span in view.box)
                average = self._fit.average
                # Whatever a model draws at random, a kept mask doesn't.
                with seeded(0), average.applied() if average else nullcontext():
                    mask = torch.from_numpy(self.teacher.label(key, whole, view.box)).short()
            self._pairs[number] = photo.digest, image, mask
        return image, mask

    def _crop(self, draw: int, shape: torch.Size) -> tuple[Tensor, Tensor]:
        (newest, use), gap = divmod(draw, self._uses), _IN_USE // self._uses
        self._pairs.pop(newest - _IN_USE, None)
        pair = self._pair(newest - use * gap % (newest + 1))
        steps = replace(self.card.preprocessing, size=None, longest=None)
        crops = TrainingPairs([pair], self._augmentation, steps, (shape[0], shape[1]), UNKNOWN)
        return crops[Draw(0, self._seed("crop", draw, group_rank()))]

    def _crops_in(self, batch_size: int) -> int:
        """A teacher's masks are kept and know more, so they can fill more of a batch."""
        return batch_size if self.teacher.other else math.ceil(batch_size / 2)

    def on_batch_begin(
        self, last_input: Any, last_target: Any, train: bool, **kwargs: Any
    ) -> dict[str, Tensor] | None:
        if not train:
            return None
        if not (isinstance(last_target, Tensor) and last_target.ndim >= 3):
            raise InputError("Learning from unlabelled images needs one mask as the only target.")
        (epoch, batch), loader = self._fit.position, self._fit.learn.data.train_dl
        if epoch < self.first_epoch:
            return None
        batches, count = len(loader), self._crops_in(loader.batch_size)
        first = ((epoch - self.first_epoch) * batches + batch) * count
        images, masks = [last_input], [last_target]
        for draw in range(first, first + count):
            image, mask = self._crop(draw, shape := last_input.shape[-2:])
            # A labelled box hides some context, so that the model must agree without it.
            box = _box(shape, np.random.default_rng(self._seed("box", draw, group_rank())))
            if self._ignored is None:  # it also has to fill what lies outside the image
                box |= mask.reshape(-1, *shape)[0] == UNKNOWN
            mask = mask.long().masked_fill(mask == UNKNOWN, self._ignored or 0)
            other, cells = draw % len(last_input), last_target.shape[-2:]
            image = self.card.preprocessing.normalize(image.to(last_input.device)).to(last_input)
            images.append(torch.where(box.to(image.device), last_input[other], image)[None])
            mask, box = (torch.from_numpy(resize_labels(it.numpy(), cells)) for it in (mask, box))
            masks.append(
                torch.where(box.to(image.device), last_target[other], mask.to(last_target))[None]
            )
        return {"last_input": torch.cat(images), "last_target": torch.cat(masks)}

    def more_seconds(self, pace: float) -> float:
        """Return how much longer a batch will take, given the `pace` of those of the labels."""
        if self._labelling_seconds is None:
            for number in (-2, -1):  # the first also prepares the weights
                start = perf_counter()
                self._pair(number)
                self._labelling_seconds = perf_counter() - start
                del self._pairs[number]
        loader, fit = self._fit.learn.data.train_dl, self._fit
        count = self._crops_in(loader.batch_size)
        share = count / self._uses  # of a mask, for each batch
        if self.teacher.other:
            batches = (fit.epochs - self.first_epoch) * len(loader) * group_size()
            share = min(share, len(self._order_of[1]) / batches)
        return pace * count / loader.batch_size + share * (self._labelling_seconds or 0)

    def tell_outcome(self, watched: Monitor, rows: list[list[Any]]) -> None:
        """Say whether the second part did better than the first."""
        before = watched.best_row([row for row in rows if row[0] < self.first_epoch])
        after = watched.best_row([row for row in rows if row[0] >= self.first_epoch])
        if before is None or after is None:
            return
        old, new = before[watched.index], after[watched.index]
        scores = f"{watched.name} went from {old:.4f} on the labels alone to {new:.4f}"
        if watched.improves(new, old):
            say(f"With the unlabelled images and more steps, {scores}.")
        else:
            say(f"The unlabelled images didn't help: {scores}. The best model is the first.")
