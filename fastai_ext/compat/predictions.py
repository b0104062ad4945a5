"""`get_preds`, `TTA` and the U-Net for masks, which differ in size and move with their image.

`get_preds` gives scores at the model's size and masks at their own, as lists if the images differ
in size. With `with_loss=True`, the pack's losses give one value for each image. Test images of
mixed sizes need `val_bs=1`.

`TTA` averages the mirror image and the zoom `scale`, each mapped back. It needs images of one size,
and a model of one fixed size needs `scale=1`. `unet_learner` takes any size, unless
`last_cross=False`.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastai_ext.base.ops import resize
from fastai_ext.compat.patch import patch, wrap
from fastai_ext.errors import InputError


@patch("fastai.basic_train")
def mixed_sizes(basic_train: Any) -> None:
    """get_preds fails on images that differ in size."""

    @wrap(basic_train, "get_preds")
    def get_preds(
        original: Any,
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


@patch("fastai.vision.tta")
def tta_masks(tta: Any) -> None:
    """TTA averages masks of mirrored and cropped images without turning them back."""
    from fastai.vision.data import SegmentationLabelList

    valid = tta.DatasetType.Valid

    @wrap(tta.Learner, "tta_only")
    def tta_only(
        original: Any, learn: Any, ds_type: Any = valid, activ: Any = None, scale: float = 1.35
    ) -> Iterator[Tensor]:
        if isinstance(getattr(learn.data.train_ds, "y", None), SegmentationLabelList):
            return _aligned_views(tta, learn, ds_type, activ, scale)
        return original(learn, ds_type, activ, scale)


@patch("fastai.vision.models.unet")
def unet_sizes(unet: Any) -> None:
    """unet_learner fails on odd sizes, and on a data set of tensors such as ours."""

    @wrap(unet.MergeLayer, "forward")
    def merge(original: Any, self: Any, x: Any) -> Tensor:
        if self.dense and x.ndim == 4 and x.shape[2:] != x.orig.shape[2:]:
            x, skipped = F.interpolate(x, x.orig.shape[2:]), x.orig  # an odd size came back even
            x.orig = skipped
        return original(self, x)

    @wrap(unet.DynamicUnet, "__init__")
    def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        # `unet_learner` passes its first sample's `.size`, which for a tensor is a method.
        if callable(size := kwargs.get("img_size")):
            kwargs["img_size"] = tuple(size()[-2:])
        original(self, *args, **kwargs)
        # For an odd size fastai adds a resize to just that size, which also can't be exported.
        for place, (layer, after) in enumerate(zip(self.layers, self.layers[1:], strict=False)):
            if isinstance(layer, unet.Lambda) and isinstance(after, unet.MergeLayer):
                self.layers[place] = nn.Identity()
