"""Train on all of torchrun's processes."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from fastai.basic_train import Learner, LearnerCallback, Recorder
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fastai_ext.callbacks.batches import SeededBatches
from fastai_ext.callbacks.order import Order
from fastai_ext.callbacks.placement import move_learner
from fastai_ext.callbacks.pooling import Agreement
from fastai_ext.callbacks.running import RunningFit, is_fit
from fastai_ext.devices import local_device
from fastai_ext.distributed import (
    get_world_size,
    is_dist_avail_and_initialized,
    is_main_process,
    process_group,
    setup_for_distributed,
)
from fastai_ext.errors import InputError
from fastai_ext.progress import ProgressBarCtx

__all__ = ["DistributedTraining"]


def _mean_in_rank_order(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Average a bucket so that rounding doesn't depend on a gradient's place in it.

    DDP rearranges its buckets after its first step. With a ring of three ranks or more, the first
    step of a resumed run would then round differently from that step of an unbroken one.
    """
    own = bucket.buffer()
    parts = [torch.empty_like(own) for _ in range(get_world_size())]
    gathered = dist.all_gather(parts, own, async_op=True).get_future()

    def average(done: torch.futures.Future) -> Tensor:
        done.wait()  # raises if a rank is gone
        return own.copy_(sum(parts[1:], parts[0]) / len(parts))

    return gathered.then(average)


def _no_buffer_sync() -> dict[str, Any]:
    """Return DDP's option under the name that this torch knows."""
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}


class DistributedTraining(LearnerCallback):
    """Under torchrun, share each fit among the processes, with exact metrics. Alone, do nothing.

    It joins the process group unless there is one, and undoes all its changes after the fit.
    `sync_bn` pools batch-norm statistics across GPUs. `find_unused_parameters` is for models
    whose forward pass leaves some parameters out.
    """

    _order = Order.PROCESSES

    def __init__(
        self, learn: Learner, *, sync_bn: bool = False, find_unused_parameters: bool = False
    ) -> None:
        super().__init__(learn)
        self.sync_bn, self.find_unused_parameters = sync_bn, find_unused_parameters
        self._trainable: list[bool] | None = None

    def on_train_begin(self, **kwargs: Any) -> None:
        self._trainable = None
        if not is_fit(kwargs):
            return
        fit, device = RunningFit.current(), torch.device(self.learn.data.device)
        if fit.find(DistributedTraining) is not self:  # the user's own, beside `fit_and_log`'s
            return
        # Whoever made their own group and chose a GPU keeps it.
        if device.index is None or not is_dist_avail_and_initialized():
            device = local_device(device)
        fit.enter(process_group(device))
        if get_world_size() == 1:
            return
        with fit.ending_on_error():
            fit.enter(self._quiet_unless_main(fit))
            fit.enter(self._on(device))
            self._wrap_model(fit, device)
            batches = fit.find(SeededBatches) or fit.add(SeededBatches(self.learn))
            fit.add(Agreement(self.learn, fit, batches))

    @contextmanager
    def _quiet_unless_main(self, fit: RunningFit) -> Iterator[None]:
        if (recorder := fit.find(Recorder)) and not is_main_process():
            recorder.silent = True
        undo = setup_for_distributed(is_main_process())
        try:
            with ProgressBarCtx(show=is_main_process()), warnings.catch_warnings():
                # A 1x1 kernel is the same in either memory layout, whatever its strides say.
                warnings.filterwarnings("ignore", r"(?s)Grad strides do not match.*, 1, 1\], str")
                yield
        finally:
            undo()

    @contextmanager
    def _on(self, device: torch.device) -> Iterator[None]:
        home = self.learn.data.device
        move_learner(self.learn, device)
        try:
            yield
        finally:
            move_learner(self.learn, home)

    def _wrap_model(self, fit: RunningFit, device: torch.device) -> None:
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
                **_no_buffer_sync(),  # `Agreement` does it once an epoch
            )
            if device.type == "cpu" and get_world_size() > 2:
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
