"""Classification metrics that look past the best class."""

from torch import Tensor

from fastai_ext.errors import InputError

__all__ = ["TopKAccuracy", "mean_rank", "true_class_rank"]


def true_class_rank(scores: Tensor, target: Tensor) -> Tensor:
    """Return each target's place among its `(B,C,...)` scores, from 1 for the best.

    A tie or a NaN counts against the target, so a model that says nothing scores nothing.
    """
    index = target.reshape(len(scores), 1, *scores.shape[2:]).long()
    return (~(scores < scores.gather(1, index))).sum(1)


def mean_rank(scores: Tensor, target: Tensor) -> Tensor:
    """Average `true_class_rank` over a batch, for `metrics=`."""
    return true_class_rank(scores, target).float().mean()


vars(mean_rank)["higher_is_better"] = False


class TopKAccuracy:
    """The share of targets among the `k` best classes, for `metrics=`: column `top<k>_accuracy`."""

    higher_is_better = True

    def __init__(self, k: int = 5) -> None:
        if k < 1:
            raise InputError(f"k must be 1 or more, not {k}.")
        self.k, self.__name__ = k, f"top{k}_accuracy"

    def __call__(self, scores: Tensor, target: Tensor) -> Tensor:
        return (true_class_rank(scores, target) <= self.k).float().mean()
