"""`get_preds` and `TTA` for masks, which differ in size and move with their image."""

import math
from collections.abc import Iterator
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from fastai_ext.base.ops import resize
from fastai_ext.compat.patch import Patch, is_a, is_wrapped, replace_everywhere
from fastai_ext.errors import InputError

__all__ = ["PATCHES"]


def _has_masks(dataset: Any) -> bool:
    labels = getattr(dataset, "__dict__", {}).get("y")
    return is_a(labels, "SegmentationLabelList")


def _allow_mixed_sizes(basic_train: Any) -> None:
    original = basic_train.get_preds

    @wraps(original)
    def get_preds(
        model: nn.Module,
        dl: Any,
        pbar: Any = None,
        cb_handler: Any = None,
        activ: Any = None,
        loss_func: Any = None,
        n_batch: int | None = None,
    ) -> list[Any]:
        if getattr(dl, "batch_size", None) != 1:  # larger batches have one size already
            return original(model, dl, pbar, cb_handler, activ, loss_func, n_batch)
        batches = basic_train.validate(model, dl, None, cb_handler, pbar, False, n_batch)
        shapes = {(scores.shape, target.shape) for scores, target in batches}
        is_mixed = len(shapes) > 1 and all(shape[0] == 1 for pair in shapes for shape in pair)
        if not is_mixed:
            batches = [tuple(map(torch.cat, zip(*batches, strict=True)))]
        batches = [basic_train.to_float([part.cpu() for part in batch]) for batch in batches]
        outputs = [activ(output) if activ else output for output, _ in batches]
        columns = [outputs, [target for _, target in batches]]
        result: list[Any] = [
            [batch[0] for batch in column] if is_mixed else column[0] for column in columns
        ]
        if loss_func is not None:
            with basic_train.NoneReduceOnCPU(loss_func) as unreduced:
                losses = [unreduced(*batch) for batch in batches]
            result.append(torch.stack([loss.mean() for loss in losses]) if is_mixed else losses[0])
        return result

    replace_everywhere(basic_train, "get_preds", get_preds)


def _zoomed(length: int, zoom: float) -> int:
    """Scale a length, and keep it divisible by the same stride, which a U-Net may need."""
    stride = math.gcd(length, 32)
    return max(round(length * zoom / stride), 1) * stride


class _View(nn.Module):
    """Run `model` on zoomed or mirrored images, and mirror its logits back."""

    def __init__(self, model: nn.Module, zoom: float, flip: bool) -> None:
        super().__init__()
        self.model, self.zoom, self.flip = model, zoom, flip

    def forward(self, images: Tensor) -> Tensor:
        images = resize(images, [_zoomed(length, self.zoom) for length in images.shape[-2:]])
        return self.model(images.flip(-1)).flip(-1) if self.flip else self.model(images)


def _aligned_views(
    tta: Any, learn: Any, ds_type: Any, activ: Any, scale: float
) -> Iterator[Tensor]:
    activ, size = activ or tta._loss_func2activ(learn.loss_func), None
    for zoom, flip in ((1, True), (scale, False), (scale, True)):
        scores = tta.get_preds(_View(learn.model, zoom, flip), learn.dl(ds_type), activ=activ)[0]
        if isinstance(scores, list):
            raise InputError(
                "TTA needs images of one size. For these, use "
                "fastai_ext.Predictor(...).predict(image, flip=True, scales=[1, 1.35])."
            )
        size = size or scores.shape[-2:]
        yield resize(scores, size)


def _align_masks(tta: Any) -> None:
    original = tta.Learner.tta_only

    @wraps(original)
    def tta_only(
        learn: Any, ds_type: Any = tta.DatasetType.Valid, activ: Any = None, scale: float = 1.35
    ) -> Iterator[Tensor]:
        if _has_masks(getattr(getattr(learn, "data", None), "train_ds", None)):
            return _aligned_views(tta, learn, ds_type, activ, scale)
        return original(learn, ds_type, activ, scale)

    vars(tta_only)["aligns_masks"] = True  # another patch wraps it too
    tta.Learner.tta_only = tta_only


PATCHES = [
    Patch(
        "mixed_sizes",
        "get_preds fails on images that differ in size.",
        module="fastai.basic_train",
        needed=lambda basic_train: not is_wrapped(basic_train.get_preds),
        apply=_allow_mixed_sizes,
    ),
    Patch(
        "tta_masks",
        "TTA averages masks of mirrored and cropped images without turning them back.",
        module="fastai.vision.tta",
        needed=lambda tta: not hasattr(tta.Learner.tta_only, "aligns_masks"),
        apply=_align_masks,
    ),
]
