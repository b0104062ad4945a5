"""Run a batch a second time, without counting it twice."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from fastai.callback import Callback
from fastai.torch_core import get_model
from torch import Tensor, nn

from fastai_ext.base.rng import get_torch_state, set_torch_state
from fastai_ext.compat.connections import loss_layers
from fastai_ext.loop.fit import Fit
from fastai_ext.loop.handler import FitCallback, has_hook
from fastai_ext.loop.order import Order
from fastai_ext.loop.outputs import tensors_in

__all__ = ["Replay"]


class Replay(FitCallback):
    """Note how each batch begins, so that `rewind` can go back there.

    In a repeat, `on_loss_begin` and `on_backward_begin` are called again only for the callbacks
    that changed the output or the loss. The others, which count and record, see the batch once.

    Attributes:
        forward: The model's `forward` for this batch, in the fit's precision.
        parameters: Those of the model and of the loss.
    """

    _order = Order.SUPERVISOR

    def _join(self, fit: Fit) -> None:
        self._fit = fit
        for hook in ("loss_begin", "backward_begin"):
            fit.hook_callers[hook] = partial(self._call, hook)
        fit.at("epoch_begin", Order.LAST, self._find_tensors)
        fit.at("batch_begin", Order.LAST, self._note_start)
        fit.at("backward_begin", Order.FIRST, self._note_loss)

    def _find_tensors(self) -> None:
        learn = self._fit.learn
        losses = [layer for layer in loss_layers(learn.loss_func) if isinstance(layer, nn.Module)]
        self.parameters = list(nn.ModuleList([learn.model, *losses]).parameters())
        # By their layers, since a norm may replace its buffers, and by type, for one kernel each.
        self._places: dict[torch.dtype, list[tuple[dict[str, Any], str]]] = defaultdict(list)
        for layer in learn.model.modules():
            for name, buffer in layer.named_buffers(recurse=False):
                if name.startswith("running_") or name == "num_batches_tracked":
                    self._places[buffer.dtype].append((layer._buffers, name))

    def _statistics(self) -> list[list[Tensor]]:
        return [[buffers[name] for buffers, name in group] for group in self._places.values()]

    @torch.no_grad()
    def keep_statistics(self) -> Callable[[], None]:
        """Return a function that gives the norms the running statistics that they have now."""
        groups = self._statistics() if self._fit.state["train"] else []
        copies = [torch._foreach_add(group, 0) for group in groups]

        @torch.no_grad()
        def restore() -> None:
            for group, saved in zip(self._statistics(), copies, strict=False):
                torch._foreach_copy_(group, saved)

        return restore

    def _note_start(self) -> None:
        learn = self._fit.learn
        self.forward = get_model(learn.model).forward
        self._restore, self._generators = self.keep_statistics(), get_torch_state(learn.data.device)
        self._called: set[tuple[int, str]] = set()
        self._changers: set[int] = set()
        self._smoother: Any = None

    def _note_loss(self) -> None:
        if self._smoother is None:
            self._smoother = self._fit.handler.smoothener
        self._fit.handler.smoothener = self._smoother

    def _marks(self) -> list[tuple[int, int, int]]:
        """Return what changes when the output or the loss is replaced, altered or hooked."""
        tensors = tensors_in([self._fit.state.get(name) for name in ("last_output", "last_loss")])
        return [
            (id(it), 0 if it.is_inference() else it._version, len(it._backward_hooks or ()))
            for it in tensors
        ]

    def _call(self, hook: str, callback: Callback) -> None:
        if not has_hook(callback, hook):
            return
        if (id(callback), hook) in self._called and id(callback) not in self._changers:
            return
        before = self._marks()
        self._fit.handler._call_and_update(callback, hook)
        self._called.add((id(callback), hook))
        if self._marks() != before:
            self._changers.add(id(callback))

    def rewind(self) -> None:
        """Undo the forward pass, and free its tensors. Gradients stay as they are."""
        fit = self._fit
        fit.state.update(last_output=None, last_loss=None)
        self._restore()
        set_torch_state(self._generators, fit.learn.data.device)
        if self._smoother is not None:  # it has this loss, and the other ranks have gone on
            smooth = self._smoother.smooth
            fit.handler.smoothener = SimpleNamespace(add_value=lambda loss: None, smooth=smooth)
