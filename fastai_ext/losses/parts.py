"""The loss of UPerNet's several tasks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastai_ext.base.ops import histogram
from fastai_ext.data.parts import PartTable
from fastai_ext.errors import InputError
from fastai_ext.losses.pixels import CrossEntropyLoss

__all__ = ["MultiTaskLoss"]

_WEIGHTS = {"object": 1.0, "part": 0.5, "scene": 0.25, "material": 1.0}


class MultiTaskLoss(nn.Module):
    """The weighted sum of each task's cross-entropy: `loss(logits by task, *targets)`.

    Object and material label 0 are ignored, and so is scene label -1. The part loss is a sum over
    objects, of the mean loss on that object's pixels in the images where its parts are labelled.

    Args:
        table: The parts of each object.
        tasks: The task of each target, in the order of the targets. It must include "object", and
            may include "part", "scene" and "material".
        weights: The weights of tasks, where they differ from object 1, part 0.5, scene 0.25 and
            material 1.

    Raises:
        InputError: A task is unknown, or "object" is missing.
    """

    ignore_index = 0  # for the collates and the metrics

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
        self.masks = CrossEntropyLoss(ignore_index=0)
        self.scenes = CrossEntropyLoss(ignore_index=-1)

    def forward(self, logits: Mapping[str, Tensor], *targets: Tensor) -> Tensor:
        """Return the scalar loss of a batch.

        Args:
            logits: The output of a `MultiTaskUPerNet`, by task.
            targets: One for each of `tasks`: `(B,H,W)` or `(B,1,H,W)` labels, or `(B,)` scenes.
        """
        if len(targets) != len(self.tasks):
            raise InputError(f"The loss got {len(targets)} target(s) for the tasks {self.tasks}.")
        truth = dict(zip(self.tasks, targets, strict=True))
        return torch.stack(
            [self.weights[task] * self._task_loss(task, logits[task], truth) for task in truth]
        ).sum()

    def _task_loss(self, task: str, logits: Tensor, truth: dict[str, Tensor]) -> Tensor:
        if task == "scene":
            return self.scenes(logits.reshape(*logits.shape, 1, 1), truth[task].reshape(-1, 1, 1))
        if task != "part":
            return self.masks(logits, truth[task])
        totals: Any = 0
        for chunk in self.table.bands(logits, truth["object"], truth["part"]):
            losses = -chunk.logits.log_softmax(1).gather(1, chunk.place.unsqueeze(1)).squeeze(1)
            amounts = losses * chunk.counted, chunk.counted.to(losses.dtype)
            totals = totals + torch.stack(
                [histogram(chunk.objects, self.table.n_objects, amount) for amount in amounts]
            )
        sums, counts = totals.unbind()
        return (sums / counts.clamp(min=1)).sum().to(losses.dtype)
