"""Patches for a loader's workers, and for the ranks, which fastai gives GPUs and a group."""

import os
import sys
from collections.abc import Iterator
from functools import wraps
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from fastai_ext.base.distributed import group_size, is_dist_avail_and_initialized, is_shared_failure
from fastai_ext.compat.patch import patch, raises, replace_everywhere, wrap


def _rejects_new_options(basic_data: Any) -> bool:
    return raises(TypeError, lambda: DataLoader([0], persistent_workers=False))  # type: ignore[arg-type]


@patch("fastai.basic_data", needed=_rejects_new_options)
def loader_options(basic_data: Any) -> None:
    """Importing fastai makes every DataLoader refuse newer options, and pin memory."""
    torch_init = basic_data.old_dl_init
    parameters = signature(torch_init)

    @wraps(torch_init)
    def init_and_record_options(self: Any, *args: Any, **kwargs: Any) -> None:
        bound = parameters.bind(self, *args, **kwargs)
        bound.apply_defaults()
        # fastai rebuilds loaders from this record.
        self.init_kwargs = dict(list(bound.arguments.items())[2:])
        torch_init(self, *args, **kwargs)

    DataLoader.__init__ = init_and_record_options  # type: ignore[method-assign]


@patch("fastai.vision.tta")
def tta_workers(tta: Any) -> None:
    """With persistent workers, TTA silently keeps the validation transforms."""

    @wrap(tta.Learner, "tta_only")
    def tta_only(
        original: Any, learn: Any, ds_type: Any = tta.DatasetType.Valid, *args: Any, **kw: Any
    ) -> Iterator:
        # Through `vars`, because DataLoader refuses a change to this attribute.
        options = vars(learn.dl(ds_type).dl)
        persistent, options["persistent_workers"] = options["persistent_workers"], False
        try:
            yield from original(learn, ds_type, *args, **kw)
        finally:
            options["persistent_workers"] = persistent


@patch("fastai.basic_data")
def own_gpu(basic_data: Any) -> None:
    """Under torchrun, every process builds its Learner on GPU 0."""

    @wrap(basic_data.DataBunch, "__init__")
    def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        rank = int(os.environ.get("LOCAL_RANK", 0))
        # Once CUDA has started, the program has made its own choice.
        if 0 < rank < torch.cuda.device_count() and not torch.cuda.is_initialized():
            given = signature(original).bind(self, *args, **kwargs).arguments.get("device")
            if str(basic_data.defaults.device if given is None else given) == "cuda":
                torch.cuda.set_device(rank)
        original(self, *args, **kwargs)


def _barrier() -> None:
    """Wait for the other ranks, unless there is no process group or one of them has failed."""
    if group_size() > 1 and not is_shared_failure(sys.exception()):
        dist.barrier()


@patch("fastai.torch_core")
def barrier_without_group(torch_core: Any) -> None:
    """Under torchrun, learn.load fails unless a process group exists."""
    replace_everywhere(torch_core, "distrib_barrier", _barrier)


@patch("fastai.callback")
def metrics_without_group(callback: Any) -> None:
    """Under torchrun, metrics fail unless a process group exists."""
    callback.num_distrib = lambda: group_size() if is_dist_avail_and_initialized() else 0


class _AnyDeviceDDP(nn.parallel.DistributedDataParallel):
    """DistributedDataParallel that drops its device ids for a model on the CPU."""

    def __init__(self, module: nn.Module, **options: Any) -> None:
        if not next(module.parameters()).is_cuda:
            options.update(device_ids=None, output_device=None)
        super().__init__(module, **options)


@patch("fastai.distributed")
def distributed_on_cpu(distributed: Any) -> None:
    """to_distributed and setup_distrib fail on the CPU."""
    distributed.DistributedDataParallel = _AnyDeviceDDP

    @wrap(distributed, "setup_distrib")
    def setup_distrib(original: Any, gpu: Any = None) -> int | None:
        if gpu is None or torch.cuda.is_available():
            return original(gpu)
        if distributed.num_distrib() > 1:
            dist.init_process_group("gloo")
        return int(gpu)
