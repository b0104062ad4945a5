"""Classify images, with top-k accuracy, cutout and label smoothing.

    python examples/train_classifier.py NAME --data DIR --out DIR [--cifar 10|100] ...

DIR holds train/CLASS/* and val/CLASS/*. With --cifar, torchvision keeps that data set in DIR.
"""

import argparse
from pathlib import Path

import timm
import torch
from fastai.basic_data import DataBunch
from fastai.basic_train import Learner
from fastai.metrics import accuracy
from torchvision import datasets
from torchvision.transforms import v2

import fastai_ext as fx


def open_splits(args: argparse.Namespace) -> tuple[datasets.VisionDataset, datasets.VisionDataset]:
    fit = [v2.ToImage(), v2.Resize(args.size), v2.CenterCrop(args.size)]
    shift_and_flip = [v2.RandomCrop(args.size, padding=args.size // 8), v2.RandomHorizontalFlip()]
    cutout = v2.RandomErasing(scale=(0.05, 0.25), ratio=(1, 1))
    varied, plain = v2.Compose([*fit, *shift_and_flip, cutout]), v2.Compose(fit)
    if args.cifar:
        cifar = datasets.CIFAR10 if args.cifar == 10 else datasets.CIFAR100
        return cifar(args.data, True, varied, download=True), cifar(args.data, False, plain)
    train, val = (
        datasets.ImageFolder(args.data / "train", varied),
        datasets.ImageFolder(args.data / "val", plain),
    )
    if odd := set(train.classes) ^ set(val.classes):
        raise fx.InputError(
            f"train and val must have the same class folders; {sorted(odd)} differ."
        )
    return train, val


def train(args: argparse.Namespace) -> None:
    train_set, val_set = open_splits(args)
    if not timm.is_model(name := f"resnet{args.resnet}"):
        raise fx.InputError(f"timm has no {name}. Choose --resnet 18, 34, 50, 101 or 152.")
    fx.seed_everything(0)
    model = timm.create_model(name, pretrained=args.pretrained, num_classes=len(train_set.classes))
    learn = Learner(
        DataBunch.create(
            train_set, val_set, bs=args.bs, num_workers=2, dl_tfms=[fx.Preprocessing()]
        ),
        model,
        loss_func=torch.nn.CrossEntropyLoss(label_smoothing=args.smoothing),
        metrics=[accuracy, fx.TopKAccuracy(args.top_k), fx.mean_rank],
        callback_fns=[fx.ImagesPerSecond],
        path=args.out,
    )
    options = ("save", "epochs", "start_epoch", "lr", "wd", "load", "no_one_cycle", "pct_start")
    fx.fit_and_log(
        learn, "accuracy", **{option: getattr(args, option) for option in options}, seed=0
    )


if __name__ == "__main__":
    parser = fx.basic_train_parser()
    parser.add_argument("--data", type=Path, required=True, help="the data set's folder")
    parser.add_argument("--out", type=Path, required=True, help="where the CSV and the models go")
    parser.add_argument("--cifar", type=int, choices=[10, 100], help="use CIFAR, downloading it")
    parser.add_argument("--top-k", type=int, default=5, help="k of the top-k accuracy")
    parser.add_argument("--smoothing", type=float, default=0.1, help="label smoothing")
    parser.set_defaults(lr=3e-3)
    try:
        train(parser.parse_args())
    except (fx.FastaiExtError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
