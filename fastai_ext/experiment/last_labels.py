"""Spare the final scores a second pass of the model over the validation split."""

import math
from typing import Any

import numpy as np
from fastai.callback import Callback
from torch import Tensor

from fastai_ext.base.devices import precision_on
from fastai_ext.base.distributed import group_size
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.experiment.components import choose_device
from fastai_ext.experiment.schema import Config
from fastai_ext.imaging.row_chunks import labels_at
from fastai_ext.loop.state_ids import stateless

__all__ = ["LastLabels"]

_MOST_PIXELS = 1 << 28  # a byte each


def _can_be_reused(config: Config, dataset: SegmentationData) -> bool:
    """Return whether validation gives, in order, all that the run's predictor would."""
    val, device = checked_split(dataset, "val"), choose_device(config.device)
    return (
        2 < len(dataset.classes) <= 256  # two classes are also scored by their probabilities
        and config.precision == precision_on(device, config.predict_precision)
        and not (config.data.window or config.callbacks or config.model.custom)
        and group_size() == 1
        and val.is_fixed
        and sum(map(math.prod, val.shapes)) <= _MOST_PIXELS
    )


@stateless
class LastLabels(Callback):
    """Keep the labels that the last epoch's validation predicts."""

    def __init__(self, config: Config, dataset: SegmentationData) -> None:
        self._epoch = config.epochs - 1 if _can_be_reused(config, dataset) else None
        self._labels: list[np.ndarray] = []

    def on_batch_end(
        self, last_output: Tensor, last_target: Tensor, train: bool, epoch: int, **kwargs: Any
    ) -> None:
        if not train and epoch == self._epoch:
            self._labels += list(
                labels_at(last_output, last_target.shape[-2:]).byte().cpu().numpy()
            )

    def of_epoch(self, epoch: int | None) -> list[np.ndarray] | None:
        """Return each image's labels, if they were kept from that epoch."""
        return self._labels if self._labels and epoch == self._epoch else None
