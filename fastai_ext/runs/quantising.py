"""Quantise a run's ONNX file on its training images, and keep it only if it scores as well."""

import time
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple, cast

import numpy as np
from torch import Tensor

from fastai_ext.base.progress import track
from fastai_ext.data.dataset import checked_split
from fastai_ext.errors import CheckpointError
from fastai_ext.evaluation.scores import percent
from fastai_ext.imaging.preprocessing import in_deep_units
from fastai_ext.inference.inputs import as_batch, as_image
from fastai_ext.inference.onnx.file import OnnxScorer, as_stored
from fastai_ext.inference.predictor import Predictor
from fastai_ext.runs.scoring import OpenedData, TrainedModel

__all__ = ["Quantised", "Trial", "quantise"]

_SAMPLES = 64  # training images that the ranges are taken from
_MOST_LOSS = 0.02


class Trial(NamedTuple):
    """How one file did.

    Args:
        miou: From 0 to 1.
        object_iou: For two classes, that of the object, if it is true or predicted anywhere.
        seconds: The median time that onnxruntime took for an image.
        size: The file's, in bytes.
    """

    miou: float
    object_iou: float | None
    seconds: float
    size: int

    def __str__(self) -> str:
        found = "" if self.object_iou is None else f", object IoU {percent(self.object_iou)}"
        speed, size = f"{1000 * self.seconds:.1f} ms an image", f"{self.size / 1e6:.1f} MB"
        return f"mIoU {percent(self.miou)}{found}, {speed}, {size}"


class Quantised(NamedTuple):
    """An int8 file's contents and predictor, and how it and the fp32 file did on a `split`."""

    content: bytes
    predictor: Predictor
    split: str
    fp32: Trial
    int8: Trial


@dataclass
class _TimedScorer(OnnxScorer):
    seconds: list[float] = field(default_factory=list)

    def run(self, images: Tensor) -> list[Tensor]:
        start = time.perf_counter()
        outputs = super().run(images)
        self.seconds.append(time.perf_counter() - start)
        return outputs


def _try(model: TrainedModel, data: OpenedData, content: bytes) -> tuple[Predictor, Trial]:
    scorer = _TimedScorer.open(content, "The new file")
    predictor = Predictor.from_card(scorer.model, scorer.header.card)
    predictor.scorer = scorer
    scores = replace(model, predictor=predictor).evaluate(data).as_dict()
    found = scores["object"] and scores["object"]["iou"]
    return predictor, Trial(scores["miou"], found, median(scorer.seconds), len(content))


def quantise(model: TrainedModel, data: OpenedData, content: bytes) -> Quantised:
    """Quantise a model's fp32 ONNX file, and score both on val, or on train if there is no val.

    Args:
        model, data: The model, and the data that it was trained on.
        content: Its file, from `checked_onnx`.

    Raises:
        CheckpointError: The int8 file loses over two points of mIoU, or of its one object's IoU.
    """
    from fastai_ext.inference.onnx.int8 import quantised

    data = data._replace(split="val" if data.dataset.splits.get("val") else "train")
    predictor, fp32 = _try(model, data, content)
    steps, pixel_type = predictor.preprocessing, cast(OnnxScorer, predictor.scorer).pixel_type
    train = checked_split(data.dataset, "train")

    def batch(place: int) -> np.ndarray:
        image = as_image(train[place][0], steps, channel_files=predictor.card.channel_files)
        pixels = in_deep_units(as_batch([image]).numpy(), steps.byte_white)
        return as_stored(pixels.transpose(0, 2, 3, 1), pixel_type)

    places = np.linspace(0, len(train) - 1, min(len(train), _SAMPLES)).round().astype(int).tolist()
    content = quantised(content, map(batch, track(places, len(places), "Calibrating")))
    predictor, int8 = _try(model, data, content)
    loss = max(fp32.miou - int8.miou, (fp32.object_iou or 0) - (int8.object_iou or 0))
    if loss > _MOST_LOSS:
        raise CheckpointError(
            f"The int8 file wasn't kept, as it loses {percent(loss)} points on {data.split}, and "
            f"may lose {100 * _MOST_LOSS:.0f}. fp32: {fp32}. int8: {int8}. Export it in fp32, or "
            "train a backbone that loses less, such as a ResNet."
        )
    return Quantised(content, predictor, data.split, fp32, int8)
