"""What the ranks of the distributed tests run. As a script, it is `exact_metrics`."""

import builtins
import gc
import math
import os
import signal
import sys
from functools import partialmethod
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from fastai.callback import Callback
from fastai.callbacks import SaveModelCallback
from fastai.torch_core import add_metrics
from torch.nn.parallel import DistributedDataParallel

import fastai_ext as fx
from fastai_ext.base.distributed import exchange
from tests.learners import Cramped, assert_same_weights, first_logit, tiny_learner

SHORTAGES = [("forward", 1), ("backward", 1), ("backward", 2)]


class VoidPixels(fx.LearnerMetrics):
    def __init__(self, learn):
        super().__init__(learn, ["void"])

    def _reset(self):
        self.count = torch.zeros((), dtype=torch.long, device=self.learn.data.device)

    def on_batch_end(self, last_target, train, **kwargs):
        if not train:
            self.count += (last_target == 255).sum()

    def on_epoch_end(self, last_metrics, **kwargs):
        return add_metrics(last_metrics, int(fx.all_reduce_sum(self.count)))


class FirstClass(fx.SegmentationMetrics):
    """The scores of two classes, for the first against the others."""

    def __init__(self, learn):
        extra = ["average_precision", "tuned_threshold", "tuned_iou"]
        super().__init__(learn, extra=extra, classes=["first", "background"])
        self.metric_names = [f"first_{name}" for name in self.metric_names]

    def on_batch_end(self, last_output, last_target, **kwargs):
        super().on_batch_end(last_output[:, :2], last_target.where(last_target != 2, 1), **kwargs)


def measured_learner(path, n_val, **options):
    learn = tiny_learner(path, n_train=24, n_val=n_val, metrics=[first_logit], **options)
    learn.callbacks += [
        fx.ConfusionMatrixClbk(3, ignore_index=255),
        fx.SegmentationMetrics(learn, extra=["dice", "boundary_f1"], classes="abc", tolerance=1),
        VoidPixels(learn),
        FirstClass(learn),
    ]
    return learn


def exact_metrics(path, device="cpu"):
    """Fit twice in one job: with unequal shards, and with empty ones."""
    for n_val in (25, 3):
        learn = measured_learner(Path(path, str(n_val)), n_val, device=device)
        model, print_before = learn.model, builtins.print
        result = fx.fit_and_log(learn, "miou", "run", 2, seed=0)
        assert (learn.model, builtins.print, dist.is_initialized()) == (model, print_before, False)
        np.save(learn.path / f"matrix{os.environ['RANK']}.npy", learn.callbacks[0].matrix)
        best = learn.load("run").validate()
        assert best[0] == pytest.approx(result.history[result.best_epoch]["valid_loss"])


def plain_fit(path, bs, how="driver", **options):
    def squared_error(logits, target):
        return (logits - (target == 1).float()).square().mean()

    terms = (1, fx.CrossEntropyLoss(weight=[1.0, 5.0, 0.2])), (2, fx.FocalLoss())
    loss = fx.WeightedSum(*terms) if how == "summed" else squared_error
    learn = tiny_learner(path, bs=bs, plain=True, loss_func=loss)
    if how == "to_distributed":
        import fastai.distributed  # noqa: F401

        dist.init_process_group("gloo")
        learn.to_distributed(0)
    fx.fit_and_log(learn, "valid_loss", "run", 2, seed=0, **options)
    assert dist.is_initialized() == (how == "to_distributed")


def three_ways(path):
    plain_fit(path / "driver", 4)
    plain_fit(path / "accumulated", 2, accumulate=2)
    plain_fit(path / "summed", 2, "summed", accumulate=2)
    plain_fit(path / "to_distributed", 4, "to_distributed")


class Spy(Callback):
    def __init__(self):
        self.batches = []

    def on_batch_begin(self, last_input, train, **kwargs):
        if train:
            self.batches.append((last_input.shape[-1], float(last_input.sum())))


def without_the_driver(path):
    learn, spy = tiny_learner(path, n_train=64), Spy()
    torch.manual_seed(int(os.environ["RANK"]))
    learn.data.train_ds.images[:] = 0.5  # so only the augmentation tells samples apart
    learn.data.train_dl.dl.collate_fn = fx.ScaleJitter(range(8, 16), pad_label=255)
    learn.data.train_dl.num_workers = 1
    with fx.process_group("cpu"):
        learn.fit_one_cycle(1, callbacks=[fx.DistributedTraining(learn), spy])
        seen = [None, None]
        dist.all_gather_object(seen, (spy.batches, learn.model.state_dict()))
    sizes, sums = zip(*(zip(*batches, strict=True) for batches, _ in seen), strict=True)
    assert sizes[0] == sizes[1]
    assert len(set(sizes[0])) > 2
    assert not set(sums[0]) & set(sums[1])
    torch.testing.assert_close(seen[0][1], seen[1][1], atol=0, rtol=0)


class OnRankOne(Callback):
    """Do something in the second batch of epoch 1, on one rank alone."""

    def __init__(self, action, event="on_batch_end"):
        def hook(epoch, num_batch, **state):
            is_time = epoch == 1 and (num_batch == 1 or event == "on_epoch_end")
            return action(**state) if is_time and fx.get_rank() == 1 else None

        setattr(self, event, hook)


