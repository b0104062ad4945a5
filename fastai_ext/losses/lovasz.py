"""The Lovász-softmax loss, by sorting the errors or by counting them."""

from typing import Any

import torch
from torch import Tensor

from fastai_ext.base.ops import histogram, is_traced
from fastai_ext.base.targets import IgnoreIndex
from fastai_ext.errors import InputError
from fastai_ext.losses.batch import Pixels, RowChunk
from fastai_ext.losses.pixels import SegmentationLoss

__all__ = ["LovaszLoss"]


class LovaszLoss(SegmentationLoss):
    """The Lovász-softmax loss of Berman et al., a differentiable surrogate for 1 - mIoU.

    Call it with `(B,C,h,w)` logits and a `(B,H,W)` or `(B,1,H,W)` integer target.
    It is computed over the whole batch, and averaged over the classes that are present.

    Args:
        bins: Rank the errors by a histogram of this many bins, in place of sorting them. That is
            many times faster on the CPU, and within `1 / bins` of the exact value. None is exact.
        ignore_index: The label of pixels that don't count, or None. "auto" is the data's, and else
            255 unless that is a class.
    """

    def __init__(self, *, bins: int | None = None, ignore_index: IgnoreIndex = "auto") -> None:
        super().__init__(ignore_index=ignore_index)
        if bins is not None and bins < 2:
            raise InputError(f"bins must be 2 or more, or None for the exact loss, not {bins}.")
        self.bins = bins

    def _compute(self, pixels: Pixels) -> Tensor:
        return _sorted(pixels) if self.bins is None else _counted(pixels, self.bins)


def _sorted(pixels: Pixels) -> Tensor:
    losses = [_sorted_loss(pixels, classes, probs) for classes, probs in pixels.probs_by_class()]
    present = pixels.sum_by_label(pixels.known) > 0
    return (torch.cat(losses) * present).sum() / present.sum().clamp(min=1)


def _sorted_loss(pixels: Pixels, classes: Tensor, probs: Tensor) -> Tensor:
    """Return the loss of each of `classes`, from their `(B,K,N)` probabilities."""
    known = pixels.known.flatten()
    truth = (pixels.labels.flatten() == classes.unsqueeze(1)) & known
    # An ignored pixel has no error, so it sorts last and adds nothing.
    errors = (truth.to(probs.dtype) - probs.transpose(0, 1).flatten(1)).abs() * known
    errors, order = errors.sort(descending=True)
    found = truth.gather(1, order).cumsum(1)
    actual = found.narrow(1, -1, 1)
    seen = torch.arange(1, found.shape[1] + 1, device=found.device)
    jaccard = seen.to(errors.dtype) / (actual + seen - found)
    steps = jaccard.diff(prepend=torch.zeros_like(actual, dtype=jaccard.dtype))
    return (errors * steps).sum(1)


def _slots(chunk: RowChunk, bins: int) -> Tensor:
    """Return `class * bins + bin` for each probability. An ignored pixel's are in the first bin."""

    def compute() -> Tensor:
        scaled = chunk.probs.detach() * (chunk.known * bins).to(chunk.probs.dtype).unsqueeze(1)
        classes = torch.arange(scaled.shape[1], dtype=torch.int32, device=scaled.device)
        # A NaN must reach the loss, and not an index.
        return scaled.int().clamp_(0, bins - 1).add_(classes.unsqueeze(1), alpha=bins)

    return chunk.cached(f"slots in {bins} bins", compute)


def _count(slots: Tensor, n_slots: int) -> Tensor:
    if slots.is_cpu and not is_traced(slots):  # elsewhere bincount would wait for the device
        return slots.flatten().bincount(minlength=n_slots)
    return histogram(slots, n_slots)


def _counted(pixels: Pixels, bins: int) -> Tensor:
    n_slots = pixels.n_classes * bins

    # Counted apart: for CUDA, torch 2.11's compiler fails on flipping a part of a stack.
    true: Any = 0
    every: Any = 0
    for chunk in pixels.chunks():
        slots = _slots(chunk, bins)
        true = true + histogram(chunk.at_label(slots), n_slots, chunk.known)
        every = every + _count(slots, n_slots)
    true, false = true.view(-1, bins), (every - true).view(-1, bins)
    true_steps, false_steps = _jaccard_steps(true, false, pixels.dtype)

    def look_up(steps: Tensor, slots: Tensor) -> Tensor:
        return steps.index_select(0, slots.flatten()).view_as(slots)

    def weigh(chunk: RowChunk) -> Tensor:
        slots, prob_of_label = _slots(chunk, bins), chunk.log_prob_of_label.exp()
        label_slots = chunk.at_label(slots)
        # Every class counts as false at first, and each pixel's true one is then corrected.
        losses = (look_up(false_steps, slots) * chunk.probs).sum(1)
        losses = losses - look_up(false_steps, label_slots) * prob_of_label
        losses = losses + look_up(true_steps, label_slots) * (1 - prob_of_label)
        return (losses * chunk.known).sum()

    return pixels.total(weigh) / true.any(1).sum().clamp(min=1)


def _jaccard_steps(true: Tensor, false: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return what one more error in each bin of probability adds to its class's 1 - IoU."""
    # The worst errors come first: low probabilities of a true class, and high ones of a false one.
    false, actual = false.flip(1), true.sum(1, keepdim=True)
    union = actual + false.cumsum(1)
    before, found = (union - false).clamp(min=1).to(dtype), actual - true.cumsum(1)
    return (1 / before).flatten(), (found / before / union.clamp(min=1)).flip(1).flatten()
