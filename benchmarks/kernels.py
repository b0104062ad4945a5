"""Metrics, the adapter and the collate."""

import numpy as np
import torch
from fastai.torch_core import data_collate
from fastai.vision import ResizeMethod, open_image, open_mask
from torchmetrics.classification import MulticlassConfusionMatrix

import fastai_ext as fx
from benchmarks.measure import Setting, race, report
from fastai_ext.base.ops import best_labels


def confusion_matrix(n_classes: int, device: torch.device) -> None:
    pred, target = torch.randint(n_classes, (2, 16, 360, 480), device=device)
    target[torch.rand(target.shape, device=device) < 0.03] = 255

    def ours() -> np.ndarray:
        counts = fx.ConfusionMatrix(n_classes, ignore_index=255)
        counts.update(pred, target)
        return counts.matrix

    def peer() -> np.ndarray:
        counts = MulticlassConfusionMatrix(n_classes, ignore_index=255).to(device)
        counts.update(pred, target)
        return counts.compute().cpu().numpy()

    np.testing.assert_array_equal(ours(), peer())
    times = race({"torchmetrics": peer, "ours": ours}, 11)
    report(f"confusion matrix, {n_classes} classes", times, ("torchmetrics", "ours"), at_least=10)
    report("the same", {**times, "limit": 8}, ("ours", "limit"), at_most=1)


def labels(device: torch.device) -> None:
    logits = torch.randn(8, 12, 360, 480, device=device).round(decimals=2)  # with ties
    torch.testing.assert_close(best_labels(logits), logits.argmax(1))
    times = race({"argmax": lambda: logits.argmax(1), "ours": lambda: best_labels(logits)}, 11)
    report("logits to labels", times, ("argmax", "ours"), at_least=4)


def adapter(device: torch.device) -> None:
    images, adapt = torch.rand(8, 3, 480, 480, device=device), fx.UperNetAdapter(resize="never")
    mean = torch.tensor(adapt.mean, device=device).view(3, 1, 1)
    torch.testing.assert_close(
        adapt((images, None))[0], images.flip(1) * 255 - mean, atol=1e-4, rtol=0
    )
    times = race({"ours": lambda: adapt((images, None)), "clone": images.clone}, 51)
    report("UperNetAdapter", times, ("ours", "clone"), at_most=1.5)


def scale_jitter(setting: Setting) -> None:
    files = fx.open_dataset(setting.data)["train"].pairs[:16]
    pairs, collate = (
        [(open_image(pair.image), open_mask(pair.mask)) for pair in files],
        fx.ScaleJitter(384, pad_label=0),
    )
    fit = {"size": 384, "resize_method": ResizeMethod.PAD, "padding_mode": "zeros"}

    def peer() -> list[torch.Tensor]:
        return data_collate([[item.apply_tfms([], **fit) for item in pair] for pair in pairs])

    # fastai aligns the corners of its grid, and we align pixel centres.
    for own, other in zip(collate(pairs), peer(), strict=True):
        np.testing.assert_array_less(((own - other).abs() > 0.05).float().mean().item(), 0.02)
    times = race({"fastai": peer, "ours": lambda: collate(pairs)}, 21)
    report("ScaleJitterCollate", times, ("fastai", "ours"), at_least=3)


def run(setting: Setting) -> None:
    for n_classes in (12, 150):
        confusion_matrix(n_classes, setting.device)
    labels(setting.device)
    adapter(setting.device)
    scale_jitter(setting)
