"""Patches for `fastai.text`: its tokenizer, its batches and its models.

`fastai.text` needs the `text` extra, which is spaCy, and no language model. AWD_LSTM (also with
`qrnn` and `bidir`), Transformer and TransformerXL train, export, predict and do beam search, and
their files from torch 1.4 open. This is tested on the CPU only.

QRNN runs as a loop of plain torch operations on every device, without fastai's CUDA kernels. As in
2020, `intrinsic_attention` works only with AWD_LSTM, and a plain Transformer sees only the last
word as `predict` and `beam_search` go on.
"""

import shutil
from contextvars import ContextVar
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastai_ext.compat.arrays import lacks_old_names, use_old_numpy
from fastai_ext.compat.patch import LibraryView, patch, raises, wrap
from fastai_ext.compat.pickles import allow_numpy_scalars, refuses_numpy_scalars

_beam_device: ContextVar[torch.device | None] = ContextVar("beam_device", default=None)


def _refuses_disable(transform: Any) -> bool:
    return raises(TypeError, lambda: transform.SpacyTokenizer("xx"))


@patch("fastai.text.transform", needed=_refuses_disable)
def spacy_tokenizer(transform: Any) -> None:
    """The default tokenizer passes an option that spaCy 3 has removed."""
    spacy = transform.spacy
    # A blank pipeline has no components to disable.
    transform.spacy = LibraryView(spacy, blank=lambda lang, disable=(): spacy.blank(lang))


def _permutation(items: Any) -> Any:
    """Shuffle as numpy does, but also a list of batches whose last is short."""
    if isinstance(items, list):
        return [items[index] for index in np.random.permutation(len(items))]
    return np.random.permutation(items)


@patch("fastai.text.data", needed=lacks_old_names)
def text_arrays(data: Any) -> None:
    """Text files and batches fail on ragged arrays, and on names that numpy has removed."""
    use_old_numpy(data, random=LibraryView(np.random, permutation=_permutation))

    @wrap(data, "_join_texts")
    def join_texts(original: Any, texts: Any, *args: Any, **kwargs: Any) -> np.ndarray:
        # pandas 3 keeps a gap through astype(str), and one gap would wipe out a row's other fields.
        fields = np.frompyfunc(str, 1, 1)(np.asarray(texts, dtype=object))
        return np.asarray(original(fields, *args, **kwargs), dtype=object)


@patch("fastai.text.data")
def sentencepiece_paths(data: Any) -> None:
    """SPProcessor quotes its paths, and SentencePiece takes the quotes as part of the name."""
    data.quotemark = ""

    @wrap(data, "train_sentencepiece")
    def train_sentencepiece(original: Any, *args: Any, **kwargs: Any) -> Path:
        call = signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        target = Path(call.arguments["path"], call.arguments["tmp_dir"])
        # Without quotes the paths can't hold spaces, and the program's folder may.
        with TemporaryDirectory() as folder:
            trained = original(**{**call.arguments, "path": folder, "tmp_dir": "model"})
            shutil.copytree(trained, target, dirs_exist_ok=True)
        return target


def _refuses_byte_masks(module: Any) -> bool:
    return raises(RuntimeError, lambda: torch.ones(1).masked_fill(torch.zeros(1).byte(), 0))


@patch("fastai.text.models.transformer", needed=_refuses_byte_masks)
def transformer_masks(transformer: Any) -> None:
    """Transformer and TransformerXL use byte masks, which torch refuses."""

    def forward(original: Any, self: Any, x: Tensor, mask: Any = None, **kwargs: Any) -> Tensor:
        return original(self, x, None if mask is None else mask.bool(), **kwargs)

    # The layer may hold a program's own attention, and the attention may be used alone.
    wrap(transformer.DecoderLayer, "forward")(forward)
    wrap(transformer.MultiHeadAttention, "forward")(forward)


@patch("fastai.text.learner", needed=_refuses_byte_masks)
def intrinsic_attention(learner: Any) -> None:
    """intrinsic_attention uses a byte mask, which torch refuses."""

    @wrap(learner, "masked_concat_pool")
    def masked_concat_pool(original: Any, outputs: Any, mask: Tensor) -> Tensor:
        return original(outputs, mask.bool())


@patch("fastai.text.learner", needed=refuses_numpy_scalars)
def pretrained_text(learner: Any) -> None:
    """load_pretrained can't read what learn.save wrote after one-cycle."""
    allow_numpy_scalars(learner)


@patch("fastai.text.learner")
def beam_search_on_gpu(learner: Any) -> None:
    """beam_search indexes a CPU tensor with one on the GPU, which torch refuses."""

    def arange(*args: Any, **options: Any) -> Tensor:
        return torch.arange(*args, **{"device": _beam_device.get(), **options})

    learner.torch = LibraryView(learner.torch, arange=arange)

    @wrap(learner.LanguageLearner, "beam_search")
    def beam_search(original: Any, self: Any, *args: Any, **kwargs: Any) -> str:
        token = _beam_device.set(self.data.device)
        try:
            return original(self, *args, **kwargs)
        finally:
            _beam_device.reset(token)


@patch("fastai.text.models.qrnn", stubs="torch.utils.cpp_extension")
def qrnn_kernels(qrnn: Any) -> dict[str, Any]:
    """With a GPU, QRNN compiles CUDA sources that were written for torch 1."""
    return {"load": lambda name, sources: None}


def _qrnn_forward(self: Any, inp: Tensor, hid: Tensor | None = None) -> tuple[Tensor, Tensor]:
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


@patch("fastai.text.models.qrnn")
def qrnn_layers(qrnn: Any) -> None:
    """QRNN can't train, as it changes views in place. Nor can it do bidir or beam search."""
    from fastai.text.models.awd_lstm import AWD_LSTM

    qrnn.QRNNLayer.forward = _qrnn_forward

    @wrap(qrnn.QRNN, "__init__")
    def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        # AWD_LSTM always asks to keep the last input, which QRNN refuses when bidirectional.
        call = signature(original).bind(self, *args, **kwargs)
        keeps_input = call.arguments.pop("save_prev_x", False)
        original(*call.args, **call.kwargs)
        for layer in self.layers:  # only the forward direction goes on from the last batch
            layer.save_prev_x = keeps_input

    @wrap(AWD_LSTM, "select_hidden")
    def select_hidden(original: Any, self: Any, idxs: Tensor) -> None:
        # Beam search reorders the hidden state, and the kept inputs must go with it.
        original(self, idxs)
        for layer in (layer for rnn in self.rnns if self.qrnn for layer in rnn.layers):
            if layer.prevX is not None:
                layer.prevX = layer.prevX[idxs]
