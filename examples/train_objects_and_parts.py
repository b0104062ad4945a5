"""Train one UPerNet to find objects and their parts, from two masks for each image.

    python examples/train_objects_and_parts.py NAME --out DIR [--data DIR] [--published ENC DEC]

Without --data it generates synthetic scenes. DIR holds images/{train,val}, and the masks under the
same names in objects/ and parts/; object 0 is unlabelled. Its object_part_hierarchy.csv has the
columns object_label and part_labels, and its object.csv a line for each object after the header.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from fastai.basic_data import DataBunch
from fastai.basic_train import Learner
from PIL import Image
from torch import Tensor, nn

import fastai_ext as fx
from fastai_ext.data.synthetic import CLASSES, PARTS, draw_scene

Sample = tuple[Tensor, tuple[Tensor, Tensor]]


def sample(photo: np.ndarray, objects: np.ndarray, parts: np.ndarray) -> Sample:
    masks = torch.tensor(objects.astype(np.int32)), torch.tensor(parts.astype(np.int32))
    return torch.tensor(photo).permute(2, 0, 1), masks


def synthetic_data(n_train: int) -> tuple[list[Sample], list[Sample], fx.PartTable]:
    scenes = [draw_scene(seed) for seed in range(n_train + max(n_train // 4, 1))]
    samples = [
        sample(scene.photo, scene.objects + 1, scene.parts) for scene in scenes
    ]  # 0 is for "unlabelled"
    window, door, wheel = map(PARTS.index, ("window", "door", "wheel"))
    parts = {
        CLASSES.index("building") + 1: [0, window, door],
        CLASSES.index("car") + 1: [0, window, wheel],
    }
    return samples[:n_train], samples[n_train:], fx.PartTable(parts, n_objects=len(CLASSES) + 1)


class Folder:
    """One split of --data."""

    def __init__(self, root: Path, split: str) -> None:
        images = sorted(
            path for path in (root / "images" / split).glob("*.*") if path.name[0] != "."
        )
        self.files = [
            (image, *(root / kind / split / f"{image.stem}.png" for kind in ("objects", "parts")))
            for image in images
        ]
        if missing := [path for files in self.files for path in files if not path.exists()]:
            raise fx.InputError(f"{missing[0]} is missing. Each image needs both of its masks.")
        if not images:
            raise fx.InputError(f"{root / 'images' / split} has no images. Check --data.")

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Sample:
        photo, *masks = map(Image.open, self.files[index])
        return sample(np.asarray(photo.convert("RGB")), *map(np.asarray, masks))


def folder_data(root: Path) -> tuple[Folder, Folder, fx.PartTable]:
    train, val = Folder(root, "train"), Folder(root, "val")
    n_objects = len((root / "object.csv").read_text(encoding="utf-8").strip().splitlines()) - 1
    return (
        train,
        val,
        fx.PartTable.from_csv(root / "object_part_hierarchy.csv", n_objects=n_objects),
    )


class WithLoss(nn.Module):
    """Given the target, return only the loss: then no logits are kept or gathered between GPUs."""

    def __init__(self, network: nn.Module, loss: fx.MultiTaskLoss) -> None:
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, img: Tensor, gt: list[Tensor] | None = None) -> Tensor | dict[str, Tensor]:
        logits = self.network(img)
        return logits if gt is None else self.loss(logits, *gt)

    def loss_func(self, output: Tensor | dict[str, Tensor], *gt: Tensor) -> Tensor:
        return output.mean() if isinstance(output, Tensor) else self.loss(output, *gt)


def train(args: argparse.Namespace) -> None:
    train_set, val_set, table = folder_data(args.data) if args.data else synthetic_data(args.scenes)
    heads = {"object": table.n_objects, "part": table.n_channels}
    fx.seed_everything(0)
    if args.published:
        network = fx.load_upernet(*args.published, n_classes=heads)
    else:
        network = fx.MultiTaskUPerNet(
            heads, f"resnet{args.resnet}", width=args.width, pretrained=args.pretrained
        )
    data = DataBunch.create(
        train_set, val_set, bs=args.bs, val_bs=1, num_workers=0, dl_tfms=[network.preprocessing]
    )
    fx.set_collates(
        data,
        train=fx.ScaleJitter([args.size * 7 // 8, args.size]),
        valid=fx.UperNetValResize(short_size=args.size * 3 // 4),
    )
    model = WithLoss(network, fx.MultiTaskLoss(table))
    learn = Learner(
        data, model, loss_func=model.loss_func, layer_groups=network.layer_groups(), path=args.out
    )
    options = ("save", "epochs", "start_epoch", "lr", "wd", "load", "no_one_cycle", "pct_start")
    fx.fit_and_log(
        learn,
        "object-P.A",
        **{name: getattr(args, name) for name in options},
        seed=0,
        callbacks=[fx.AddTargetClbk(), fx.ObjectPartMetrics(learn, table)],
    )


if __name__ == "__main__":
    parser = fx.basic_train_parser()
    parser.add_argument("--out", type=Path, required=True, help="where the CSV and the models go")
    parser.add_argument("--data", type=Path, help="a folder of images with two masks each")
    parser.add_argument("--scenes", type=int, default=96, help="training scenes to generate")
    parser.add_argument("--width", type=int, default=32, help="channels of the decoder")
    parser.add_argument(
        "--published", nargs=2, metavar=("ENCODER", "DECODER"), help="Broden+ files"
    )
    parser.set_defaults(epochs=8, resnet=18, lr=6e-3, bs=8)
    try:
        train(parser.parse_args())
    except (fx.FastaiExtError, FileNotFoundError) as error:
        parser.exit(2, f"error: {error}\n")
