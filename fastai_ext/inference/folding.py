"""Prepare a model's weights for prediction, without changing or copying the model.

Batch norms are folded into the convolutions before them. Weights are cast once, and on a CPU laid
out once, which torch would otherwise do for every image.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fastai_ext.base.ops import is_traced

__all__ = ["FoldedWeights", "can_be_folded"]

_PROBE = 67, 93  # odd, so that no resize is skipped as needless
_SAMPLES = 512  # of each tensor, by which a change through `.data` is noticed


class _Norm(NamedTuple):
    """A batch norm's values, in the order that `fuse_conv_bn_weights` takes."""

    mean: Tensor
    variance: Tensor
    eps: float
    weight: Tensor | None
    bias: Tensor | None


class _Uses(TorchFunctionMode):
    """Watches a forward pass for what becomes of each convolution's output."""

    def __init__(self) -> None:
        super().__init__()
        self._outputs: dict[int, tuple[Tensor, Tensor]] = {}  # kept alive, so that ids stay unique
        self._uses: dict[int, list[_Norm | None]] = defaultdict(list)  # by the kernel's id
        self._norm_calls: list[int] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, norm = kwargs or {}, None
        result = func(*args, **kwargs)
        if func is F.batch_norm and not kwargs["training"]:
            norm = _Norm(args[1], args[2], kwargs["eps"], kwargs["weight"], kwargs["bias"])
            self._norm_calls.append(id(norm.mean))
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):  # not a shape, say
            for argument in tree_leaves((args, kwargs)):
                if id(argument) in self._outputs:
                    self._uses[id(self._outputs[id(argument)][1])].append(norm)
        if func is F.conv2d and len(args) == 7 and isinstance(args[1], nn.Parameter):
            self._outputs[id(result)] = result, args[1]
        return result

    def norms(self) -> dict[int, _Norm]:
        """Return, by the kernel's id, each norm that is alone in reading that convolution."""
        return {
            kernel: norm
            for kernel, (norm, *others) in self._uses.items()
            if norm and not others and self._norm_calls.count(id(norm.mean)) == 1
        }


def can_be_folded(model: nn.Module) -> bool:
    """Return whether the weights are real float32 ones, and no hook watches a layer's output."""
    layers = [*model.modules()]
    weights = (x for layer in layers for x in layer._parameters.values() if x is not None)
    are_plain = (x.dtype == torch.float32 and not is_traced(x.data) for x in weights)
    return all(are_plain) and not any(it._forward_hooks or it._forward_pre_hooks for it in layers)


def _fingerprint(tensors: list[Tensor]) -> tuple[list[tuple[int, int]], Tensor]:
    marks = [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in tensors]
    steps = [x.numel() // _SAMPLES | 1 for x in tensors]
    samples = [x.as_strided([x.numel() // n], [n]) for x, n in zip(tensors, steps, strict=True)]
    return marks, torch.cat(samples)


def _tensors(model: nn.Module) -> list[Tensor]:
    """Walk the layers once, and name nothing: this is done for every image."""
    found = (x for it in model.modules() for x in (*it._parameters.values(), *it._buffers.values()))
    return [x for x in found if x is not None and x.is_floating_point()]


class FoldedWeights(TorchFunctionMode):
    """A context in which `model`, in eval mode and without gradients, runs on prepared weights."""

    def __init__(
        self, model: nn.Module, forward: Callable[[Tensor], Any], bands: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self._dtype, self._sources = dtype, _tensors(model)
        self._fingerprint = _fingerprint(self._sources)
        with _Uses() as uses:
            forward(self._sources[0].new_zeros(1, bands, *_PROBE))
        self._norms = uses.norms()
        self._folded = {id(norm.mean) for norm in self._norms.values()}
        self._prepared: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._packed: dict[int, tuple[torch.Size, Tensor]] = {}

    def is_for(self, model: nn.Module, dtype: torch.dtype) -> bool:
        """Return whether the model still has the weights that these were prepared from."""
        tensors = _tensors(model)
        if dtype != self._dtype or list(map(id, tensors)) != list(map(id, self._sources)):
            return False
        marks, samples = _fingerprint(tensors)
        return marks == self._fingerprint[0] and torch.equal(samples, self._fingerprint[1])

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.batch_norm and id(args[1]) in self._folded:
            return args[0]
        if func is F.conv2d and len(args) == 7 and isinstance(args[1], nn.Parameter):
            return self._conv2d(*args)
        if func is F.linear and len(args) == 3 and isinstance(args[1], nn.Parameter):
            if id(args[1]) not in self._prepared:
                self._prepared[id(args[1])] = args[1].to(self._dtype), None
            args = args[0], self._prepared[id(args[1])][0], args[2]
        return func(*args, **kwargs or {})

    def _conv2d(self, x: Tensor, kernel: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        if id(kernel) not in self._prepared:
            norm = self._norms.get(id(kernel))
            weight, bias = fuse_conv_bn_weights(kernel, bias, *norm) if norm else (kernel, bias)
            weight = weight.detach().to(self._dtype, memory_format=torch.channels_last)
            self._prepared[id(kernel)] = weight, None if bias is None else bias.to(self._dtype)
        x = x.to(self._dtype, memory_format=torch.channels_last)
        weight, bias = self._prepared[id(kernel)]
        stride, padding, dilation, groups = geometry
        if isinstance(padding, str) or not self._can_pack(x):
            return F.conv2d(x, weight, bias, *geometry)
        geometry, onednn = (*map(_pair, (padding, stride, dilation)), groups), torch.ops.mkldnn
        shape, packed = self._packed.get(id(kernel), (None, None))
        if shape != x.shape:  # the layout for another shape can take eight times as long
            packed = onednn._reorder_convolution_weight(weight, *geometry, x.shape)
            self._packed[id(kernel)] = x.shape, packed
        return onednn._convolution_pointwise(x, packed, bias, *geometry, "none", [], "")

    def _can_pack(self, x: Tensor) -> bool:
        if not (x.is_cpu and torch.backends.mkldnn.is_available()):
            return False
        if self._dtype == torch.bfloat16:
            return torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return self._dtype == torch.float32


def _pair(lengths: int | Sequence[int]) -> list[int]:
    return [lengths] * 2 if isinstance(lengths, int) else list(lengths)
