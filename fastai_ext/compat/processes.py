"""Patches for fastai's distributed code, which assumes GPUs and a process group."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fastai_ext.base.distributed import group_size, is_dist_avail_and_initialized, is_shared_failure
from fastai_ext.compat.patch import Patch, raises, replace_everywhere

__all__ = ["PATCHES"]


@contextmanager
def _as_under_torchrun() -> Iterator[None]:
    before = os.environ.get("WORLD_SIZE")
    os.environ["WORLD_SIZE"] = "2"
    try:
        yield
    finally:
        del os.environ["WORLD_SIZE"]
        if before is not None:
            os.environ["WORLD_SIZE"] = before


def _waits_without_group(torch_core: Any) -> bool:
    if is_dist_avail_and_initialized():  # a real barrier would hang; the group may end later
        return torch_core.distrib_barrier is not _barrier
    with _as_under_torchrun():
        return raises((ValueError, RuntimeError), torch_core.distrib_barrier)


def _barrier() -> None:
    """Wait for the other ranks, unless there is no process group or one of them has failed."""
    if group_size() > 1 and not is_shared_failure(sys.exception()):
        dist.barrier()


def _reduces_without_group(callback: Any) -> bool:
    with _as_under_torchrun():
        return callback.num_distrib is not _group_size and callback.AverageMetric(len).world > 0


def _group_size() -> int:
    return group_size() if is_dist_avail_and_initialized() else 0


class _AnyDeviceDDP(nn.parallel.DistributedDataParallel):
    """DistributedDataParallel that drops its device ids for a model on the CPU."""

    def __init__(self, module: nn.Module, **options: Any) -> None:
        if not next(module.parameters()).is_cuda:
            options.update(device_ids=None, output_device=None)
        super().__init__(module, **options)


def _allow_cpu(distributed: Any) -> None:
    distributed.DistributedDataParallel = _AnyDeviceDDP
    on_gpu = distributed.setup_distrib

    @wraps(on_gpu)
    def setup_distrib(gpu: Any = None) -> int | None:
        if gpu is None or torch.cuda.is_available():
            return on_gpu(gpu)
        if distributed.num_distrib() > 1:
            dist.init_process_group("gloo")
        return int(gpu)

    replace_everywhere(distributed, "setup_distrib", setup_distrib)


def _start_on_own_gpu(basic_data: Any) -> None:
    original = basic_data.DataBunch.__init__

    @wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        rank = int(os.environ.get("LOCAL_RANK", 0))
        # Once CUDA has started, the program has made its own choice.
        if 0 < rank < torch.cuda.device_count() and not torch.cuda.is_initialized():
            given = signature(original).bind(self, *args, **kwargs).arguments.get("device")
            if str(basic_data.defaults.device if given is None else given) == "cuda":
                torch.cuda.set_device(rank)
        original(self, *args, **kwargs)

    vars(init)["picks_own_gpu"] = True  # another patch wraps it too
    basic_data.DataBunch.__init__ = init


PATCHES = [
    Patch(
        "own_gpu",
        "Under torchrun, every process builds its Learner on GPU 0.",
        module="fastai.basic_data",
        # Trying it would start CUDA.
        needed=lambda basic_data: not hasattr(basic_data.DataBunch.__init__, "picks_own_gpu"),
        apply=_start_on_own_gpu,
    ),
    Patch(
        "barrier_without_group",
        "Under torchrun, learn.load fails unless a process group exists.",
        module="fastai.torch_core",
        needed=_waits_without_group,
        apply=lambda torch_core: replace_everywhere(torch_core, "distrib_barrier", _barrier),
    ),
    Patch(
        "metrics_without_group",
        "Under torchrun, metrics fail unless a process group exists.",
        module="fastai.callback",
        needed=_reduces_without_group,
        apply=lambda callback: setattr(callback, "num_distrib", _group_size),
    ),
    Patch(
        "distributed_on_cpu",
        "to_distributed and setup_distrib fail on the CPU.",
        module="fastai.distributed",
        # Trying it would take a process group. torch's class has always refused ids on the CPU.
        needed=lambda distributed: distributed.DistributedDataParallel is not _AnyDeviceDDP,
        apply=_allow_cpu,
    ),
]
