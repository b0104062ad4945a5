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

TINY = [
    *("model.backbone=test_efficientnet", "model.pretrained=false", "model.width=8"),
    *("device=cpu", "keep=1", "data.batch_size=2", "optimizer.lr=5e-3"),
]
EXPORTS = ("configured", "custom", "by_hand", "objects_and_parts")


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(list(map(str, words))) == 0
    return output.getvalue()


def losses_of(csv):
    return [[float(row["train_loss"]), float(row["valid_loss"])] for row in read_rows(csv)]


def train(out):
    command("train", "--data", "scenes", "--out", out, "--epochs", 4, *TINY)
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
    if name == "custom":  # the first release took its softmax along the wrong axis
        learn.loss_func.axis = -1
    scores = learn.predict(image)[2]
    learn.data = scenes_bunch()
    timers = (fx.DataTime, fx.ImagesPerSecond)
    learn.callbacks = [callback for callback in learn.callbacks if not isinstance(callback, timers)]
    return [*scores[:, ::16, ::16].flatten().tolist(), *map(float, learn.validate())]
