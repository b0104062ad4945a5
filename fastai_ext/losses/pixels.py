"""Losses over the pixels of one mask."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastai_ext.errors import InputError
from fastai_ext.ops import drop_channel_axis, resize

__all__ = ["CrossEntropyLoss", "DiceLoss", "FocalLoss", "Pixels", "SegmentationLoss", "WeightedSum"]

_TINY = 1e-7


class Pixels:
    """A batch as the losses read it. The terms of a sum share one, and with it their softmax.

    `logits` is `(B,C,N)`. `labels` and `known` are `(B,N)`, and an ignored pixel's label is 0:
    such pixels are masked, never picked out, which would make the host wait for the device.
    """

    def __init__(self, logits: Tensor, target: Tensor, ignore_index: int | None) -> None:
        target = drop_channel_axis(target)
        if logits.ndim != 4 or target.ndim != 3 or len(logits) != len(target):
            raise InputError(
                f"A segmentation loss needs (B,C,h,w) logits and a (B,H,W) or (B,1,H,W) target, "
                f"not {tuple(logits.shape)} and {tuple(target.shape)}."
            )
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        self.logits = resize(logits, target.shape[-2:]).flatten(2)
        labels = target.flatten(1).long()
        self.known = labels != (-100 if ignore_index is None else ignore_index)
        self.labels = labels * self.known
        self.n_classes = logits.shape[1]
        if labels.device.type == "cpu" and labels.numel():  # on a GPU, the kernels check
            for label in map(int, self.labels.aminmax()):
                if not 0 <= label < self.n_classes:
                    raise InputError(
                        f"A target has the label {label}; expected 0 to {self.n_classes - 1}. "
                        f"Set ignore_index={label} on the loss if it marks unlabelled pixels."
                    )

    @cached_property
    def log_probs(self) -> Tensor:
        return self.logits.log_softmax(1)

    @cached_property
    def log_prob_of_label(self) -> Tensor:
        return self.log_probs.gather(1, self.labels.unsqueeze(1)).squeeze(1)

    def one_hot(self) -> Tensor:
        """Return `(B,C,N)` zeros and ones, with no one at an ignored pixel."""
        ones = self.known.unsqueeze(1).to(self.logits.dtype)
        return torch.zeros_like(self.logits).scatter_(1, self.labels.unsqueeze(1), ones)

    def sum_by_label(self, values: Tensor) -> Tensor:
        """Sum `(B,N)` values into `(C,)`."""
        return values.new_zeros(self.n_classes).index_add(
            0, self.labels.flatten(), values.flatten()
        )


class SegmentationLoss(nn.Module):
    """The base of the losses: `loss(logits, target)`.

    Logits of another size are resized to the target. Pixels labelled `ignore_index` don't count,
    and a batch of only those gives a zero that can be backpropagated.
    """

    axis = 1

    def __init__(self, *, ignore_index: int | None = 255) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.__name__ = "cross_entropy"  # by this name and `axis`, fastai's predict takes a softmax

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return self.of(Pixels(logits, target, self.ignore_index))

    def of(self, pixels: Pixels) -> Tensor:
        raise NotImplementedError


class CrossEntropyLoss(SegmentationLoss):
    """Cross-entropy as torch computes it, with class `weight`s and `label_smoothing`.

    `hardest` is hard-pixel mining: only that share of the batch's labelled pixels counts, those
    with the highest loss.
    """

    weight: Tensor | None

    def __init__(
        self,
        *,
        weight: Tensor | Sequence[float] | None = None,
        label_smoothing: float = 0.0,
        hardest: float = 1.0,
        ignore_index: int | None = 255,
    ) -> None:
        super().__init__(ignore_index=ignore_index)
        if not (0 <= label_smoothing <= 1 and 0 < hardest <= 1):
            raise InputError(
                f"label_smoothing={label_smoothing} and hardest={hardest} must be shares up to 1, "
                "and hardest above 0."
            )
        self.register_buffer("weight", None if weight is None else torch.as_tensor(weight))
        self.label_smoothing, self.hardest = label_smoothing, hardest

    def of(self, pixels: Pixels) -> Tensor:
        class_weights = self._class_weights(pixels)
        weights = class_weights.take(pixels.labels) * pixels.known
        losses = -pixels.log_prob_of_label * weights
        if self.label_smoothing:
            spread = -(pixels.log_probs * class_weights.unsqueeze(1)).mean(1) * pixels.known
            losses = torch.lerp(losses, spread, self.label_smoothing)
        if self.hardest < 1:
            most = math.ceil(self.hardest * losses.numel())
            order = torch.where(pixels.known, losses, -1).flatten().topk(most).indices
            kept = torch.arange(most, device=order.device) < self.hardest * pixels.known.sum()
            losses, weights = losses.take(order) * kept, weights.take(order) * kept
        return losses.sum() / weights.sum().clamp(min=_TINY)

    def _class_weights(self, pixels: Pixels) -> Tensor:
        if self.weight is None:
            return pixels.logits.new_ones(pixels.n_classes)
        if self.weight.shape != (pixels.n_classes,):
            raise InputError(
                f"The loss has {self.weight.numel()} class weights, but the model predicts "
                f"{pixels.n_classes} classes. Give one weight for each."
            )
        # A Learner doesn't move its loss. Kept, the weights cross to the device only once.
        self.weight = self.weight.to(pixels.logits)
        return self.weight


class DiceLoss(SegmentationLoss):
    """One less the soft Dice score over the batch, averaged over classes. Absent ones give 0."""

    def __init__(self, *, smooth: float = 0.0, ignore_index: int | None = 255) -> None:
        super().__init__(ignore_index=ignore_index)
        self.smooth = smooth

    def of(self, pixels: Pixels) -> Tensor:
        known = pixels.known.to(pixels.logits.dtype)
        overlap = pixels.sum_by_label(pixels.log_prob_of_label.exp() * known)
        predicted = (pixels.log_probs.exp() * known.unsqueeze(1)).sum((0, 2))
        actual = pixels.sum_by_label(known)
        dice = (overlap + self.smooth) / ((predicted + actual) / 2 + self.smooth).clamp(min=_TINY)
        return ((1 - dice) * (actual > 0)).mean()


class FocalLoss(SegmentationLoss):
    """The focal loss of Lin et al.: a sigmoid for each class, averaged over classes and pixels.

    `gamma` fades the easy pixels, and `alpha` is the share of the weight given to the positives.
    """

    def __init__(
        self, *, gamma: float = 2.0, alpha: float | None = None, ignore_index: int | None = 255
    ) -> None:
        super().__init__(ignore_index=ignore_index)
        self.gamma, self.alpha = gamma, alpha

    def of(self, pixels: Pixels) -> Tensor:
        truth = pixels.one_hot()
        wrongness = pixels.logits * (1 - 2 * truth)
        # In logs, the gradient stays finite at certainty for a gamma below 1.
        losses = (self.gamma * F.logsigmoid(wrongness)).exp() * F.softplus(wrongness)
        if self.alpha is not None:
            losses = losses * (self.alpha * truth + (1 - self.alpha) * (1 - truth))
        return (losses.mean(1) * pixels.known).sum() / pixels.known.sum().clamp(min=1)


class WeightedSum(SegmentationLoss):
    """A sum of losses: `WeightedSum((1.0, CrossEntropyLoss()), (0.5, DiceLoss()))`."""

    def __init__(self, *terms: tuple[float, SegmentationLoss]) -> None:
        ignored = {loss.ignore_index for _, loss in terms}
        if len(ignored) != 1:
            raise InputError(
                f"WeightedSum needs (weight, loss) terms with one ignore_index, not {ignored}."
            )
        super().__init__(ignore_index=ignored.pop())
        self.factors = [factor for factor, _ in terms]
        self.losses = nn.ModuleList(loss for _, loss in terms)

    def of(self, pixels: Pixels) -> Tensor:
        terms = zip(self.factors, self.losses, strict=True)
        return torch.stack([factor * loss.of(pixels) for factor, loss in terms]).sum()  # type: ignore[operator]
