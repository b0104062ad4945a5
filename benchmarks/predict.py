"""Prediction beside onnxruntime, and what the commands take beyond the model, in CPU time."""

import resource
import subprocess
import sys
from functools import partial

import numpy as np
import torch
from PIL import Image

import fastai_ext as fx
from benchmarks.measure import Setting, report
from benchmarks.objects import cpu_race, predict
from fastai_ext.base.devices import precision_on
from fastai_ext.data.synthetic import write_scenes
from fastai_ext.inference.predictor import onnx_content, onnx_predictor

BACKBONES = ["resnet18", "vit_small_patch14_dinov2"]


def settled(n_classes: int, backbone: str, **options: int) -> fx.UPerNet:
    model = fx.UPerNet(n_classes, backbone, pretrained=False, **options)
    with torch.no_grad():
        for _ in range(20):  # statistics as after training, or all pixels would get one label
            model(torch.randn(2, 3, 64, 64))
    return model.eval()


def beside_onnxruntime(setting: Setting, backbone: str) -> None:
    image = np.array(Image.open(fx.open_dataset(setting.data)["val"].image_paths[0]))
    model, steps = settled(11, backbone, width=64), fx.Preprocessing(size=min(image.shape[:2]))
    has_bf16 = precision_on(torch.device("cpu"), "auto") == "bf16"
    targets = {"fp32": 1} | ({"bf16": 1.8} if has_bf16 else {})
    ours = {
        precision: fx.Predictor(model, "abcdefghijk", preprocessing=steps, precision=precision)
        for precision in targets
    }
    session = onnx_predictor(onnx_content(ours["fp32"], None), backbone).scorer.session
    rivals = {name: partial(predictor.predict, image) for name, predictor in ours.items()}
    rivals["onnxruntime"] = partial(session.run, ["labels"], {"image": image[None]})
    times = cpu_race(rivals, 5)
    for precision, target in targets.items():
        report(backbone, times, ("onnxruntime", precision), at_least=target)


class Constant(torch.nn.Module):
    """Takes no time: it returns one mask for every image, shifted and at a quarter of the size."""

    def __init__(self, mask: torch.Tensor, n_classes: int) -> None:
        super().__init__()
        labels = mask[2::4, 2::4].roll(1, 1).long() % n_classes
        self.logits = 8.0 * torch.eye(n_classes)[labels].permute(2, 0, 1)[None].contiguous()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.logits


def commands(setting: Setting, count: int, height: int, width: int) -> dict[str, float]:
    """Return each command's milliseconds for an image, with a model that takes no time."""
    root = setting.scratch / f"scenes_{width}"
    dataset = fx.open_dataset(write_scenes(root, train=1, val=count, height=height, width=width))
    pairs, out = dataset["val"], root.with_name(f"masks_{width}")
    model = Constant(pairs[0][1], len(dataset.classes)).to(setting.device)
    predictor = fx.Predictor(model, dataset.classes)
    rivals = {
        "decoding": lambda: [pairs[place] and None for place in range(count)],
        "decoding the image": lambda: [
            predictor.preprocessing.read(it).size for it in pairs.image_paths
        ],
        "evaluate": partial(fx.evaluate, predictor, pairs),
        "audit": partial(fx.audit, predictor, pairs),
        "predict": partial(predict, predictor, pairs.image_paths, out),
    }
    return {name: time / count for name, time in cpu_race(rivals, 2).items()}


def child_seconds(*arguments: object) -> float:
    def spent() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start = spent()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return spent() - start


def one_photo(setting: Setting) -> None:
    file = fx.Predictor(settled(11, "resnet18"), "abcdefghijk").save(setting.scratch / "one")
    photo = fx.open_dataset(setting.data)["val"].image_paths[0]
    whole = child_seconds("-m", "fastai_ext", "predict", file, photo, "--out", file.with_name("1"))
    times = {"beyond torch": whole - child_seconds("-c", "import torch"), "target": 1}
    report("predict on one photo", times, ("beyond torch", "target"), unit="s", at_most=1)


def beyond_the_model(setting: Setting) -> None:
    large, small = commands(setting, 2, 1024, 2048), commands(setting, 3000, 32, 32) | {"target": 2}
    for name in ("evaluate", "audit", "predict"):
        decoding = "decoding the image" if name == "predict" else "decoding"
        report("2048x1024", large, (name, decoding), at_most=2)
        report("32x32", small, (name, "target"), at_most=1)


def run(setting: Setting) -> None:
    for backbone in BACKBONES:
        beside_onnxruntime(setting, backbone)
    beyond_the_model(setting)
    one_photo(setting)
