import copy
import random
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from fastai.basic_train import Learner, LearnerCallback
from fastai.callbacks import ReduceLROnPlateauCallback
from fastai.vision import get_transforms
from torch import nn

import fastai_ext as fx
from tests.learners import (
    FailAt,
    Preempted,
    Scripted,
    assert_same_run,
    assert_same_weights,
    contents,
    first_logit,
    stock_lists,
    tiny_learner,
)


class Stateful(LearnerCallback):
    """Keeps every kind of state, without a `state_dict`, and lets all of it shape the weights."""

    def __init__(self, learn, steps=0):
        super().__init__(learn)
        self.steps, self.trace, self.average = steps, np.zeros(2), copy.deepcopy(learn.model)
        self.generators = [
            random.Random(0),
            np.random.default_rng(0),
            torch.Generator().manual_seed(0),
        ]

    def on_step_end(self, **kwargs):
        python, numpy, cpu = self.generators
        self.steps += 1
        self.trace += (
            python.random()
            + numpy.random()
            + float(torch.rand((), generator=cpu))
            + random.random()
            + np.random.rand()
        )
        own, averaged = self.learn.model[0].bias.data, self.average[0].bias.data
        own += 1e-4 * (self.steps + self.trace[0] + averaged.lerp_(own, 0.5))


class Unfreezer(LearnerCallback):
    def on_train_begin(self, **kwargs):
        assert not self.learn.model[0].weight.requires_grad

    def on_epoch_begin(self, epoch, **kwargs):
        if epoch == 1:
            self.learn.unfreeze()


class RareBranch(nn.Sequential):
    def forward(self, x):
        return self[0](x) + (self[1](x) if self.training and random.random() < 0.3 else 0)


def with_callback(make, frozen=False):
    def build(path, scenes):
        learn = tiny_learner(path)
        if frozen:
            learn.freeze()
        learn.callbacks.append(make(learn))
        return learn

    return build


def rare_branch(path, scenes):
    learn = tiny_learner(path)
    return Learner(
        learn.data, RareBranch(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)), loss_func=learn.loss_func
    )


def stock_augmentation(path, scenes):
    lists = stock_lists(scenes).transform(get_transforms(), size=16, tfm_y=True)
    data = lists.databunch(path, 4, num_workers=1, collate_fn=fx.ScaleJitter([8, 12]))
    torch.manual_seed(0)
    return Learner(data, nn.Conv2d(3, 6, 1))


def own_bunch(path, scenes):
    data = fx.segmentation_bunch(fx.open_dataset(scenes), bs=4, num_workers=0, path=path)
    torch.manual_seed(0)
    return Learner(data, nn.Conv2d(3, 6, 1))


def tiny(**options):
    return lambda path, scenes: tiny_learner(path, **options)


SETUPS = {
    "one-cycle": (tiny(metrics=[first_logit]), {"lr": slice(1e-3, 1e-2)}),
    "no seed": (tiny(), {"seed": None}),
    "flat SGD": (
        tiny(opt_func=partial(torch.optim.SGD, momentum=0.9), true_wd=False),
        {"no_one_cycle": True},
    ),
    "polynomial, accumulated": (
        tiny(),
        {"schedule": fx.Polynomial(warmup=0.1), "accumulate": 3, "clip": 0.1},
    ),
    "fp16, fused": (
        tiny(opt_func=partial(torch.optim.Adam, fused=True)),
        {"precision": "fp16", "channels_last": True},
    ),
    "averaged": (with_callback(Unfreezer, frozen=True), {"ema": 0.6, "accumulate": 2}),
    "averaged, fp16": (tiny(), {"ema": 0.999, "precision": "fp16", "channels_last": True}),
    "persistent workers": (tiny(workers=2, loader={"persistent_workers": True}), {}),
    "own generator": (tiny(loader={"generator": torch.Generator()}), {}),
    "stateful callback": (with_callback(Stateful), {}),
    "plateau": (
        with_callback(partial(ReduceLROnPlateauCallback, min_delta=9, min_lr=0)),
        {"no_one_cycle": True},
    ),
    "unfreezing": (with_callback(Unfreezer, frozen=True), {}),
    "rare branch": (rare_branch, {}),
    "stock augmentation": (stock_augmentation, {}),
    "own bunch": (own_bunch, {}),
}


@pytest.mark.parametrize("name", ["persistent workers", "stock augmentation"])
@pytest.mark.parametrize(
    "start_method", [pytest.param("spawn", marks=pytest.mark.slow)], indirect=True
)
def test_a_run_with_spawned_workers_ends_bit_identical(tmp_path, scenes, name, start_method):
    interrupt_and_compare(tmp_path, scenes, name, [(2, 1, 1)])  # each worker imports torch anew


@pytest.mark.parametrize("name", SETUPS)
def test_an_interrupted_run_ends_bit_identical(tmp_path, scenes, name):
    """Half of the interruptions go back to an epoch's start, and half to a save within it."""
    stops = [(0, 1, None), (0, 1, 1), (2, 1, None), (2, "validation", 1)]
    interrupt_and_compare(tmp_path, scenes, name, stops)


