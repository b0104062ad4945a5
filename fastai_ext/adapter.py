"""The input of the published UPerNet checkpoints."""

from copy import copy
from dataclasses import replace
from typing import Any, Literal

from torch import Tensor
from torch.utils.data import RandomSampler

from fastai_ext.collates import UperNetValResize
from fastai_ext.compat.connections import running_loader
from fastai_ext.errors import InputError
from fastai_ext.imaging.preprocessing import CAFFE, Preprocessing

__all__ = ["UperNetAdapter"]


class UperNetAdapter:
    """A `dl_tfms` entry that turns RGB in 0-1 into BGR in 0-255, less Caffe's mean.

    The published UPerNet checkpoints expect that input. `show_batch` undoes the adapter, and
    `learn.export` keeps it.

    Args:
        resize: Which batches go through `UperNetValResize` first: "never", "always", or "single"
            for those of a validation loader whose batch size is 1, unless its collate has sized
            them. `learn.predict` follows validation.
    """

    kept_on_export = True
    mean, std = list(CAFFE.mean), list(CAFFE.std)
    # An export has no validation loader to ask. Those of 0.2.0 and before resized every item.
    _resizes_items: bool | None = True

    def __init__(self, *, resize: Literal["single", "never", "always"] = "single") -> None:
        if resize not in ("single", "never", "always"):
            raise InputError(f"resize must be 'single', 'never' or 'always', not {resize!r}.")
        self.resize, self._resizes_items = resize, None

    def _normalisation(self) -> Preprocessing:
        return replace(CAFFE, mean=tuple(self.mean), std=tuple(self.std))

    def _resizes_in(self, loader: Any) -> bool:
        if self.resize != "single":
            return self.resize == "always"
        if (validation := vars(loader).get("stands_for")) is not None:  # that of `learn.predict`
            return self._resizes_predictions(validation)
        trains = vars(loader).get("is_for_training") or isinstance(loader.sampler, RandomSampler)
        is_sized = getattr(loader.dl.collate_fn, "sizes_images", False)
        return loader.batch_size == 1 and not trains and not is_sized

    def _resizes_predictions(self, validation: Any) -> bool:
        """A prediction is resized as validation is, or as it was before the export."""
        if self.resize == "single" and self._resizes_items is not None:
            return self._resizes_items
        return self._resizes_in(validation)

    def preprocessing_in(self, loader: Any) -> Preprocessing:
        """Return a `Preprocessing` that does what the adapter does in `loader`."""
        sizes = UperNetValResize().resizing if self._resizes_predictions(loader) else {}
        return replace(self._normalisation(), **sizes)

    def exported_from(self, validation: Any) -> "UperNetAdapter":
        """Return a copy for `learn.export`, which predicts as that loader validates."""
        exported = copy(self)
        exported._resizes_items = self._resizes_predictions(validation)
        return exported

    def __call__(self, batch: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        images, target = batch
        if (loader := running_loader()) is not None:
            resizes = self._resizes_in(loader)
        else:
            resizes = self.resize == "always" or (self.resize == "single" and len(images) == 1)
        if resizes:
            floats = images if images.is_floating_point() else images / 255
            images = UperNetValResize().resize(floats)
        return self._normalisation().normalize(images), target

    def inverse(self, images: Tensor) -> Tensor:
        """Turn adapted images back into RGB in 0-1.

        Args:
            images: `(...,3,H,W)` floats, as the adapter returns them.
        """
        return self._normalisation().inverse(images)
