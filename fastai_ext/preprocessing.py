"""How an image becomes a model's input: one object for training, evaluation and prediction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from fastai_ext.errors import InputError

__all__ = [
    "CAFFE",
    "IMAGENET",
    "Preprocessing",
    "as_array",
    "as_tensor",
    "resize_labels",
    "resize_pixels",
]


def as_array(image: Tensor) -> np.ndarray:
    """View a `(C,H,W)` tensor as OpenCV's `(H,W,C)`."""
    return image.permute(1, 2, 0).numpy()


def as_tensor(pixels: np.ndarray) -> Tensor:
    """View an `(H,W,C)` array as a `(C,H,W)` tensor."""
    return torch.from_numpy(pixels).permute(2, 0, 1)


def resize_pixels(pixels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Resize an `(H,W,C)` photo bilinearly, or by averaging where that would skip pixels."""
    if pixels.shape[:2] == shape:
        return pixels
    method = cv2.INTER_AREA if 2 * shape[0] <= pixels.shape[0] else cv2.INTER_LINEAR
    return cv2.resize(pixels, shape[::-1], interpolation=method)


def resize_labels(labels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Resize `(...,H,W)` labels by nearest pixel centre, so they stay aligned with the image."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(labels.shape[-2:], shape, strict=True)
    )
    return labels.take(rows, -2).take(columns, -1)


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The size and the normalisation of a model's input.

    As an entry of `dl_tfms`, it normalises a batch on its device and makes integer masks int64.

    Args:
        mean, std: Each channel becomes `(x - mean) / std`, after `gain` and `bgr` are applied.
        gain: Multiplies the RGB values, which start in 0-1. Caffe's models need 255.
        bgr: Reverse the order of the channels.
        size: The length in pixels to which an image's shorter side is scaled. None keeps its size.
        window: Validate and predict in square windows of this many pixels. None sees images whole.
    """

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    gain: float = 1.0
    bgr: bool = False
    size: int | None = None
    window: int | None = None

    kept_on_export = normalises = True  # read by `compat.exports`

    def scale_for(self, height: int, width: int) -> float:
        """Return the factor by which an image of this shape is scaled."""
        return 1.0 if self.size is None else self.size / min(height, width)

    def shape_for(self, height: int, width: int, zoom: float = 1.0) -> tuple[int, int]:
        """Return the shape to which an image is scaled, times `zoom`."""
        scale = zoom * self.scale_for(height, width)
        return max(round(height * scale), 1), max(round(width * scale), 1)

    def resize(self, image: Tensor, zoom: float = 1.0) -> Tensor:
        """Scale an image so that its shorter side is `size`, keeping its aspect ratio and dtype.

        Args:
            image: A `(3,H,W)` tensor on the CPU, of uint8 or floats.
            zoom: A further factor for both height and width.
        """
        shape = self.shape_for(image.shape[1], image.shape[2], zoom)
        return as_tensor(resize_pixels(as_array(image), shape))

    def normalize(self, images: Tensor) -> Tensor:
        """Normalise images for the model, without resizing them.

        Args:
            images: `(...,3,H,W)` RGB, as uint8 or as floats in 0-1.

        Returns:
            A new tensor of the same shape and device. Floats keep their dtype, and uint8 becomes
            float32.

        Raises:
            InputError: The images don't have three channels.
        """
        if images.ndim < 3 or images.shape[-3] != len(self.mean):
            raise InputError(
                f"Expected RGB images shaped (B,3,H,W), not {tuple(images.shape)}. "
                'Open them with convert_mode="RGB".'
            )
        gain = self.gain / 255 if images.dtype == torch.uint8 else self.gain
        planes = images.unbind(-3)[:: -1 if self.bgr else 1]
        terms = list(zip(planes, self.mean, self.std, strict=True))
        if images.requires_grad:  # autograd refuses `out=`
            return torch.stack([(plane * gain - mean) / std for plane, mean, std in terms], -3)
        dtype = images.dtype if images.is_floating_point() else torch.float32
        result = torch.empty(images.shape, dtype=dtype, device=images.device)
        for out, (plane, mean, std) in zip(result.unbind(-3), terms, strict=True):
            # One pass a channel. The constants are kernel arguments, so none goes to the device.
            source = plane if plane.dtype == dtype else out.copy_(plane)
            torch.add(-mean / std, source, alpha=gain / std, out=out)
        return result

    def inverse(self, images: Tensor) -> Tensor:
        """Undo `normalize`.

        Args:
            images: Normalised `(...,3,H,W)` floats.

        Returns:
            RGB floats in 0-1, of the same shape.
        """
        terms = zip(images.unbind(-3), self.mean, self.std, strict=True)
        planes = [(plane * std + mean) / self.gain for plane, mean, std in terms]
        return torch.stack(planes[:: -1 if self.bgr else 1], -3)

    def __call__(self, batch: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        images, target = batch
        is_mask = isinstance(target, Tensor) and not target.is_floating_point()
        return self.normalize(images), target.long() if is_mask else target


IMAGENET = Preprocessing()
CAFFE = Preprocessing(mean=(102.9801, 115.9465, 122.7717), std=(1, 1, 1), gain=255, bgr=True)
