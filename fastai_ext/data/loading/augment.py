"""Random scale, crop, flip, rotation and colour, in one warp and one colour matrix."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from fastai_ext.base.limits import LARGEST_SCALE, LARGEST_SIZE
from fastai_ext.data.words import sided_classes
from fastai_ext.errors import InputError
from fastai_ext.imaging.preprocessing import in_band_groups

__all__ = ["USUAL_FLIP", "Augmentation"]

USUAL_FLIP = 0.5
_LARGEST_USUAL_CROP = 512
_FOCUS_GRID = 48  # samples along the shorter side, in which to look for classes
_LUMA = (0.299, 0.587, 0.114)
_NEAREST = cv2.WARP_INVERSE_MAP | cv2.INTER_NEAREST
_BILINEAR = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR


def _needed_part(
    source: np.ndarray, to_source: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the box of `source` that a warp reads, and the matrix that leads into that box."""
    spans, rows = [], []
    for (a, b, offset), length in zip(to_source.tolist(), source.shape[1::-1], strict=True):
        across, down = a * shape[1], b * shape[0]
        first = min(max(math.floor(offset + min(across, 0) + min(down, 0)) - 1, 0), length - 1)
        last = max(math.ceil(offset + max(across, 0) + max(down, 0)) + 1, first)
        spans.append(slice(first, last + 1))
        rows.append([a, b, offset - first])
    return source[spans[1], spans[0]], np.array(rows)


