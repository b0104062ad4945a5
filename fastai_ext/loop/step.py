"""Step the optimizer in place of fastai, whose weight decay a `GradScaler` would skip."""

from typing import Any

import torch
from fastai.basic_train import Learner
from fastai.callback import OptimWrapper
from torch.amp import GradScaler

from fastai_ext.loop.events import Event
from fastai_ext.loop.fit import Fit
from fastai_ext.loop.placement import settle_optimizer

__all__ = ["OptimizerStep", "take_over_step"]


def take_over_step(fit: Fit, learn: Learner) -> None:
    """Step through `fit.scaler`, once every callback has seen the gradients."""
    if fit.steps_optimizer:
        return
    fit.steps_optimizer, step = True, OptimizerStep(learn)

    def step_unless_skipped() -> None:
        state = fit.handler.state_dict
        fit.took_own_step = not state["skip_step"]
        if fit.took_own_step:
            step(fit.scaler)
            state["skip_step"] = True

    fit.on(Event.GRADIENTS_READY, step_unless_skipped)


class OptimizerStep:
    """Decay all trainable weights at once, and step."""

    def __init__(self, learn: Learner) -> None:
        self.learn = learn
        self._settled_groups: list[dict[str, Any]] | None = None

    def __call__(self, scaler: GradScaler | None) -> None:
        wrapper = self.learn.opt
        if wrapper.opt.param_groups is not self._settled_groups:  # `learn.load` replaces the list
            settle_optimizer(self.learn)
            self._settled_groups = wrapper.opt.param_groups
        if wrapper.true_wd:
            _decay(wrapper)
        if scaler is None:
            wrapper.opt.step()
        else:
            scaler.step(wrapper.opt)
            scaler.update()


@torch.no_grad()
def _decay(wrapper: OptimWrapper) -> None:
    # A layer group is two parameter groups: its weights, then its norms and biases.
    for index, group in enumerate(wrapper.opt.param_groups):
        group["weight_decay"] = 0
        rate = float(wrapper._lr[index // 2] * wrapper._wd[index // 2])
        trainable = [parameter for parameter in group["params"] if parameter.requires_grad]
        if rate and trainable and (wrapper.bn_wd or index % 2 == 0):
            torch._foreach_mul_(trainable, 1 - rate)
