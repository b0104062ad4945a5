"""From a user's own Learner to a predictor, scores and a report."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.basic_data import DataBunch
from fastai.basic_train import Learner, load_learner
from fastai.callback import Callback
from fastai.vision import (
    CrossEntropyFlat,
    ResizeMethod,
    flip_lr,
    get_transforms,
    imagenet_stats,
    unet_learner,
)
from PIL import Image
from sklearn.metrics import jaccard_score
from torch import nn
from torch.utils.data import TensorDataset

import fastai_ext as fx
from fastai_ext.data.synthetic import CLASSES
from tests.learners import stock_lists


def sharp_model(channels=6):
    model = nn.Conv2d(3, channels, 3, padding=1)
    model.weight.data *= 3
    return model


def stock_learner(scenes, path, valid_tfms=None, dl_tfms=None, **sizes):
    train, valid = get_transforms()
    lists = stock_lists(scenes).transform((train, valid_tfms or valid), tfm_y=True, **sizes)
    data = lists.databunch(path, bs=2, num_workers=0, dl_tfms=dl_tfms).normalize(imagenet_stats)
    return Learner(data, sharp_model(), loss_func=CrossEntropyFlat(axis=1, ignore_index=255))


def small_encoder(pretrained):
    layers = [nn.Conv2d(before, 4, 3, stride=2, padding=1) for before in (3, 4, 4)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))


@pytest.fixture
def unet(scenes, tmp_path):
    data = stock_learner(scenes, tmp_path).data
    learn = unet_learner(data, small_encoder, pretrained=False)
    learn.fit(1)
    return learn


def test_a_unet_learner_gives_its_own_probabilities_scores_and_a_report(unet, tmp_path):
    predictor, files = fx.Predictor.from_learner(unet), unet.data.valid_ds.items
    expected, masks = unet.get_preds()
    found = np.stack([predictor.probabilities(file) for file in files])
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert predictor.classes == list(CLASSES)

    evaluation = fx.evaluate(unet)
    miou = jaccard_score(masks.flatten(), expected.argmax(1).flatten(), average="macro")
    assert evaluation.miou == pytest.approx(miou, abs=1e-3)
    page = evaluation.report(tmp_path / "report.html").read_text()
    assert f"<b>{100 * miou:.1f}</b>" in page
    assert files[0].name in page or files[1].name in page
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(fx.InputError, match="there already"):
        evaluation.report(tmp_path / "mine.html")


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{}, {"size": 32}, {"size": (24, 40)}])
def test_a_unet_learners_onnx_file_predicts_as_it_does(scenes, tmp_path, sizes):
    learn = unet_learner(stock_learner(scenes, tmp_path, **sizes).data, small_encoder, False)
    predictor = fx.Predictor.from_learner(learn)
    learn.fit(1)  # which leaves tensors with a graph in the hooks
    predictor.save(tmp_path / "model.safetensors")
    exported = fx.Predictor.load(predictor.export_onnx(tmp_path / "model.onnx"))
    for image in (learn.data.valid_ds.items[0], torch.randint(255, (3, 37, 91), dtype=torch.uint8)):
        found, expected = (it.probabilities(image) for it in (exported, predictor))
        np.testing.assert_allclose(found, expected, atol=0.01)


@pytest.mark.parametrize(
    ("sizes", "seen"),
    [
        ({"size": 24}, (24, 32)),
        ({"size": (30, 20)}, (30, 20)),
        ({"size": np.array([24, 32])}, (24, 32)),
        ({"size": 32, "resize_method": ResizeMethod.SQUISH}, (32, 32)),
        ({"size": 32, "resize_method": ResizeMethod.PAD}, (24, 32)),
    ],
)
@pytest.mark.parametrize("exported", [False, True])
def test_the_model_sees_a_photo_at_the_size_of_its_validation(
    scenes, tmp_path, sizes, seen, exported
):
    learn = stock_learner(scenes, tmp_path, **sizes)
    if exported:
        learn.export()
        learn = load_learner(tmp_path)
    predictor, shapes = fx.Predictor.from_learner(learn), []
    learn.model.register_forward_hook(lambda _, x, y: shapes.append(y.shape[2:]))
    assert predictor.predict(torch.rand(3, 48, 64)).shape == (48, 64)
    assert (shapes, predictor.classes) == ([seen], list(CLASSES))
    assert predictor.preprocessing.mean == pytest.approx(imagenet_stats[0])


def test_the_adapter_and_the_collates_are_repeated(scenes, tmp_path):
    data = stock_lists(scenes).databunch(tmp_path, bs=2, num_workers=0)
    data.add_tfm(fx.UperNetAdapter(resize="never"))
    fx.set_collates(data, train=fx.ScaleJitter(32), valid=fx.UperNetValResize(short_size=70))
    learn = Learner(data, fx.UPerNet(6, "test_resnet", width=4), loss_func=fx.CrossEntropyLoss())
    images, _ = next(iter(data.valid_dl))
    logits = F.interpolate(learn.model.eval()(images), images.shape[2:], mode="bilinear")
    expected = F.interpolate(logits, (48, 64), mode="bilinear").softmax(1)[0].detach()
    path = fx.Predictor.from_learner(learn).save(tmp_path / "model.safetensors")
    found = fx.Predictor.load(path).probabilities(data.valid_ds.items[0])
    np.testing.assert_allclose(found, expected, atol=5e-3)


@pytest.mark.parametrize("images", [torch.rand, torch.randn])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.filterwarnings("ignore:The data set's own code gives values from")
def test_tensors_are_taken_as_they_are(tmp_path, images, channels):
    x, y = images(6, 3, 8, 10), torch.randint(max(channels, 2), (6, 8, 10))
    sets = TensorDataset(x, y), TensorDataset(x[:2], y[:2])
    data = DataBunch.create(*sets, path=tmp_path, bs=2, num_workers=0)
    learn = Learner(data, sharp_model(channels), loss_func=fx.CrossEntropyLoss())
    logits = learn.model(x[:2]).detach()
    expected = logits.softmax(1)[:, -1] if channels > 1 else logits.sigmoid()[:, 0]
    predictor = fx.Predictor.from_learner(learn)
    np.testing.assert_allclose(predictor.probabilities(x[1])[-1], expected[1], atol=1e-4)
    labels = logits.argmax(1) if channels > 1 else (logits > 0).long()
    miou = jaccard_score(y[:2].flatten(), labels.flatten(), average="macro")
    assert fx.evaluate(learn).miou == pytest.approx(miou)


def test_our_bunch_scores_as_its_validation_and_knows_its_training_images(scenes, tmp_path):
    dataset = fx.open_dataset(scenes)
    data = fx.segmentation_bunch(dataset, bs=2, size=32, num_workers=0, path=tmp_path)
    learn = Learner(data, sharp_model())
    learn.validate(callbacks=[scores := fx.SegmentationMetrics(learn)])
    assert fx.evaluate(learn).miou == pytest.approx(scores.cm.miou, abs=1e-3)
    with pytest.raises(fx.InputError, match="trained on all of these 8"):
        fx.evaluate(learn, dataset["train"])


class FitsFours(nn.Conv2d):
    def forward(self, x):
        return super().forward(x + F.interpolate(F.max_pool2d(x, 4), scale_factor=4))


def test_a_model_that_fits_only_some_sizes_gets_any_photo(scenes, tmp_path):
    learn = stock_learner(scenes, tmp_path)
    learn.model = FitsFours(3, 6, 1)
    assert fx.Predictor.from_learner(learn).predict(torch.rand(3, 31, 45)).shape == (31, 45)


def darken(batch):
    return batch[0] / 2, batch[1]


def mirrored(samples):
    return [torch.stack([it.data.flip(-1) for it in part]) for part in zip(*samples, strict=True)]


class Inverts(Callback):
    def on_batch_begin(self, last_input, **kwargs):
        return {"last_input": -last_input}


def test_what_cannot_be_repeated_is_named(scenes, tmp_path):
    collated, called = stock_learner(scenes, tmp_path), stock_learner(scenes, tmp_path)
    collated.data.valid_dl.dl.collate_fn = mirrored
    called.callbacks.append(Inverts())
    for name, learn in {
        "flip_lr": stock_learner(scenes, tmp_path, valid_tfms=[flip_lr()]),
        "darken": stock_learner(scenes, tmp_path, dl_tfms=[darken]),
        "mirrored": collated,
        "learn.callbacks": called,
    }.items():
        with pytest.raises(fx.InputError, match=name):
            fx.Predictor.from_learner(learn)


def test_the_audit_finds_a_spoilt_mask_in_one_call(tmp_path):
    masks = torch.zeros(6, 32, 32, dtype=torch.long)
    masks[:, 8:24, 4:20] = 1
    images = masks.unsqueeze(1).repeat(1, 3, 1, 1).float()
    masks[4] = 0
    data = DataBunch.create(*[TensorDataset(images, masks)] * 2, path=tmp_path, bs=2, num_workers=0)
    model = nn.Conv2d(3, 1, 1)
    model.weight.data.fill_(4), model.bias.data.fill_(-6)
    found = fx.audit(Learner(data, model, loss_func=fx.CrossEntropyLoss()))
    assert [row.image for row in found.rows if row.suspicion] == ["image 4"]
    assert "image 4" in found.report(tmp_path / "audit.html").read_text()
    assert found._repr_html_().startswith("<iframe")


def test_a_crop_to_another_aspect_ratio_keeps_its_scale(scenes, tmp_path):
    learn = stock_learner(scenes, tmp_path, size=(24, 48), resize_method=ResizeMethod.CROP)
    assert fx.Predictor.from_learner(learn).preprocessing.shape_for(48, 64) == (36, 48)


def test_an_exported_learner_keeps_the_size_that_its_collate_gave(scenes, tmp_path):
    learn = stock_learner(scenes, tmp_path)
    fx.set_collates(learn.data, valid=fx.UperNetValResize(short_size=96))
    learn.loss_func = fx.CrossEntropyLoss()
    learn.fit(1)
    learn.export()
    for it in (learn, load_learner(tmp_path)):
        assert fx.Predictor.from_learner(it).preprocessing.shape_for(48, 64) == (96, 128)


def test_a_grey_learner_predicts_grey_files_also_once_exported(scenes, tmp_path):
    lists = stock_lists(scenes)
    lists.train.x.convert_mode = lists.valid.x.convert_mode = "L"
    learn = Learner(lists.databunch(tmp_path, bs=2, num_workers=0), nn.Conv2d(1, 6, 1))
    Image.open(lists.valid.items[0]).convert("L").save(file := tmp_path / "grey.png")
    learn.export()
    for it in (learn, load_learner(tmp_path)):
        found = fx.Predictor.from_learner(it).probabilities(file)
        np.testing.assert_allclose(found, learn.get_preds()[0][0], atol=1e-4)


def test_torchs_own_ignore_label_and_a_void_class_are_left_out(tmp_path):
    x, y = torch.rand(2, 3, 8, 8), torch.randint(3, (2, 8, 8))
    y[:, 0] = -100
    data = DataBunch.create(*[TensorDataset(x, y)] * 2, path=tmp_path, bs=2, num_workers=0)
    learn = Learner(data, sharp_model(3), loss_func=nn.CrossEntropyLoss())
    miou = jaccard_score(y[y >= 0], learn.model(x).argmax(1)[y >= 0], average="macro")
    assert fx.evaluate(learn).miou == pytest.approx(miou)
    assert fx.Predictor.from_learner(learn, ["road", "car", "Void"]).card.ignore_index == 2


def test_a_stock_learner_is_not_judged_on_its_training_images(scenes, tmp_path):
    learn, dataset = stock_learner(scenes, tmp_path), fx.open_dataset(scenes)
    assert len(fx.evaluate(learn, dataset["val"]).overlaps) == len(dataset["val"])
    with pytest.raises(fx.InputError, match="trained on all of these 8"):
        fx.evaluate(learn, dataset["train"])


def test_a_model_remembers_the_data_of_an_earlier_fit(scenes, tmp_path):
    dataset = fx.open_dataset(scenes)
    swapped = replace(dataset, splits={"train": dataset["val"], "val": dataset["train"]})
    first, second = (
        fx.segmentation_bunch(it, bs=2, size=32, num_workers=0, path=tmp_path)
        for it in (dataset, swapped)
    )
    Learner(first, model := sharp_model()).fit(1)
    with pytest.raises(fx.InputError, match="trained on all of these 8"):
        fx.evaluate(Learner(second, model))


@pytest.mark.parametrize(("resize", "resizes"), [("single", True), ("never", False)])
def test_an_exported_adapter_resizes_as_it_did_also_from_a_release(
    scenes, tmp_path, resize, resizes
):
    data = stock_lists(scenes).databunch(tmp_path, bs=2, val_bs=1, num_workers=0)
    data.add_tfm(fx.UperNetAdapter(resize=resize))
    Learner(data, sharp_model(), loss_func=fx.CrossEntropyLoss()).export()
    learn = load_learner(tmp_path)
    assert fx.Predictor.from_learner(learn).preprocessing.resizes == resizes
    [adapter] = [it for it in learn.data.valid_dl.tfms if isinstance(it, fx.UperNetAdapter)]
    del adapter._resizes_items  # as 0.2.0 pickled it
    assert fx.Predictor.from_learner(learn).preprocessing.resizes == resizes
