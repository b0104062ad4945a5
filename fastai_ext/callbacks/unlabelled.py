"""Learn from images without masks, in the second part of a fit."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fastai.basic_train import Learner
from torch import Tensor

from fastai_ext.base.devices import Precision
from fastai_ext.base.distributed import group_rank, group_size, leads_group
from fastai_ext.base.files import PathLike
from fastai_ext.base.rng import derive_seed
from fastai_ext.callbacks.averaging import AveragedWeights
from fastai_ext.data.loading.augment import Augmentation
from fastai_ext.data.loading.pipeline import TrainingPairs
from fastai_ext.errors import InputError
from fastai_ext.imaging.preprocessing import resize_labels
from fastai_ext.inference.from_learner import original_pairs
from fastai_ext.inference.learner_card import card_of, note_seen
from fastai_ext.inference.photos import Photos, open_photos
from fastai_ext.inference.predicted_crops import PredictedCrops
from fastai_ext.inference.predictor import Predictor
from fastai_ext.inference.teacher import UNKNOWN, Teacher
from fastai_ext.loop.fit import current_fit
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.history import Monitor, say
from fastai_ext.loop.order import Order
from fastai_ext.schedules import Restarted

__all__ = ["UnlabelledImages"]

_DECAY = 0.99  # of the averaged weights, with which a model labels for itself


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
        self.crops = PredictedCrops(images, self.teacher, usual)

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
        if other and other.card.trained_on:  # their masks reach the student through the teacher
            note_seen(self.teacher.student.model, other.card.trained_on - other.card.unlabelled)
        note_seen(self.teacher.student.model, self.photos.images, has_masks=False)
        fit.register("predicted masks", self.crops)
        fit.at("epoch_begin", Order.FIRST, self._prepare_crops)
        fit.at("epoch_begin", Order.TARGET, self._begin_epoch)
        if leads_group():
            say(str(self.photos))

    def _first_step(self) -> int:
        batches = len(self._fit.learn.data.train_dl)
        return self.first_epoch * math.ceil(batches / self._fit.batches_per_step)

    def _prepare_crops(self) -> None:
        """Take what other callbacks have set up, or a checkpoint has restored, since the start."""
        self.crops.seed = self._fit.shared_parts["batches"].state_dict()["seed"]
        if average := self._fit.average:
            self.crops.labelling = average.applied
            average.first_epoch = self.first_epoch if self.average else 0

    def _begin_epoch(self) -> None:
        if self._fit.position.epoch == self.first_epoch - 1:
            self._fit.state["skip_validate"] = False
        if self.first_epoch < self._fit.epochs:  # or early stopping could end the first part
            self._fit.history.patience_from = max(self._fit.history.patience_from, self.first_epoch)

    def _shares(self, batch_size: int) -> tuple[int, int]:
        """Return a batch's labelled and predicted crops. A teacher's can replace labelled ones."""
        if self.teacher.other is None:
            return batch_size, math.ceil(batch_size / 2)
        kept = math.ceil(batch_size / 4)
        return kept, max(batch_size - kept, 1)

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
        batches, (kept, count) = len(loader), self._shares(loader.batch_size)
        first = ((epoch - self.first_epoch) * batches + batch) * count
        images, masks = [last_input[:kept]], [last_target[:kept]]
        for draw in range(first, first + count):
            image, mask = self.crops.crop(draw, shape := last_input.shape[-2:])
            # A labelled box hides some context, so that the model must agree without it.
            box = _box(
                shape,
                np.random.default_rng(derive_seed(self.crops.seed, "box", draw, group_rank())),
            )
            if self._ignored is None:  # it also has to fill what lies outside the image
                box |= mask.reshape(-1, *shape)[0] == UNKNOWN
            mask = mask.long().masked_fill(mask == UNKNOWN, self._ignored or 0)
            other, cells = (kept + draw - first) % len(last_input), last_target.shape[-2:]
            image = self.card.preprocessing.normalize(image.to(last_input.device)).to(last_input)
            images.append(torch.where(box.to(image.device), last_input[other], image)[None])
            mask, box = (torch.from_numpy(resize_labels(it.numpy(), cells)) for it in (mask, box))
            masks.append(
                torch.where(box.to(image.device), last_target[other], mask.to(last_target))[None]
            )
        return {"last_input": torch.cat(images), "last_target": torch.cat(masks)}

    def more_seconds(self, pace: float) -> float:
        """Return how much longer a batch will take, given the `pace` of those of the labels."""
        loader, fit = self._fit.learn.data.train_dl, self._fit
        kept, count = self._shares(loader.batch_size)
        share = count / self.crops.uses  # of a mask, for each batch
        if self.teacher.other:
            batches = (fit.epochs - self.first_epoch) * len(loader) * group_size()
            share = min(share, self.crops.n_views / batches)
        return pace * ((kept + count) / loader.batch_size - 1) + share * self.crops.seconds_a_mask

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
