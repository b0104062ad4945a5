"""How an image becomes a model's input: one object for training, evaluation and prediction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from fastai_ext.base.limits import LARGEST_SIZE, MOST_ENLARGED_PIXELS, MOST_PIXELS
from fastai_ext.base.ops import is_traced
from fastai_ext.errors import InputError
from fastai_ext.imaging.decoding import read_image, read_rgb

__all__ = [
    "CAFFE",
    "DARK",
    "IMAGENET",
    "Levels",
    "Preprocessing",
    "as_array",
    "as_tensor",
    "enlargement_fault",
    "in_band_groups",
    "in_deep_units",
    "resize_labels",
    "resize_pixels",
]

Levels = tuple[tuple[float, float], ...]  # each band's (low, high)
DARK = 0.25  # an image that fills less of its range than this looks flat


def as_array(image: Tensor) -> np.ndarray:
    """View a `(C,H,W)` tensor as OpenCV's `(H,W,C)`."""
    return image.permute(1, 2, 0).numpy()


def as_tensor(pixels: np.ndarray) -> Tensor:
    """View an `(H,W,C)` array as a `(C,H,W)` tensor."""
    return torch.from_numpy(pixels).permute(2, 0, 1)


def in_deep_units(pixels: np.ndarray, byte_white: float) -> np.ndarray:
    """Return bytes as floats up to `byte_white`, unless that is 1, as which they count anyway."""
    is_scaled = byte_white != 1 and pixels.dtype == np.uint8
    return pixels * np.float32(byte_white / 255) if is_scaled else pixels


def in_band_groups(operation: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray) -> np.ndarray:
    """Apply an OpenCV operation to any number of bands. Some take four at most, or squeeze one."""
    if pixels.ndim == 2 or 1 < pixels.shape[2] <= 4:
        return operation(pixels)
    starts = range(0, pixels.shape[2], 4)
    return np.dstack([operation(pixels[..., start : start + 4]) for start in starts])


