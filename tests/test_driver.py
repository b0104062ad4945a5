import math
import sys

import pytest
import torch
from fastai.callback import Callback

import fastai_ext as fx
from tests.learners import (
    Scripted,
    assert_same_weights,
    contents,
    first_logit,
    read_rows,
    saved_weights,
    tiny_learner,
)


def scripted_run(path, scores, monitor="score", name="score", **options):
    learn = tiny_learner(path, n_train=4)
    return fx.fit_and_log(
        learn, monitor, epochs=len(scores), callbacks=[Scripted(learn, scores, name)], **options
    )


@pytest.mark.parametrize(
    ("name", "best"), [("rank1_acc", 1), ("real_time_iou", 1), ("mean_rank", 0), ("top5_err", 0)]
)
def test_the_name_decides_which_way_is_better(tmp_path, name, best):
    assert scripted_run(tmp_path, [1, 2], name, name).best_epoch == best


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_files_the_result_and_the_learner_agree(tmp_path):
    learn = tiny_learner(tmp_path, metrics=[first_logit])
    model, loader, attributes = learn.model, learn.data.train_dl, set(vars(learn))
    column = Scripted(learn, [0.1, 1 / 3, 0.2], 'a,"b"')
    result = fx.fit_and_log(learn, 'a,"b"', "exp/a", 3, callbacks=[column])

    rows = read_rows(tmp_path / "exp" / "a.csv")
    assert list(rows[0]) == ["epoch", "train_loss", "valid_loss", "first_logit", 'a,"b"', "time"]
    assert [{key: float(cell) for key, cell in row.items()} for row in rows] == result.history
    assert (result.best_epoch, result.best_score) == (1, 1 / 3)
    assert names(tmp_path / "models" / "exp") == ["a.pth", "a_1.pth", "a_2.pth"]
    assert "Epoch 2: train_loss" in result.log_path.read_text()

    assert (learn.model, learn.data.train_dl, learn.callbacks) == (model, loader, [])
    assert set(vars(learn)) - attributes == {"opt", "recorder", "scripted"}
    assert_same_weights(learn.model, saved_weights(result.checkpoint_paths[-1]))
    assert learn.load("exp/a").validate()[0] == result.history[1]["valid_loss"]


@pytest.mark.parametrize(
    ("name", "monitor", "mode", "best"),
    [
        ("object-P.A.", "object-P.A", "auto", 2),
        ("mIoU", "miou", "auto", 2),
        ("error_rate", "error_rate", "auto", 1),
        ("part_loss", "Part Loss", "auto", 1),
        ("score", "score", "min", 1),
    ],
)
def test_a_best_model_is_written_for_a_loosely_named_monitor(tmp_path, name, monitor, mode, best):
    result = scripted_run(tmp_path, [math.nan, -1, 5, 5], monitor, name, mode=mode, keep="all")
    assert result.best_epoch == best
    assert_same_weights(
        saved_weights(result.best_path), saved_weights(result.checkpoint_paths[best])
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "miou"}, "train_loss, valid_loss"),
        ({"mode": "best"}, "mode"),
        ({"epochs": 0}, "epochs"),
        ({"start_epoch": 9}, "start_epoch=9"),
        ({"start_epoch": 2}, "bestmodel_1.pth"),
        ({"load": "absent"}, "absent.pth"),
        ({"lr": [1, 2, 3]}, "layer groups"),
        ({"keep": 0}, "keep"),
        ({"pct_start": 2}, "pct_start"),
        ({"precision": "int8"}, "precision"),
        ({"trackers": ["mlfow"]}, "Did you mean 'mlflow'"),
    ],
)
def test_a_mistake_is_refused_before_the_first_batch_and_harms_nothing(tmp_path, options, message):
    fx.fit_and_log(tiny_learner(tmp_path), "valid_loss", epochs=1)
    before, learn = contents(tmp_path), tiny_learner(tmp_path)
    with pytest.raises(fx.FastaiExtError, match=message):
        fx.fit_and_log(learn, **{"monitor": "valid_loss", "epochs": 3, **options})
    assert contents(tmp_path) == before
    assert_same_weights(learn.model, tiny_learner(tmp_path).model)


def test_without_a_validation_set_the_training_loss_is_monitored(tmp_path):
    learn = tiny_learner(tmp_path, n_val=0, metrics=[first_logit])
    with pytest.raises(fx.InputError, match="no validation set"):
        fx.fit_and_log(learn, "first_logit")
    result = fx.fit_and_log(learn, "train_loss", epochs=1, clip=1.0)
    assert [bool(cell) for cell in read_rows(result.csv_path)[0].values()] == [1, 1, 0, 0, 1, 1]


