"""Patches for `AWD_LSTM(qrnn=True)`."""

from functools import wraps
from inspect import signature
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fastai_ext.compat.patch import ImportStub, Patch, raises

__all__ = ["PATCHES"]

_COMPILER = "torch.utils.cpp_extension"


def _no_compiler() -> ModuleType:
    module = ModuleType(_COMPILER)
    vars(module)["load"] = lambda name, sources: None
    return module


def _cannot_train(qrnn: Any) -> bool:
    # A real layer would draw its weights at random.
    layer = SimpleNamespace(
        _get_source=lambda inp: inp,
        linear=lambda source: source * 1,
        **dict.fromkeys(("output_gate", "zoneout", "backward", "save_prev_x", "window"), 0),
        batch_first=True,
        training=True,
    )
    with torch.inference_mode(False), torch.enable_grad():
        inp = torch.ones(1, 1, 2, requires_grad=True)
        return raises(RuntimeError, lambda: qrnn.QRNNLayer.forward(layer, inp))


def _forward(self: Any, inp: Tensor, hid: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the layer's output for each step, and its last cell state, on any device."""
    from fastai.text.models.qrnn import forget_mult_CPU

    gates = self.linear(self._get_source(inp)).chunk(3 if self.output_gate else 2, dim=2)
    candidate, update = gates[0].tanh(), gates[1].sigmoid()
    if self.training and self.zoneout:
        update = torch.dropout(update, self.zoneout, train=True)
    # In spite of its name, this is plain torch.
    cells = forget_mult_CPU(candidate, update, hid, self.batch_first, self.backward)
    time_axis, last_step = int(self.batch_first), 0 if self.backward else -1
    if self.save_prev_x and self.window > 1:
        self.prevX = inp.detach().narrow(time_axis, last_step, 1)
    output = cells * gates[2].sigmoid() if self.output_gate else cells
    return output, cells.select(time_axis, last_step)


def _allow_both_directions(stack: Any) -> None:
    """AWD_LSTM always asks to keep the last input, which QRNN refuses when bidirectional."""
    original = stack.__init__

    @wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        call = signature(original).bind(self, *args, **kwargs)
        keeps_input = call.arguments.pop("save_prev_x", False)
        original(*call.args, **call.kwargs)
        for layer in self.layers:  # only the forward direction goes on from the last batch
            layer.save_prev_x = keeps_input

    stack.__init__ = init


def _follow_beams(encoder: Any) -> None:
    """Beam search reorders the hidden state, and the kept inputs must go with it."""
    original = encoder.select_hidden

    @wraps(original)
    def select_hidden(self: Any, idxs: Tensor) -> None:
        original(self, idxs)
        for layer in (layer for rnn in self.rnns if self.qrnn for layer in rnn.layers):
            if layer.prevX is not None:
                layer.prevX = layer.prevX[idxs]

    encoder.select_hidden = select_hidden


def _patch_layers(qrnn: Any) -> None:
    from fastai.text.models.awd_lstm import AWD_LSTM

    qrnn.QRNNLayer.forward = _forward
    _allow_both_directions(qrnn.QRNN)
    _follow_beams(AWD_LSTM)


PATCHES = [
    ImportStub(
        "qrnn_kernels",
        "With a GPU, QRNN compiles CUDA sources that were written for torch 1.",
        module="fastai.text.models.qrnn",
        needed=lambda: True,  # trying it would run the compiler
        replaces=_COMPILER,
        build=_no_compiler,
    ),
    Patch(
        "qrnn_layers",
        "QRNN can't train, as it changes views in place. Nor can it do bidir or beam search.",
        module="fastai.text.models.qrnn",
        needed=_cannot_train,
        apply=_patch_layers,
    ),
]
