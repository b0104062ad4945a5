"""Send a transformer's matrix products on the CPU to oneDNN, where torch would use MKL.

MKL leaves much of an AMD processor unused, and emulates bf16 without AMX.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastai_ext.base.ops import is_traced

__all__ = ["cpu_kernels"]

_SCORES = 1 << 22  # of attention at a time, which then stay in the processor's cache


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    keys, values = key.mT.contiguous(), value.contiguous()
    rows = max(_SCORES // key.shape[:-1].numel(), 64)
    parts = (query * query.shape[-1] ** -0.5).split(rows, -2)
    return torch.cat([(part @ keys).softmax(-1) @ values for part in parts], -2)


class _Kernels(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) == 3:
            is_plain = all(not isinstance(it, Tensor) and not it for it in kwargs.values())
            if is_plain and args[0].dtype == torch.bfloat16 and not _has_amx():
                return _attention(*args)
        if func is F.linear and len(args) == 3 and not torch.is_autocast_enabled("cpu"):
            tensors = [it for it in args if it is not None]
            needs_gradient = torch.is_grad_enabled() and any(it.requires_grad for it in tensors)
            if not needs_gradient and all(it.dtype == torch.float32 for it in tensors):
                return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **kwargs)


def _has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def cpu_kernels(images: Tensor) -> AbstractContextManager[Any]:
    """Return the context in which to run a transformer on these images."""
    if not images.is_cpu or torch.compiler.is_compiling() or is_traced(images):
        return nullcontext()
    is_x86 = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return _Kernels() if is_x86 else nullcontext()
