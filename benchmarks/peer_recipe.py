"""Train the peer recipe that `fastai-ext train` is compared with.

    python benchmarks/peer_recipe.py CAMVID [--bf16]

It is segmentation_models_pytorch's UPerNet on resnet18.a1_in1k, 64 wide, at 192x256, with flips,
cross-entropy, batches of 8 and AdamW one-cycle at 2e-3 for 10 epochs. The images are decoded once
and it is scored once, so its CPU time is as low as the recipe allows.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchmetrics.classification import MulticlassJaccardIndex

SIZE, BS, EPOCHS, LR, N_CLASSES, VOID = (192, 256), 8, 10, 2e-3, 11, 255
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def read_split(root: Path, split: str) -> tuple[Tensor, Tensor]:
    """Return normalised images at the training size, and masks at their own."""
    images, masks = [], []
    for path in sorted((root / "images" / split).iterdir()):
        images.append(np.array(Image.open(path).resize(SIZE[::-1], Image.Resampling.BILINEAR)))
        masks.append(np.array(Image.open(root / "masks" / split / f"{path.stem}.png")))
    normalised = (torch.from_numpy(np.stack(images)) / 255 - MEAN) / STD
    return normalised.permute(0, 3, 1, 2).contiguous(), torch.from_numpy(np.stack(masks))


def train(model: torch.nn.Module, images: Tensor, masks: Tensor, bf16: bool) -> None:
    masks = F.interpolate(masks[:, None], SIZE, mode="nearest-exact")[:, 0]
    steps = len(images) // BS
    optimizer = torch.optim.AdamW(model.parameters(), LR)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LR, total_steps=EPOCHS * steps)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BS)[:steps]:
            x, y = images[batch], masks[batch].long()
            flipped = torch.rand(BS) < 0.5
            x[flipped], y[flipped] = x[flipped].flip(-1), y[flipped].flip(-1)
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                loss = F.cross_entropy(model(x), y, ignore_index=VOID)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


@torch.no_grad()
def mean_iou(model: torch.nn.Module, images: Tensor, masks: Tensor) -> float:
    metric = MulticlassJaccardIndex(N_CLASSES, ignore_index=VOID)
    for x, y in zip(images.split(BS), masks.split(BS), strict=True):
        metric.update(F.interpolate(model(x), y.shape[-2:], mode="bilinear").max(1)[1], y)
    return float(metric.compute())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the peer recipe on CamVid.")
    parser.add_argument("data", type=Path, help="folder with images/ and masks/")
    parser.add_argument("--bf16", action="store_true", help="train under autocast")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = smp.UPerNet("tu-resnet18.a1_in1k", decoder_channels=64, classes=N_CLASSES)
    train(model, *read_split(args.data, "train"), args.bf16)
    print(f"{time.process_time():.0f} CPU seconds on {torch.get_num_threads()} thread(s)")
    print(f"val mIoU {100 * mean_iou(model.eval(), *read_split(args.data, 'val')):.1f}")


if __name__ == "__main__":
    main()
