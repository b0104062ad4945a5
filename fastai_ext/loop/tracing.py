"""Find the module in which a pass first makes a NaN or an infinity."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastai_ext.loop.outputs import tensors_in

__all__ = ["Trace", "broken_weights", "is_finite"]


@torch.no_grad()
def is_finite(holder: Any) -> bool:
    """Return whether every value of every tensor in `holder` is finite."""
    return all((it._values() if it.is_sparse else it).isfinite().all() for it in tensors_in(holder))


def broken_weights(model: nn.Module) -> list[str]:
    """Name the parameters and running statistics that aren't finite."""
    statistics = [(name, value) for name, value in model.named_buffers() if "running_" in name]
    return [name for name, it in (*model.named_parameters(), *statistics) if not is_finite(it)]


class Trace:
    """Watches one forward pass, and the backward pass that may follow it.

    Attributes:
        bad_output: The module whose values first stopped being finite, and stayed so.
        bad_gradient: The first owner of an operation whose gradient wasn't finite.
        largest: The largest finite value that the model, or a layer with weights, put out.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self.largest = model, 0.0
        self.bad_output: str | None = None
        self.bad_gradient: str | None = None
        self._running = [f"the model ({type(model).__name__})"]
        self._had_bad_input = [False]
        self._nodes: set[Any] = set()

    def forward(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Return `function(*inputs)`, which runs the model."""
        with ExitStack() as hooks:
            for path, layer in self.model.named_modules():
                if path and not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                    enter = partial(self._enter, f"the module {path} ({type(layer).__name__})")
                    hooks.enter_context(layer.register_forward_pre_hook(enter))
                    hooks.enter_context(layer.register_forward_hook(self._leave))
            output = function(*inputs)
        self._leave(self.model, inputs, output)
        return output

    def _enter(self, name: str, layer: nn.Module, inputs: Any) -> None:
        self._had_bad_input.append(not self._examine(inputs))  # the caller's own code made them
        self._running.append(name)

    def _leave(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        is_fine, had_bad_input = self._examine(output), self._had_bad_input.pop()
        if is_fine and (had_bad_input or layer is self.model):  # as a softmax takes -inf
            self.bad_output = None
        self._running.pop()
        if layer is self.model or list(layer.parameters(recurse=False)):
            sizes = (
                it.detach().abs().nan_to_num(0, 0).max() for it in tensors_in(output) if it.numel()
            )
            self.largest = max([self.largest, *map(float, sizes)])

    def _examine(self, values: Any) -> bool:
        self.assign(values, self._running[-1])
        if not (is_fine := is_finite(values)):
            self.bad_output = self.bad_output or self._running[-1]
        return is_fine

    def assign(self, values: Any, owner: str) -> None:
        """Give `owner` the operations that led to `values`, unless they have one."""
        nodes = [tensor.grad_fn for tensor in tensors_in(values)]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._nodes:
                self._nodes.add(node)
                node.register_hook(partial(self._examine_gradients, owner))
                nodes += [earlier for earlier, _ in node.next_functions]

    def _examine_gradients(self, owner: str, *gradients: Sequence[Tensor | None]) -> None:
        if self.bad_gradient is None and not is_finite(gradients):
            self.bad_gradient = owner
