"""Train on all of torchrun's processes."""

import inspect
import warnings
from typing import Any

import torch
import torch.distributed as dist
from fastai.basic_train import Learner, LearnerCallback
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastai_ext.base.devices import local_device
from fastai_ext.base.distributed import (
    group_size,
    is_dist_avail_and_initialized,
    leads_group,
    process_group,
    setup_for_distributed,
)
from fastai_ext.base.progress import ProgressBarCtx
from fastai_ext.errors import InputError
from fastai_ext.loop.fit import Fit, current_fit, current_kind
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.loader import seed_batches
from fastai_ext.loop.optimizer import settle_optimizer
from fastai_ext.loop.order import Order
from fastai_ext.loop.rank_sync import RankSync

__all__ = ["DistributedTraining"]


def _mean_in_rank_order(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Average a bucket so that rounding doesn't depend on a gradient's place in it.

    DDP rearranges its buckets after its first step. With a ring of three ranks or more, the first
    step of a resumed run would then round differently from that step of an unbroken one.
    """
    own = bucket.buffer()
    parts = [torch.empty_like(own) for _ in range(group_size())]
    gathered = dist.all_gather(parts, own, async_op=True).get_future()

    def average(done: torch.futures.Future) -> Tensor:
        done.wait()  # raises if a rank is gone
        return own.copy_(sum(parts[1:], parts[0]) / len(parts))

    return gathered.then(average)


def _no_buffer_sync() -> dict[str, Any]:
    """Return DDP's option under the name that this torch knows."""
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}


def _quieten_other_ranks(fit: Fit) -> None:
    if fit.recorder is not None and not leads_group():
        fit.recorder.silent = True
    fit.on_end(setup_for_distributed(leads_group()))
    fit.enter(ProgressBarCtx(show=leads_group()))
    fit.enter(warnings.catch_warnings())
    # A 1x1 kernel is the same in either memory layout, whatever its strides say.
    warnings.filterwarnings("ignore", r"(?s)Grad strides do not match.*, 1, 1\], str")


def _move(learn: Learner, device: torch.device) -> None:
    """Put the model, the loss, the optimizer's state and the coming batches on `device`."""
    learn.model.to(device)
    for loss in (learn.loss_func, getattr(learn.loss_func, "func", None)):
        if isinstance(loss, nn.Module):
            loss.to(device)
    for holder in (learn.data, *learn.data.dls, learn.data.valid_dl):
        if holder is not None:
            holder.device = device
    settle_optimizer(learn)


class DistributedTraining(FitCallback, LearnerCallback):
    """Under torchrun, split each fit among the processes, with exact metrics. Alone, do nothing.

    It joins the process group unless there is one, and undoes all its changes after the fit.

    Args:
        learn: The Learner. Its batch size is that of each process.
        sync_bn: Compute batch-norm statistics across all GPUs.
        find_unused_parameters: Allow a forward pass that leaves some parameters out.

    Raises:
        RankError: During the fit, if another process fails or is lost.
    """

    _order = Order.PROCESSES

    def __init__(
        self, learn: Learner, *, sync_bn: bool = False, find_unused_parameters: bool = False
    ) -> None:
        super().__init__(learn)
        self.sync_bn, self.find_unused_parameters = sync_bn, find_unused_parameters
        self._trainable: list[bool] | None = None

    def on_train_begin(self, **kwargs: Any) -> None:
        if not current_kind(kwargs).trains:
            return
        self._trainable = None
        fit, device = current_fit(), torch.device(self.learn.data.device)
        if fit.is_distributed:  # the user's own, beside `fit_and_log`'s
            return
        # Whoever made their own group and chose a GPU keeps it.
        if device.index is None or not is_dist_avail_and_initialized():
            device = local_device(device)
        fit.enter(process_group(device))
        if group_size() == 1:
            return
        fit.is_distributed = True
        _quieten_other_ranks(fit)
        fit.on_end(_move, self.learn, self.learn.data.device)
        _move(self.learn, device)
        self._wrap_model(fit, device)
        RankSync(fit)
        seed_batches(fit)

    def _wrap_model(self, fit: Fit, device: torch.device) -> None:
        model = self.learn.model
        if self.sync_bn:
            if device.type == "cpu":
                raise InputError("torch's SyncBatchNorm needs GPUs. On the CPU, leave sync_bn off.")
            from fastai_ext.callbacks.synced_norms import synchronised_norms  # imports timm

            fit.enter(synchronised_norms(model))
        if not isinstance(model, DistributedDataParallel):
            model = DistributedDataParallel(
                model,
                device_ids=None if device.type == "cpu" else [device],
                find_unused_parameters=self.find_unused_parameters,
                **_no_buffer_sync(),  # `RankSync` does it once an epoch
            )
            if device.type == "cpu" and group_size() > 2:
                model.register_comm_hook(None, _mean_in_rank_order)
            if hasattr(model.module, "reset"):  # fastai calls it on recurrent models
                vars(model)["reset"] = model.module.reset
            fit.set(self.learn, "model", model)
        self._trainable = self._trainable_now()

    def _trainable_now(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.learn.model.parameters()]

    def on_batch_begin(self, train: bool, **kwargs: Any) -> None:
        if train and self._trainable is not None and self._trainable != self._trainable_now():
            raise InputError(
                "Layers were frozen or unfrozen during a distributed fit, and the ranks would "
                "drift apart. End the fit, unfreeze, and start another."
            )
