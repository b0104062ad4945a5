"""Callbacks that accumulate and clip gradients."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch
from fastai.basic_train import Learner, LearnerCallback
from fastai.core import first_el
from fastai.torch_core import add_metrics, get_model
from fastai.train import AccumulateScheduler
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastai_ext.base.distributed import group_size
from fastai_ext.callbacks.learner_metrics import LearnerMetrics
from fastai_ext.callbacks.rivals import refuse_a_second, refuse_to_fp16
from fastai_ext.errors import InputError
from fastai_ext.loop.fit import Fit, Kind, current_fit, current_kind
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.order import Order
from fastai_ext.losses.pixels import SegmentationLoss, WeightedSum, labelled_weight

__all__ = ["GradientAccumulation", "GradientNormClipping", "loss_denominator"]


def _gradients(model: nn.Module) -> dict[str, Tensor]:
    named = get_model(model).named_parameters()
    return {name: parameter.grad for name, parameter in named if parameter.grad is not None}


def loss_denominator(loss_func: Any, target: Any) -> Tensor | None:
    """Return what a batch's mean loss was divided by, in samples; None for a summed loss."""
    inner = getattr(loss_func, "func", loss_func)  # fastai's flattened losses
    if getattr(inner, "reduction", "mean") == "sum":
        return None
    labels = first_el(target)
    if isinstance(inner, SegmentationLoss):
        return inner.denominator(labels)
    if isinstance(inner, nn.CrossEntropyLoss | nn.NLLLoss) and not labels.is_floating_point():
        return labelled_weight(labels, inner.ignore_index, inner.weight)
    return torch.full((), len(labels), dtype=torch.float32, device=labels.device)


class _LookAhead:
    """Read a step's batches ahead, and scale the gradient of each of a sum's `terms` in each.

    Cross-entropy weighs a batch by its labelled pixels, and Dice by its samples. One backward pass
    mixes their gradients for good, so each term's total over the step must be known beforehand.
    This stands in for `train_dl` while the loop takes its length and its iterator.
    """

    def __init__(self, fit: Fit, terms: list[SegmentationLoss]) -> None:
        self.fit, self.learn, self.terms = fit, fit.learn, terms
        self._scales: deque[Tensor] = deque()
        fit.at("epoch_begin", Order.LAST, self._stand_in)
        fit.at("batch_begin", Order.LAST, self._set_scales)
        fit.at("backward_end", Order.LAST, self._clear_scales)
        fit.on_end(self._clear_scales)
        fit.on_end(self._withdraw)

    def _stand_in(self) -> None:
        self._scales.clear()
        self._loader, self.learn.data.train_dl = self.learn.data.train_dl, self

    def _withdraw(self) -> None:
        if self.learn.data.train_dl is self:
            self.learn.data.train_dl = self._loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._withdraw()
        batches = iter(self._loader)
        while step := list(islice(batches, self.fit.batches_per_step)):
            self._scales.extend(self._scales_for([first_el(target) for _, target in step]))
            yield from step

    def _scales_for(self, targets: list[Tensor]) -> Tensor:
        """Return each batch's fraction of each term's total, over its fraction of the samples."""
        losses = [SegmentationLoss(), *self.terms]  # the base class counts samples
        sizes = torch.stack(
            [torch.stack([loss.denominator(target) for loss in losses]) for target in targets]
        )
        totals = sizes.sum(0)
        if isinstance(self.learn.model, DistributedDataParallel):
            torch.distributed.all_reduce(totals)
        fractions = sizes / totals.clamp(min=1e-12)
        return fractions[:, 1:] / fractions[:, :1]

    def _set_scales(self) -> None:
        if self.fit.state["train"]:
            for term, scale in zip(self.terms, self._scales.popleft(), strict=True):
                term.gradient_scale = scale

    def _clear_scales(self) -> None:
        for term in self.terms:
            term.gradient_scale = None


