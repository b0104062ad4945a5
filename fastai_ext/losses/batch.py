"""A batch as the losses read it: whole in training, and in chunks of rows in validation."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fastai_ext.base.ops import drop_channel_axis, histogram, resize
from fastai_ext.base.targets import (
    IgnoreIndex,
    PartialLabel,
    class_scores,
    ignore_index_for,
    is_labelled,
    logits_in,
    whole_labels,
)
from fastai_ext.errors import InputError
from fastai_ext.imaging.row_chunks import resized_chunks, row_chunks

__all__ = ["NEVER", "Pixels", "RowChunk", "check_labels", "labels_and_known", "with_stand_ins"]

NEVER = -1e4  # the logit of a class whose probability is counted as another's


def labels_and_known(target: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    """Return int64 labels, with 0 for the ignored ones, and which of them aren't ignored."""
    labels = whole_labels(target).long()
    known = is_labelled(labels, ignore_index)
    return labels * known, known


def with_stand_ins(labels: Tensor, partial: Mapping[int, PartialLabel]) -> Tensor:
    """Replace each partial label by the class that stands for it."""
    for label, meaning in partial.items():
        labels = labels.masked_fill(labels == label, meaning.stand_in)
    return labels


def _merged(logits: Tensor, meaning: PartialLabel) -> Tensor:
    """Give the stand-in the probability of all the classes that a partial label allows."""
    allowed = torch.tensor(sorted({meaning.stand_in, *meaning.lacking}), device=logits.device)
    merged = logits.index_fill(1, allowed, NEVER)
    merged[:, meaning.stand_in] = logits.index_select(1, allowed).logsumexp(1)
    return merged


def check_labels(labels: Tensor, n_classes: int) -> None:
    """Raise if a label is out of range. On a GPU this is left to the kernels, to avoid a sync."""
    if torch.compiler.is_compiling() or labels.device.type != "cpu" or not labels.numel():
        return
    for label in map(int, labels.aminmax()):
        if not 0 <= label < n_classes:
            raise InputError(
                f"A target has the label {label}; expected 0 to {n_classes - 1}. "
                f"Set ignore_index={label} on the loss if it marks unlabelled pixels."
            )


class _Softmax(torch.autograd.Function):
    """`(B,C,n)` probabilities, and the logarithm of each label's.

    Autograd would keep twice as much for them, and make three times the passes over it.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits.contiguous()
        probs = logits.softmax(1)
        ctx.save_for_backward(probs, labels)
        ctx.set_materialize_grads(False)
        # By way of the likeliest class, since the label's own probability may be rounded to 0.
        behind = logits.gather(1, labels) - logits.amax(1, keepdim=True)
        return probs, behind + probs.amax(1, keepdim=True).log()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor, None]:
        (probs, labels), (of_probs, of_log) = ctx.saved_tensors, grads
        of_log = probs.new_zeros(labels.shape) if of_log is None else of_log
        if of_probs is None:
            grad = probs * -of_log
        else:
            grad = probs * of_probs
            grad.addcmul_(probs, grad.sum(1, keepdim=True) + of_log, value=-1)
        return grad.scatter_add_(1, labels, of_log), None


class RowChunk:
    """Some rows of every image. `logits` is `(B,C,n)`, and `labels` and `known` are `(B,n)`."""

    def __init__(self, logits: Tensor, labels: Tensor, known: Tensor) -> None:
        self.logits, self.labels, self.known = logits, labels, known
        self._cache: dict[str, Tensor] = {}

    def cached(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """Compute a tensor once. `cached_property` holds a lock, which can't be compiled."""
        if name not in self._cache:
            self._cache[name] = compute()
        return self._cache[name]

    @property
    def log_probs(self) -> Tensor:
        return self.cached("log_probs", lambda: self.logits.log_softmax(1))

    @property
    def probs(self) -> Tensor:
        return self._softmax("probs")

    @property
    def log_prob_of_label(self) -> Tensor:
        return self._softmax("log_prob_of_label")

    def _softmax(self, name: str) -> Tensor:
        if name not in self._cache:
            if torch.compiler.is_compiling():  # which fuses the passes itself
                probs, logs = self.log_probs.exp(), self.at_label(self.log_probs)
            else:
                probs, logs = _Softmax.apply(self.logits, self.labels.unsqueeze(1))
            self._cache.update(probs=probs, log_prob_of_label=logs.view_as(self.labels))
        return self._cache[name]

    def at_label(self, values: Tensor) -> Tensor:
        """Pick from `(B,C,n)` values those of each pixel's true class."""
        return values.gather(1, self.labels.unsqueeze(1)).squeeze(1)


