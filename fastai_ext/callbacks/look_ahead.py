"""Give each term of a `WeightedSum` its own share of an accumulated step.

Cross-entropy weighs a batch by its labelled pixels, and Dice by its samples. One backward pass
mixes their gradients for good, so each term's total over the step must be known beforehand.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from fastai.basic_train import Learner
from fastai.callback import Callback
from fastai.core import first_el
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fastai_ext.callbacks.order import Order
from fastai_ext.callbacks.running import RunningFit, is_prediction
from fastai_ext.losses.pixels import SegmentationLoss

__all__ = ["TermShares"]


class _Ahead:
    """Stands for a loader, until the loop has begun to read it."""

    def __init__(self, loader: Any, batches: Iterator[Any]) -> None:
        self.loader, self.batches = loader, batches

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return self.batches


class TermShares(Callback):
    """Read the `n_batches` of a step ahead, and scale the gradients of `terms` in each."""

    _order = Order.LAST

    def __init__(self, learn: Learner, terms: list[SegmentationLoss], n_batches: int) -> None:
        self.learn, self.terms, self.n_batches = learn, terms, n_batches
        self._scales: deque[Tensor] = deque()

    def on_train_begin(self, **kwargs: Any) -> None:
        RunningFit.current().enter(self._leaving_no_trace())

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._put_loader_back()
            self.on_backward_end()

    def _put_loader_back(self) -> None:
        if isinstance(ahead := self.learn.data.train_dl, _Ahead):
            self.learn.data.train_dl = ahead.loader

    def on_epoch_begin(self, **kwargs: Any) -> None:
        self._scales.clear()
        loader = self.learn.data.train_dl
        self.learn.data.train_dl = _Ahead(loader, self._read_ahead(loader))

    def _read_ahead(self, loader: Any) -> Iterator[Any]:
        self._put_loader_back()
        batches = iter(loader)
        while step := list(islice(batches, self.n_batches)):
            self._scales.extend(self._scales_of([first_el(target) for _, target in step]))
            yield from step

    def _scales_of(self, targets: list[Tensor]) -> Tensor:
        """Return each term's share of the step in each batch, relative to its share of samples."""
        measures = [SegmentationLoss(), *self.terms]
        sizes = torch.stack([torch.stack([it.denominator(y) for it in measures]) for y in targets])
        totals = sizes.sum(0)
        if isinstance(self.learn.model, DistributedDataParallel):
            torch.distributed.all_reduce(totals)
        shares = sizes / totals.clamp(min=1e-12)
        return shares[:, 1:] / shares[:, :1]

    def on_batch_begin(self, train: bool, **kwargs: Any) -> None:
        if train and not is_prediction(kwargs):
            for term, scale in zip(self.terms, self._scales.popleft(), strict=True):
                term.gradient_scale = scale

    def on_backward_end(self, **kwargs: Any) -> None:
        for term in self.terms:
            term.gradient_scale = None
