import pytest
from timm.optim import Lookahead
from torch.optim import RAdam

import fastai_ext as fx
from tests.compat.lookaheads import ById, Delegating, Listing, Stateful
from tests.learners import FailAt, Preempted, assert_same_run, assert_same_weights, tiny_learner


def ranger(groups):
    return Lookahead(RAdam(groups), k=3)


pytestmark = pytest.mark.parametrize("kind", [Listing, Stateful, Delegating, ById, ranger])


def test_a_run_resumes_as_if_it_had_never_stopped(tmp_path, kind):
    def run(folder, **options):
        learn = tiny_learner(tmp_path / folder, opt_func=kind)
        fx.fit_and_log(learn, "valid_loss", "run", 2, **options)

    run("whole")
    with pytest.raises(Preempted):
        run("stopped", callbacks=[FailAt(1)])
    run("stopped", resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")


def test_a_loaded_learner_takes_the_same_steps_at_a_new_rate(tmp_path, kind):
    def go_on(learn):
        learn.opt.lr = 0.05
        for _ in range(3):
            images, masks = next(iter(learn.data.valid_dl))
            learn.loss_func(learn.model(images), masks).backward()
            learn.opt.step()
            learn.opt.zero_grad()
        return learn.model

    first = tiny_learner(tmp_path, opt_func=kind, plain=True)
    first.fit_one_cycle(1)
    first.save("a")
    second = tiny_learner(tmp_path, opt_func=kind, plain=True).load("a")
    assert_same_weights(go_on(first), go_on(second))
