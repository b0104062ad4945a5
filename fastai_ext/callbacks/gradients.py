"""Callbacks that accumulate, clip and apply gradients."""

from contextlib import ExitStack
from typing import Any

import torch
from fastai.basic_train import Learner, LearnerCallback
from fastai.core import first_el
from fastai.torch_core import add_metrics, get_model
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastai_ext.callbacks.columns import LearnerMetrics
from fastai_ext.callbacks.look_ahead import TermShares
from fastai_ext.callbacks.order import Order
from fastai_ext.callbacks.placement import settle_optimizer
from fastai_ext.callbacks.running import RunningFit, is_fit, is_prediction, refuse_to_fp16
from fastai_ext.distributed import get_world_size
from fastai_ext.errors import InputError
from fastai_ext.losses.pixels import SegmentationLoss, WeightedSum, labelled_share

__all__ = ["GradientAccumulation", "GradientNormClipping", "OptimizerStep"]


def _gradients(model: nn.Module) -> dict[str, Tensor]:
    named = get_model(model).named_parameters()
    return {name: parameter.grad for name, parameter in named if parameter.grad is not None}


def _denominator(loss_func: Any, target: Any) -> Tensor | None:
    """Return what a batch's mean loss was divided by, in samples; None for a summed loss."""
    inner = getattr(loss_func, "func", loss_func)  # fastai's flattened losses
    if getattr(inner, "reduction", "mean") == "sum":
        return None
    labels = first_el(target)
    if isinstance(inner, SegmentationLoss):
        return inner.denominator(labels)
    if isinstance(inner, nn.CrossEntropyLoss | nn.NLLLoss) and not labels.is_floating_point():
        return labelled_share(labels, inner.ignore_index, inner.weight)
    return torch.full((), len(labels), dtype=torch.float32, device=labels.device)


class GradientAccumulation(LearnerCallback):
    """Step once in `n_batches`, with the gradient that they would give as one batch.

    Batches are weighed by their samples, or for cross-entropy and the focal loss by their labelled
    pixels; in a `WeightedSum`, each term in its own way. An epoch's last step may have fewer
    batches. Processes exchange gradients only when they step.
    """

    _order = Order.ACCUMULATION

    def __init__(self, learn: Learner, n_batches: int) -> None:
        if n_batches < 1:
            raise InputError(f"Gradients accumulate over 1 batch or more, not {n_batches}.")
        super().__init__(learn)
        self.n_batches, self._steps = n_batches, True
        self._total: Tensor | None = None
        self._unsynced = ExitStack()
        self.exclude += ["_unsynced", "_total"]

    def on_train_begin(self, **kwargs: Any) -> None:
        refuse_to_fp16(self)
        loss = getattr(self.learn.loss_func, "func", self.learn.loss_func)
        if is_fit(kwargs) and isinstance(loss, WeightedSum):
            RunningFit.current().add(TermShares(self.learn, loss._terms(), self.n_batches))

    def on_epoch_begin(self, **kwargs: Any) -> None:
        if self._total is not None:  # the last epoch was stopped between two steps
            self.learn.opt.zero_grad()
            self._total = None

    def on_batch_begin(self, train: bool, num_batch: int, **kwargs: Any) -> None:
        if train and not is_prediction(kwargs):
            done = num_batch + 1
            self._steps = done % self.n_batches == 0 or done == len(self.learn.data.train_dl)
            if not self._steps and isinstance(self.learn.model, DistributedDataParallel):
                self._unsynced.enter_context(self.learn.model.no_sync())

    def on_backward_begin(self, last_loss: Tensor, last_target: Any, **kwargs: Any) -> None:
        share = _denominator(self.learn.loss_func, last_target)
        if share is not None:
            share = share / self.n_batches
            self._total = share if self._total is None else self._total + share
            # Scaling the gradient leaves the loss that other callbacks read as it is.
            last_loss.register_hook(lambda grad: grad * share.to(grad.dtype))

    def on_backward_end(self, **kwargs: Any) -> dict[str, bool] | None:
        self._unsynced.close()
        if not self._steps:
            return {"skip_step": True, "skip_zero": True}
        if (total := self._total) is not None:
            if isinstance(self.learn.model, DistributedDataParallel):
                torch.distributed.all_reduce(total)
                total = total / get_world_size()
            torch._foreach_div_(list(_gradients(self.learn.model).values()), total.clamp(min=1e-12))
            self._total = None
        return None


class GradientNormClipping(LearnerMetrics):
    """Clip the gradients to the total norm `max_norm`, and add the column `grad_norm`.

    That is the epoch's mean norm before clipping. With `max_norm=math.inf` it only measures.
    """

    higher_is_better = False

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
        """Return the names and norms of the last step's `k` largest gradients, before clipping."""
        norms, places = self._norms.topk(min(k, len(self._names)))
        return [
            (self._names[i], norm) for i, norm in zip(places.tolist(), norms.tolist(), strict=True)
        ]

    def on_epoch_end(self, last_metrics: list, **kwargs: Any) -> dict[str, Any]:
        count = int(self._count)
        return add_metrics(last_metrics, float(self._sum) / count if count else float("nan"))


class OptimizerStep(LearnerCallback):
    """Step in fastai's place: decay all trainable weights at once, and go through `scaler`."""

    _order = Order.STEP

    def __init__(self, learn: Learner) -> None:
        super().__init__(learn)
        self.scaler: torch.amp.GradScaler | None = None
        self._settled: list[dict[str, Any]] | None = None

    def on_backward_end(self, skip_step: bool, **kwargs: Any) -> dict[str, bool] | None:
        if skip_step:
            return None
        wrapper = self.learn.opt
        if wrapper.opt.param_groups is not self._settled:  # `learn.load` replaces the list
            settle_optimizer(self.learn)
            self._settled = wrapper.opt.param_groups
        if wrapper.true_wd:
            self._decay(wrapper)
        if self.scaler is None:
            wrapper.opt.step()
        else:
            self.scaler.step(wrapper.opt)
            self.scaler.update()
        return {"skip_step": True}

    @staticmethod
    @torch.no_grad()
    def _decay(wrapper: Any) -> None:
        # A layer group is two parameter groups: its weights, then its norms and biases.
        for index, group in enumerate(wrapper.opt.param_groups):
            group["weight_decay"] = 0
            rate = float(wrapper._lr[index // 2] * wrapper._wd[index // 2])
            trainable = [parameter for parameter in group["params"] if parameter.requires_grad]
            if rate and trainable and (wrapper.bn_wd or index % 2 == 0):
                torch._foreach_mul_(trainable, 1 - rate)
