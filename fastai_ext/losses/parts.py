"""The loss of UPerNet's several tasks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastai_ext.counting import histogram
from fastai_ext.data.parts import PartTable
from fastai_ext.errors import InputError
from fastai_ext.losses.pixels import CrossEntropyLoss

__all__ = ["MultiTaskLoss"]

_WEIGHTS = {"object": 1.0, "part": 0.5, "scene": 0.25, "material": 1.0}


class MultiTaskLoss(nn.Module):
    """The weighted sum of each task's cross-entropy: `loss(logits by task, *targets)`.

    `tasks` names the targets in order. The `weights` default to object 1, part 0.5, scene 0.25 and
    material 1. Object and material 0 are unlabelled, and so is scene -1. The part loss sums, over
    objects, the mean on the object's own pixels, in the images where its parts are labelled.
    """

    def __init__(
        self,
        table: PartTable,
        *,
        tasks: Sequence[str] = ("object", "part"),
        weights: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        if not {*tasks, *(weights or ())} <= _WEIGHTS.keys() or "object" not in tasks:
            raise InputError(f"tasks must hold 'object', and only {list(_WEIGHTS)}; not {tasks}.")
        self.table, self.tasks, self.weights = table, tasks, {**_WEIGHTS, **(weights or {})}
        self.masks, self.scenes = (
            CrossEntropyLoss(ignore_index=0),
            CrossEntropyLoss(ignore_index=-1),
        )

    def forward(self, logits: Mapping[str, Tensor], *targets: Tensor) -> Tensor:
        if len(targets) != len(self.tasks):
            raise InputError(f"The loss got {len(targets)} target(s) for the tasks {self.tasks}.")
        truth = dict(zip(self.tasks, targets, strict=True))
        return torch.stack(
            [self.weights[it] * self._of(it, logits[it], truth) for it in truth]
        ).sum()

    def _of(self, task: str, logits: Tensor, truth: dict[str, Tensor]) -> Tensor:
        if task == "scene":
            return self.scenes(logits.reshape(*logits.shape, 1, 1), truth[task].reshape(-1, 1, 1))
        if task != "part":
            return self.masks(logits, truth[task])
        totals: Any = 0
        for band in self.table.bands(logits, truth["object"], truth["part"]):
            losses = -band.logits.log_softmax(1).gather(1, band.place.unsqueeze(1)).squeeze(1)
            amounts = losses * band.counted, band.counted.to(losses.dtype)
            totals = totals + torch.stack(
                [histogram(band.objects, self.table.n_objects, amount) for amount in amounts]
            )
        sums, counts = totals.unbind()
        return (sums / counts.clamp(min=1)).sum().to(losses.dtype)
