"""Show and export the pack's batch transforms as fastai does its own normalisation.

fastai undoes and exports only what it finds in `data.norm`. Here that attribute also covers
the `dl_tfms` that are marked `kept_on_export`, each of which has an `inverse`.

`data.normalize` may follow `UperNetAdapter`, and is refused after a `Preprocessing`, which has
normalised already. An export also keeps the validation collate and the classes' colours.
"""

from typing import Any

from torch import Tensor

from fastai_ext.compat.patch import patch, wrap
from fastai_ext.errors import InputError


def _is_kept(step: Any) -> bool:
    return getattr(type(step), "kept_on_export", False)


def _kept_steps(data: Any) -> list[Any]:
    return list(filter(_is_kept, getattr(vars(data).get("train_dl"), "tfms", ())))


class _KeptSteps:
    """The kept transforms as one `data.norm`. fastai writes `keywords` into an export."""

    def __init__(self, data: Any) -> None:
        loader = data.train_dl if data.valid_dl is None else data.valid_dl
        self.stock, self.stock_inverse = vars(data).get("norm"), vars(data).get("denorm")
        self.steps = [step for step in loader.tfms if _is_kept(step) or step is self.stock]
        collate = loader.dl.collate_fn
        self.keywords = {
            "dl_tfms": [
                step.exported_from(loader) if hasattr(step, "exported_from") else step
                for step in self.steps
            ],
            "collate_fn": collate if _is_kept(collate) else None,
            "do_y": getattr(self.stock, "keywords", {}).get("do_y", False),
        }

    def __call__(self, batch: Any) -> Any:
        for step in self.steps:
            batch = step(batch)
        return batch

    def inverse(self, images: Tensor, do_x: bool = True) -> Tensor:
        for step in reversed(self.steps):
            images = (self.stock_inverse if step is self.stock else step.inverse)(images)
        return images.float().cpu()


class _NormAttribute:
    """`DataBunch.norm` or `.denorm`: what was assigned, unless a kept transform is in use."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __set__(self, data: Any, value: Any) -> None:
        vars(data)[self.name] = value

    def __delete__(self, data: Any) -> None:
        del vars(data)[self.name]

    def __get__(self, data: Any, owner: type) -> Any:
        if data is None:
            return self
        if _kept_steps(data) and not vars(data).get("_is_normalising"):
            steps = _KeptSteps(data)
            return steps if self.name == "norm" else steps.inverse
        if self.name not in vars(data):
            raise AttributeError(self.name)
        return vars(data)[self.name]


def _normalize_again(data: Any, mean: Tensor, std: Tensor, **options: bool) -> None:
    from fastai.vision.data import normalize_funcs

    data.norm, data.denorm = step, _ = normalize_funcs(mean, std, **options)
    data.add_tfm(step)


@patch("fastai.data_block")
def exported_adapter(data_block: Any) -> None:
    """learn.export drops UperNetAdapter, and show_batch can't undo it."""
    data_block.DataBunch.norm = _NormAttribute("norm")
    data_block.DataBunch.denorm = _NormAttribute("denorm")

    @wrap(data_block.LabelLists, "databunch")
    def databunch(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        exported = getattr(self.train, "normalize", None)
        if not (isinstance(exported, dict) and "dl_tfms" in exported):
            return original(self, *args, **kwargs)
        self.normalize = None  # hides the record from fastai, which expects a mean and a std
        try:
            if exported["collate_fn"] is not None:
                kwargs.setdefault("collate_fn", exported["collate_fn"])
            data = original(self, *args, **kwargs)
        finally:
            del self.normalize
        # Passing the adapter again to load_learner must not apply it twice.
        has_own = bool(_kept_steps(data))
        for step in exported["dl_tfms"]:
            if not _is_kept(step):
                _normalize_again(data, **step.keywords)
            elif not has_own:
                data.add_tfm(step)
        return data


@patch("fastai.vision.data")
def normalize_after_adapter(vision_data: Any) -> None:
    """With UperNetAdapter attached, normalize takes itself for the second call."""

    @wrap(vision_data.ImageDataBunch, "normalize")
    def normalize(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if any(getattr(step, "normalises", False) for step in _kept_steps(self)):
            raise InputError(
                "Can not call normalize twice: this DataBunch has a Preprocessing, which "
                "normalises. For other statistics, give that one its mean and std."
            )
        vars(self)["_is_normalising"] = True  # so that `norm` is only fastai's own
        try:
            return original(self, *args, **kwargs)
        finally:
            del vars(self)["_is_normalising"]
