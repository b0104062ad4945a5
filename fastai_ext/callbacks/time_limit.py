"""Make a fit last a given time, with its whole schedule."""

import math
from dataclasses import dataclass, field
from itertools import islice
from time import perf_counter
from typing import Any

import torch
from fastai.core import is_listy
from fastai.torch_core import get_model
from torch import Tensor

from fastai_ext.base.devices import DTYPES
from fastai_ext.base.distributed import exchange, group_size, leads_group
from fastai_ext.base.rng import seeded
from fastai_ext.callbacks.unlabelled import UnlabelledImages
from fastai_ext.errors import InputError
from fastai_ext.imaging.row_chunks import labels_at
from fastai_ext.inference.scorer import evaluating
from fastai_ext.loop.fit import Fit
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.history import say
from fastai_ext.loop.order import Order

__all__ = ["Deadline", "TimeLimit"]

_SHORTEST_EPOCH = 30  # seconds, beside which a save is nothing
_LONGEST_MEASURING = 60  # seconds
_VALIDATION_SHARE = 0.05  # of the time, beside the last validation
_TIMED_VALIDATION = 1.0  # seconds
_FIRST_GUESS, _FEWEST = 1000, 4  # optimizer steps in an epoch


@dataclass(frozen=True)
class Deadline:
    """The time that a fit has, and what its caller will need of that afterwards.

    Args:
        seconds: The whole time, from `start`.
        start: A value of `perf_counter`.
        later_predictions: What the caller will predict, as a multiple of the validation data.
        later_scorings: The same for what it will read and score.
        later_seconds: The rest of that work.
    """

    seconds: float
    start: float = field(default_factory=perf_counter)
    later_predictions: float = 0
    later_scorings: float = 0
    later_seconds: float = 0

    def epochs(self, most: int, *, in_thirds: bool) -> int:
        """Return the number of epochs into which to divide the time."""
        unit = 3 if in_thirds else 1
        return min(max(round(self.seconds / _SHORTEST_EPOCH / unit), 1) * unit, most)


class TimeLimit(FitCallback):
    """Time the first steps, and give every epoch as many batches as then fit.

    That number is stored, so a resumed run follows the plan and not the clock.
    """

    _order = Order.SUPERVISOR

    def __init__(self, deadline: Deadline, precision: str, validate_every: int) -> None:
        self.deadline, self.precision, self.validate_every = deadline, precision, validate_every
        self._is_planned = False
        self._ends: list[float] = []  # of the timed batches

    def _join(self, fit: Fit) -> None:
        self._fit, fit.batches_per_epoch = fit, _FIRST_GUESS
        fit.at("batch_end", Order.RANKS - 1, self._revise)

    def state_dict(self) -> dict[str, Any]:
        """Return the plan, but for the epochs' length, which is one of the run's settings."""
        return {"is_planned": self._is_planned, "validate_every": self.validate_every}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the `state` that `state_dict` returned."""
        self._is_planned, self.validate_every = state["is_planned"], state["validate_every"]

    def _validates(self, epoch: int) -> bool:
        is_last = epoch + 1 == self._fit.epochs
        return is_last or (epoch + 1) % self.validate_every == 0

    def _validations(self) -> int:
        teaching, epochs = self._fit.find(UnlabelledImages), range(self._fit.epochs)
        extra = teaching.first_epoch - 1 if teaching else None
        return sum(self._validates(epoch) or epoch == extra for epoch in epochs)

    def on_epoch_begin(self, epoch: int, **kwargs: Any) -> dict[str, bool]:
        if not (self._is_planned or self._ends):
            model, rest = exchange(self._time_validation())[0]
            self._validation, deadline = (model + rest) / group_size(), self.deadline
            # One process does that, and has no loss to compute.
            later = deadline.later_predictions * model + deadline.later_scorings * rest * 0.7
            self._end = deadline.start + deadline.seconds - deadline.later_seconds - later
            if self.validate_every == 1:
                affordable = _VALIDATION_SHARE * self.deadline.seconds / (self._validation + 1e-9)
                self.validate_every = math.ceil(self._fit.epochs / (1 + int(affordable)))
            self._ends.append(perf_counter())
        return {"skip_validate": not self._validates(epoch)}

    def _time_validation(self) -> tuple[float, float]:
        """Return a validation's seconds in the model and beside it, going by its first batches."""
        learn, ends, in_model = self._fit.learn, [perf_counter()], [0.0]
        if learn.data.empty_val:
            return 0, 0
        model, device = get_model(learn.model), torch.device(learn.data.device)
        mixed = torch.autocast(device.type, DTYPES[self.precision], self.precision != "fp32")
        with evaluating(model), seeded(0):
            for inputs, target in islice(learn.data.valid_dl, 8):
                start = _now(device)
                with mixed:
                    output = model(*inputs if is_listy(inputs) else [inputs])
                in_model.append(in_model[-1] + _now(device) - start)
                if isinstance(output, Tensor) and isinstance(target, Tensor) and output.ndim == 4:
                    learn.loss_func(output.float(), target)  # at the masks' size, both take long
                    labels_at(output.float(), target.shape[-2:])
                ends.append(_now(device))
                if len(ends) > 2 and ends[-1] - ends[1] > _TIMED_VALIDATION:
                    break
        batches = len(learn.data.valid_dl)
        return batches * _pace(in_model), batches * (_pace(ends) - _pace(in_model))

    def _revise(self) -> None:
        fit = self._fit
        if self._is_planned or not fit.state["train"]:
            return
        self._ends.append(perf_counter())
        if not fit.has_stepped:
            return
        done, unit = fit.position.batch + 1, fit.batches_per_step
        batches, is_late, excess = exchange(self._affordable(done))[0]
        if done < _FEWEST * unit:
            return
        if done == _FEWEST * unit and excess > self.deadline.seconds / 10:
            raise InputError(
                f"{self.deadline.seconds:g} s is too short to train and validate this model. Give "
                f"it at least {math.ceil(1.1 * (self.deadline.seconds + excess))} s."
            )
        fit.batches_per_epoch = fit.state["pbar"].child.total = max(batches // unit * unit, done)
        self._is_planned = is_late or fit.batches_per_epoch == done
        if self._is_planned and leads_group():
            validated = self._validations()
            say(
                f"A batch takes {_pace(self._ends):.3g} s and a validation {self._validation:.3g} "
                f"s, so there is time for {fit.epochs} epoch(s) of {fit.batches_per_epoch} batches."
                + f" Only {validated} of them can be validated."
                * (validated < fit.epochs)
            )

    def _affordable(self, done: int) -> tuple[int, bool, float]:
        """Return the batches of an epoch, whether to stop measuring, and any seconds too many."""
        fit, now, pace = self._fit, self._ends[-1], _pace(self._ends)
        whole = pace * fit.epochs  # of one more batch in every epoch
        if (teaching := fit.find(UnlabelledImages)) and teaching.first_epoch < fit.epochs:
            whole += teaching.more_seconds(pace) * (fit.epochs - teaching.first_epoch)
        left = self._end - now - self._validations() * self._validation + done * pace
        return int(left / whole), now - self._ends[0] > _LONGEST_MEASURING, done * whole - left


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return perf_counter()


def _pace(ends: list[float]) -> float:
    """Return the mean seconds between the later of these times: the first batches are slow."""
    later = ends[min(len(ends) // 4 + 1, len(ends) - 2) :]
    return (later[-1] - later[0]) / (len(later) - 1)
