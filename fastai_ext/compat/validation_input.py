"""Work out how a DataBunch scales and normalises the images that it validates on."""

from itertools import cycle, islice
from typing import Any

import torch

from fastai_ext.compat.patch import has_method, is_a

__all__ = ["validation_input"]

_UNNORMALISED: dict[str, Any] = {"mean": (0.0,) * 3, "std": (1.0,) * 3}


def validation_input(data: Any) -> dict[str, Any] | None:
    """Return the arguments of a `Preprocessing` that does the same, or None if that isn't known."""
    loader: Any = vars(data).get("valid_dl")
    if not is_a(loader, "DeviceDataLoader", "PlannedLoader"):
        return None
    dataset, collate = (getattr(loader.dl, name, None) for name in ("dataset", "collate_fn"))
    lists = vars(dataset) if is_a(dataset, "LabelList") else {}  # fastai's data block
    transforms = (getattr(step, "tfm", step) for step in lists.get("tfms") or ())
    if any(getattr(transform, "__name__", "") != "crop_pad" for transform in transforms):
        return None
    values = dict(_UNNORMALISED) if is_a(lists.get("x"), "ImageList") else None
    size = getattr(collate, "short_size", (lists.get("tfmargs") or {}).get("size"))
    for step in loader.tfms:
        if getattr(step, "normalises", False):  # a `Preprocessing`
            values = dict(vars(step))
        elif has_method(step, "for_loader"):  # the adapter
            values = dict(vars(step.preprocessing_in(loader)))
        elif getattr(getattr(step, "func", None), "__name__", "") == "_normalize_batch":
            values = _normalised_again(values or _UNNORMALISED, **step.keywords)
        elif getattr(step, "__name__", "") != "batch_to_half":
            return None
    if values is not None and size is not None and values.get("size") is None:
        values["size"] = int(min(size[-2:]) if isinstance(size, tuple | list) else size)
    return values


def _normalised_again(
    values: dict[str, Any], mean: Any, std: Any, **options: Any
) -> dict[str, Any]:
    """Append fastai's `normalize`, which is one more shift and scale."""
    mean, std = (it.flatten().tolist() for it in torch.broadcast_tensors(mean, std))
    bands = max(len(mean), len(values["mean"]))  # one value stands for every band
    columns = (islice(cycle(it), bands) for it in (values["mean"], values["std"], mean, std))
    terms = list(zip(*columns, strict=True))
    return values | {
        "mean": tuple(shift + scale * more for shift, scale, more, _ in terms),
        "std": tuple(scale * more for _, scale, _, more in terms),
    }
