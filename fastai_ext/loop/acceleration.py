"""Faster kernels for the length of a fit."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from fastai.basic_train import Learner
from fastai.torch_core import get_model
from torch import Tensor, nn

from fastai_ext.base.targets import ignore_index_for, logits_in, whole_labels
from fastai_ext.loop.optimizer import KERNEL_OPTIONS, settle_optimizer
from fastai_ext.losses.batch import check_labels, labels_and_known
from fastai_ext.losses.pixels import SegmentationLoss

__all__ = ["accelerated", "replace_forward", "replace_next_forward"]

_FUSING_DEVICES = {"cuda"}
# Fused SGD leaves its momentum unwritten after an overflow, and refuses a late first gradient.
_FUSIBLE = (torch.optim.Adam, torch.optim.AdamW)


def replace_forward(model: nn.Module, forward: Callable[..., Any]) -> Callable[[], None]:
    """Replace one module's `forward` in place, and return a function that puts it back."""
    own = vars(model).get("forward")
    vars(model)["forward"] = forward

    def undo() -> None:
        del vars(model)["forward"]
        if own is not None:
            vars(model)["forward"] = own

    return undo


def replace_next_forward(model: nn.Module, forward: Callable[..., Any]) -> Callable[[], None]:
    """Replace `forward` for one call, so that no error and no export finds the model wrapped.

    Returns:
        A function that puts it back, if it hasn't been called.
    """
    pending = ExitStack()

    def forward_once(*inputs: Any) -> Any:
        pending.close()
        return forward(*inputs)

    pending.callback(replace_forward(model, forward_once))
    return pending.close


def _create_fused_optimizer(learn: Learner) -> None:
    """Create the Adam that `fit` would, but fused, so an fp16 step needn't wait for the GPU."""
    opt_func = learn.opt_func
    kind, options = getattr(opt_func, "func", opt_func), getattr(opt_func, "keywords", {})
    is_chosen = options.keys() & {*KERNEL_OPTIONS, "differentiable"}
    is_real = all(weight.is_floating_point() for weight in learn.model.parameters())
    if not vars(learn).get("opt") and kind in _FUSIBLE and is_real and not is_chosen:
        learn.opt_func = partial(opt_func, fused=True)
        try:
            learn.create_opt(0.0)  # `fit` sets the rate and the decay
        finally:
            learn.opt_func = opt_func


def _lay_out(learn: Learner, layout: torch.memory_format) -> None:
    learn.model.to(memory_format=layout)
    settle_optimizer(learn)


def _compiled_model(model: nn.Module) -> Callable[..., Any]:
    """Validate eagerly: each new size of image would be compiled anew."""
    eager, compiled = model.forward, torch.compile(model.forward)
    return lambda *args, **more: (compiled if torch.is_grad_enabled() else eager)(*args, **more)


def _compiled_loss(loss: SegmentationLoss) -> Callable[..., Tensor]:
    """Fuse the loss's many passes over the logits. Validation keeps its row chunks."""
    eager, compiled = loss.forward, torch.compile(loss.forward)

    def forward(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
        logits = logits_in(logits)
        if options or not logits.requires_grad:
            return eager(logits, target, **options)
        target, n_classes = whole_labels(target), max(logits.shape[1], 2)
        if target.is_cpu:
            ignored = ignore_index_for(n_classes, loss.ignored)
            check_labels(labels_and_known(target, ignored)[0], n_classes)
        return compiled(logits, target)

    return forward


@contextmanager
def accelerated(learn: Learner, *, channels_last: bool, compile: bool) -> Iterator[None]:
    """Fuse Adam on CUDA, and on request change the layout and compile the model and our losses."""
    device = torch.device(learn.data.device)
    if device.type in _FUSING_DEVICES:
        _create_fused_optimizer(learn)
    with ExitStack() as undo:
        if device.type == "cuda" and device.index is not None and "LOCAL_RANK" not in os.environ:
            undo.enter_context(torch.cuda.device(device))  # or pinning would wake GPU 0
        if channels_last:
            _lay_out(learn, torch.channels_last)
            undo.callback(_lay_out, learn, torch.contiguous_format)
        if compile:
            model = get_model(learn.model)
            undo.callback(replace_forward(model, _compiled_model(model)))
            if isinstance(loss := learn.loss_func, SegmentationLoss):
                loss.to(device)  # compiled, it doesn't move its class weights by itself
                undo.callback(replace_forward(loss, _compiled_loss(loss)))
        yield
