"""What a user ran. A release runs it to store files, and today's code to go on from them.

The paths are relative to a folder that holds `scenes`.
"""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
import torch
from fastai.basic_train import Learner, load_learner
from fastai.vision import open_image
from PIL import Image
from torch import nn

import fastai_ext as fx
from fastai_ext.cli import main
from tests.learners import read_rows, stock_lists, tiny_learner

EXPORTS = ("configured", "custom", "by_hand", "objects_and_parts")
# With fewer than 8 channels, oneDNN's strided 1x1 convolution corrupts memory under AVX2.
SLIM = {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8), "stem_type": "deep", "stem_width": 8}


def settings():
    """Return what the user typed after `train`."""
    return Path("settings.txt").read_text().splitlines()


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(list(map(str, words))) == 0
    return output.getvalue()


def losses_of(csv):
    return [[float(row["train_loss"]), float(row["valid_loss"])] for row in read_rows(csv)]


def train(out):
    command("train", "--data", "scenes", "--out", out, "--epochs", 4, *settings())
    return losses_of(Path(out, "train.csv"))


def evaluate(run, *more):
    scores = json.loads(command("evaluate", run, "--json", "--device=cpu", *more))
    return {key: scores[key] for key in ("images", "miou", "pixel_acc", "mean_acc", "mean_dice")}


def predict(run, out):
    command("predict", run, "scenes/images/val", "--out", out, "--device=cpu")
    return masks_in(out)


def masks_in(folder):
    return np.stack([np.array(Image.open(path)) for path in sorted(Path(folder).glob("*.png"))])


def fit(folder):
    """Fit with dropout, noise, shuffling and momentum, so that every kind of saved state shows."""
    learn = tiny_learner(folder, callback_fns=[fx.SegmentationMetrics])
    fx.fit_and_log(learn, "miou", "run", 4, lr=3e-2, resume=True, seed=1, clip=1.0, keep=1)
    # The bias before the batch norm follows rounding errors alone.
    weights = nn.utils.parameters_to_vector([learn.model[0].weight, *learn.model[1:].parameters()])
    return {"losses": losses_of(Path(folder, "run.csv")), "weights": weights.tolist()}


def fit_frozen(folder):
    """Fit a UPerNet whose frozen backbone has timm's own kind of batch norm."""
    data, model = tiny_learner(folder).data, fx.UPerNet(3, "test_efficientnet", width=4)
    learn = Learner(data, model, loss_func=fx.CrossEntropyLoss(), layer_groups=model.layer_groups())
    learn.freeze()
    fx.fit_and_log(learn, "valid_loss", "run", 3, lr=1e-3, resume=True, seed=1, keep=1)
    return losses_of(Path(folder, "run.csv"))


def fit_by_default(folder):
    """Leave the rates and the normalisation open, on a backbone with a normalisation of its own."""
    fx.seed_everything(0)
    data = fx.segmentation_bunch(fx.open_dataset("scenes"), bs=4, num_workers=0, path=folder)
    own = {"pretrained_cfg_overlay": {"mean": [0.2] * 3, "std": [0.6] * 3}}
    model = fx.UPerNet(data.c, width=4, backbone_options=SLIM | own)
    learn = Learner(data, model, layer_groups=model.layer_groups())
    fx.fit_and_log(learn, "valid_loss", "run", 3, resume=True, seed=1, keep=1)
    return losses_of(Path(folder, "run.csv"))


def scenes_bunch():
    return stock_lists(Path("scenes")).databunch(
        path="exports", bs=2, num_workers=0, device=torch.device("cpu")
    )


def use_export(name):
    """Load an exported Learner, and return numbers that depend on all that it holds."""
    learn = load_learner("exports", f"{name}.pkl", num_workers=0, device=torch.device("cpu"))
    learn.model.cpu().eval()
    image = open_image(min(Path("scenes/images/val").iterdir()))
    if name == "objects_and_parts":
        objects = torch.arange(48 * 64).view(1, 48, 64) // 7 % 3
        logits = learn.model(image.data.unsqueeze(0))
        return [learn.loss_func(logits, objects, objects.flip(2)).item()]
    if name == "other_networks":
        odd = image.data[None, :, :45, :61]
        return [value for network in learn.model for value in network(odd)[0, :, -1, -1].tolist()]
    if name == "custom":  # the first release took its softmax along the wrong axis
        learn.loss_func.axis = -1
    scores = learn.predict(image)[2]
    learn.data = scenes_bunch()
    timers = (fx.DataTime, fx.ImagesPerSecond)
    learn.callbacks = [callback for callback in learn.callbacks if not isinstance(callback, timers)]
    return [*scores[:, ::16, ::16].flatten().tolist(), *map(float, learn.validate())]
