"""The fixtures were written by fastai 1.0.61 on torch 1.4 and numpy 1.19."""

import io
import shutil

import numpy as np
import pytest
import torch
import torchvision
from fastai.basic_data import DataBunch
from fastai.layers import conv_layer
from fastai.vision import Image, Learner, load_learner, pil2tensor
from fastai.vision.models.unet import DynamicUnet
from torch import nn
from torch.utils.data import TensorDataset

import fastai_ext as fx
from fastai_ext.compat.pickles import load_objects
from tests.learners import read_rows
from tests.processes import FIXTURES

LEGACY = FIXTURES / "legacy"
EXPECTED = {key: torch.from_numpy(array) for key, array in np.load(LEGACY / "expected.npz").items()}


def batch_as_data():
    pairs = TensorDataset(EXPECTED["x"], EXPECTED["y"])
    return DataBunch.create(pairs, pairs, bs=4, num_workers=0, device=torch.device("cpu"))


def legacy_learner(path, model_dir=LEGACY):
    encoder = nn.Sequential(*(conv_layer(channels, 8, stride=2) for channels in (3, 8, 8)))
    model = DynamicUnet(encoder, n_classes=3, img_size=(32, 32))
    learn = Learner(
        batch_as_data(), model, loss_func=fx.CrossEntropyLoss(), path=path, model_dir=model_dir
    )
    return learn.split(lambda model: (model[1],))


def assert_logits(learn, key, tolerance):
    logits = learn.model.cpu().eval()(EXPECTED["x"])
    torch.testing.assert_close(logits, EXPECTED[key], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["with_opt", "without_opt"])
def test_checkpoints_give_their_logits(tmp_path, name):
    assert_logits(legacy_learner(tmp_path).load(name), "logits", 1e-4)


def test_the_optimizer_state_takes_the_same_next_step(tmp_path):
    learn = legacy_learner(tmp_path).load("with_opt")
    learn.opt.lr, learn.opt.mom, learn.opt.wd = 1e-3, 0.9, 0.01
    learn.loss_func(learn.model.train()(EXPECTED["x"]), EXPECTED["y"]).backward()
    learn.opt.step()
    assert_logits(learn, "logits_after_step", 1e-3)


def test_the_export_predicts_and_trains_on():
    learn = load_learner(LEGACY, device=torch.device("cpu"))
    image = Image(pil2tensor(EXPECTED["image"].numpy(), np.float32) / 255)
    torch.testing.assert_close(learn.predict(image)[2], EXPECTED["probs"], atol=1e-4, rtol=0)
    learn.data = batch_as_data()
    before = learn.validate()[0]
    learn.fit_one_cycle(8, 1e-2)
    assert learn.validate()[0] < before


def test_fit_and_log_continues_a_run_of_fastais_own_callbacks(tmp_path):
    (tmp_path / "models").mkdir()
    shutil.copy(LEGACY / "with_opt.pth", tmp_path / "models" / "run_7.pth")
    shutil.copy(LEGACY / "history.csv", tmp_path / "run.csv")
    learn = legacy_learner(tmp_path, "models")

    def foreground_acc(logits, target):
        return torch.tensor(1.0)

    learn.metrics = [foreground_acc]
    fx.fit_and_log(learn, "valid_loss", "run", 9, start_epoch=8)
    rows = read_rows(tmp_path / "run.csv")
    assert [row["epoch"] for row in rows] == list("012345678")
    assert (rows[7]["valid_loss"], float(rows[8]["valid_loss"]) < 0.5) == ("0.394061", True)


def test_modules_that_lack_newer_attributes_or_have_moved_run():
    mobilenet = torchvision.models.mobilenet_v2(width_mult=0.1).features[:2].eval()
    model = nn.Sequential(mobilenet, nn.GELU(), nn.Upsample(scale_factor=2))
    x = torch.rand(1, 3, 8, 8)
    expected = model(x)
    del model[1].approximate, model[2].recompute_scale_factor
    torch.save(model, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    old = file.getvalue().replace(b"mobilenetv2\nInvertedResidual", b"mobilenet\nInvertedResidual")
    old = old.replace(b"ops.misc\nConv2dNormActivation", b"models.mobilenet\nConvBNReLU")
    assert old.count(b"models.mobilenet\n") == 2
    assert torch.equal(load_objects(io.BytesIO(old))(x), expected)
