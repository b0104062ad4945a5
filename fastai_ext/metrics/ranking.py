"""Classification metrics that use the rank of the true class."""

from collections.abc import Callable

from torch import Tensor

from fastai_ext.base.targets import class_scores, usual_ignore_index
from fastai_ext.errors import InputError

__all__ = ["TopKAccuracy", "mean_rank", "true_class_rank"]


def true_class_rank(scores: Tensor, target: Tensor) -> Tensor:
    """Return the rank of each true class among its scores, where 1 is the highest score.

    A tie or a NaN counts against the true class, so constant scores get the worst rank.

    Args:
        scores: `(B,C,...)` logits or probabilities.
        target: `(B,...)` class ids.

    Returns:
        `(B,...)` int64 ranks, from 1 to `C`.
    """
    scores = class_scores(scores)
    index = target.reshape(len(scores), 1, *scores.shape[2:]).long()
    return (~(scores < scores.gather(1, index))).sum(1)


def _mean_over_labelled(scores: Tensor, target: Tensor, of: Callable[[Tensor], Tensor]) -> Tensor:
    """Average a function of the ranks, without the pixels that a mask leaves unlabelled."""
    known = target.long() != usual_ignore_index(class_scores(scores).shape[1])
    values = of(true_class_rank(scores, target * known))
    return (values * known.view_as(values)).sum() / known.sum().clamp(min=1)


def mean_rank(scores: Tensor, target: Tensor) -> Tensor:
    """Return a batch's mean `true_class_rank`, as a metric for a Learner. Lower is better.

    Args:
        scores: `(B,C,...)` logits or probabilities.
        target: `(B,...)` class ids.
    """
    return _mean_over_labelled(scores, target, lambda ranks: ranks)


vars(mean_rank)["higher_is_better"] = False


class TopKAccuracy:
    """The fraction of samples whose true class is among the `k` highest scores.

    It is a metric for a Learner, with the column `top<k>_accuracy`. Ties count as misses.

    Args:
        k: How many of the highest scores count as a hit.
    """

    higher_is_better = True

    def __init__(self, k: int = 5) -> None:
        if k < 1:
            raise InputError(f"k must be 1 or more, not {k}.")
        self.k, self.__name__ = k, f"top{k}_accuracy"

    def __call__(self, scores: Tensor, target: Tensor) -> Tensor:
        return _mean_over_labelled(scores, target, lambda ranks: ranks <= self.k)
