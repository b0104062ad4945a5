"""Patches for the models and the Learners of `fastai.text`."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fastai_ext.compat.checkpoints import allow_numpy_scalars, rejects_numpy_scalars
from fastai_ext.compat.patch import LibraryView, Patch, is_wrapped, raises, replace_everywhere

__all__ = ["PATCHES"]

_beam_device: ContextVar[torch.device | None] = ContextVar("beam_device", default=None)


def _byte_mask() -> Tensor:
    return torch.zeros(1, 1, dtype=torch.uint8)


def _attention_refuses_bytes(transformer: Any) -> bool:
    layer = SimpleNamespace(mhra=lambda x, mask: x.masked_fill(mask, 0), ff=lambda x: x)
    forward = transformer.DecoderLayer.forward
    return raises(RuntimeError, lambda: forward(layer, torch.ones(1, 1), _byte_mask()))


def _with_boolean_mask(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(original)
    def forward(self: Any, x: Tensor, mask: Tensor | None = None, **kwargs: Any) -> Tensor:
        return original(self, x, None if mask is None else mask.bool(), **kwargs)

    return forward


def _patch_attention(transformer: Any) -> None:
    # The layer may hold a program's own attention, and the attention may be used alone.
    for kind in (transformer.DecoderLayer, transformer.MultiHeadAttention):
        kind.forward = _with_boolean_mask(kind.forward)


def _pooling_refuses_bytes(learner: Any) -> bool:
    outputs = [torch.ones(1, 1, 1)]
    return raises(RuntimeError, lambda: learner.masked_concat_pool(outputs, _byte_mask()))


def _patch_pooling(learner: Any) -> None:
    original = learner.masked_concat_pool

    @wraps(original)
    def masked_concat_pool(outputs: Any, mask: Tensor) -> Tensor:
        return original(outputs, mask.bool())

    replace_everywhere(learner, "masked_concat_pool", masked_concat_pool)


def _number_beams_on_device(learner: Any) -> None:
    original = learner.LanguageLearner.beam_search

    def arange(*args: Any, **options: Any) -> Tensor:
        return torch.arange(*args, **{"device": _beam_device.get(), **options})

    @wraps(original)
    def beam_search(self: Any, *args: Any, **kwargs: Any) -> str:
        token = _beam_device.set(self.data.device)
        try:
            return original(self, *args, **kwargs)
        finally:
            _beam_device.reset(token)

    learner.torch = LibraryView(learner.torch, arange=arange)
    learner.LanguageLearner.beam_search = beam_search


PATCHES = [
    Patch(
        "transformer_masks",
        "Transformer and TransformerXL use byte masks, which torch refuses.",
        module="fastai.text.models.transformer",
        needed=_attention_refuses_bytes,
        apply=_patch_attention,
    ),
    Patch(
        "intrinsic_attention",
        "intrinsic_attention uses a byte mask, which torch refuses.",
        module="fastai.text.learner",
        needed=_pooling_refuses_bytes,
        apply=_patch_pooling,
    ),
    Patch(
        "pretrained_text",
        "load_pretrained can't read what learn.save wrote after one-cycle.",
        module="fastai.text.learner",
        needed=rejects_numpy_scalars,
        apply=allow_numpy_scalars,
    ),
    Patch(
        "beam_search_on_gpu",
        "beam_search indexes a CPU tensor with one on the GPU, which torch refuses.",
        module="fastai.text.learner",
        # Trying it would start CUDA.
        needed=lambda learner: not is_wrapped(learner.LanguageLearner.beam_search),
        apply=_number_beams_on_device,
    ),
]
