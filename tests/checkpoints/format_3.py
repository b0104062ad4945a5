"""A fit with many kinds of state, which tests/checkpoints/stored has in format 3.

Commit 0463f02 trained it for one epoch, lengthened it to three, and was interrupted in epoch 1,
batch 5. `rows.json` is the table with which that commit ended it.
"""

from fastai.torch_core import add_metrics

import fastai_ext as fx
from tests.learners import tiny_learner


class MeanLoss(fx.LearnerMetrics):
    def __init__(self, learn):
        super().__init__(learn, ["mean_loss"])

    def _reset(self):
        self.mean = fx.RunningAverage()

    def on_backward_begin(self, last_loss, **kwargs):
        self.mean.update(last_loss)

    def on_epoch_end(self, last_metrics, **kwargs):
        return add_metrics(last_metrics, self.mean.value)


def fit(path, epochs, *callbacks):
    """Start or resume the fit, and return its table without the times."""
    learn = tiny_learner(path, n_train=28, plain=True)
    options = {"lr": 0.05, "accumulate": 2, "clip": 0.1, "ema": 0.9, "checkpoint_every": 1}
    callbacks = [MeanLoss(learn), *callbacks]
    result = fx.fit_and_log(
        learn, "valid_loss", "run", epochs, resume=True, seed=0, callbacks=callbacks, **options
    )
    return [list(row.values())[:-1] for row in result.history]
