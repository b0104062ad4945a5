"""What gives each pixel its scores, and how a torch model does: in views, windows and chunks."""

import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Protocol

import cv2
import torch
from torch import Tensor, nn

from fastai_ext.base.devices import DTYPES, Precision, precision_on
from fastai_ext.base.ops import is_traced, resize
from fastai_ext.base.targets import class_scores
from fastai_ext.data.words import sided_classes
from fastai_ext.errors import InputError, some
from fastai_ext.imaging.card import ModelCard
from fastai_ext.imaging.preprocessing import enlargement_fault
from fastai_ext.imaging.row_chunks import resized_chunks, resized_strips, row_chunks
from fastai_ext.inference.decision import RowScores, activated
from fastai_ext.inference.folding import FoldedWeights, can_be_folded
from fastai_ext.inference.inputs import ImageMismatch, as_batch, scene_fault
from fastai_ext.inference.options import PredictOptions
from fastai_ext.models.foreign import Segmenter

__all__ = ["Scorer", "TorchScorer", "blended_strips", "evaluating", "first_weight", "window_stride"]

_PIXELS_IN_WINDOWS, _SCORES_IN_WINDOWS = 1 << 21, 1 << 26


class Scorer(Protocol):
    """The part of a `Predictor` that computes. It is a dataclass, so that it can be replaced."""

    model: nn.Module
    precision: Precision

    def scores(
        self, images: Sequence[Tensor], card: ModelCard, options: PredictOptions
    ) -> Generator[RowScores, None, None]:
        """Yield the scores of images of one size, from `as_image`, at that size and from the top.

        Raises:
            InputError: An option can't be followed.
            ImageMismatch: The images' size doesn't suit the model.
        """


def first_weight(model: nn.Module) -> Tensor:
    """Return a tensor of the device and the type that a model's input must have."""
    return next(model.parameters(), torch.zeros(()))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode without gradients, and restore each layer's mode afterwards."""
    modes = {layer: layer.training for layer in model.modules()}
    if is_training := any(modes.values()):  # switching takes milliseconds
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer in modes if is_training else ():
            layer.training = modes[layer]


