"""Give a model its target in training."""

from typing import Any

from fastai.callback import Callback

from fastai_ext.loop.order import Order

__all__ = ["AddTargetClbk"]


class AddTargetClbk(Callback):
    """Pass the target to the model in training only, for a `forward(img, gt=None)`.

    Several targets arrive as one argument, and several inputs stay separate.
    """

    _order = Order.TARGET

    def __init__(self) -> None:
        """Take nothing. `load_learner` needs a constructor that is written in Python."""

    def on_batch_begin(
        self, last_input: Any, last_target: Any, train: bool, **kwargs: Any
    ) -> dict[str, Any] | None:
        if not train:
            return None
        inputs = last_input if isinstance(last_input, list | tuple) else [last_input]
        return {"last_input": [*inputs, last_target]}
