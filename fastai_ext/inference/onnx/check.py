"""Compare an ONNX file with its predictor, on images where a wrong graph shows."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastai_ext.errors import CheckpointError
from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.inference.decision import labels_of
from fastai_ext.inference.onnx.file import OnnxFile, white_of

__all__ = ["SHRINK", "check_file", "probe_shapes"]

SHRINK = 5
_LEAST_AGREEMENT = 0.99
_LARGEST_ERROR = 0.05  # in the log-probabilities, as a fraction of their spread over the image
_NATIVE_SIDE = 224  # a multiple of the usual strides, patches and attention windows


def probe_shapes(steps: Preprocessing) -> list[tuple[int, int, int]]:
    """Return the batch, height and width of each probe but the shrunk one."""
    side = round(steps.size or steps.window or _NATIVE_SIDE)
    shapes = [(1, side, side), (2, side * 5 // 8 + 1, side * 3 // 4 + 2)]
    if steps.size is None:  # the network itself meets any size, or several windows
        shapes += [(1, 21, 30), (1, side * 5 // 4 + 1, side * 2 + 3)]
    return shapes


def _probes(shape: tuple[int, int, int], steps: Preprocessing, pixel_type: str) -> Tensor:
    """Return patches of colour at several scales, with a grain that only averaging removes."""
    (batch, *size), rng = shape, torch.Generator().manual_seed(0)
    images = torch.zeros(batch, steps.bands, *size)
    for cells, strength in (((3, 4), 0.5), ((11, 13), 0.25), (size, 0.25)):
        patches = torch.rand(batch, steps.bands, *cells, generator=rng)
        images.add_(F.interpolate(patches, size), alpha=strength)
    images, white = steps.unstretch(images), white_of(pixel_type)
    if pixel_type == "float32":
        return images
    limits = torch.iinfo(getattr(torch, pixel_type))
    stored = images.mul_(white).round_().clamp_(limits.min, limits.max)
    return stored.to(torch.uint8) if pixel_type == "uint8" else stored.div_(white)


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """Compare probabilities in logs, which still differ where one class wins everywhere."""
    step = max(min(expected.shape[1:]) // 256, 1)
    found, expected = (x[:, ::step, ::step].clamp(min=1e-30).log() for x in (found, expected))
    spread = expected.var((1, 2), correction=0).mean().sqrt()
    return float((found - expected).square().mean().sqrt() / (spread + 1e-4))


def check_file(
    file: OnnxFile, shape: tuple[int, int, int], probabilities_of: Callable[[Tensor], Tensor]
) -> None:
    """Run `file` on a batch of probes, and raise a `CheckpointError` unless it agrees."""
    header = file.header
    images = _probes(shape, header.preprocessing, file.pixel_type)
    for image, labels, found in zip(images, *file.run(images), strict=True):
        expected = probabilities_of(image)
        same = labels == labels_of(expected, header.classes, header.threshold)
        agreement, error = float(same.float().mean()), _relative_error(found, expected)
        if not (agreement > _LEAST_AGREEMENT and error < _LARGEST_ERROR):
            raise CheckpointError(
                f"On an image of {shape[2]}x{shape[1]}, {agreement:.1%} of its labels agree with "
                f"the model's, and its scores are off by {error:.1%} of their spread."
            )
