"""Losses over the pixels of one mask."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastai_ext.base.targets import (
    IgnoreIndex,
    PartialLabel,
    class_scores,
    has_planes,
    ignore_index_for,
    logits_in,
)
from fastai_ext.errors import InputError
from fastai_ext.losses.batch import NEVER, Pixels, RowChunk, labels_and_known, with_stand_ins

__all__ = [
    "CrossEntropyLoss",
    "DiceLoss",
    "FocalLoss",
    "SegmentationLoss",
    "WeightedSum",
    "by_image",
    "labelled_weight",
]

Reduction = Literal["mean", "none"]
_TINY = 1e-7


def by_image(
    loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, target: Tensor, reduction: str
) -> Tensor:
    """Return the `(B,)` losses of a batch's images, which is how fastai ranks them."""
    if reduction != "none":
        raise InputError(f"reduction must be 'mean' or 'none', not {reduction!r}.")
    return torch.stack([loss(*pair) for pair in zip(logits.split(1), target.split(1), strict=True)])


def labelled_weight(target: Tensor, ignore_index: int | None, weight: Tensor | None) -> Tensor:
    """Return the total class weight of the labelled pixels, divided by the pixels per image."""
    labels, known = labels_and_known(target, ignore_index)
    weights = known if weight is None else weight.to(target.device).take(labels) * known
    return weights.float().mean() * len(target)