@dataclass
class TorchScorer:
    """Scores with a torch model, on that model's device."""

    model: nn.Module
    precision: Precision = "fp32"
    _folded: FoldedWeights | None = field(default=None, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_folded": None}

    def _dtype(self) -> torch.dtype:
        return DTYPES[precision_on(first_weight(self.model).device, self.precision)]

    def _fold(self) -> None:
        """Prepare the weights, unless that is done and they haven't changed since."""
        segmenter, dtype = Segmenter(self.model), self._dtype()
        # A user's own model may take another path through its layers for each image.
        if segmenter.spec is None or not can_be_folded(self.model):
            self._folded = None
        elif self._folded is None or not self._folded.is_for(self.model, dtype):
            bands = segmenter.spec.in_channels
            self._folded = FoldedWeights(self.model, segmenter.logits, bands, dtype)

    def _windows_at_once(self, window: int, card: ModelCard) -> int:
        """A GPU is idle between small passes, and a CPU gains nothing from a batch."""
        pixels = min(_PIXELS_IN_WINDOWS, _SCORES_IN_WINDOWS // len(card.classes))
        return 1 if first_weight(self.model).is_cpu else max(pixels // window**2, 1)

    def logits(self, images: Tensor, card: ModelCard, *, coarse: bool = False) -> Tensor:
        """Normalise `(B,bands,H,W)` images, and return the model's float32 logits."""
        weight, n_classes = first_weight(self.model), len(card.classes)
        batch = card.preprocessing.normalize(images.to(weight.device)).to(weight.dtype)
        with ExitStack() as contexts:
            if (dtype := self._dtype()) != torch.float32:
                contexts.enter_context(torch.autocast(weight.device.type, dtype))
            if self._folded is not None:
                contexts.enter_context(self._folded)
            logits = Segmenter(self.model).logits(batch, coarse=coarse)
        logits = class_scores(logits) if n_classes > 1 and not card.overlapping else logits
        if logits.ndim != 4 or logits.shape[1] != n_classes:
            raise InputError(
                f"The model returned the shape {tuple(logits.shape)}; expected "
                f"(B,{n_classes},h,w) logits. Name one class for each of its channels."
            )
        return logits.float()

    def scores(
        self, images: Sequence[Tensor], card: ModelCard, options: PredictOptions
    ) -> Generator[RowScores, None, None]:
        size, steps = images[0].shape[1:], options.applied_to(card.preprocessing)
        _check_request(size, card, options)
        shape = steps.shape_for(*size)
        zooms = [as_batch([steps.resize(it, zoom) for it in images]) for zoom in options.scales]
        n_views = len(zooms) * (2 if options.flip else 1)

        def views(rows: slice, spans: Sequence[slice]) -> Iterator[Tensor]:
            crop_shape = rows.stop - rows.start, spans[0].stop - spans[0].start
            for zoomed in zooms:
                strip = zoomed[:, :, _scaled(rows, shape[0], zoomed.shape[2])]
                crops = [strip[..., _scaled(span, shape[1], zoomed.shape[3])] for span in spans]
                crop = crops[0] if len(crops) == 1 else torch.cat(crops)
                yield resize(self.logits(crop, card), crop_shape)
                if options.flip:
                    yield resize(self.logits(crop.flip(-1), card), crop_shape).flip(-1)

        def score(rows: slice, spans: Sequence[slice]) -> Tensor:
            if n_views == 1:  # logits, just as validation scores them
                return next(views(rows, spans))
            probabilities = (activated(view, card.overlapping) for view in views(rows, spans))
            return reduce(Tensor.add_, probabilities).div_(n_views)

        with evaluating(self.model):
            self._fold()
            if steps.window is not None:
                # Zoomed windows differ in width by a pixel, so they can't be stacked.
                at_once = self._windows_at_once(steps.window, card) if options.scales == (1,) else 1
                strips = blended_strips(score, shape, steps.window, options.overlap, at_once)
                chunks = resized_strips(strips, shape[0], size)
            elif n_views == 1 and shape == size:  # the model's own last resize would hold it all
                chunks = _resized(self.logits(zooms[0], card, coarse=True), size)
            else:
                chunks = _resized(score(slice(0, shape[0]), [slice(0, shape[1])]), size)
            for rows, scores in chunks:
                yield RowScores(rows, scores, n_views == 1, card.overlapping)


def _check_request(size: Sequence[int], card: ModelCard, options: PredictOptions) -> None:
    """Refuse, or warn of, what would give a poor mask for an image of this size."""
    (height, width), steps = size, options.applied_to(card.preprocessing)
    if options.flip and (sided := sided_classes(card.classes)):
        raise InputError(f"A mirror would exchange the sides of {some(sided)}. Leave out flip.")
    if options.size is None and (finding := scene_fault(size, steps)):
        raise ImageMismatch(finding)
    if options.size is None and steps.window and steps.scale_for(height, width) < 0.5:
        warnings.warn(
            f"A large image is shrunk to the model's size, {steps.size}, before the window "
            "slides. If the model learnt from tiles of it, set size to native.",
            stacklevel=5,
        )
    # The views' scores are added up at the zoom 1, whichever zooms there are.
    largest = steps.shape_for(height, width, max(*options.scales, 1))
    if finding := enlargement_fault(size, largest, in_windows=steps.window is not None):
        raise ImageMismatch(f"The image {finding}. Lower size or scales.")


def _scaled(span: slice, length: int, new_length: int) -> slice:
    """Map a span of an axis onto that axis resized, keeping at least one pixel."""
    start = min(round(span.start * new_length / length), new_length - 1)
    return slice(start, max(round(span.stop * new_length / length), start + 1))


def _resized(scores: Tensor, size: Sequence[int]) -> Iterator[tuple[slice, Tensor]]:
    """Do as `resized_chunks`, which takes four times as long for a single chunk on a CPU."""
    is_plain = scores.is_cpu and not is_traced(scores) and scores.shape[2:] != size
    if not is_plain or len(row_chunks(scores, size)) > 1:
        return resized_chunks(scores, size)
    result = scores.new_empty(*scores.shape[:2], *size)
    planes = (it.contiguous().flatten(0, 1).numpy() for it in (scores, result))
    for plane, target in zip(*planes, strict=True):
        cv2.resize(plane, target.shape[::-1], target)
    return iter([(slice(0, size[0]), result)])


def window_stride(window: int, overlap: float) -> int:
    """Return the pixels from one window to the next."""
    return max(round(window * (1 - overlap)), 1)


def _windows(length: int, window: int, overlap: float) -> list[tuple[slice, Tensor]]:
    """Return each window's span and tapered weights along one axis. The weights sum to 1."""
    window = min(window, length)
    starts = *range(0, length - window, window_stride(window, overlap)), length - window
    spans = [slice(start, start + window) for start in starts]
    taper = torch.minimum(torch.arange(1.0, window + 1), torch.arange(float(window), 0, -1))
    total = torch.zeros(length)
    for span in spans:
        total[span] += taper
    return [(span, taper / total[span]) for span in spans]


def blended_strips(
    score: Callable[[slice, Sequence[slice]], Tensor],
    shape: tuple[int, int],
    window: int,
    overlap: float,
    at_once: int = 1,
) -> Iterator[Tensor]:
    """Yield the `(B,C,rows,W)` scores from the top, holding only one row of windows.

    `score(rows, spans)` gives the scores of up to `at_once` windows side by side, as one batch
    after another. Each result is overwritten by the next.
    """
    down, across = (_windows(length, window, overlap) for length in shape)
    ends = [rows.start for rows, _ in down[1:]] + [shape[0]]
    strip = torch.empty(0)
    for (rows, row_weights), end in zip(down, ends, strict=True):
        for start in range(0, len(across), at_once):
            spans, column_weights = zip(*across[start : start + at_once], strict=True)
            scores = score(rows, spans).unflatten(0, (len(spans), -1))
            strip = strip if len(strip) else scores.new_zeros(*scores.shape[1:4], shape[1])
            weights = (
                row_weights.to(scores)[:, None] * torch.stack(column_weights).to(scores)[:, None]
            )
            for span, own, weight in zip(spans, scores, weights, strict=True):
                strip[..., span].addcmul_(own, weight)
        finished = end - rows.start
        yield strip[:, :, :finished]
        for plane in strip.flatten(0, 1):  # one at a time, so that the move needs no second strip
            plane[:-finished] = plane[finished:].clone()
            plane[-finished:] = 0
