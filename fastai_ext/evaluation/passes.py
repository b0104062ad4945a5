"""One pass of a model over a split, in which a GPU needn't wait for the reading or the counting."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from torch import Tensor

from fastai_ext.base.progress import track
from fastai_ext.data.splits import CheckedSplit
from fastai_ext.errors import printable
from fastai_ext.inference.inputs import ImageMismatch
from fastai_ext.inference.predictor import Predictor
from fastai_ext.inference.threads import in_threads

__all__ = ["over_pairs"]

P = TypeVar("P")
R = TypeVar("R")


def over_pairs(
    predictor: Predictor,
    pairs: CheckedSplit,
    label: str,
    predict: Callable[[Tensor, Tensor], P],
    finish: Callable[[int, Tensor, P], R],
) -> Iterator[R]:
    """Yield each pair's result in order, under a progress bar with this `label`.

    Args:
        predict: Takes an image and its mask, and is called in this thread.
        finish: Takes the pair's place, its mask and that prediction, and may be called in others.
    """
    threads = _threads_for(predictor)

    def predicted() -> Iterator[tuple[int, Tensor, P]]:
        # A user's own data set may be safe in one thread only.
        loaded = in_threads(pairs.__getitem__, range(len(pairs)), threads * pairs.is_fixed)
        for place, (image, mask) in enumerate(loaded):
            try:
                yield place, mask, predict(image, mask)
            except ImageMismatch as error:
                raise ImageMismatch(f"{printable(pairs.pair_name(place))}: {error}") from None

    return track(in_threads(lambda it: finish(*it), predicted(), threads), len(pairs), label)


def _threads_for(predictor: Predictor) -> int:
    return 0 if predictor.device.type == "cpu" else 4  # on a CPU, the model keeps every core busy
