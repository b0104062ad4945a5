"""Patches for numpy 2, which refuses ragged arrays and has dropped aliases such as `np.object`."""

from collections.abc import Sized
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from fastai_ext.compat.patch import LibraryView, Patch, raises, replace_everywhere

__all__ = ["PATCHES", "lacks_old_names", "use_old_numpy"]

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


def _patch_core(core: Any) -> None:
    # Scripts star-import this module's `np`, so it stays the real one.
    split = core.arrays_split

    def arrays_split(mask: Any, *arrs: Any) -> Any:
        """Split each of `arrs` into the items where `mask` is true, and the rest."""
        return split(mask, *map(_lenient_array, arrs))

    replace_everywhere(core, "array", _array)
    replace_everywhere(core, "is1d", _is1d)
    replace_everywhere(core, "arrays_split", arrays_split)


def lacks_old_names(module: Any) -> bool:
    """Return whether the numpy that `module` sees refuses ragged input, or lacks `np.object`."""
    return raises(ValueError, partial(module.np.array, _RAGGED)) or "object" not in vars(module.np)


def use_old_numpy(module: Any, **more: Any) -> None:
    """Give `module` a numpy that has the removed names, ragged arrays and the names in `more`."""
    module.np = LibraryView(np, array=_lenient_array, object=object, int=int, float=float, **more)


_USERS_OF_OLD_NUMPY = {
    "labels": ("fastai.data_block", "Multi-label data from a DataFrame fails"),
    "boxes": ("fastai.vision.image", "Bounding boxes fail"),
}

PATCHES = [
    Patch(
        "ragged_arrays",
        "Multi-label, box and point data fail, because numpy refuses ragged arrays.",
        module="fastai.core",
        needed=lambda core: raises(ValueError, partial(core.array, _RAGGED)),
        apply=_patch_core,
    ),
    *(
        Patch(
            f"numpy_{name}",
            f"{symptom} on names that numpy has removed.",
            module=module,
            needed=lacks_old_names,
            apply=use_old_numpy,
        )
        for name, (module, symptom) in _USERS_OF_OLD_NUMPY.items()
    ),
]