class GradientAccumulation(FitCallback, LearnerCallback):
    """Step once in `n_batches`, with the gradient that they would give as one batch.

    Batches are weighed by their samples, or for cross-entropy and the focal loss by their labelled
    pixels; in a `WeightedSum`, each term in its own way. An epoch's last step may have fewer
    batches. Processes exchange gradients only when they step.

    Args:
        learn: The Learner. It must not use `to_fp16()`; `Autocast` works.
        n_batches: The number of batches in one optimizer step.
    """

    _order = Order.ACCUMULATION
    _weight: Tensor | None = None  # of this batch

    def __init__(self, learn: Learner, n_batches: int) -> None:
        if n_batches < 1:
            raise InputError(f"Gradients accumulate over 1 batch or more, not {n_batches}.")
        super().__init__(learn)
        self.n_batches, self._steps = n_batches, True
        self._total: Tensor | None = None
        self._unsynced = ExitStack()
        self.exclude += ["_unsynced", "_total", "_weight"]

    def on_train_begin(self, **kwargs: Any) -> None:
        refuse_to_fp16(self)
        refuse_a_second(self, "batches in a step", AccumulateScheduler, remedy="for accumulate=")
        fit, loss = current_fit(), getattr(self.learn.loss_func, "func", self.learn.loss_func)
        fit.batches_per_step = self.n_batches
        if fit.kind.trains and isinstance(loss, WeightedSum):
            _LookAhead(fit, loss._terms())

    def on_epoch_begin(self, **kwargs: Any) -> None:
        # Gradients are left over if the last epoch was stopped between two steps.
        if self._total is not None and current_kind(kwargs).trains:
            self.learn.opt.zero_grad()
            self._total = None

    def on_batch_begin(self, train: bool, num_batch: int, **kwargs: Any) -> None:
        if train and current_kind(kwargs) is not Kind.PREDICTION:
            done = num_batch + 1
            self._steps = done % self.n_batches == 0 or done == len(self.learn.data.train_dl)
            if not self._steps and isinstance(self.learn.model, DistributedDataParallel):
                self._unsynced.enter_context(self.learn.model.no_sync())

    def on_backward_begin(self, last_loss: Tensor, last_target: Any, **kwargs: Any) -> None:
        if (denominator := loss_denominator(self.learn.loss_func, last_target)) is not None:
            self._weight = weight = denominator / self.n_batches
            # Scaling the gradient leaves the loss that other callbacks read as it is.
            last_loss.register_hook(lambda grad: grad * weight.to(grad.dtype))

    def on_backward_end(self, **kwargs: Any) -> dict[str, bool] | None:
        self._unsynced.close()
        weight, self._weight = self._weight, None  # only now, since a batch may be repeated
        if weight is not None:
            self._total = weight if self._total is None else self._total + weight
        if not self._steps:
            return {"skip_step": True, "skip_zero": True}
        if (total := self._total) is not None:
            if isinstance(self.learn.model, DistributedDataParallel):
                torch.distributed.all_reduce(total)
                total = total / group_size()
            torch._foreach_div_(list(_gradients(self.learn.model).values()), total.clamp(min=1e-12))
            self._total = None
        return None


class GradientNormClipping(LearnerMetrics):
    """Clip the gradients to the total norm `max_norm`, and add the column `grad_norm`.

    The column is the epoch's mean norm before clipping.

    Args:
        learn: The Learner. It must not use `to_fp16()`; `Autocast` works.
        max_norm: The largest L2 norm of all gradients together. `math.inf` only measures.
    """

    higher_is_better = False
    _epoch_sums = ("_sum", "_count", "_names", "_norms")

    def __init__(self, learn: Learner, max_norm: float) -> None:
        if not max_norm > 0:
            raise InputError(f"Gradients are clipped to a norm above 0, not {max_norm}.")
        super().__init__(learn, "grad_norm")
        self.max_norm = max_norm
        self._names: list[str] = []
        self._norms = torch.zeros(0)
        self._reset()

    def on_train_begin(self, **kwargs: Any) -> None:
        refuse_to_fp16(self)
        super().on_train_begin(**kwargs)

    def _reset(self) -> None:
        self._sum: Any = 0.0
        self._count: Any = 0

    def on_backward_end(self, skip_step: bool, **kwargs: Any) -> None:
        if skip_step or not (gradients := _gradients(self.learn.model)):
            return
        self._names = list(gradients)
        self._norms = torch.stack(torch._foreach_norm(list(gradients.values())))
        norm = torch.linalg.vector_norm(self._norms)
        nn.utils.clip_grads_with_norm_(self.learn.model.parameters(), self.max_norm, norm)
        # In fp16 some steps overflow and are skipped. They stay out of the mean.
        self._sum = self._sum + norm.nan_to_num(0, 0, 0)
        self._count = self._count + norm.isfinite().long()

    def largest(self, k: int = 5) -> list[tuple[str, float]]:
        """Find the parameters that had the largest gradients in the last step.

        Args:
            k: How many to return.

        Returns:
            Each parameter's name and its gradient's norm before clipping, largest first.
        """
        norms, indices = self._norms.topk(min(k, len(self._names)))
        return [
            (self._names[i], norm) for i, norm in zip(indices.tolist(), norms.tolist(), strict=True)
        ]

    def on_epoch_end(self, last_metrics: list, **kwargs: Any) -> dict[str, Any]:
        count = int(self._count)
        return add_metrics(last_metrics, float(self._sum) / count if count else float("nan"))
