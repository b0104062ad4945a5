"""Work out how a DataBunch scales and normalises the images that it validates on."""

from typing import Any

__all__ = ["validation_input"]

_UNNORMALISED: dict[str, Any] = {"mean": (0.0,) * 3, "std": (1.0,) * 3}


def validation_input(data: Any) -> dict[str, Any] | None:
    """Return the arguments of a `Preprocessing` that does the same, or None if that isn't known."""
    if (loader := vars(data).get("valid_dl")) is None or not hasattr(loader, "dl"):
        return None
    lists = getattr(loader.dl.dataset, "__dict__", {})  # fastai's data block has its parts here
    is_stock = any(kind.__name__ == "ImageList" for kind in type(lists.get("x")).__mro__)
    transforms = (getattr(step, "tfm", step) for step in lists.get("tfms") or ())
    if any(getattr(transform, "__name__", "") != "crop_pad" for transform in transforms):
        return None
    values, size = dict(_UNNORMALISED) if is_stock else None, lists.get("tfmargs", {}).get("size")
    size = getattr(loader.dl.collate_fn, "short_size", size)
    for step in loader.tfms:
        if getattr(step, "normalises", False):  # a `Preprocessing`
            values = dict(vars(step))
        elif hasattr(type(step), "for_loader"):  # the adapter
            values = dict(vars(step.preprocessing_in(loader)))
        elif step is vars(data).get("norm"):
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
    before = (values["mean"], values["std"])
    if len(mean) != len(values["mean"]):  # grey, say
        before = ((0.0,) * len(mean), (1.0,) * len(mean))
    terms = list(zip(*before, mean.tolist(), std.tolist(), strict=True))
    return values | {
        "mean": tuple(shift + scale * more for shift, scale, more, _ in terms),
        "std": tuple(scale * more for _, scale, _, more in terms),
    }
