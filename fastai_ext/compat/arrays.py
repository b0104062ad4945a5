"""Patches for what numpy and torch have removed or changed, such as ragged arrays."""

from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastai_ext.compat.patch import LibraryView, patch, raises, replace_everywhere, wrap

__all__ = ["lacks_old_names", "use_old_numpy"]

_RAGGED = [[0], [0, 1]]


def _one_object_each(items: Any) -> np.ndarray:
    return np.fromiter(items, dtype=object, count=len(items))


def _lenient_array(items: Any, dtype: Any = None, **options: Any) -> np.ndarray:
    """Make an array as numpy 1.19 did: ragged input gives objects, and tensors stay whole."""
    if dtype is object and isinstance(items, list | tuple) and items:  # noqa: SIM102
        if all(isinstance(item, Tensor) for item in items):
            return _one_object_each(items)
    try:
        return np.array(items, dtype=dtype, **options)
    except ValueError:
        if dtype is None:
            return _lenient_array(items, object, **options)
        if dtype is object:
            return _one_object_each(items)
        raise


def _array(a: Any, dtype: Any = None, **kwargs: Any) -> np.ndarray:
    """Make an array from `a`, which may be a generator or ragged."""
    is_iterator = not isinstance(a, Sized) and not hasattr(a, "__array_interface__")
    return _lenient_array(list(a) if is_iterator else a, dtype, **kwargs)


def _is1d(a: Any) -> bool:
    """Return whether `a` has one dimension. A ragged list counts as one."""
    return len(a.shape if hasattr(a, "shape") else _lenient_array(a).shape) == 1


@patch("fastai.core", needed=lambda core: raises(ValueError, lambda: core.array(_RAGGED)))
def ragged_arrays(core: Any) -> None:
    """Multi-label, box and point data fail, because numpy refuses ragged arrays."""
    # Scripts star-import this module's `np`, so it stays the real one.
    replace_everywhere(core, "array", _array)
    replace_everywhere(core, "is1d", _is1d)

    @wrap(core, "arrays_split")
    def arrays_split(original: Any, mask: Any, *arrs: Any) -> Any:
        return original(mask, *map(_lenient_array, arrs))


def lacks_old_names(module: Any) -> bool:
    """Return whether the numpy that `module` sees refuses ragged input, or lacks `np.object`."""
    return raises(ValueError, lambda: module.np.array(_RAGGED)) or "object" not in vars(module.np)


def use_old_numpy(module: Any, **more: Any) -> None:
    """Give `module` a numpy that has the removed names, ragged arrays and the names in `more`."""
    module.np = LibraryView(np, array=_lenient_array, object=object, int=int, float=float, **more)


@patch("fastai.data_block", needed=lacks_old_names)
def numpy_labels(data_block: Any) -> None:
    """Multi-label data from a DataFrame fails on names that numpy has removed."""
    use_old_numpy(data_block)


@patch("fastai.vision.image", needed=lacks_old_names)
def numpy_boxes(image: Any) -> None:
    """Bounding boxes fail on names that numpy has removed."""
    use_old_numpy(image)


def _holds_double_arrays(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_double_arrays, value))
    if isinstance(value, Tensor):
        return value.dtype is torch.float64
    return isinstance(value, np.ndarray) and value.dtype == np.float64


@patch("fastai.torch_core", needed=lambda core: core.tensor([np.float64(1)]).dtype is torch.float64)
def tensor_from_scalars(torch_core: Any) -> None:
    """tensor() makes float64 from numpy scalars, which breaks warps, statistics and models."""

    @wrap(torch_core, "tensor")
    def tensor(original: Any, x: Any, *rest: Any) -> Tensor:
        result = original(x, *rest)
        # torch 1.4 took np.float64 for a Python float. Only arrays and tensors kept their type.
        if result.dtype is torch.float64 and not _holds_double_arrays((x, rest)):
            return result.to(torch.get_default_dtype())
        return result


def _solve_is_gone(transform: Any) -> bool:
    return raises(RuntimeError, lambda: transform._solve_func(torch.ones(1, 1), torch.ones(1, 1)))


@patch("fastai.vision.transform", needed=_solve_is_gone)
def solve(transform: Any) -> None:
    """get_transforms() calls the removed torch.solve."""
    transform._solve_func = lambda right, left: (torch.linalg.solve(left, right),)