class Pixels:
    """A batch's logits and target. All terms of a `WeightedSum` reuse one, and so one softmax.

    `labels` and `known` are `(B,N)`, and an ignored pixel's label is 0: such pixels are masked,
    because indexing them out would make the host wait for the device.

    At a `partial` label, the classes that it allows count as one, so no loss prefers any of them.
    Where classes overlap, each has its own `Pixels`, and `plane` says which of how many it is.
    """

    def __init__(
        self,
        output: Any,
        target: Tensor,
        ignore_index: IgnoreIndex,
        partial: Mapping[int, PartialLabel] = {},
        plane: tuple[int, int] | None = None,
    ) -> None:
        logits, target = class_scores(output), drop_channel_axis(whole_labels(target))
        if logits.ndim != 4 or target.ndim != 3 or len(logits) != len(target):
            raise InputError(
                f"A segmentation loss needs (B,C,h,w) logits and a (B,H,W) or (B,1,H,W) target, "
                f"not {tuple(logits.shape)} and {tuple(target.shape)}."
            )
        self.n_classes, self.device = logits.shape[1], logits.device
        self.dtype = torch.promote_types(logits.dtype, torch.float32)
        self.has_one_logit = logits is not logits_in(output)
        ignored = ignore_index_for(self.n_classes, ignore_index)
        self.labels, self.known = labels_and_known(target.flatten(1), ignored)
        self.partial = [(self.labels == label, meaning) for label, meaning in partial.items()]
        self.labels, self.plane = with_stand_ins(self.labels, partial), plane
        check_labels(self.labels, self.n_classes)
        self._logits, self._size = logits, target.shape[-2:]
        is_whole = len(row_chunks(logits, self._size)) == 1
        self._whole = list(self._new_chunks()) if is_whole else []

    def _new_chunks(self) -> Iterator[RowChunk]:
        for rows, logits in resized_chunks(self._logits, self._size):
            span = slice(rows.start * self._size[1], rows.stop * self._size[1])
            logits = logits.flatten(2)
            for here, meaning in self.partial:
                logits = torch.where(here[:, None, span], _merged(logits, meaning), logits)
            yield RowChunk(logits, self.labels[:, span], self.known[:, span])

    def per_pixel(self, values_of: Callable[[RowChunk], Tensor]) -> Tensor:
        """Join the `(B,n)` values of the chunks into `(B,N)`."""
        if self._whole:
            return values_of(self._whole[0])
        # Filled in place: small results that outlive their chunks would fragment the heap.
        joined, start = torch.empty_like(self.labels, dtype=self.dtype), 0
        for values in map(values_of, self._new_chunks()):
            joined[:, start : (start := start + values.shape[1])] = values
        return joined

    def chunks(self) -> Iterable[RowChunk]:
        """Return the chunks, which are made anew unless there is only one."""
        return self._whole or self._new_chunks()

    def total(self, sum_of: Callable[[RowChunk], Tensor]) -> Tensor:
        """Add up the sums of the chunks."""
        total: Any = 0
        for chunk in self.chunks():
            total = total + sum_of(chunk)
        return total

    def probs_by_class(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield `K` class ids and their `(B,K,N)` probabilities, until all classes are covered."""
        classes = torch.arange(self.n_classes, device=self.device)
        if self._whole:
            yield classes, self._whole[0].probs
            return
        if self.partial:
            for label in classes.split(1):
                yield label, self.per_pixel(lambda it, at=label: it.probs[:, at][:, 0]).unsqueeze(1)  # type: ignore[misc]
            return
        log_total = self.per_pixel(lambda chunk: chunk.logits.logsumexp(1)).unsqueeze(1)
        for label, logits in zip(classes.split(1), self._logits.split(1, 1), strict=True):
            yield label, (resize(logits.to(self.dtype), self._size).flatten(2) - log_total).exp()

    @property
    def log_prob_of_label(self) -> Tensor:
        return self.per_pixel(lambda chunk: chunk.log_prob_of_label)

    def sum_by_label(self, values: Tensor) -> Tensor:
        """Sum the `(B,N)` values of the known pixels into `(C,)`."""
        return histogram(self.labels, self.n_classes, values * self.known).to(self.dtype)
