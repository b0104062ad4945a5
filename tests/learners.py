"""Tiny Learners for the tests."""

import csv
import random
from pathlib import Path

import numpy as np
import torch
from fastai.basic_data import DataBunch
from fastai.basic_train import Learner
from fastai.callback import Callback
from fastai.layers import CrossEntropyFlat
from fastai.torch_core import add_metrics
from fastai.vision import SegmentationItemList
from torch import nn

import fastai_ext as fx

N_CLASSES = 3


class Pixels(torch.utils.data.Dataset):
    """Noise in which the brightest channel is the class. `noisy` draws on all three generators."""

    def __init__(self, n, seed, noisy=False):
        generator = torch.Generator().manual_seed(seed)
        self.images, self.noisy = torch.rand(n, 3, 8, 8, generator=generator), noisy
        self.masks = self.images.argmax(1, keepdim=True)
        for index, mask in enumerate(self.masks):
            mask[:, : index % 5] = 255

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        noise = (random.random() + np.random.rand() + torch.rand(3, 1, 1)) / 20 if self.noisy else 0
        return self.images[index] + noise, self.masks[index]


def tiny_learner(
    path, *, bs=4, n_train=16, n_val=6, workers=0, plain=False, device="cpu", loader=None, **options
):
    """Return the same Learner every time. A `plain` one has no batch norm and no randomness."""
    torch.manual_seed(0)
    data = DataBunch.create(
        Pixels(n_train, 1, noisy=not plain),
        Pixels(n_val, 2),
        bs=bs,
        num_workers=workers,
        device=torch.device(device),
        path=path,
        **(loader or {}),
    )
    middle = [nn.ReLU()] if plain else [nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.2)]
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), *middle, nn.Conv2d(8, N_CLASSES, 1))
    options.setdefault("loss_func", CrossEntropyFlat(axis=1, ignore_index=255))
    return Learner(data, model, **options).split([model[-1]])


def stock_lists(scenes):
    """Return the scenes as fastai's own data block reads them."""
    return (
        SegmentationItemList.from_folder(scenes / "images", presort=True)
        .split_by_folder("train", "val")
        .label_from_func(
            lambda image: scenes / "masks" / image.parent.name / image.name,
            classes=(scenes / "classes.txt").read_text().split(),
        )
    )


def first_logit(logits, target):
    """A metric whose value depends on how samples are batched."""
    return logits[:, 0].max()


class Scripted(fx.LearnerMetrics):
    """A column with a given value for each epoch."""

    def __init__(self, learn, values, name="score"):
        super().__init__(learn, [name])
        self.values, self.name = values, name

    def on_epoch_end(self, epoch, last_metrics, **kwargs):
        return add_metrics(last_metrics, self.values[epoch])


class Cramped(nn.Module):
    """A ReLU that runs out of memory above `limit` samples, in its "forward" or "backward" pass."""

    def __init__(self, limit, where, from_call=1):
        super().__init__()
        self.limit, self.where, self.from_call = limit, where, from_call
        self.sizes, self.failures = [], 0

    def fail(self, *gradient):
        self.failures += 1
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    def forward(self, x):
        self.sizes.append(len(x))
        if len(x) > self.limit and len(self.sizes) >= self.from_call:
            if self.where == "forward":
                self.fail()
            elif x.requires_grad:
                x.register_hook(self.fail)
        return x.relu()


class Preempted(Exception):
    pass


class FailAt(Callback):
    """Raise in an epoch's second batch, in another, or in its "validation"."""

    def __init__(self, epoch, batch=1):
        self.epoch, self.batch = epoch, batch

    def on_batch_begin(self, epoch, num_batch, train, **kwargs):
        if (epoch, num_batch if train else "validation") == (self.epoch, self.batch):
            raise Preempted


def read_rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def saved_weights(path):
    state = torch.load(path, weights_only=True)
    return state.get("model", state)


def assert_same_weights(one, other, tolerance=0):
    one, other = (
        source.state_dict() if isinstance(source, nn.Module) else source for source in (one, other)
    )
    torch.testing.assert_close(one, other, rtol=0, atol=tolerance)


def assert_same_run(one, other, save="run"):
    """Check the CSV but for its times, the best weights, and the last."""
    tables = [
        [{**row, "time": 0} for row in read_rows(Path(folder, f"{save}.csv"))]
        for folder in (one, other)
    ]
    assert tables[0] == tables[1]
    for name in (save, f"{save}_{tables[0][-1]['epoch']}"):
        assert_same_weights(
            *(saved_weights(Path(folder, "models", f"{name}.pth")) for folder in (one, other))
        )


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
