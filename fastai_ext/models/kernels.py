"""Send a model's CPU work to faster kernels than torch chooses. Only the rounding differs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastai_ext.base.devices import is_mps
from fastai_ext.base.ops import is_traced
from fastai_ext.models import winograd
from fastai_ext.models.resampling import PoolingByMatrices

__all__ = ["faster_kernels"]

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_SMALLEST_PRODUCT = 1 << 22  # multiplications, below which oneDNN's set-up outweighs its speed
_MOST_SCORES = 1 << 24  # of attention, which are all held at once


def _is_large_float32_product(x: Tensor, weight: Tensor) -> bool:
    is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_float32 and x.numel() * len(weight) >= _SMALLEST_PRODUCT


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **more: Any) -> Any:
    """torch gives a 1x1 convolution to BLAS, which on AMD has a third of oneDNN's speed."""
    if weight.shape[2:] == (1, 1) and len(args) == 4 and _is_large_float32_product(x, weight):
        stride, padding, _, groups = args
        args = stride, padding, 2, groups  # dilating one tap changes nothing but the kernel
    return F.conv2d(x, weight, bias, *args, **more)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim != 2 or not _is_large_float32_product(input, weight):
        return F.linear(input, weight, bias)
    width = input.shape[-1]
    row, taps = input.reshape(1, 1, -1, width), weight.reshape(-1, 1, 1, width)
    mixed = F.conv2d(row.permute(0, 3, 1, 2), taps.permute(0, 3, 1, 2), bias, dilation=2)
    return mixed.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Tensor:
    """The fused kernel doesn't use the bf16 units, and two plain products do."""
    is_plain = not args and not any(isinstance(it, Tensor) or it for it in options.values())
    is_small = query.shape[:-1].numel() * key.shape[-2] <= _MOST_SCORES
    if not (is_plain and is_small and query.dtype == key.dtype == value.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(query, key, value, *args, **options)
    return ((query * query.shape[-1] ** -0.5) @ key.mT).softmax(-1) @ value


def _conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **more: Any) -> Any:
    """Without gradients it is left to a `Predictor`, which transforms each kernel only once."""
    may_gain = torch.is_grad_enabled() and winograd.suits(x, weight, args)
    if may_gain and 3 * winograd.count_tiles(x) >= max(weight.shape[:2]):
        return winograd.convolve(x, weight, bias)
    if may_gain and weight.is_contiguous() and not x.is_contiguous():  # copy the smaller of the two
        result = F.conv2d(x.contiguous(), weight, bias, *args)
        return result.contiguous(memory_format=torch.channels_last)
    return F.conv2d(x, weight, bias, *args, **more)


_Kernels = dict[Callable[..., Any], Callable[..., Any]]
_WITH_AVX2: _Kernels = {F.conv2d: _conv3x3}
_WITH_AVX512: _Kernels = {
    F.conv2d: _conv2d,
    F.linear: _linear,
    F.scaled_dot_product_attention: _attention,
}


class _Rerouting(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        faster = _WITH_AVX512 if _HAS_AVX512 else _WITH_AVX2
        return (faster.get(func, func) if len(args) > 1 else func)(*args, **kwargs or {})


def faster_kernels(images: Tensor, training: bool) -> AbstractContextManager[Any]:
    """Return a context for the forward pass on `images`. It acts on a CPU with AVX, and on MPS."""
    if is_mps(images):
        return PoolingByMatrices()
    # In eval mode, a model gives the same logits with gradients as without.
    has_kernels = _HAS_AVX512 or (winograd.IS_FASTER and training)
    acts = not is_traced(images) and images.is_cpu and has_kernels
    return _Rerouting() if acts else nullcontext()
