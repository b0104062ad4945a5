"""A NaN is traced to its first cause, and the Learner keeps good weights."""

import copy
import math

import pytest
import torch
from fastai.basic_train import Learner
from fastai.callback import Callback
from torch import nn

import fastai_ext as fx
from fastai_ext.compat.connections import running_learner
from tests.learners import Cramped, assert_same_weights, stock_lists, tiny_learner


class Snapshots(Callback):
    """Keeps the weights as the last epoch began, and as the last batch did."""

    def __init__(self, model):
        self.model = model

    def on_epoch_begin(self, **kwargs):
        self.at_epoch = copy.deepcopy(self.model.state_dict())

    def on_batch_begin(self, **kwargs):
        self.at_batch = copy.deepcopy(self.model.state_dict())

    def state_dict(self):
        return {}


def failure(learn, *callbacks, weights="at_batch", **options):
    """Return the error's text, once the Learner is known to have the right weights."""
    snapshots = Snapshots(learn.model)
    with pytest.raises(fx.NonFiniteError) as caught:
        fx.fit_and_log(learn, "valid_loss", epochs=3, callbacks=[snapshots, *callbacks], **options)
    assert_same_weights(learn.model, getattr(snapshots, weights))
    assert all(parameter.grad is None for parameter in learn.model.parameters())
    return str(caught.value)


class Late(nn.Module):
    """Applies `function` from a later step on, and passes the result to a module of its own."""

    def __init__(self, function, step=5):
        super().__init__()
        self.function, self.step, self.inner = function, step, nn.Identity()

    def forward(self, x):
        is_due = len(running_learner().recorder.lrs) - 1 >= self.step
        return self.inner(self.function(x) if is_due else x)


def sqrt_of_zero(x):
    return x + (x - x).sqrt()


@pytest.mark.parametrize("split", ["train_ds", "valid_ds"])
@pytest.mark.parametrize(("part", "value"), [("images", math.nan), ("masks", math.inf)])
def test_a_sample_is_named(tmp_path, split, part, value):
    learn = tiny_learner(tmp_path, loss_func=lambda logits, target: (logits - target).abs().mean())
    dataset = getattr(learn.data, split)
    dataset.masks, dataset.files = dataset.masks.float(), [f"{n}.tif" for n in range(len(dataset))]
    getattr(dataset, part)[5, 0, 3, 3] = value
    holds = "input holds a NaN" if part == "images" else "target holds inf"
    assert f"{holds}, in sample 5 (5.tif). Remove" in failure(learn, seed=0)


@pytest.mark.filterwarnings("ignore:overflow")
def test_the_file_of_a_stock_item_list_is_named(tmp_path, scenes):
    data = stock_lists(scenes).databunch(tmp_path, bs=2, num_workers=0)
    spoilt, read = data.train_ds.x.items[3], data.train_ds.x.open

    def open_image(path):
        image = read(path)
        image.data[0, 0, 0] = -3.4e38 if path == spoilt else 0  # a GeoTIFF's no-data
        return image

    data.train_ds.x.open = open_image
    model = nn.Sequential(nn.Conv2d(3, data.c, 1), Late(torch.square, 0))
    message = failure(Learner(data, model, loss_func=fx.CrossEntropyLoss()))
    assert f"input holds -3.4e+38, in sample 3 ({spoilt})" in message


@pytest.mark.usefixtures("quick_collection")
@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize(("function", "place"), [(torch.log, "output"), (sqrt_of_zero, "gradient")])
def test_a_module_is_named(tmp_path, function, place, is_split):
    learn = tiny_learner(tmp_path)
    learn.model[3] = nn.Sequential(learn.model[3], Late(function))
    if is_split:
        learn.model[2] = Cramped(2, "forward")
    assert f"begins in the {place} of the module 3.1 (Late). Keep" in failure(learn, clip=1.0)


def test_an_infinity_that_a_later_layer_takes_is_not_blamed(tmp_path):
    learn = tiny_learner(tmp_path)
    masked = Late(lambda x: x.masked_fill(x == 0, -math.inf))
    learn.model[3] = nn.Sequential(masked, nn.Sigmoid(), Late(lambda x: (-x).log()))
    assert "the module 3.2 (Late)" in failure(learn)


def test_the_loss_is_named(tmp_path):
    learn = tiny_learner(tmp_path)
    learn.data.train_ds.masks[:] = 255
    assert "the loss, from finite values. Every pixel has the label 255" in failure(learn)
    learn.loss_func = lambda logits, target: logits.log().mean()
    learn.data.train_ds.masks[:, :, 0] = 0
    assert "the loss, from finite values. Keep the arguments" in failure(learn)
    learn.loss_func = lambda logits, target: sqrt_of_zero(logits).mean()
    assert "the gradient of the loss." in failure(learn, accumulate=2)


@pytest.mark.parametrize("options", [{}, {"ema": 0.9}])
def test_diverged_weights_give_way_to_those_from_the_epochs_start(tmp_path, options):
    class Reckless(Callback):
        def on_batch_begin(self, epoch, **kwargs):
            learn.opt.lr = 1e15 if epoch else 0.1

    learn = tiny_learner(tmp_path, plain=True, opt_func=torch.optim.SGD)
    message = failure(learn, Reckless(), weights="at_epoch", no_one_cycle=True, **options)
    assert "diverged" in message
    assert "Lower lr" in message


def test_gradients_that_a_callback_mends_are_no_fault(tmp_path):
    class Mender(Callback):
        def on_backward_end(self, **kwargs):
            for parameter in learn.model.parameters():
                parameter.grad.nan_to_num_(0, 0, 0)

    learn = tiny_learner(tmp_path)
    learn.model[3] = Late(sqrt_of_zero)
    assert len(fx.fit_and_log(learn, "valid_loss", epochs=2, callbacks=[Mender()]).history) == 2


@pytest.mark.filterwarnings("ignore:precision is fp16")
def test_fp16_skips_overflows_but_not_for_ever(tmp_path):
    learn = tiny_learner(tmp_path, bs=2, n_train=80, plain=True)
    learn.model[1] = Late(sqrt_of_zero)
    message = failure(learn, precision="fp16")
    assert f"batch {5 + 30}. It begins in the gradient of the module 1" in message
