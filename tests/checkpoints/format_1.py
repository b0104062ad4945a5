"""Fits whose format 1 state differs in kind from that of tests/fixtures/release_1.

tests/fixtures/checkpoint_1 holds what commit 39ccb73 left when each was interrupted in epoch 2,
and the validation losses of its unbroken runs.
"""

from dataclasses import dataclass

import numpy as np

import fastai_ext as fx
from fastai_ext.schedules import Schedule
from tests.learners import tiny_learner


@dataclass(frozen=True, kw_only=True)
class Halving(Schedule):
    every: int = 5

    def __call__(self, step, total):
        return 0.5 ** (step // self.every)


DRIVEN = {
    "fp16": {"precision": "fp16", "schedule": fx.OneCycle(pct_start=np.float32(0.4))},
    "function": {"schedule": lambda step, total: 1 - step / total, "accumulate": 2},
    "own_class": {"schedule": Halving()},
    "flat": {"no_one_cycle": True, "mode": "max"},
}
NAMES = [*DRIVEN, "fit_one_cycle"]


def fit(name, path, *callbacks, **changes):
    """Start or resume the fit `name`, and return its validation losses."""
    learn = tiny_learner(path, plain=True)
    if name in DRIVEN:
        options = {**DRIVEN[name], "callbacks": callbacks, "resume": True, **changes}
        history = fx.fit_and_log(learn, "valid_loss", name, 4, lr=0.05, **options).history
        return [row["valid_loss"] for row in history]
    checkpointer = fx.Checkpointer(learn, save=name, resume=True)
    learn.fit_one_cycle(4, 0.05, callbacks=[checkpointer, *callbacks], **changes)
    return [row[2] for row in checkpointer.history.rows]
