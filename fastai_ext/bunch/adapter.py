"""The input of the published UPerNet checkpoints."""

from dataclasses import replace
from typing import Any, Literal

from torch import Tensor

from fastai_ext.bunch.collates import UperNetValResize
from fastai_ext.errors import InputError
from fastai_ext.preprocessing import CAFFE, Preprocessing

__all__ = ["UperNetAdapter"]


class UperNetAdapter:
    """A `dl_tfms` entry that turns RGB in 0-1 into BGR in 0-255, less Caffe's mean.

    The published UPerNet checkpoints expect that input. `show_batch` undoes the adapter, and
    `learn.export` keeps it.

    Args:
        resize: Which batches go through `UperNetValResize` first: "never", "always", or "single"
            for a batch of one, which is taken for validation.
    """

    kept_on_export = True
    mean, std = list(CAFFE.mean), list(CAFFE.std)

    def __init__(self, *, resize: Literal["single", "never", "always"] = "single") -> None:
        if resize not in ("single", "never", "always"):
            raise InputError(f"resize must be 'single', 'never' or 'always', not {resize!r}.")
        self.resize = resize

    def _normalisation(self) -> Preprocessing:
        return replace(CAFFE, mean=tuple(self.mean), std=tuple(self.std))

    def __call__(self, batch: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        images, target = batch
        if self.resize == "always" or (self.resize == "single" and len(images) == 1):
            images = UperNetValResize().resize(
                images if images.is_floating_point() else images / 255
            )
        return self._normalisation().normalize(images), target

    def inverse(self, images: Tensor) -> Tensor:
        """Turn adapted images back into RGB in 0-1.

        Args:
            images: `(...,3,H,W)` floats, as the adapter returns them.
        """
        return self._normalisation().inverse(images)
