"""Classes that overlap, from a model's card to its masks, its scores and its files."""

import json
import shutil

import numpy as np
import pytest
import torch
from fastai.basic_data import DataBunch
from fastai.basic_train import Learner
from PIL import Image
from sklearn.metrics import jaccard_score
from torch import nn
from torch.utils.data import TensorDataset

import fastai_ext as fx
from fastai_ext.evaluation.tuning import tuned_threshold
from fastai_ext.inference.batch import predict_files
from fastai_ext.inference.outputs import plan_outputs
from tests.data.overlapping import CLASSES, overlapping_pair, write_overlapping
from tests.inference.test_objects import colour_predictor
from tests.learners import read_rows

PAIRS = [overlapping_pair(seed) for seed in range(3)]


@pytest.mark.parametrize("options", [{}, {"flip": True, "window": 12}])
def test_each_class_is_a_sigmoid_with_a_layer(options):
    predictor, (image, mask) = colour_predictor(CLASSES, overlapping=True), PAIRS[0]
    expected = ((image / 255 - 0.5) / 0.1).sigmoid()
    np.testing.assert_allclose(predictor.probabilities(image, **options), expected, atol=1e-5)
    np.testing.assert_array_equal(predictor.predict(image, **options), mask)


def test_scores_and_the_report_follow_each_class_threshold(tmp_path):
    predictor = colour_predictor(CLASSES, overlapping=True, threshold=(0.02, 0.5, 0.97))
    scores = fx.evaluate(predictor, PAIRS)
    true = np.hstack([mask.flatten(1) for _, mask in PAIRS]).T
    predicted = np.hstack([predictor.predict(image).reshape(3, -1) for image, _ in PAIRS]).T
    np.testing.assert_allclose(scores.confusion.iou, jaccard_score(true, predicted, average=None))
    assert (scores.confusion.iou == 1).tolist() == [False, True, False]
    assert "The classes overlap" in scores.report(tmp_path / "a.html").read_text()
    predictor.threshold = tuned_threshold(predictor, PAIRS)
    tuned = fx.evaluate(predictor, PAIRS).as_dict()
    assert (tuned["miou"], tuned["objects"]["found"], tuned["objects"]["invented"]) == (1, 9, 0)
    with pytest.raises(fx.InputError, match="classes overlap"):
        fx.audit(predictor, PAIRS)


def test_each_class_gets_a_folder_within_the_output_whatever_its_name(tmp_path):
    classes, (image, mask), out = ["../a", "B", "b"], PAIRS[0], tmp_path / "out"
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / "x.png")
    extras = dict.fromkeys(["overlays", "confidence", "polygons", "coco", "areas", "objects"], True)
    for _ in range(2):
        plan = plan_outputs([tmp_path], out, 3, layers=classes, **extras)
        assert not list(predict_files(colour_predictor(classes, overlapping=True), plan))
    written = [Image.open(out / folder / "x.png") for folder in ("_._a", "B", "b_2")]
    np.testing.assert_array_equal(written, mask)
    rows = read_rows(out / "objects.csv")
    assert [(row["class"], row["pixels"]) for row in rows] == [(name, "256") for name in classes]
    assert [*read_rows(out / "areas.csv")[0].values()][1:] == ["32", "32", "256", "256", "256"]


def test_a_users_learner_with_a_binary_loss_gives_a_predictor_of_layers(tmp_path):
    images, masks = map(torch.stack, zip(*PAIRS, strict=True))
    pairs = TensorDataset(images / 255, masks.float())
    data = DataBunch.create(pairs, pairs, bs=2, num_workers=0, path=tmp_path)
    learn = Learner(data, nn.Conv2d(3, 3, 1), loss_func=nn.BCEWithLogitsLoss())
    learn.model.weight.data, learn.model.bias.data[:] = torch.eye(3)[..., None, None], -0.5
    np.testing.assert_array_equal(fx.Predictor.from_learner(learn).predict(images[0]), masks[0])
    assert fx.evaluate(learn).miou == 1
    learn = Learner(data, nn.Sequential(learn.model, nn.Sigmoid()), loss_func=nn.BCELoss())
    with pytest.raises(fx.InputError, match="takes logits"):
        fx.Predictor.from_learner(learn)


def test_a_run_ends_with_its_scores_and_its_masks_read_back_as_data(cli, tmp_path):
    data, run, new = write_overlapping(tmp_path / "data"), tmp_path / "run", tmp_path / "new"
    assert json.loads(cli("check", data, "--json"))["overlapping"]
    small = "model.backbone=test_resnet", "model.pretrained=false", "model.width=8"
    assert "scratch" in cli("train", "--data", data, "--out", run, "epochs=1", *small)
    [row] = read_rows(run / "train.csv")
    assert "The classes overlap" in (run / "report.html").read_text()
    cli("export", run, file := tmp_path / "a.safetensors")
    compared = json.loads(cli("compare", run, file, "--json"))
    assert [it["miou"] for it in compared["runs"]] == pytest.approx(
        [float(row["miou"])] * 2, abs=0.02
    )
    shipped = json.loads(cli("evaluate", file, "--data", data, "--json"))
    assert shipped["miou"] == compared["runs"][1]["miou"]

    shutil.copytree(data / "images/val", new / "images")
    cli("predict", run, new / "images", "--out", new / "masks")
    read = fx.open_dataset(new, val_share=0, overlapping=True)
    image, mask = read["train"][0]
    assert read.classes == CLASSES
    np.testing.assert_array_equal(mask, fx.Predictor.load(file).predict(image))
