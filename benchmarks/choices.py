"""Predicting one image with each model of the manual's table, at the size that it trains at."""

from dataclasses import replace
from functools import partial

import fastai_ext as fx
from benchmarks.measure import Setting, race, report
from fastai_ext.models.smp import SmpNetwork


def run(setting: Setting) -> None:
    dataset = fx.open_dataset(setting.data)
    n_classes, (image, _) = len(dataset.classes), dataset["val"][0]
    upernet = partial(fx.UPerNet, n_classes, width=64)
    models = {  # the weights don't change the time, so none are downloaded
        "upernet": (upernet(), 288),
        "detail": (upernet(detail=True), 288),
        "smp:FPN": (SmpNetwork(n_classes, name="FPN"), 288),
        "DINOv2-small": (upernet("vit_small_patch14_dinov2", detail=True), 360),
    }
    rivals = {}
    for name, (model, size) in models.items():
        steps = replace(model.preprocessing, size=size)
        predictor = fx.Predictor(model.to(setting.device), dataset.classes, preprocessing=steps)
        rivals[name] = partial(predictor.predict, image)
    times = race(rivals, 9)
    for name in list(models)[1:]:
        report(name, times, (name, "upernet"))
