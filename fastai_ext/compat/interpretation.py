"""Patches for fastai's interpretations: of masks of any kind, and of single labels.

`SegmentationInterpretation` leaves unlabelled pixels out, scores at the masks' size, and takes the
training set unshuffled and unaugmented. Its `top_losses` needs no `sizes`. Like `get_preds`, it
holds the scores of a whole split in memory, which `evaluate` doesn't.
`plot_multi_top_losses` ranks and titles each image by its own loss.
"""

from collections.abc import Collection
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fastai_ext.base.ops import resize
from fastai_ext.compat.patch import patch, wrap
from fastai_ext.compat.showing import add_legend
from fastai_ext.errors import InputError, suggestion
from fastai_ext.imaging.row_chunks import labels_at
from fastai_ext.metrics.confusion import ConfusionMatrix


def _init(self: Any, learn: Any, preds: Any, y_true: Any, losses: Any, ds_type: Any = None) -> None:
    from fastai.train import DatasetType, Interpretation

    Interpretation.__init__(self, learn, preds, y_true, losses, ds_type or DatasetType.Valid)
    pairs = zip(preds, y_true, strict=True)
    labels = [labels_at(scores.unsqueeze(0), mask.shape[-2:])[0] for scores, mask in pairs]
    self.pred_class = torch.stack(labels) if isinstance(y_true, Tensor) else labels
    self.i2c = dict(enumerate(self.data.classes))
    self.c2i = {name: label for label, name in self.i2c.items()}


def _from_learner(cls: type, learn: Any, ds_type: Any = None, activ: Any = None) -> Any:
    """Interpret a split. The training set is taken in its own order, and without augmentation."""
    from fastai.basic_data import DatasetType

    ds_type = {None: DatasetType.Valid, DatasetType.Train: DatasetType.Fix}.get(ds_type, ds_type)
    found = cls(learn, *learn.get_preds(ds_type=ds_type, activ=activ, with_loss=True))
    found.ds_type, found.ds = ds_type, learn.data.dl(ds_type).dataset
    return found


def _labels(mask: Tensor) -> Tensor:
    """Return `(H,W)` labels. With a channel for each class, the first that is set wins."""
    mask = mask.reshape(-1, *mask.shape[-2:]).long()
    return mask[0] if len(mask) == 1 else mask.argmax(0).where(mask.any(0), -1)


def _top_losses(self: Any, sizes: Any = None, k: int | None = None, largest: bool = True) -> Any:
    """Return the `k` largest losses of images, and their indices. `sizes` isn't needed."""
    losses = self.losses.reshape(len(self.preds), -1).mean(1)
    return losses.topk(len(losses) if k is None else k, largest=largest)


def _generate_confusion(self: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the row-normalised confusion matrices: their mean, and each image's."""
    n = len(self.i2c)
    matrices = torch.empty(len(self.preds), n, n)
    for matrix, truth, predicted in zip(matrices, self.y_true, self.pred_class, strict=True):
        truth, confusion = _labels(truth), ConfusionMatrix(n, ignore_index=-1)
        confusion.update(predicted, truth.where((truth >= 0) & (truth < n), -1))
        counts = torch.from_numpy(confusion.matrix)
        matrix.copy_(counts / counts.sum(1, keepdim=True))
    self.mean_cm, self.single_img_cm = matrices.nanmean(0).numpy(), matrices.numpy()
    return self.mean_cm, self.single_img_cm


def _mask(self: Any, labels: Tensor, classes: Collection[str] | None) -> Any:
    """Make a mask to show, in which all but `classes` are unlabelled."""
    labels = _labels(labels).unsqueeze(0)
    if classes is not None:
        for name in (name for name in classes if name not in self.c2i):
            raise InputError(f"There is no class {name!r}. {suggestion(name, map(str, self.c2i))}")
        labels = labels.where(
            torch.isin(labels, torch.tensor([self.c2i[name] for name in classes])), -1
        )
    return self.data.valid_ds.y.reconstruct(labels)


def _interp_show(
    self: Any,
    ims: Any,
    classes: Collection[str] | None = None,
    sz: int = 20,
    cmap: str | None = None,
    title_suffix: str | None = None,
) -> None:
    """Show one mask with its legend."""
    from matplotlib import pyplot

    mask, (figure, ax) = _mask(self, ims.data, classes), pyplot.subplots(figsize=(sz / 2, sz / 2))
    mask.show(ax, title=title_suffix, alpha=1, **({"cmap": cmap} if cmap else {}))
    add_legend(figure, [] if cmap else [mask])


def _show_xyz(self: Any, i: int, classes: Collection[str] | None = None, sz: int = 10) -> None:
    """Show image `i` beside its truth and its prediction, with only `classes` if they are given."""
    from matplotlib import pyplot

    i = int(i)
    masks = [_mask(self, labels[i], classes) for labels in (self.y_true, self.pred_class)]
    photo = self.ds[i][0].data
    photo = resize(photo / 255 if photo.dtype == torch.uint8 else photo, masks[0].size)
    height = sz / 3 * photo.shape[1] / photo.shape[2] + 0.5
    figure, axes = pyplot.subplots(1, 3, figsize=(sz, height))
    self.ds.x.reconstruct(photo).show(axes[0], title=f"image {i}")
    for ax, mask, title in zip(axes[1:], masks, ("truth", "prediction"), strict=True):
        mask.show(ax, title=title, alpha=1)
    add_legend(figure, masks)


@patch("fastai.vision.interpret")
def segmentation_interpretation(interpret: Any) -> None:
    """SegmentationInterpretation fails on unlabelled pixels, on masks of another size than the
    logits, and on a loss for each image."""
    kind = interpret.SegmentationInterpretation
    kind.__init__, kind.top_losses, kind.show_xyz = _init, _top_losses, _show_xyz
    kind.from_learner = classmethod(_from_learner)
    kind._generate_confusion, kind._interp_show = _generate_confusion, _interp_show


@patch("fastai.vision.learner")
def multi_top_losses(learner: Any) -> None:
    """plot_multi_top_losses fails on data with one label for each image."""

    @wrap(learner.ClassificationInterpretation, "plot_multi_top_losses")
    def plot_multi_top_losses(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        view = copy(self)
        if self.y_true.ndim == 1:
            view.y_true = one_hot(self.y_true.long(), self.data.c)
        # fastai looks these losses up by sample, so they must not come sorted or flattened.
        by_sample = self.losses.reshape(len(self.y_true), -1).squeeze(1)
        view.top_losses = lambda k=None: (by_sample, None)
        return original(view, *args, **kwargs)