def _warped(image: np.ndarray, matrix: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    if image.ndim == 2 or image.shape[2] != 3:
        return cv2.warpAffine(image, matrix, shape[::-1], flags=_BILINEAR)
    padded = cv2.cvtColor(image, cv2.COLOR_RGB2RGBA)  # four channels warp faster than three
    return cv2.cvtColor(_warped(padded, matrix, shape), cv2.COLOR_RGBA2RGB)


def _warped_labels(
    mask: np.ndarray, to_source: np.ndarray, shape: tuple[int, int], outside: int
) -> np.ndarray:
    if mask.ndim == 3:
        return np.stack([_warped_labels(plane, to_source, shape, outside) for plane in mask])
    # A warp reads out of order, which is slow from main memory. Copying the part that it needs
    # brings that into the processor's cache.
    part, to_part = _needed_part(mask, to_source, shape)
    return cv2.warpAffine(part.copy(), to_part, shape[::-1], flags=_NEAREST, borderValue=(outside,))


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """How training pairs are varied at random: one warp, and one change of colour.

    Args:
        crop: The `(height, width)` of the result, or one length for a square. None takes two
            thirds of the model's size, up to 512.
        scale: The range of zooms, relative to the size at which the model is validated.
        focus: The chance that a crop is aimed at a class, each of the image's being as likely.
            Otherwise it is aimed at any pixel.
        flip: The chance of mirroring left and right. None is 0.5, but `segmentation_bunch` takes
            it for 0 where a class is named for a side.
        flip_vertical: The chance of mirroring top and bottom.
        rotate: The largest rotation, in degrees.
        brightness: How far the factor on brightness may stray from 1.
        contrast: How far the factor on contrast may stray from 1.
        saturation: How far the factor on saturation may stray from 1. It needs three bands.

    Raises:
        InputError: A chance or a factor is not from 0 to 1, or `scale` or `crop` isn't positive
            or is over its limit.
    """

    crop: int | tuple[int, int] | None = None
    scale: tuple[float, float] = (0.75, 1.33)
    focus: float = 0.5
    flip: float | None = None
    flip_vertical: float = 0.0
    rotate: float = 0.0
    brightness: float = 0.25
    contrast: float = 0.2
    saturation: float = 0.2

    def __post_init__(self) -> None:
        for name in ("focus", "flip", "flip_vertical", "brightness", "contrast", "saturation"):
            if not 0 <= (getattr(self, name) or 0) <= 1:
                raise InputError(f"{name} must be from 0 to 1, not {getattr(self, name)}.")
        if not 0 < self.scale[0] <= self.scale[1]:
            raise InputError(f"scale must be (smallest, largest), above 0, not {self.scale}.")
        if self.crop is not None and np.min(self.crop) < 1:
            raise InputError(f"crop must be 1 pixel or more each way, not {self.crop}.")
        if self.scale[1] > LARGEST_SCALE:
            raise InputError(f"scale={self.scale} is over the limit of {LARGEST_SCALE}. Lower it.")
        if self.crop is not None and np.max(self.crop) > LARGEST_SIZE:
            raise InputError(f"crop={self.crop} is over the limit of {LARGEST_SIZE:,}. Lower it.")

    def for_classes(self, classes: Sequence[str]) -> "Augmentation":
        """Return a copy with `flip` settled: a mirror would turn a left lung into a right one.

        Args:
            classes: The names of the classes.
        """
        if self.flip is not None:
            return self
        return replace(self, flip=0.0 if sided_classes(classes) else USUAL_FLIP)

    def crop_shape(self, model_size: int) -> tuple[int, int]:
        """Return the height and width of the crops.

        Args:
            model_size: The shorter side of an image as the model sees it, in pixels.
        """
        usual = min(max(round(model_size * 2 / 3 / 32), 2) * 32, model_size, _LARGEST_USUAL_CROP)
        crop = self.crop or usual
        return (crop, crop) if isinstance(crop, int) else crop

    def apply(
        self,
        image: np.ndarray,
        mask: np.ndarray,
        rng: np.random.Generator,
        *,
        shape: tuple[int, int],
        ignore_index: int,
        base_scale: float = 1.0,
        prepare: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Vary one pair.

        Args:
            image: `(H,W,C)`, uint8 or float32 in 0-1.
            mask: `(H,W)` labels or `(C,H,W)` planes, as uint8, int16 or int32.
            rng: The source of all randomness.
            shape: The height and width of the result.
            ignore_index: The label of pixels outside the source, where the image is dark.
            base_scale: The zoom at which the model is validated, which `scale` multiplies.
            prepare: Brings pixels into 0-1 first. Where it can, it gets only those that are needed.

        Returns:
            The image and the mask, of `shape` and in their own dtypes.
        """
        zoom = base_scale * math.exp(rng.uniform(math.log(self.scale[0]), math.log(self.scale[1])))
        aim = self._aim(mask, ignore_index, rng)
        to_source = self._inverse_warp(mask.shape[-2:], shape, zoom, aim, rng)
        mask = _warped_labels(mask, to_source, shape, ignore_index)
        while zoom <= 0.5:  # bilinear sampling would skip pixels
            image, prepare = prepare(image) if prepare else image, None
            image, to_source, zoom = in_band_groups(cv2.pyrDown, image), to_source / 2, zoom * 2
        part, to_part = _needed_part(image, to_source, shape)
        part = prepare(part) if prepare else part
        image = in_band_groups(lambda bands: _warped(bands, to_part, shape), part)
        return self._recoloured(image, rng), mask

    def _aim(self, mask: np.ndarray, ignore_index: int, rng: np.random.Generator) -> list[float]:
        """Return the row and the column that the crop should hold."""
        chance, row, column = rng.random(3).tolist()
        if chance < self.focus:
            step = max(min(mask.shape[-2:]) // _FOCUS_GRID, 1)
            grid = mask[..., ::step, ::step]
            if grid.ndim == 3:
                classes = [inside for inside in grid == 1 if inside.any()]
            else:
                classes = [grid == it for it in np.unique(grid).tolist() if it != ignore_index]
            if classes:
                places = np.flatnonzero(classes[int(row * len(classes))])
                cell = divmod(int(places[int(column * len(places))]), grid.shape[-1])
                return [step * cell[0], step * cell[1]]
        return [row * mask.shape[-2], column * mask.shape[-1]]

    def _inverse_warp(
        self,
        source: tuple[int, ...],
        shape: tuple[int, int],
        zoom: float,
        aim: list[float],
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return the 2x3 matrix from the result's `(x, y)` to the source's."""
        # In plain floats: on so few numbers, numpy would take a fifth as long as the warp.
        turn, flip_x, flip_y, *shifts = rng.random(5).tolist()
        angle = math.radians(self.rotate * (2 * turn - 1))
        cos, sin = math.cos(angle) / zoom, math.sin(angle) / zoom
        flip = USUAL_FLIP if self.flip is None else self.flip
        x, y = -1 if flip_x < flip else 1, -1 if flip_y < self.flip_vertical else 1
        rows = []
        for axis, (a, b) in ((1, (cos * x, -sin * y)), (0, (sin * x, cos * y))):
            extent, shift = shape[axis] / zoom, shifts[axis] - 0.5
            if (room := source[axis] - extent) > 0:
                # Clamp, because a crop drawn within the image would seldom touch its borders.
                wanted = aim[axis] + shift * extent / 2 - source[axis] / 2
                shift = min(max(wanted / room, -0.5), 0.5)
            centre = (source[axis] - 1) / 2 + shift * room
            offset = centre - (a * (shape[1] - 1) + b * (shape[0] - 1)) / 2
            # Between pixels, an unscaled crop would only blur, and miss its labels by up to a half.
            rows.append([a, b, round(offset) if zoom == 1 and not angle else offset])
        return np.array(rows)

    def _recoloured(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        spreads = self.brightness, self.contrast, self.saturation
        if not any(spreads):
            return image
        brightness, contrast, saturation = (
            1 + spread * (2 * rng.random() - 1) for spread in spreads
        )
        if image.shape[2] != 3:  # such bands are no colours, so each keeps to itself
            gain, means = brightness * contrast, image[::16].mean((0, 1), np.float32)
            varied = image * np.float32(gain) + (brightness - gain) * means
            if image.dtype == np.uint8:
                return np.rint(varied).clip(0, 255).astype(np.uint8)
            return varied.clip(0, 1)
        mean_grey = sum(map(operator.mul, cv2.mean(image[::16]), _LUMA))
        gain = brightness * contrast
        to_grey = [gain * (1 - saturation) * weight for weight in _LUMA]
        matrix = np.array([[*to_grey, (brightness - gain) * mean_grey]] * 3)
        matrix[range(3), range(3)] += gain * saturation
        image = cv2.transform(image, matrix)
        return image if image.dtype == np.uint8 else image.clip(0, 1)
