"""A call that is run again means the same run, and what it hands on says no more than it must."""

import random
import shutil
from contextlib import suppress

import numpy as np
import pytest
import torch
from fastai.basic_train import Learner
from fastai.callback import Callback
from torch import nn

import fastai_ext as fx
from fastai_ext.callbacks.checkpointer import CheckedStart
from fastai_ext.data.synthetic import write_scenes
from tests.learners import (
    FailAt,
    Pixels,
    Preempted,
    Scripted,
    assert_same_run,
    assert_same_weights,
    contents,
    saved_weights,
    stock_lists,
    tiny_learner,
)


def fit(learn, epochs=2, **options):
    options = {"resume": True, "seed": 0, **options}
    return fx.fit_and_log(learn, "valid_loss", "run", epochs, **options)


@pytest.mark.parametrize("split", ["train_ds", "valid_ds"])
@pytest.mark.parametrize("part", ["images", "masks"])
def test_other_samples_or_labels_are_not_the_same_run(tmp_path, split, part):
    fit(tiny_learner(tmp_path))
    before, learn = contents(tmp_path), tiny_learner(tmp_path)
    dataset = getattr(learn.data, split)
    setattr(dataset, part, getattr(Pixels(len(dataset), seed=9), part))
    with pytest.raises(fx.CheckpointError, match="other data.*start_epoch=2"):
        fit(learn)
    assert contents(tmp_path) == before
    with pytest.warns(UserWarning, match="The data has changed"):
        assert len(fit(learn, 3, resume=False, start_epoch=2).history) == 3


def test_a_finished_run_is_not_returned_for_data_that_has_changed(tmp_path):
    fit(tiny_learner(tmp_path, n_train=64))
    learn = tiny_learner(tmp_path, n_train=64)
    learn.data.train_ds.masks[-1, 0, -1, -1] = 255
    with pytest.raises(fx.CheckpointError, match="some samples differ.*more epochs"):
        fit(learn)


@pytest.mark.filterwarnings("ignore:The data has changed")
@pytest.mark.parametrize("told", [False, True], ids=["by its own check", "by the caller"])
def test_scores_on_other_validation_data_no_longer_count(tmp_path, told):
    def run(epochs, n_val, *callbacks, changed=False):
        learn = tiny_learner(tmp_path, n_train=8, n_val=n_val)
        more = [Scripted(learn, [9, 8, np.nan, 1, 2, 0, 0, 5]), *callbacks]
        more += [CheckedStart(has_other_validation=changed)] if told else []
        options = {"resume": True, "no_one_cycle": True, "patience": 2, "keep": "all"}
        return fx.fit_and_log(learn, "score", "run", epochs, callbacks=more, **options)

    run(2, 6)
    with pytest.raises(Preempted):  # before it has saved anything
        run(3, 7, FailAt(2), changed=True)
    assert run(3, 7).best_epoch == 0  # until an epoch has a score on the new data
    result = run(8, 7)
    assert (result.best_epoch, len(result.history)) == (4, 7)
    assert_same_weights(*map(saved_weights, (result.best_path, result.checkpoint_paths[4])))


def own_bunch(root, path):
    return fx.segmentation_bunch(fx.open_dataset(root), bs=2, num_workers=0, path=path)


def stock_bunch(root, path):
    return stock_lists(root).databunch(path, bs=2, num_workers=0)


@pytest.mark.parametrize("bunch", [own_bunch, stock_bunch])
def test_files_may_move_and_grow_but_not_be_replaced(tmp_path, bunch):
    def fit_on(root, epochs):
        model, loss = nn.Conv2d(3, 6, 1), fx.CrossEntropyLoss()
        return fit(Learner(bunch(root, tmp_path), model, loss_func=loss), epochs)

    many = write_scenes(tmp_path / "many", train=60, val=2, height=32, width=32)
    few = shutil.copytree(many, tmp_path / "few")
    for path in few.glob("*/train/scene_0[0-3]?.png"):
        path.unlink()
    fit_on(few, 1)
    with pytest.warns(UserWarning, match="has changed|An epoch had"):
        assert len(fit_on(many, 2).history) == 2
    other = write_scenes(tmp_path / "other", train=60, val=2, height=32, width=40)
    with pytest.raises(fx.CheckpointError, match="most of its training samples"):
        fit_on(other, 2)
    (many / "classes.txt").write_text("\n".join("abcdef"))
    with pytest.raises(fx.CheckpointError, match="its classes differ"):
        fit_on(many, 2)


def test_a_data_set_with_a_generator_of_its_own_resumes(tmp_path, monkeypatch):
    own = random.Random(0)
    monkeypatch.setattr(
        Pixels, "__getitem__", lambda it, i: (it.images[i] + own.random(), it.masks[i])
    )
    fit(tiny_learner(tmp_path), 1)
    assert len(fit(tiny_learner(tmp_path)).history) == 2