def resumable(path, dies=False, **options):
    killer = OnRankOne(lambda **state: os.kill(os.getpid(), signal.SIGKILL) if dies else None)
    learn = tiny_learner(path, n_train=48)
    fx.fit_and_log(
        learn, "valid_loss", "run", 3, resume=True, seed=0, callbacks=[killer], **options
    )
    return learn


def averaged(path):
    with fx.process_group("cpu"):
        states = exchange(resumable(path, ema=0.9).model.state_dict())
    assert_same_weights(*states)


def many_fits(path):
    for number in range(15):
        fx.fit_and_log(tiny_learner(path / str(number), n_train=12), "valid_loss", epochs=1)


def decided_together(path):
    """The group is the user's and every error is caught, so no exit can free a waiting rank."""
    dist.init_process_group("gloo")
    rank = fx.get_rank()

    def fit(name, action=None, event="on_batch_end", **options):
        learn = tiny_learner(path / name, n_train=32)
        learn.freeze()
        callbacks = [OnRankOne(lambda **state: action(learn, **state), event)] if action else []
        callbacks.append(SaveModelCallback(learn))  # its `learn.load` waits for every rank
        return fx.fit_and_log(learn, "valid_loss", "run", 3, callbacks=callbacks, **options)

    stop = {"stop_epoch": True, "stop_training": True}
    assert len(fit("stop", lambda learn, **state: stop).history) == 2
    assert len(fit("late stop", lambda learn, **state: stop, "on_epoch_end").history) == 2
    sizes = []
    fit("own pass", lambda learn, **state: sizes.append(len(learn.data.valid_dl)), "on_epoch_end")
    assert sizes == [2] * rank
    with pytest.raises(fx.NonFiniteError, match="epoch 1, batch 1"):
        fit(
            "nan",
            lambda learn, last_output, **state: {"last_output": last_output * math.nan},
            "on_loss_begin",
        )
    spoilt = tiny_learner(path / "sample", n_train=32)
    spoilt.data.train_ds.images[9, 0, 0, 0] = math.nan  # which only one rank reads
    with pytest.raises(fx.NonFiniteError, match="input holds a NaN, in sample 9"):
        fx.fit_and_log(spoilt, "valid_loss", epochs=1)
    assert_same_weights(*exchange(dict(spoilt.model.named_parameters())))
    with pytest.raises(ZeroDivisionError if rank else fx.RankError, match="division by zero"):
        fit("error", lambda learn, **state: 1 / 0)
    with pytest.raises(fx.FastaiExtError, match="unfrozen during a distributed fit"):
        fit("unfreeze", lambda learn, **state: learn.unfreeze())
    with pytest.raises(fx.FastaiExtError, match="sync_bn"):
        fit("sync", sync_bn=True)
    (path / "full" / "run.log").mkdir(parents=True, exist_ok=True)
    with pytest.raises(fx.RankError if rank else fx.CheckpointError, match="Can't write"):
        fit("full")


def short_of_memory(path):
    """Only rank 1 runs out, and in the backward pass once its last layer's gradients are sent."""
    gc.freeze()
    DistributedDataParallel.__init__ = partialmethod(
        DistributedDataParallel.__init__, bucket_cap_mb=1e-6
    )
    for where, accumulate in SHORTAGES:
        learn = tiny_learner(path / f"{where}{accumulate}", bs=4 // accumulate, plain=True)
        learn.data.train_ds.masks[learn.data.train_ds.masks == 255] = 0
        if os.environ["RANK"] == "1":
            learn.model[1] = Cramped(1, where, from_call=4)
        with fx.process_group("cpu"):
            fx.fit_and_log(learn, "valid_loss", "run", 2, seed=0, accumulate=accumulate)
            assert_same_weights(*exchange(learn.model.state_dict()))


def tracked(path):
    learn = tiny_learner(path / os.environ["RANK"])
    fx.fit_and_log(learn, "valid_loss", "run", 1, trackers=["tensorboard"])


def helpers(path):
    with fx.process_group("cpu"):
        rank = fx.get_rank()
        assert (fx.get_world_size(), fx.is_main_process()) == (2, rank == 0)
        values = {
            "float": rank + 0.1,
            "int": torch.tensor(rank),
            "map": torch.full((2, 3), rank + 1.0).T,
        }
        values = dict(reversed(values.items())) if rank else values
        mean, total = fx.reduce_dict(values), fx.reduce_dict(values, average=False)
        assert (mean["float"], mean["int"], mean["map"].tolist()) == (
            pytest.approx(0.6, abs=1e-12),
            0.5,
            [[1.5] * 2] * 3,
        )
        assert (total["int"], total["int"].dtype, values["int"]) == (1, torch.long, rank)
        assert fx.reduce_dict({}) == {}
        with pytest.raises(fx.InputError, match="same keys"):
            fx.reduce_dict({"a": 1} if rank else {})
    original = builtins.print
    undo = fx.setup_for_distributed(False)
    fx.setup_for_distributed(rank == 0)
    print("plain")
    print("forced", force=True, flush=True)
    undo()
    assert builtins.print is original


if __name__ == "__main__":
    exact_metrics(*sys.argv[1:])
