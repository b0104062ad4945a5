"""Let fastai's U-Net take images of any size, also from a data set of tensors."""

from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastai_ext.compat.patch import Patch, raises

__all__ = ["PATCHES"]


def _needs_even_sizes(unet: Any) -> bool:
    enlarged: Any = torch.zeros(1, 1, 2, 2)
    enlarged.orig = torch.zeros(1, 1, 1, 1)
    return raises(RuntimeError, lambda: unet.MergeLayer(dense=True)(enlarged))


def _take_any_size(unet: Any) -> None:
    original_merge, original_init = unet.MergeLayer.forward, unet.DynamicUnet.__init__

    @wraps(original_merge)
    def merge(self: Any, x: Any) -> Tensor:
        if self.dense and x.ndim == 4 and x.shape[2:] != x.orig.shape[2:]:
            x, skipped = F.interpolate(x, x.orig.shape[2:]), x.orig  # an odd size came back even
            x.orig = skipped
        return original_merge(self, x)

    @wraps(original_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        # `unet_learner` passes its first sample's `.size`, which for a tensor is a method.
        if callable(size := kwargs.get("img_size")):
            kwargs["img_size"] = tuple(size()[-2:])
        original_init(self, *args, **kwargs)
        # For an odd size fastai adds a resize to just that size, which also can't be exported.
        for place, (layer, after) in enumerate(zip(self.layers, self.layers[1:], strict=False)):
            if isinstance(layer, unet.Lambda) and isinstance(after, unet.MergeLayer):
                self.layers[place] = nn.Identity()

    unet.MergeLayer.forward, unet.DynamicUnet.__init__ = merge, init


PATCHES = [
    Patch(
        "unet_sizes",
        "unet_learner fails on odd sizes, and on a data set of tensors such as ours.",
        module="fastai.vision.models.unet",
        needed=_needs_even_sizes,
        apply=_take_any_size,
    )
]
