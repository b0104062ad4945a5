from functools import partial

import pytest

import fastai_ext as fx
from fastai_ext.metrics.direction import guess_higher_is_better
from tests.learners import FailAt, Preempted, Scripted, first_logit, tiny_learner


@pytest.mark.parametrize(
    "name",
    [
        "part_loss",
        "DiceLoss",
        "l1loss",
        "logloss",
        "segloss",
        "confloss",
        "error_rate",
        "RMSE",
        "top5-err",
        "valMAE",
    ],
)
def test_a_loss_or_an_error_is_minimised(name):
    assert not guess_higher_is_better(name)


@pytest.mark.parametrize("name", ["blossom_iou", "gloss_acc", "terror_f1", "berry_dice", "mIoU"])
def test_a_word_that_only_holds_one_is_not(name):
    assert guess_higher_is_better(name)


def run(path, name, stated=None, *more, **options):
    column = Scripted(learn := tiny_learner(path), [2, 9, 1, 4], name)
    column.higher_is_better = stated
    return fx.fit_and_log(learn, name, epochs=4, patience=9, callbacks=[column, *more], **options)


def test_a_guess_is_announced_once(tmp_path, capsys):
    result = run(tmp_path, "blossom_iou")
    assert (result.best_epoch, result.mode) == (1, "max")
    assert capsys.readouterr().out.count("Maximising blossom_iou, going by its name") == 1


@pytest.mark.parametrize(
    ("name", "stated", "best"), [("drift", False, 2), ("loss_avoided", {"loss_avoided": True}, 1)]
)
def test_a_column_states_its_direction(tmp_path, capsys, name, stated, best):
    assert run(tmp_path, name, stated).best_epoch == best
    assert "going by its name" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("monitor", "mode"),
    [("mean_rank", "min"), ("top2_accuracy", "max"), ("data_time", "min"), ("grad_norm", "min")],
)
def test_our_own_columns_state_theirs(tmp_path, capsys, monitor, mode):
    learn = tiny_learner(tmp_path, callback_fns=[fx.DataTime])
    learn.data.valid_ds.masks.clamp_(max=2)
    learn.metrics = [first_logit, partial(fx.mean_rank), fx.TopKAccuracy(2)]
    assert fx.fit_and_log(learn, monitor, epochs=1, clip=1).mode == mode
    assert "going by its name" not in capsys.readouterr().out


def test_a_run_that_began_in_the_other_direction_goes_on_in_it(tmp_path):
    with pytest.raises(Preempted):
        run(tmp_path, "blossom_iou", None, FailAt(2), mode="min")
    with pytest.warns(UserWarning, match="began with mode='min' for blossom_iou"):
        assert run(tmp_path, "blossom_iou", resume=True).best_epoch == 2
