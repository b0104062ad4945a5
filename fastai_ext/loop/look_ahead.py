"""Weigh each term of a `WeightedSum` in its own way over an accumulated step.

Cross-entropy weighs a batch by its labelled pixels, and Dice by its samples. One backward pass
mixes their gradients for good, so each term's total over the step must be known beforehand.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from fastai.basic_train import Learner
from fastai.core import first_el
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fastai_ext.loop.events import Event
from fastai_ext.loop.fit import Fit
from fastai_ext.losses.pixels import SegmentationLoss

__all__ = ["LookAhead"]


class _Batches:
    """Replaces a loader for the moment in which the loop takes its length and its iterator."""

    def __init__(self, loader: Any, batches: Iterator[Any]) -> None:
        self.loader, self.batches = loader, batches

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return self.batches


class LookAhead:
    """Read the `n_batches` of a step ahead, and scale the gradients of `terms` in each."""

    def __init__(
        self, fit: Fit, learn: Learner, terms: list[SegmentationLoss], n_batches: int
    ) -> None:
        self.fit, self.learn, self.terms, self.n_batches = fit, learn, terms, n_batches
        self._scales: deque[Tensor] = deque()
        self._replaced_loader: Any = None

    def subscribe(self) -> None:
        """Act from now until the fit ends."""
        fit = self.fit
        fit.on(Event.EPOCH_STARTED, self._replace_loader)
        fit.on(Event.BATCH_STARTED, self._set_scales)
        fit.on(Event.GRADIENTS_READY, self._clear_scales)
        fit.on_end(self._clear_scales)
        fit.on_end(self._restore_loader)

    def _replace_loader(self) -> None:
        self._scales.clear()
        self._replaced_loader = loader = self.learn.data.train_dl
        self.learn.data.train_dl = _Batches(loader, self._read_ahead(loader))

    def _restore_loader(self) -> None:
        if self._replaced_loader is not None:
            self.learn.data.train_dl, self._replaced_loader = self._replaced_loader, None

    def _read_ahead(self, loader: Any) -> Iterator[Any]:
        self._restore_loader()
        batches = iter(loader)
        while step := list(islice(batches, self.n_batches)):
            self._scales.extend(self._scales_for([first_el(target) for _, target in step]))
            yield from step

    def _scales_for(self, targets: list[Tensor]) -> Tensor:
        """Return each batch's fraction of each term's total, over its fraction of the samples."""
        losses = [SegmentationLoss(), *self.terms]  # the base class counts samples
        sizes = torch.stack(
            [torch.stack([loss.denominator(target) for loss in losses]) for target in targets]
        )
        totals = sizes.sum(0)
        if isinstance(self.learn.model, DistributedDataParallel):
            torch.distributed.all_reduce(totals)
        fractions = sizes / totals.clamp(min=1e-12)
        return fractions[:, 1:] / fractions[:, :1]

    def _set_scales(self) -> None:
        if self.fit.batch.train:
            for term, scale in zip(self.terms, self._scales.popleft(), strict=True):
                term.gradient_scale = scale

    def _clear_scales(self) -> None:
        for term in self.terms:
            term.gradient_scale = None
