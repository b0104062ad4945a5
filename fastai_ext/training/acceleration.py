"""Faster kernels for the length of a fit."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from fastai.basic_train import Learner
from fastai.torch_core import get_model

from fastai_ext.callbacks.placement import settle_optimizer
from fastai_ext.callbacks.precision import replace_forward

__all__ = ["accelerated"]


def _fuse_optimizer(learn: Learner) -> None:
    """Rebuild the optimizer fused, if it can be. Then an fp16 step doesn't wait for the GPU."""
    takes_fused = "fused" in inspect.signature(learn.opt_func).parameters
    is_chosen = {"fused", "foreach"} & getattr(learn.opt_func, "keywords", {}).keys()
    if takes_fused and not is_chosen and not getattr(vars(learn).get("opt"), "state", None):
        opt_func, learn.opt_func = learn.opt_func, partial(learn.opt_func, fused=True)
        try:
            learn.create_opt(0.0)  # `fit` sets the rate and the decay
        finally:
            learn.opt_func = opt_func


def _lay_out(learn: Learner, layout: torch.memory_format) -> None:
    learn.model.to(memory_format=layout)
    settle_optimizer(learn)


@contextmanager
def accelerated(learn: Learner, *, channels_last: bool, compile: bool) -> Iterator[None]:
    """Fuse the optimizer on CUDA, and on request change the layout and compile the model."""
    if torch.device(learn.data.device).type == "cuda":
        _fuse_optimizer(learn)
    with ExitStack() as undo:
        if channels_last:
            _lay_out(learn, torch.channels_last)
            undo.callback(_lay_out, learn, torch.contiguous_format)
        if compile:
            model = get_model(learn.model)
            undo.callback(replace_forward(model, torch.compile(model.forward)))
        yield