def interrupt_and_compare(tmp_path, scenes, name, stops):
    build, options = SETUPS[name]

    def run(folder, *callbacks, every=None):
        learn = build(tmp_path / folder, scenes)
        fx.fit_and_log(
            learn,
            "valid_loss",
            "run",
            4,
            callbacks=callbacks,
            checkpoint_every=every,
            **{"resume": True, "seed": 3, **options},
        )
        return learn

    whole = run("whole")
    for epoch, batch, every in stops:
        with pytest.raises(Preempted):
            run("broken", FailAt(epoch, batch), every=every)
        fx.seed_everything(epoch)
    assert_same_weights(run("broken").model, whole.model)
    assert_same_weights(run("broken").model, whole.model)  # finished, it only loads
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize("every", [None, 1])
def test_the_checkpointer_and_the_logger_work_as_ordinary_callbacks(tmp_path, every):
    def run(folder, *callbacks):
        learn = tiny_learner(tmp_path / folder)
        own = [
            fx.RunLogger(learn, "run"),
            fx.Checkpointer(learn, save="run", resume=True, checkpoint_every=every),
        ]
        fx.seed_everything(0)
        learn.fit_one_cycle(4, 1e-2, callbacks=[*own, *callbacks])

    run("whole")
    with pytest.raises(Preempted):
        run("broken", FailAt(2))
    run("broken")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def scored_run(path, scores=(1, 5, 2, 3), **options):
    learn = tiny_learner(path)
    options = {"save": "run", "epochs": 4, "seed": 0, "resume": True, **options}
    return fx.fit_and_log(learn, "score", callbacks=[Scripted(learn, scores)], **options)


@pytest.fixture
def twins(tmp_path):
    """Return a run's folder, and a copy to damage."""

    def make(**options):
        scored_run(tmp_path / "whole", **options)
        return tmp_path / "whole", shutil.copytree(tmp_path / "whole", tmp_path / "copy")

    return make


@pytest.mark.parametrize("no_one_cycle", [False, True])
def test_start_epoch_goes_back_and_keeps_what_came_later(twins, no_one_cycle):
    whole, other = twins(keep="all", no_one_cycle=no_one_cycle)
    scored_run(other, resume=False, start_epoch=1, no_one_cycle=no_one_cycle)
    assert_same_run(whole, other)
    aside = sorted(path.name for path in contents(other / "run.previous"))
    assert aside == ["run.csv", "run.pth", "run_1.pth", "run_2.pth", "run_3.pth"]


def test_start_epoch_continues_from_load_and_may_lengthen_a_run(tmp_path):
    first = scored_run(tmp_path, epochs=2)
    assert len(scored_run(tmp_path, resume=False, start_epoch=2).history) == 4
    other = scored_run(tmp_path, save="other", start_epoch=3, load=first.best_path)
    assert [row["epoch"] for row in other.history] == [3]


def flip_a_bit(content):
    middle = content.index(b"/data/0") + 200
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize(
    "damage", [lambda content: content[: len(content) // 2], lambda content: b"", flip_a_bit]
)
@pytest.mark.parametrize("scores", [(1, 5, 2, 3), (5, 1, 2, 9)])
def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(twins, damage, scores):
    whole, other = twins(scores=scores)
    newest = other / "models" / "run_3.pth"
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match="run_3.pth is damaged"):
        scored_run(other, scores)
    assert_same_run(whole, other)


def test_the_csv_and_the_best_model_are_made_to_agree_with_the_checkpoint(twins):
    whole, other = twins()
    (other / "run.csv").write_text("epoch\n0\n0\n")
    shutil.copy(other / "models" / "run_3.pth", other / "models" / "run.pth")
    (other / "models" / ".run_4.pth.123.partial").touch()
    with pytest.warns(UserWarning, match="run.csv is damaged"):
        scored_run(other)
    assert_same_run(whole, other)
    assert sorted(path.name for path in contents(other / "models")) == [
        "run.pth",
        "run_2.pth",
        "run_3.pth",
    ]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda learn: learn.metrics.append(first_logit), {}, "columns.*first_logit"),
        (lambda learn: learn.freeze(), {}, "layer groups"),
        (
            lambda learn: setattr(learn.data, "batch_size", 2),
            {},
            "batches in an epoch was 4, and is now 8",
        ),
        (id, {"no_one_cycle": True}, "schedule was OneCycle.*now flat"),
        (id, {"pct_start": 0.5}, "pct_start=0.5"),
        (id, {"lr": 0.5}, "lr was"),
        (id, {"ema": 0.9}, "ema was 0.0, and is now 0.9"),
        (id, {"epochs": 1}, "epochs.*was 2, and is now 1"),
    ],
)
def test_a_change_is_named_and_harms_nothing(tmp_path, change, options, message):
    fx.fit_and_log(tiny_learner(tmp_path), "valid_loss", epochs=2)
    before, learn = contents(tmp_path), tiny_learner(tmp_path)
    change(learn)
    with pytest.raises(fx.CheckpointError, match=message):
        fx.fit_and_log(learn, "valid_loss", **{"epochs": 2, "resume": True, **options})
    assert contents(tmp_path) == before


def test_a_checkpoint_from_a_newer_version_is_refused_by_name(tmp_path):
    newest = scored_run(tmp_path).checkpoint_paths[-1]
    state = torch.load(newest, weights_only=True)
    state["opt"]["fastai_ext"] = {"format": 99}
    torch.save(state, newest)
    with pytest.raises(fx.CheckpointError, match="run_3.pth has checkpoint format 99"):
        scored_run(tmp_path)
