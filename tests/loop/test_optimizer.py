"""The optimizer's CUDA branches, taken on the CPU, where torch has fused kernels too."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.callback import Callback, OptimWrapper
from torch import optim
from torch._subclasses.fake_tensor import FakeTensorMode

import fastai_ext as fx
from fastai_ext.loop import acceleration
from fastai_ext.loop.optimizer import settle_optimizer
from tests.learners import assert_same_weights, saved_weights, tiny_learner


@pytest.fixture(autouse=True)
def _fuse_as_on_cuda(monkeypatch):
    monkeypatch.setattr(acceleration, "_FUSING_DEVICES", {"cpu"})


def fit(learn, save="run", epochs=1, **options):
    return fx.fit_and_log(learn, "valid_loss", save, epochs, seed=0, **options)


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, True),
        ({"opt_func": optim.AdamW}, True),
        ({"opt_func": partial(optim.Adam, foreach=True)}, None),
        ({"opt_func": partial(optim.SGD, momentum=0.9)}, None),
    ],
)
def test_only_adam_is_fused(tmp_path, options, fused):
    fit(learn := tiny_learner(tmp_path, **options))
    assert learn.opt.param_groups[0]["fused"] is fused


@pytest.mark.parametrize("halved", [False, True])
def test_the_users_own_optimizer_is_the_one_that_steps(tmp_path, halved):
    learn = tiny_learner(tmp_path)
    learn = learn.to_fp16() if halved else learn
    learn.opt = own = OptimWrapper.create(partial(optim.SGD, momentum=0.9), 0, learn.layer_groups)
    fit(learn)
    assert learn.opt is own
    assert "momentum_buffer" in own.opt.state[learn.model[0].weight]


class ReloadsAfterAnEpoch(Callback):
    def __init__(self, learn):
        self.reload = partial(learn.load, "first")

    def on_epoch_end(self, **kwargs):
        self.reload()


def test_fp16_goes_on_after_a_load_before_or_during_a_fit(tmp_path):
    fit(learn := tiny_learner(tmp_path), "first", precision="fp16")
    learn.load("first")
    result = fit(learn, "second", 2, precision="fp16", callbacks=[ReloadsAfterAnEpoch(learn)])
    assert len(result.history) == 2
    learn.fit(1, callbacks=[fx.Autocast(learn, "fp16")])
    assert learn.opt.param_groups[0]["fused"]


@pytest.mark.parametrize(("fused", "home"), [(None, "cpu"), (True, "meta")])
def test_the_step_counter_is_where_the_kernel_reads_it(tmp_path, fused, home):
    learn = tiny_learner(tmp_path, opt_func=partial(optim.Adam, fused=fused))
    with FakeTensorMode():  # lets a tensor leave the meta device
        weight = torch.empty(3, device="meta")
        learn.opt = OptimWrapper(optim.Adam([{"params": [weight]}, {"params": []}], fused=fused))
        elsewhere = "meta" if home == "cpu" else "cpu"
        learn.opt.state[weight] = state = {"step": torch.ones((), device=elsewhere)}
        settle_optimizer(learn)
    assert state["step"].device.type == home


def test_a_configs_sgd_survives_an_overflow_in_the_first_step(tmp_path, scenes):
    settings = [f"data.path={scenes}", "model.backbone=test_resnet", "model.pretrained=false"]
    settings += ["model.width=8", "optimizer.name=sgd", "optimizer.lr=1e-6", "precision=fp16"]
    config = fx.load_config(None, [*settings, "epochs=6", "data.size=32"])
    learn = fx.build_learner(config, tmp_path)
    learn.loss_func = lambda x, y: 30 * F.cross_entropy(fx.resize(x, y.shape[-2:]), y[:, 0] % 6)
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills unwritten memory with NaN
    try:
        fx.fit_and_log(learn, **fx.fit_options(config, learn))
    finally:
        torch.use_deterministic_algorithms(False)
    steps = torch.load(tmp_path / "checkpoints/bestmodel_5.pth")["opt"]["state"].values()
    assert steps
    assert all(step["momentum_buffer"].isfinite().all() for step in steps)


def test_a_compiled_fit_is_the_eager_one_and_still_names_a_bad_label(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    eager, compiled = (
        tiny_learner(tmp_path / name, plain=True, loss_func=fx.DiceLoss()) for name in "ab"
    )
    fit(eager)
    assert_same_weights(eager.model, saved_weights(fit(compiled, compile=True).best_path), 1e-5)
    compiled.data.train_ds.masks[:] = 7
    with pytest.raises(fx.InputError, match="label 7"):
        fit(compiled, compile=True)
    assert "forward" not in vars(compiled.loss_func) | vars(compiled.model)
