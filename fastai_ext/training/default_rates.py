"""The learning rates of a fit that is given none."""

from fastai.basic_train import Learner
from fastai.torch_core import get_model

from fastai_ext.models.catalogue import Kind
from fastai_ext.models.defaults import defaults_for, group_rates
from fastai_ext.models.foreign import as_segmenter

__all__ = ["default_rates"]


def default_rates(learn: Learner) -> list[float]:
    """Return a rate for each layer group: the head's for the last, and less for the backbone."""
    segmenter = as_segmenter(get_model(learn.model))
    if (usual := segmenter.defaults) is None:
        usual = defaults_for(Kind.CONVOLUTIONAL, pretrained=False)
        return group_rates(len(learn.layer_groups), usual.lr, usual.backbone_lr_factor, 1)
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
