"""Two owners of a file or of the rate are refused before the first batch, or cooperate."""

from contextlib import suppress
from functools import partial

import pytest
from fastai import callbacks as stock
from fastai.callback import Callback
from fastai.train import AccumulateScheduler

import fastai_ext as fx
from tests.learners import FailAt, Preempted, assert_same_run, contents, tiny_learner


@pytest.mark.parametrize(
    ("rival", "message"),
    [
        (partial(stock.SaveModelCallback, name="Run"), "SaveModelCallback and .* both write 'run'"),
        (partial(stock.CSVLogger, filename="run"), "CSVLogger and .* both write 'run'"),
        (partial(fx.Checkpointer, save="run"), "both write 'run'"),
        (partial(fx.RunLogger, save="run"), "both write 'run'"),
        (partial(stock.OneCycleScheduler, lr_max=1e-3), "both set the learning rate"),
        (partial(fx.ScheduleLR, schedule=fx.Polynomial()), "both set the learning rate"),
        (AccumulateScheduler, "both set the batches in a step"),
        (fx.Autocast, "both set the precision"),
    ],
)
@pytest.mark.filterwarnings("ignore:precision is bf16")
def test_a_rival_is_refused_before_a_file_changes(tmp_path, rival, message):
    fx.fit_and_log(tiny_learner(tmp_path), "valid_loss", "run", 1)
    before, learn = contents(tmp_path), tiny_learner(tmp_path, callback_fns=[rival])
    with pytest.raises(fx.InputError, match=message):
        fx.fit_and_log(learn, "valid_loss", "run", 1, accumulate=2, precision="bf16")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_batch_end"])
def test_a_users_own_schedule_is_refused_at_once(tmp_path, hook):
    learn = tiny_learner(tmp_path)
    own = type("Own", (Callback,), {hook: lambda self, **state: setattr(learn.opt, "lr", 1e-3)})
    with pytest.raises(fx.InputError, match="both set the learning rate.*no_one_cycle"):
        fx.fit_and_log(learn, "valid_loss", callbacks=[own()])
    fx.fit_and_log(learn, "valid_loss", epochs=1, callbacks=[own()], no_one_cycle=True)
    assert learn.recorder.lrs[-1] == 1e-3


def with_plateau(folder, *more):
    learn = tiny_learner(folder)
    plateau = stock.ReduceLROnPlateauCallback(learn, patience=0, factor=0.5, min_delta=9, min_lr=0)
    options = {"lr": 0.01, "schedule": fx.Polynomial(), "resume": True, "seed": 0}
    with suppress(Preempted):
        fx.fit_and_log(
            learn, "valid_loss", "run", 4, callbacks=[plateau, *more], checkpoint_every=1, **options
        )
    return learn


@pytest.mark.parametrize("failure", [(3, 0), (2, 2)])
def test_a_lowered_rate_scales_the_schedule_also_after_a_resume(tmp_path, failure):
    halvings = [0] * 8 + [1] * 4 + [2] * 4  # the first epoch is an improvement
    expected = [0.01 * (1 - step / 16) ** 0.9 / 2**n for step, n in enumerate(halvings)]
    assert with_plateau(tmp_path / "whole").recorder.lrs == pytest.approx(expected)
    with_plateau(tmp_path / "broken", FailAt(*failure))
    with_plateau(tmp_path / "broken")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_lr_find_is_not_overridden_by_a_schedule(tmp_path):
    learn = tiny_learner(tmp_path, callback_fns=[partial(fx.ScheduleLR, schedule=fx.Flat())])
    learn.lr_find(1e-6, 1e-2, num_it=4, stop_div=False)
    assert learn.recorder.lrs == pytest.approx([1e-6, 1e-5, 1e-4, 1e-3])
