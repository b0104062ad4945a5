"""Patch `plot_multi_top_losses`, which calls `np.nonzero` on a single label."""

import io
from contextlib import redirect_stdout
from copy import copy
from functools import wraps
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import one_hot

from fastai_ext.compat.patch import Patch, raises

__all__ = ["PATCHES"]


def _refuses_single_labels(learner: Any) -> bool:
    loader = SimpleNamespace(dataset=np.zeros(1))
    data = SimpleNamespace(c=1, classes=["a"], dl=lambda ds_type: loader, valid_ds=[0])
    scores, truth, losses = torch.ones(1, 1), torch.zeros(1, dtype=torch.long), torch.ones(1)
    interp = learner.ClassificationInterpretation(SimpleNamespace(data=data), scores, truth, losses)
    with redirect_stdout(io.StringIO()):
        # Before 2.1, numpy takes the label, and fastai fails on the result.
        return raises((ValueError, IndexError), lambda: interp.plot_multi_top_losses(samples=0))


def _accept_single_labels(learner: Any) -> None:
    original = learner.ClassificationInterpretation.plot_multi_top_losses

    @wraps(original)
    def plot_multi_top_losses(self: Any, *args: Any, **kwargs: Any) -> Any:
        view = copy(self)
        if self.y_true.ndim == 1:
            view.y_true = one_hot(self.y_true.long(), self.data.c)
        # fastai looks these losses up by sample, so they must not come sorted or flattened.
        by_sample = self.losses.reshape(len(self.y_true), -1).squeeze(1)
        view.top_losses = lambda k=None: (by_sample, None)
        return original(view, *args, **kwargs)

    learner.ClassificationInterpretation.plot_multi_top_losses = plot_multi_top_losses


PATCHES = [
    Patch(
        "multi_top_losses",
        "plot_multi_top_losses fails on data with one label for each image.",
        module="fastai.vision.learner",
        needed=_refuses_single_labels,
        apply=_accept_single_labels,
    )
]
