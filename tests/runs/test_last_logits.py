import csv
import json

import pytest

from fastai_ext.inference.scorer import TorchScorer

SMALL = ["model.backbone=test_resnet", "model.pretrained=false", "model.width=8", "--epochs=1"]
SMALL += ["data.min_batches=25"]  # so that the masks differ from image to image


def test_a_runs_scores_are_its_predictors_without_a_second_pass(tmp_path, scenes, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(TorchScorer, "scores")
        cli(
            "train",
            "--data",
            scenes,
            "--out",
            tmp_path,
            "--size=40",
            "predict_precision=auto",
            *SMALL,
        )
    with (tmp_path / "class_scores.csv").open(encoding="utf-8-sig") as file:
        ious = [float(row["iou"]) for row in csv.DictReader(file)]
    predicted = json.loads(cli("evaluate", tmp_path, "--json"))["miou"]
    assert sum(ious) / len(ious) == pytest.approx(predicted, abs=2e-3)
