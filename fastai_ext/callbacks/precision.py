"""Mixed precision through torch's autocast."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from fastai.basic_train import Learner, LearnerCallback
from fastai.torch_core import get_model
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fastai_ext.callbacks.gradients import OptimizerStep
from fastai_ext.callbacks.order import Order
from fastai_ext.callbacks.running import RunningFit, is_fit, refuse_to_fp16
from fastai_ext.errors import InputError

__all__ = ["Autocast", "replace_forward"]

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def replace_forward(model: nn.Module, forward: Callable[..., Any]) -> Callable[[], None]:
    """Give one module another `forward`, which keeps its state dict's keys. Return the undoing."""
    own = vars(model).get("forward")
    vars(model)["forward"] = forward

    def undo() -> None:
        del vars(model)["forward"]
        if own is not None:
            vars(model)["forward"] = own

    return undo


def _in_float32(x: Tensor) -> Tensor:
    return x.float() if x.dtype in _DTYPES.values() else x


class Autocast(LearnerCallback):
    """Run the forward pass in "bf16" or "fp16". Weights, outputs and the loss stay in float32.

    For fp16 the gradients are scaled, and unscaled before any callback clips them.
    """

    _order = Order.PRECISION

    def __init__(self, learn: Learner, precision: Literal["bf16", "fp16"] = "bf16") -> None:
        if precision not in _DTYPES:
            raise InputError(f"precision must be 'fp32', 'bf16' or 'fp16', not {precision!r}.")
        super().__init__(learn)
        self.precision = precision
        self.scaler: torch.amp.GradScaler | None = None
        self.exclude.append("scaler")

    def on_train_begin(self, **kwargs: Any) -> None:
        refuse_to_fp16(self)
        if self.precision == "fp16" and is_fit(kwargs):
            fit = RunningFit.current()
            self.scaler = torch.amp.GradScaler(torch.device(self.learn.data.device).type)
            (fit.find(OptimizerStep) or fit.add(OptimizerStep(self.learn))).scaler = self.scaler

    def on_batch_begin(self, **kwargs: Any) -> None:
        model = get_model(self.learn.model)

        def forward_once(*inputs: Any) -> Any:
            undo()  # first, so that no error and no export finds the model wrapped
            device = torch.device(self.learn.data.device)
            with torch.autocast(device.type, _DTYPES[self.precision]):
                return tree_map_only(Tensor, _in_float32, model.forward(*inputs))

        undo = replace_forward(model, forward_once)

    def on_backward_begin(self, last_loss: Tensor, **kwargs: Any) -> None:
        if self.scaler is not None:
            # Scaling the gradient leaves the loss that other callbacks read as it is.
            scale = self.scaler.scale(torch.ones_like(last_loss))
            last_loss.register_hook(lambda grad: grad * scale)

    def on_backward_end(self, skip_step: bool, **kwargs: Any) -> None:
        if self.scaler is not None and not skip_step:
            self.scaler.unscale_(self.learn.opt.opt)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.scaler is None else self.scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scaler is not None and state:
            self.scaler.load_state_dict(state)
