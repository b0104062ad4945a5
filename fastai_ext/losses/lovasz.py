"""The Lovász-softmax loss, by sorting the errors or by counting them."""

import torch
from torch import Tensor

from fastai_ext.errors import InputError
from fastai_ext.losses.pixels import Pixels, SegmentationLoss

__all__ = ["LovaszLoss"]


class LovaszLoss(SegmentationLoss):
    """The loss of Berman et al. over the batch, averaged over the classes that are present.

    With `bins`, errors are ranked by a histogram and not sorted. That is many times faster on the
    CPU, and within `1 / bins` of the exact value.
    """

    def __init__(self, *, bins: int | None = None, ignore_index: int | None = 255) -> None:
        super().__init__(ignore_index=ignore_index)
        if bins is not None and bins < 2:
            raise InputError(f"bins must be 2 or more, or None for the exact loss, not {bins}.")
        self.bins = bins

    def of(self, pixels: Pixels) -> Tensor:
        return _sorted(pixels) if self.bins is None else _counted(pixels, self.bins)


def _sorted(pixels: Pixels) -> Tensor:
    truth = pixels.one_hot()
    # An ignored pixel has no error, so it sorts last and adds nothing.
    errors = (truth - pixels.log_probs.exp()).abs() * pixels.known.unsqueeze(1)
    errors, order = errors.transpose(0, 1).flatten(1).sort(descending=True)
    found = truth.transpose(0, 1).flatten(1).gather(1, order).cumsum(1, dtype=torch.long)
    actual = found.narrow(1, -1, 1)
    seen = torch.arange(1, found.shape[1] + 1, device=found.device)
    jaccard = seen.to(errors.dtype) / (actual + seen - found)
    steps = jaccard.diff(prepend=torch.zeros_like(actual, dtype=jaccard.dtype))
    present = actual.squeeze(1) > 0
    return ((errors * steps).sum(1) * present).sum() / present.sum().clamp(min=1)


def _counted(pixels: Pixels, bins: int) -> Tensor:
    probs = pixels.log_probs.exp() * pixels.known.unsqueeze(1)  # an ignored pixel has no error
    labels = pixels.labels.unsqueeze(1)
    starts = torch.arange(0, pixels.n_classes * bins, bins, dtype=torch.int32, device=probs.device)
    # A NaN must reach the loss, and not an index.
    slots = (probs.detach() * bins).int().clamp_(0, bins - 1).add_(starts.unsqueeze(1))
    true_slots, known = slots.gather(1, labels).flatten(), pixels.known.flatten()

    def histogram(places: Tensor, amounts: Tensor) -> Tensor:
        return starts.new_zeros(len(starts) * bins).index_add_(0, places, amounts).view(-1, bins)

    true = histogram(true_slots, known.int())
    false = histogram(slots.flatten(), starts.new_ones(()).expand(slots.numel())) - true
    true_steps, false_steps = _jaccard_steps(true.to(probs.dtype), false.to(probs.dtype))

    # Every class counts as false at first, and each pixel's true one is then put right.
    as_false = torch.dot(false_steps.index_select(0, slots.flatten()), probs.flatten())
    own = probs.gather(1, labels).flatten()
    as_true = true_steps.index_select(0, true_slots) * (1 - own) * known
    correction = as_true - false_steps.index_select(0, true_slots) * own
    return (as_false + correction.sum()) / true.any(1).sum().clamp(min=1)


def _jaccard_steps(true: Tensor, false: Tensor) -> tuple[Tensor, Tensor]:
    """Return what one more error in each bin of probability adds to its class's 1 - IoU."""
    # The worst errors come first: low probabilities of a true class, and high ones of a false one.
    false, actual = false.flip(1), true.sum(1, keepdim=True)
    union = actual + false.cumsum(1)
    before, found = (union - false).clamp(min=1), actual - true.cumsum(1)
    return (1 / before).flatten(), (found / before / union.clamp(min=1)).flip(1).flatten()
