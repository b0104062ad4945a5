"""The learning rates of a fit that is given none."""

from fastai.basic_train import Learner
from fastai.torch_core import get_model

from fastai_ext.models.defaults import group_rates
from fastai_ext.models.foreign import as_segmenter

__all__ = ["UNSET_RATE", "default_rates"]

# An object of its own, so that `is` tells the default from a 1e-2 that a caller passes.
UNSET_RATE = float("1e-2")


def default_rates(learn: Learner) -> float | list[float]:
    """Return 1e-2, or for our models on a plain transformer a rate for each layer group."""
    segmenter = as_segmenter(get_model(learn.model))
    if (usual := segmenter.defaults) is None:
        return UNSET_RATE
    *groups, _ = segmenter.layer_groups()
    *rates, head = group_rates(
        len(groups) + 1, usual.lr, usual.backbone_lr_factor, usual.layer_decay
    )
    rate_of = {
        weight: rate
        for group, rate in zip(groups, rates, strict=True)
        for weight in group.parameters()
    }
    # The Learner may be split otherwise. A group with any of the backbone gets the backbone's rate.
    return [
        max((rate_of[weight] for weight in group.parameters() if weight in rate_of), default=head)
        for group in learn.layer_groups
    ]