class Balanced(nn.Module):
    """A loss with a buffer, a counter, a helper and a submodule."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.tensor([1.0, 900.0, 1.0]), persistent=False)
        self.calls, self.norm, self.mean = 0, nn.BatchNorm2d(3), fx.RunningAverage()

    def forward(self, logits, masks):
        self.mean.update(logits.mean())
        self.calls += 1 + self.mean.value
        self.seen += logits.detach().argmax(1).flatten().bincount(minlength=3)
        logits = self.norm(logits) + self.norm.running_mean.clone().view(3, 1, 1) * self.calls
        return nn.functional.cross_entropy(logits, masks[:, 0], 1 / self.seen, ignore_index=255)


@pytest.mark.parametrize("every", [None, 1])
def test_a_loss_with_state_resumes_exactly(tmp_path, every):
    for name, failures in [("whole", []), ("broken", [FailAt(1, 2)]), ("broken", [])]:
        with suppress(Preempted):
            learn = tiny_learner(tmp_path / name, loss_func=Balanced())
            fit(learn, 3, callbacks=failures, checkpoint_every=every)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_a_finished_run_fills_its_matrices_again(tmp_path):
    def script():
        learn = tiny_learner(tmp_path)
        fit(learn, callbacks=(both := [fx.ConfusionMatrixClbk(3), fx.SegmentationMetrics(learn)]))
        return [callback.cm.matrix for callback in both], (learn.data.valid_ds.masks != 255).sum()

    (first, labelled), (second, _) = script(), script()
    assert first[0].sum() == labelled
    np.testing.assert_array_equal(first, second)


def test_metrics_of_one_name_get_a_column_each(tmp_path):
    metrics = [lambda *_: torch.tensor(7.0), lambda *_: torch.tensor(8.0)]
    [row] = fit(tiny_learner(tmp_path, metrics=metrics), 1).history
    assert (row["<lambda>"], row["<lambda>_2"]) == (7, 8)
    with pytest.raises(fx.InputError, match="several columns"):
        fx.fit_and_log(tiny_learner(tmp_path, metrics=metrics), "<lambda>")


def test_a_nan_in_an_input_is_not_blamed_on_the_rate(tmp_path):
    learn = tiny_learner(tmp_path)
    learn.data.train_ds.images[5, 0, 3, 3] = torch.nan
    with pytest.raises(fx.NonFiniteError, match="The batch's input holds a NaN"):
        fit(learn)


def test_the_best_model_holds_its_weights_and_nothing_else(tmp_path, recwarn):
    class Notify(Callback):
        def on_batch_end(self, last_input, **kwargs):
            self.token, self.preview = "not-a-real-token", last_input

    result = fit(learn := tiny_learner(tmp_path), 1, callbacks=[Notify()])
    assert b"not-a-real-token" in result.checkpoint_paths[0].read_bytes()
    written = torch.load(result.best_path)
    result.best_path.unlink()
    fit(learn, 1)
    for content in (written, torch.load(result.best_path)):
        assert content.keys() == {"model", "opt"}
        assert content["opt"] == {
            "fastai_ext": {"format": 4, "name": "run", "epoch": 0, "input": None}
        }
    assert_same_weights(tiny_learner(tmp_path).load("run").model, learn.model)
    assert not [warning for warning in recwarn if "optimizer" in str(warning.message)]


def test_the_best_model_is_the_last_resort(tmp_path):
    first = fit(tiny_learner(tmp_path), lr=1e-2, no_one_cycle=True)
    best = saved_weights(first.best_path)
    for path in first.checkpoint_paths:
        path.write_bytes(b"")
    learn = tiny_learner(tmp_path)
    with pytest.warns(UserWarning, match="Only the best model is whole|damaged"):
        again = fit(learn, 3, lr=0, wd=0, no_one_cycle=True)
    assert again.history[:2] == first.history
    assert torch.equal(learn.model[0].weight, best["0.weight"])


@pytest.mark.parametrize(
    ("backbone", "highest"), [("swin_tiny_patch4_window7_224", 1e-3), ("test_resnet", 2e-3)]
)
def test_a_backbone_gets_a_lower_rate_than_the_head(tmp_path, backbone, highest):
    options = (
        {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4} if "swin" in backbone else {}
    )
    model = fx.UPerNet(3, backbone, width=4, backbone_options=options)
    data, loss = tiny_learner(tmp_path, n_train=4).data, fx.CrossEntropyLoss()
    fit(
        learn := Learner(data, model, loss_func=loss, layer_groups=model.layer_groups()),
        1,
        no_one_cycle=True,
    )
    assert learn.opt._lr[0] <= highest < learn.opt._lr[1]
