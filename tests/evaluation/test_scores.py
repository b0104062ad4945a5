from dataclasses import replace

import torch

import fastai_ext as fx
from fastai_ext import evaluate
from fastai_ext.data.splits import CustomSplit


def test_the_ignore_label_is_the_splits_or_else_the_cards():
    red = torch.eye(3)[0].view(3, 1, 1).expand(3, 1, 4)
    pairs, predictor = (
        [(red, torch.tensor([[0, 1, 2, 2]]))],
        fx.Predictor(torch.nn.Identity(), "rgb"),
    )
    predictor.card = replace(predictor.card, ignore_index=2)
    assert evaluate(predictor, pairs).confusion.matrix[:, 0].tolist() == [1, 1, 0]
    assert evaluate(predictor, CustomSplit(pairs, 3, 1)).confusion.matrix[:, 0].tolist() == [
        1,
        0,
        2,
    ]


def test_threads_as_beside_a_gpu_change_no_result(scenes, monkeypatch):
    dataset = fx.open_dataset(scenes)
    model = torch.nn.Conv2d(3, len(dataset.classes), 1)
    model.weight.data *= 9
    subject = fx.Predictor(model, dataset.classes), dataset["train"]
    expected = [*fx.evaluate(*subject).image_rows()], fx.audit(*subject).rows
    monkeypatch.setattr("fastai_ext.evaluation.passes._threads_for", lambda predictor: 3)
    assert ([*fx.evaluate(*subject).image_rows()], fx.audit(*subject).rows) == expected
