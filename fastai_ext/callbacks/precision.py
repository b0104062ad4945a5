"""Mixed precision through torch's autocast."""

from typing import Any, Literal

import torch
from fastai.basic_train import Learner, LearnerCallback
from fastai.torch_core import get_model
from torch import Tensor

from fastai_ext.callbacks.rivals import refuse_a_second, refuse_to_fp16
from fastai_ext.errors import InputError
from fastai_ext.loop.acceleration import replace_next_forward
from fastai_ext.loop.fit import current_fit, current_kind
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.optimizer import OptimizerStep
from fastai_ext.loop.order import Order
from fastai_ext.loop.outputs import map_tensors

__all__ = ["Autocast"]

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _in_float32(output: Tensor) -> Tensor:
    return output.float() if output.dtype in _DTYPES.values() else output


class Autocast(FitCallback, LearnerCallback):
    """Run the forward pass in "bf16" or "fp16". Weights, outputs and the loss stay in float32.

    For fp16 the gradients are scaled, and unscaled before any callback clips them.

    Args:
        learn: The Learner. It must not use `to_fp16()`.
        precision: The type in which torch's autocast runs convolutions and matrix products.
    """

    _order = Order.PRECISION

    def __init__(self, learn: Learner, precision: Literal["bf16", "fp16"] = "bf16") -> None:
        if precision not in _DTYPES:
            raise InputError(f"precision must be 'bf16' or 'fp16', not {precision!r}.")
        super().__init__(learn)
        self.precision = precision
        self.scaler: torch.amp.GradScaler | None = None
        self.exclude.append("scaler")

    def on_train_begin(self, **kwargs: Any) -> None:
        refuse_to_fp16(self)
        refuse_a_second(self, "precision", remedy="for precision=")
        if self.precision == "fp16" and current_kind(kwargs).trains:
            self.scaler = torch.amp.GradScaler(torch.device(self.learn.data.device).type)
            current_fit().step = OptimizerStep(self.learn, self.scaler)

    def on_batch_begin(self, **kwargs: Any) -> None:
        model = get_model(self.learn.model)

        def forward(*inputs: Any) -> Any:
            device = torch.device(self.learn.data.device)
            with torch.autocast(device.type, _DTYPES[self.precision]):
                return map_tensors(_in_float32, model.forward(*inputs))

        replace_next_forward(model, forward)

    def on_backward_begin(self, last_loss: Tensor, **kwargs: Any) -> None:
        if self.scaler is not None:
            # Scaling the gradient leaves the loss that other callbacks read as it is.
            scale = self.scaler.scale(torch.ones_like(last_loss))
            last_loss.register_hook(lambda grad: grad * scale)

    def on_backward_end(self, skip_step: bool, **kwargs: Any) -> None:
        if self.scaler is not None and not skip_step:
            self.scaler.unscale_(self.learn.opt.opt)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the gradient scaler, which is empty for bf16."""
        return {} if self.scaler is None else self.scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the `state` that `state_dict` returned."""
        if self.scaler is not None and state:
            self.scaler.load_state_dict(state)