class SegmentationLoss(nn.Module):
    """The base of the losses: `loss(logits, target)`.

    Logits of another size are resized to the target. Pixels labelled `ignore_index` don't count,
    and a batch of only those gives a zero that can be backpropagated. One channel of logits is
    that of class 1, against class 0. With a `(B,C,H,W)` target, each channel is so for its own
    class, and the loss is their mean.
    """

    axis = 1
    gradient_scale: Tensor | None = None  # set by gradient accumulation, on a sum's terms
    _of_data: IgnoreIndex = "auto"  # what "auto" stands for, once a Learner has said
    overlapping = False  # whether it has met classes that overlap
    partial_labels: Mapping[int, PartialLabel] = {}  # those of its Learner's data

    def __init__(self, *, ignore_index: IgnoreIndex = "auto") -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.__name__ = "cross_entropy"  # by this name and `axis`, fastai's predict takes a softmax

    def follow_data(self, ignore_index: IgnoreIndex) -> None:
        """Take the data's ignore label for "auto". A Learner calls this."""
        for loss in {self, *self._terms()}:
            loss._of_data = ignore_index if self.ignore_index == "auto" else self.ignore_index

    @property
    def ignored(self) -> IgnoreIndex:
        """`ignore_index`, or for "auto" the data's label if that is known."""
        return self._of_data if self.ignore_index == "auto" else self.ignore_index

    def probabilities(self, output: Any) -> Tensor:
        """Turn a model's output into each class's probability, for fastai's `predict`."""
        return logits_in(output).sigmoid() if self.overlapping else class_scores(output).softmax(1)

    def forward(self, logits: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
        """Compute the loss of a batch.

        Args:
            logits: `(B,C,h,w)` floats. They are resized bilinearly to the target's size.
            target: `(B,H,W)` or `(B,1,H,W)` class ids, or for classes that overlap `(B,C,H,W)` of
                0 and 1.
            reduction: "mean" for the whole batch, or "none" for each image by itself.

        Returns:
            A scalar, or `(B,)` values for "none".

        Raises:
            InputError: The shapes don't match, or on the CPU a label is out of range.
        """
        if reduction != "mean":
            return by_image(self.forward, logits_in(logits), target, reduction)
        if not has_planes(target, scores := logits_in(logits)):
            return self._compute(Pixels(logits, target, self.ignored, self.partial_labels))
        if not torch.compiler.is_compiling():
            self.overlapping = True
        losses = [
            self._compute(Pixels(own, plane, self.ignored, plane=(label, scores.shape[1])))
            for label, (own, plane) in enumerate(
                zip(scores.split(1, 1), target.split(1, 1), strict=True)
            )
        ]
        return torch.stack(losses).mean()

    def _compute(self, pixels: Pixels) -> Tensor:
        raise NotImplementedError

    def _terms(self) -> list["SegmentationLoss"]:
        """Return the single losses that this one consists of, with nested sums flattened."""
        return [self]

    def denominator(self, target: Tensor) -> Tensor:
        """Return the batch's weight in an average of losses, in units of one whole image."""
        return torch.full((), len(target), dtype=torch.float32, device=target.device)


class CrossEntropyLoss(SegmentationLoss):
    """The cross-entropy of each pixel, averaged as `torch.nn.CrossEntropyLoss` averages it.

    Call it with `(B,C,h,w)` logits and a `(B,H,W)` or `(B,1,H,W)` integer target.

    Args:
        weight: A weight for each of the `C` classes, such as the result of `class_weights`. Where
            classes overlap, it is that of a class's pixels against 1 for all others.
        label_smoothing: The fraction of each target that is spread evenly over all classes.
        hardest: For hard-pixel mining, the fraction of the batch's labelled pixels that counts:
            those with the highest loss.
        ignore_index: The label of pixels that don't count, or None. "auto" is the data's, and else
            255 unless that is a class.
    """

    weight: Tensor | None

    def __init__(
        self,
        *,
        weight: Tensor | Sequence[float] | None = None,
        label_smoothing: float = 0.0,
        hardest: float = 1.0,
        ignore_index: IgnoreIndex = "auto",
    ) -> None:
        super().__init__(ignore_index=ignore_index)
        if not (0 <= label_smoothing <= 1 and 0 < hardest <= 1):
            raise InputError(
                f"label_smoothing={label_smoothing} and hardest={hardest} must be from 0 to 1, "
                "and hardest above 0."
            )
        self.register_buffer("weight", None if weight is None else torch.as_tensor(weight))
        self.label_smoothing, self.hardest = label_smoothing, hardest

    def _compute(self, pixels: Pixels) -> Tensor:
        class_weights = self._class_weights(pixels)
        weights = class_weights.take(pixels.labels) * pixels.known
        losses = -pixels.log_prob_of_label * weights
        if self.label_smoothing:
            column = class_weights.unsqueeze(1)

            def spread_of(chunk: RowChunk) -> Tensor:
                terms = chunk.log_probs * column
                return (terms * (chunk.logits != NEVER) if pixels.partial else terms).mean(1)

            spread = -pixels.per_pixel(spread_of)
            losses = torch.lerp(losses, spread * pixels.known, self.label_smoothing)
        if self.hardest < 1:
            most = math.ceil(self.hardest * losses.numel())
            order = torch.where(pixels.known, losses, -1).flatten().topk(most).indices
            kept = torch.arange(most, device=order.device) < self.hardest * pixels.known.sum()
            losses, weights = losses.take(order) * kept, weights.take(order) * kept
        return losses.sum() / weights.sum().clamp(min=_TINY)

    def denominator(self, target: Tensor) -> Tensor:
        n_classes = 0 if self.weight is None else len(self.weight)
        weight = None if target.ndim == 4 and target.shape[1] > 1 else self.weight
        labels = with_stand_ins(target, self.partial_labels)
        return labelled_weight(labels, ignore_index_for(n_classes, self.ignored), weight)

    def _class_weights(self, pixels: Pixels) -> Tensor:
        if self.weight is None:
            return torch.ones(pixels.n_classes, dtype=pixels.dtype, device=pixels.device)
        label, n_classes = pixels.plane or (None, pixels.n_classes)
        if self.weight.shape != (n_classes,):
            raise InputError(
                f"The loss has {self.weight.numel()} class weights, but the model predicts "
                f"{n_classes} classes. Give one weight for each."
            )
        weight = self.weight.to(pixels.device, pixels.dtype)
        # A Learner doesn't move its loss, so keep the copy that is on the device.
        if not torch.compiler.is_compiling():
            self.weight = weight
        return weight if label is None else F.pad(weight.narrow(0, label, 1), (1, 0), value=1)


class DiceLoss(SegmentationLoss):
    """1 minus the soft Dice score of the whole batch, averaged over the classes.

    Call it with `(B,C,h,w)` logits and a `(B,H,W)` or `(B,1,H,W)` integer target.
    A class that is absent from the target adds 0 to the average.

    Args:
        smooth: Added to each class's overlap and to its mean area, in pixels.
        ignore_index: The label of pixels that don't count, or None. "auto" is the data's, and else
            255 unless that is a class.
    """

    def __init__(self, *, smooth: float = 0.0, ignore_index: IgnoreIndex = "auto") -> None:
        super().__init__(ignore_index=ignore_index)
        self.smooth = smooth

    def _compute(self, pixels: Pixels) -> Tensor:
        overlap = pixels.sum_by_label(pixels.log_prob_of_label.exp())
        predicted = pixels.total(lambda chunk: (chunk.probs * chunk.known.unsqueeze(1)).sum((0, 2)))
        actual = pixels.sum_by_label(pixels.known)
        dice = (overlap + self.smooth) / ((predicted + actual) / 2 + self.smooth).clamp(min=_TINY)
        return ((1 - dice) * (actual > 0)).mean()


class FocalLoss(SegmentationLoss):
    """The focal loss of Lin et al.: a sigmoid for each class, averaged over classes and pixels.

    Call it with `(B,C,h,w)` logits and a `(B,H,W)` or `(B,1,H,W)` integer target.

    Args:
        gamma: The focusing exponent. The higher it is, the less the easy pixels count.
        alpha: The weight of the positives, in 0-1; the negatives get `1 - alpha`. None weighs
            both by 1.
        ignore_index: The label of pixels that don't count, or None. "auto" is the data's, and else
            255 unless that is a class.
    """

    def __init__(
        self, *, gamma: float = 2.0, alpha: float | None = None, ignore_index: IgnoreIndex = "auto"
    ) -> None:
        super().__init__(ignore_index=ignore_index)
        self.gamma, self.alpha = gamma, alpha

    def _compute(self, pixels: Pixels) -> Tensor:
        first = int(pixels.has_one_logit)  # class 0 then has no sigmoid of its own
        losses = pixels.per_pixel(lambda chunk: self._by_class(chunk)[:, first:].mean(1))
        return (losses * pixels.known).sum() / pixels.known.sum().clamp(min=1)

    def denominator(self, target: Tensor) -> Tensor:
        return labelled_weight(target, ignore_index_for(0, self.ignored), None)

    def _by_class(self, chunk: RowChunk) -> Tensor:
        truth = torch.zeros_like(chunk.logits).scatter_(1, chunk.labels.unsqueeze(1), 1)
        wrongness = chunk.logits * (1 - 2 * truth)
        # In logs, the gradient stays finite at certainty for a gamma below 1.
        losses = (self.gamma * F.logsigmoid(wrongness)).exp() * F.softplus(wrongness)
        if self.alpha is not None:
            losses = losses * (self.alpha * truth + (1 - self.alpha) * (1 - truth))
        return losses


class WeightedSum(SegmentationLoss):
    """A weighted sum of this package's segmentation losses, which computes the softmax once.

    Args:
        terms: `(weight, loss)` pairs, as in
            `WeightedSum((1.0, CrossEntropyLoss()), (0.5, DiceLoss()))`.

    Raises:
        InputError: There is no term, or two terms name different labels as `ignore_index`.
    """

    def __init__(self, *terms: tuple[float, SegmentationLoss]) -> None:
        ignored = {loss.ignore_index for _, loss in terms} - {"auto"}
        if not terms or len(ignored) > 1:
            raise InputError(
                f"WeightedSum needs (weight, loss) terms with one ignore_index, not {ignored}."
            )
        super().__init__(ignore_index=ignored.pop() if ignored else "auto")
        self.factors = [factor for factor, _ in terms]
        self.losses = nn.ModuleList(loss for _, loss in terms)
        self.follow_data("auto")

    def _compute(self, pixels: Pixels) -> Tensor:
        values = []
        for factor, loss in zip(self.factors, self._children(), strict=True):
            value = factor * loss._compute(pixels)
            if loss.gradient_scale is not None:
                value = value.detach() + (value - value.detach()) * loss.gradient_scale
            values.append(value)
        return torch.stack(values).sum()

    def _children(self) -> list[SegmentationLoss]:
        return list(self.losses)  # type: ignore[arg-type]

    def _terms(self) -> list[SegmentationLoss]:
        return [term for loss in self._children() for term in loss._terms()]