def test_validating_less_often_still_validates_last(tmp_path):
    result = fx.fit_and_log(tiny_learner(tmp_path), "valid_loss", epochs=3, validate_every=2)
    assert [row["valid_loss"] is not None for row in result.history] == [False, True, True]


def test_a_fresh_run_reads_load_and_then_moves_the_old_files_aside(tmp_path, capsys):
    old = scripted_run(tmp_path, [1, 2, 3])
    before, weights = contents(tmp_path), saved_weights(old.best_path)
    learn = tiny_learner(tmp_path)
    fx.fit_and_log(learn, "valid_loss", epochs=1, lr=0, load="bestmodel")
    assert torch.equal(learn.model[0].weight, weights["0.weight"])
    aside = tmp_path / "bestmodel.previous" / "1"
    assert str(aside) in capsys.readouterr().out
    assert {path.name: data for path, data in contents(aside).items()} == {
        path.name: data for path, data in before.items()
    }
    assert names(tmp_path / "models") == ["bestmodel.pth", "bestmodel_0.pth"]


@pytest.mark.parametrize(
    ("keep", "epochs"),
    [(1, [8]), (3, [6, 7, 8]), ("every:3", [2, 5, 7, 8]), ("powers_of_two", [0, 1, 3, 7, 8])],
)
def test_keep_bounds_the_checkpoints_and_spares_the_best(tmp_path, keep, epochs):
    scripted_run(tmp_path, [9] + [0] * 8, save="a", keep=keep)
    assert names(tmp_path / "models") == ["a.pth", *(f"a_{epoch}.pth" for epoch in epochs)]


@pytest.mark.filterwarnings("ignore:.*another run")
def test_runs_with_like_names_leave_each_other_alone(tmp_path):
    for save in ("a_2", "a-v2"):
        scripted_run(tmp_path, [1, 2], save=save)
    others = contents(tmp_path)
    for _ in range(2):
        scripted_run(tmp_path, [1, 2, 3, 4, 5], save="a", keep=1)
    assert others.items() <= contents(tmp_path).items()

    scripted_run(tmp_path, [1], save="a_4")  # its best model needs the name of a's last checkpoint
    assert len(scripted_run(tmp_path, [0] * 5, save="a", keep=1, resume=True).history) == 5
    assert scripted_run(tmp_path, [0] * 5, save="a", keep=1, resume=True).best_score == 5


def test_a_folder_that_cant_be_written_is_found_first(tmp_path):
    (tmp_path / "models").write_text("a file")
    with pytest.raises(fx.CheckpointError, match="Can't write to .*models"):
        fx.fit_and_log(tiny_learner(tmp_path), "valid_loss")


class Poison(Callback):
    _order = -1000

    def __init__(self, model, where):
        self.model, self.where = model, where

    def on_loss_begin(self, epoch, num_batch, train, last_output, **kwargs):
        if epoch == 1 and (
            num_batch == 2 if self.where == "training" else self.where == "validation" and not train
        ):
            return {"last_output": last_output * math.nan}
        return None

    def on_epoch_end(self, epoch, **kwargs):
        if epoch == 1 and self.where == "weights":
            self.model[0].bias.data[0] = math.inf


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("training", "epoch 1, batch 2"),
        ("validation", "validation.*epoch 1, batch 0"),
        ("weights", "0.bias"),
    ],
)
def test_a_non_finite_value_stops_the_run_and_is_never_saved(tmp_path, where, message):
    learn = tiny_learner(tmp_path)
    with pytest.raises(fx.NonFiniteError, match=message):
        fx.fit_and_log(learn, "valid_loss", "a", 3, callbacks=[Poison(learn.model, where)])
    assert names(tmp_path / "models") == ["a.pth", "a_0.pth"]
    assert len(read_rows(tmp_path / "a.csv")) == 1


def test_the_parsers_have_their_fixed_defaults(monkeypatch):
    assert vars(fx.basic_broden_parser().parse_args(["a"])) == {
        "save": "a",
        "epochs": 60,
        "start_epoch": 0,
        "resnet": 34,
        "lr": 1e-4,
        "wd": None,
        "bs": 64,
        "size": 128,
        "load": None,
        "no_one_cycle": False,
        "pretrained": False,
        "pct_start": 0.3,
        "root": "unifiedparsing/broden_dataset",
    }
    monkeypatch.setattr(
        sys, "argv", ["script", "--data-path", "d", "--data", "x", "--skip-lateral"]
    )
    args, remaining = fx.get_args()
    assert (vars(args), remaining) == (
        {"data_path": "d", "loss": "ce", "skip_lateral": True},
        ["--data", "x"],
    )
