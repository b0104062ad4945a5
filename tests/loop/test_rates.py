import shutil
from itertools import pairwise

import pytest

import fastai_ext as fx
from fastai_ext.loop.rates import Rates
from tests.checkpoints import format_1
from tests.learners import FailAt, Preempted, Scripted, assert_same_run, tiny_learner
from tests.processes import FIXTURES


def run(path, epochs, *callbacks, scores=range(20), n_train=16, **options):
    learn = tiny_learner(path, n_train=n_train)
    options = {"resume": True, "seed": 0, "lr": 0.5, **options}
    callbacks = [Scripted(learn, scores), *callbacks]
    result = fx.fit_and_log(learn, "score", "run", epochs, callbacks=callbacks, **options)
    return result, [rate / 0.5 for rate in learn.recorder.lrs]


def test_rows_and_the_best_model_stay_and_the_factors_are_those_used(tmp_path):
    scores = [1, 5, 2, 3, 5, 6]
    first, used = run(tmp_path, 2, scores=scores)
    table, best = first.csv_path.read_bytes(), first.best_path.read_bytes()
    second, more = run(tmp_path, 5, scores=scores, validate_every=2)
    assert (second.best_epoch, second.best_path.read_bytes()) == (1, best)
    assert [row["valid_loss"] is None for row in second.history[2:]] == [True, False, False]
    third, last = run(tmp_path, 6, scores=scores)
    assert third.best_epoch == 5
    assert third.csv_path.read_bytes().startswith(table)
    assert third.rate_factors == used + more + last == run(tmp_path, 6)[0].rate_factors
    assert 0.1 <= max(more) <= 0.5
    assert not (tmp_path / "run.previous").exists()


@pytest.mark.parametrize("finished", [True, False])
def test_a_run_that_is_killed_after_lengthening_ends_the_same(tmp_path, finished):
    if finished:
        run(tmp_path / "whole", 2, ema=0.9)
    else:
        with pytest.raises(Preempted):
            run(tmp_path / "whole", 3, FailAt(2), ema=0.9)
    shutil.copytree(tmp_path / "whole", tmp_path / "broken")
    whole, _ = run(tmp_path / "whole", 5, ema=0.9)
    for epoch in (2, 3):
        with pytest.raises(Preempted):
            run(tmp_path / "broken", 5, FailAt(epoch), ema=0.9)
    assert run(tmp_path / "broken", 5, ema=0.9)[0].rate_factors == whole.rate_factors
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    run(tmp_path / "broken", 5, ema=0.9, resume=False, start_epoch=4)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize("schedule", [fx.Flat(), lambda step, total: 0.5**step])
def test_a_schedule_that_ignores_the_length_just_goes_on(tmp_path, schedule):
    run(tmp_path / "whole", 3, schedule=schedule)
    for epochs in (2, 3):
        run(tmp_path / "parts", epochs, schedule=schedule)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("no_one_cycle", [False, True])
def test_a_run_that_stopped_early_gets_its_patience_anew(tmp_path, no_one_cycle):
    options = {"scores": [9, 1, 1, 2, 3, 1, 1, 1], "patience": 2, "no_one_cycle": no_one_cycle}
    lengths = [len(run(tmp_path, epochs, **options)[0].history) for epochs in (5, 5, 8, 8)]
    assert lengths == [3, 3, 7, 7]


def test_a_run_goes_on_with_fewer_samples(tmp_path):
    with pytest.raises(Preempted):
        run(tmp_path, 2, FailAt(1))
    with pytest.warns(UserWarning, match=r"had 4 batch\(es\), and now has 3"):
        result, used = run(tmp_path, 2, n_train=15)
    assert used == [fx.OneCycle()(step, 6) for step in (3, 4, 5)] == result.rate_factors[4:]


def test_a_format_1_run_is_lengthened(tmp_path):
    shutil.copytree(FIXTURES / "checkpoint_1", tmp_path / "models")
    learn, options = tiny_learner(tmp_path, plain=True), format_1.DRIVEN["function"]
    result = fx.fit_and_log(learn, "valid_loss", "function", 6, lr=0.05, resume=True, **options)
    assert result.rate_factors[:4] == [1, 7 / 8, 6 / 8, 5 / 8]
    assert (len(result.rate_factors), max(result.rate_factors[4:]) <= 5 / 8) == (12, True)


def test_fastais_own_cycle_is_not_lengthened(tmp_path):
    learn = tiny_learner(tmp_path)
    learn.fit_one_cycle(1, callbacks=[fx.Checkpointer(learn)])
    with pytest.raises(fx.CheckpointError, match="start_epoch=1"):
        learn.fit_one_cycle(2, callbacks=[fx.Checkpointer(learn, resume=True)])


@pytest.mark.parametrize("schedule", [fx.OneCycle(), fx.FlatCosine(warmup=0.1), fx.Polynomial()])
@pytest.mark.parametrize("done", [100, 2000, 4000])
@pytest.mark.parametrize("total", [4100, 8000, 20_000])
def test_the_rate_neither_jumps_nor_stays_at_zero(schedule, done, total):
    (rates := Rates()).schedule = schedule
    rates.lengthen(done=done, old_total=4000, total=total)
    old = [schedule(step, 4000) for step in range(done - 1, 4000)]
    new = [rates.at(step, total) for step in range(done, total)]
    assert 0.0999 < max(new) < max(0.5, *old) + 1e-9
    assert max(abs(after - before) for before, after in pairwise([old[0], *new])) < 0.01
    assert new[-1] == schedule(total - 1, total)
