"""Accept or reject a whole image, by the highest probability that any pixel is faulty.

On the magnetic tiles that told faulty from sound as well as any mean over the likeliest pixels or
over a neighbourhood, and better than the faulty area. It also has no size to tune.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from fastai_ext.imaging.card import ModelCard
from fastai_ext.inference.decision import RowScores, background_class

__all__ = ["FaultScores", "Verdict", "is_rejected"]


class Verdict(NamedTuple):
    """Whether to reject an image, and the highest probability that a pixel of it is faulty."""

    reject: bool
    score: float


def is_rejected(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Compare in float32, as an ONNX file does. A score that is NaN rejects."""
    return ~(scores.astype(np.float32) < np.float32(threshold))


class FaultScores:
    """Gathers the score of each image of a batch, from the chunks that `read_scores` gives."""

    def __init__(self, card: ModelCard) -> None:
        self.card, self.values = card, np.zeros(1, np.float32)

    def read(self, chunk: RowScores) -> list[Tensor]:
        """Take in a chunk, and keep no map of it."""
        probabilities, background = chunk.probabilities(), background_class(self.card)
        if background is None:
            highest = probabilities.amax((1, 2, 3))
        else:
            highest = 1 - probabilities[:, background].amin((1, 2))
        self.values = np.maximum(self.values, highest.cpu().numpy())
        return []

    def verdicts(self) -> list[Verdict]:
        """Return each image's verdict by the card's rule, or none if it has no rule."""
        if self.card.verdict is None:
            return []
        rejected = is_rejected(self.values, self.card.verdict.threshold)
        return [*map(Verdict, rejected.tolist(), self.values.tolist())]
