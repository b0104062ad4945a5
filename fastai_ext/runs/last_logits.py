"""Spare a run's final scores the pass over val that its last validation has just made."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from fastai.callback import Callback
from torch import Tensor

from fastai_ext.base.ops import resize
from fastai_ext.base.targets import class_scores
from fastai_ext.data.scan import image_digest
from fastai_ext.data.splits import CheckedSplit
from fastai_ext.imaging.card import ModelCard
from fastai_ext.imaging.preprocessing import as_array
from fastai_ext.inference.decision import RowScores
from fastai_ext.inference.options import AS_TRAINED, PredictOptions
from fastai_ext.inference.scorer import TorchScorer

__all__ = ["KnowingScorer", "LastLogits"]

_MOST_KEPT = 1 << 30  # bytes


class LastLogits(Callback):
    """Keeps the last epoch's logits by their images' digests, as far as there is room.

    The validation loader must give `val` whole and in order.
    """

    def __init__(self, val: CheckedSplit, n_classes: int) -> None:
        sizes = np.cumsum([2 * n_classes * height * width for height, width in val.shapes])
        self._kept, self._count = val.facts[: int((sizes <= _MOST_KEPT).sum())], 0
        self.share = len(self._kept) / len(val)
        self.logits: dict[str, Tensor] = {}

    def on_batch_end(
        self, last_output: Any, train: bool, epoch: int, n_epochs: int, **kwargs: Any
    ) -> None:
        if train or epoch + 1 < n_epochs:
            return
        batch = class_scores(last_output).split(1)
        for logits, facts in zip(batch, self._kept[self._count :], strict=False):
            self.logits[facts.digest] = resize(logits, (facts.height, facts.width)).half()
        self._count += len(batch)


@dataclass
class KnowingScorer(TorchScorer):
    """Predicts only the images whose logits it doesn't have."""

    known: dict[str, Tensor] = field(default_factory=dict)

    def scores(
        self, images: Sequence[Tensor], card: ModelCard, options: PredictOptions
    ) -> Generator[RowScores, None, None]:
        is_plain = len(images) == 1 and options == AS_TRAINED
        logits = self.known.get(image_digest(as_array(images[0]))) if is_plain else None
        if logits is None:
            yield from super().scores(images, card, options)
        else:
            yield RowScores(slice(0, logits.shape[2]), logits.float(), True, card.overlapping)
