"""int8 files, run by onnxruntime alone and compared with their fp32 originals."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import fastai_ext as fx
from fastai_ext.inference.onnx.int8 import quantised
from fastai_ext.runs.quantising import quantise
from fastai_ext.runs.scoring import OpenedData, TrainedModel


class Mixed(nn.Module):
    """A residual block, a weight that is cut in two, and a transformer's kind of layer."""

    def __init__(self):
        super().__init__()
        self.stem, self.wide = nn.Conv2d(3, 64, 1), nn.Conv2d(64, 128, 3)
        self.linear, self.classifier = nn.Linear(64, 64), nn.Conv2d(64, 3, 1)

    def forward(self, images):
        first, second = self.wide.weight.chunk(2)
        x = nn.functional.conv2d(self.stem(images), first, self.wide.bias[:64], padding=1).relu()
        x = nn.functional.max_pool2d(x, 3, 1, 1)
        x = (x + nn.functional.conv2d(x, second, padding=1)).relu()
        return 20 * self.classifier(self.linear(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))


def graphs(graph):
    yield graph
    for attribute in (it for node in graph.node for it in node.attribute if it.HasField("g")):
        yield from graphs(attribute.g)


def test_a_file_with_windows_shrinks_and_predicts_alike_on_any_cpu(tmp_path):
    torch.manual_seed(0)
    predictor = fx.Predictor(Mixed(), "abc", preprocessing=fx.Preprocessing(window=16))
    before = predictor.export_onnx(tmp_path / "a.onnx").read_bytes()
    images = np.random.default_rng(0).integers(256, size=(6, 20, 40, 3), dtype=np.uint8)
    after = quantised(before, [images[:1] // 8 + 112, images[1:4]])  # the first is far flatter

    onnx.checker.check_model(model := onnx.load_from_string(after), full_check=True)
    assert model.metadata_props == onnx.load_from_string(before).metadata_props
    assert len(after) < 0.35 * len(before)
    expected, found = (
        onnxruntime.InferenceSession(file).run(["probabilities"], {"image": images[4:]})[0]
        for file in (before, after)
    )
    assert 0 < np.abs(found - expected).mean() < 0.05 * expected.std((2, 3)).mean()
    stored = (it for graph in graphs(model.graph) for it in graph.initializer)
    weights = [onnx.numpy_helper.to_array(it) for it in stored if it.data_type == it.INT8]
    # Without VNNI, two products of a byte and a weight are added in 16 bits.
    assert 2 * 255 * max(int(np.abs(weight).max()) for weight in weights) < 2**15


def test_both_files_are_scored_and_one_that_loses_is_refused(tmp_path):
    """The object is brighter by 2 of 255. A glaring image makes a byte's steps too coarse."""
    mask = np.zeros((8, 8), np.uint8)
    mask[:4] = 1

    def data(glare):
        for split, level in (("train", glare), ("val", 2)):
            for kind, pixels in (("images", mask * np.uint8(level)), ("masks", mask)):
                (folder := tmp_path / str(glare) / kind / split).mkdir(parents=True)
                Image.fromarray(pixels).save(folder / f"{split}.png")
        return OpenedData(fx.open_dataset(tmp_path / str(glare), classes=classes), "val", True)

    class Squaring(nn.Sequential):
        def forward(self, images):
            return super().forward(images.square())

    classes, steps = ["background", "spot"], fx.Preprocessing(mean=(0,) * 3, std=(1 / 255,) * 3)
    net = Squaring(nn.Conv2d(3, 4, 1, bias=False), nn.ReLU(), nn.Conv2d(4, 4, 1, bias=False))
    net.extend([nn.ReLU(), last := nn.Conv2d(4, 2, 1)])
    for layer in (net[0], net[2], last):
        nn.init.constant_(layer.weight, 1 / layer.in_channels)
    last.weight.data[0], last.bias.data = 0, torch.tensor([2.0, 0])
    model = TrainedModel(Path("run"), fx.Predictor(net, classes, preprocessing=steps), None)
    content = model.predictor.export_onnx(tmp_path / "a.onnx").read_bytes()

    result = quantise(model, data(3), content)
    assert (result.split, result.fp32.miou, result.int8.object_iou) == ("val", 1, 1)
    assert result.int8.size == len(result.content) != len(content)
    assert result.int8.seconds > 0
    with pytest.raises(fx.CheckpointError, match=r"fp32: mIoU 100\.0.* int8: mIoU 25\.0"):
        quantise(model, data(255), content)