def resize_pixels(pixels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Resize an `(H,W,C)` photo bilinearly, or by averaging where that would skip pixels."""
    if pixels.shape[:2] == shape:
        return pixels
    skips = 2 * shape[0] <= pixels.shape[0] and shape[1] <= pixels.shape[1]
    method = cv2.INTER_AREA if skips else cv2.INTER_LINEAR
    return in_band_groups(lambda part: cv2.resize(part, shape[::-1], interpolation=method), pixels)


def resize_labels(labels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Resize `(...,H,W)` labels by nearest pixel centre, so they stay aligned with the image."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(labels.shape[-2:], shape, strict=True)
    )
    return labels.take(rows, -2).take(columns, -1)


def enlargement_fault(
    shape: Sequence[int], scaled: Sequence[int], *, in_windows: bool = False
) -> str | None:
    """Say so if scaling would enlarge an image past the limit, as it does a thin one."""
    limit = MOST_PIXELS if in_windows else MOST_ENLARGED_PIXELS
    if scaled[0] * scaled[1] <= max(limit, shape[0] * shape[1]):
        return None
    return (
        f"is {shape[1]}x{shape[0]}, and would be enlarged to {scaled[1]}x{scaled[0]}, over the "
        f"limit of {limit:,} pixels"
    )


def _as_bounds(levels: Any, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    with torch.inference_mode(False):
        return torch.tensor(levels, dtype=dtype, device=device).T[..., None, None].unbind()


_kept_bounds = lru_cache(16)(_as_bounds)  # each copy to a GPU would wait for it


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The size and the normalisation of a model's input.

    As an entry of `dl_tfms`, it normalises a batch on its device and makes integer masks int64.

    Args:
        mean, std: Each channel becomes `(x - mean) / std`, after `gain` and `bgr` are applied.
        gain: Multiplies the RGB values, which start in 0-1. Caffe's models need 255.
        bgr: Reverse the order of the channels.
        size: The length in pixels to which an image's shorter side is scaled. None keeps its size.
        longest: With `size`, the most pixels that the longer side may get.
        shape: The `(height, width)` to which every image is stretched, in place of `size`.
        multiple: Each side is then stretched to a multiple of this many pixels.
        window: Validate and predict in square windows of this many pixels. None sees images whole.
        levels: For images deeper than a byte, each band's `(low, high)`, which become 0 and 1
            first. Values beyond are clipped, and NaN becomes 0. 16-bit integers count in 65535ths.
        rgb_only: Leave out the bands after the third.
        source_size: The shorter side of the data's images, if all have one size, as tiles do.
            A `Predictor` doesn't shrink a far larger image unless it is told to.
        byte_white: What a byte's 255 is in the units of `levels`. It is 4095 / 65535 for a set
            that has 8-bit images beside 12-bit ones.
        early_tiffs: Don't invert deep TIFFs that are white at zero, for a model trained so.
    """

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    gain: float = 1.0
    bgr: bool = False
    size: int | None = None
    longest: int | None = None
    shape: tuple[int, int] | None = None
    multiple: int = 1
    window: int | None = None
    levels: Levels | None = None
    rgb_only: bool = False
    source_size: int | None = field(default=None, compare=False)
    byte_white: float = 1.0
    early_tiffs: bool = field(default=False, compare=False)

    kept_on_export = normalises = True  # read by `compat.exports`

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", self.shape and tuple(self.shape))
        lengths = [
            (name, getattr(self, name)) for name in ("size", "longest", "multiple", "window")
        ]
        for name, length in [*lengths, *(("shape", side) for side in self.shape or ())]:
            if length is not None and (isinstance(length, str) or not 1 <= length <= LARGEST_SIZE):
                raise InputError(
                    f"{name}={length} must be a length of 1 pixel or more, up to {LARGEST_SIZE:,}."
                )
        if not 0 < self.byte_white < float("inf"):
            raise InputError(f"byte_white={self.byte_white} must be a number above 0.")
        if self.levels is None:
            return
        levels = tuple((float(low), float(high)) for low, high in self.levels)
        if len(levels) != self.bands or not all(low < high for low, high in levels):
            raise InputError(
                f"levels={levels} must be a rising (low, high) for each of {self.bands} bands."
            )
        object.__setattr__(self, "levels", levels)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"rgb_only": True, "early_tiffs": True} | state)  # old exports lack them

    @property
    def bands(self) -> int:
        """The number of channels in the model's input."""
        return len(self.mean)

    @property
    def resizes(self) -> bool:
        """Whether the model may see an image at another size than its own."""
        return self.size is not None or self.shape is not None or self.multiple > 1

    def for_bands(self, bands: int) -> "Preprocessing":
        """Return a copy for another number of bands, repeating the colours as timm's stems do.

        Args:
            bands: The number of channels in the model's input.
        """
        if bands == self.bands:
            return self
        mean, std = (tuple(islice(cycle(values), bands)) for values in (self.mean, self.std))
        return replace(self, mean=mean, std=std, levels=None)

    def read(self, path: Path) -> np.ndarray:
        """Return a file's `(H,W,C)` pixels, read as the model's training images were.

        Args:
            path: The image's file.
        """
        pixels = read_rgb(path) if self.rgb_only else read_image(path, self.bands, self.early_tiffs)
        return in_deep_units(pixels, self.byte_white)

    def _checked(self, images: Tensor) -> Tensor:
        """Return the bands that the model takes."""
        if self.rgb_only and images.ndim >= 3 and self.bands == 3:
            images = images[..., :3, :, :]
        if images.ndim < 3 or images.shape[-3] != self.bands:
            kind = "RGB images" if self.bands == 3 else f"images of {self.bands} bands"
            raise InputError(
                f"Expected {kind} shaped (B,{self.bands},H,W), not {tuple(images.shape)}. "
                + ('Open them with convert_mode="RGB".' if self.bands == 3 else "Pass every band.")
            )
        return images

    def _bounds(self, like: Tensor) -> tuple[Tensor, ...]:
        if is_traced(like):
            return _as_bounds(self.levels, like.dtype, like.device)
        return _kept_bounds(self.levels, like.dtype, like.device)

    def _cleaned(self, images: Tensor) -> Tensor:
        """Remove NaN and hot pixels, which resampling would spread. The units stay."""
        if self.levels is not None or self.rgb_only:
            images = self._checked(images)
        if not images.is_floating_point():
            return images
        if self.levels is not None:
            return images.nan_to_num(-torch.inf).clamp_(*self._bounds(images))
        return images if images.sum().isfinite() else images.nan_to_num(0, 1, 0)

    def stretch(self, images: Tensor) -> Tensor:
        """Map each band's `levels` to 0-1. Without levels, only NaN is replaced.

        Args:
            images: `(...,C,H,W)`, as uint8 or floats.
        """
        if self.levels is None:
            return self._cleaned(images)
        images = self._cleaned(
            images / (255 / self.byte_white) if images.dtype == torch.uint8 else images
        )
        low, high = self._bounds(images)
        return images.sub_(low).div_(high - low)

    def unstretch(self, images: Tensor) -> Tensor:
        """Undo `stretch`, apart from its clipping.

        Args:
            images: `(...,C,H,W)`, as `stretch` returns them.
        """
        if self.levels is None:
            return images
        images = images / 255 if images.dtype == torch.uint8 else images
        low, high = self._bounds(images)
        return (images * (high - low)).add_(low)

    def scale_for(self, height: int, width: int) -> float:
        """Return the factor by which an image of this shape is scaled."""
        if self.size is None:
            return 1.0
        return min(self.size / min(height, width), (self.longest or math.inf) / max(height, width))

    def shape_for(self, height: int, width: int, zoom: float = 1.0) -> tuple[int, int]:
        """Return the shape to which an image is scaled, times `zoom`."""
        scale = zoom if self.shape else zoom * self.scale_for(height, width)
        sides, step = [side * scale for side in self.shape or (height, width)], self.multiple
        # Rounded down first, as UPerNet's authors do.
        down, across = (round(it) if step == 1 else -(-int(it) // step) * step for it in sides)
        return max(down, step), max(across, step)

    def resize(self, image: Tensor, zoom: float = 1.0) -> Tensor:
        """Scale an image so that its shorter side is `size`, keeping its aspect ratio and dtype.

        Args:
            image: A `(C,H,W)` tensor on the CPU, of uint8 or floats.
            zoom: A further factor for both height and width.
        """
        shape = self.shape_for(image.shape[1], image.shape[2], zoom)
        return as_tensor(resize_pixels(as_array(self._cleaned(image)), shape))

    def normalize(self, images: Tensor) -> Tensor:
        """Normalise images for the model, without resizing them.

        Args:
            images: `(...,C,H,W)`, as uint8 or as floats: in 0-1, or in the units of `levels`.

        Returns:
            A new tensor of the same shape and device. Floats keep their dtype, and uint8 becomes
            float32.

        Raises:
            InputError: The images don't have a channel for each value of `mean`.
        """
        images = self._checked(images) if self.levels is None else self.stretch(images)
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
            images: Normalised `(...,C,H,W)` floats.

        Returns:
            Floats in 0-1, of the same shape. They stay stretched, as a picture needs.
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
