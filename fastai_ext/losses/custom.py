"""The wrapper for a user's own loss, which a config names as `loss.custom`."""

from typing import Any

from torch import Tensor, nn

from fastai_ext.base.ops import drop_channel_axis, resize
from fastai_ext.losses.pixels import SegmentationLoss, by_image

__all__ = ["CustomLoss"]


class CustomLoss(nn.Module):
    """Call `func` with `(B,H,W)` labels, and with the logits resized to match them."""

    axis = 1  # along which fastai's predict takes its softmax

    def __init__(self, func: Any) -> None:
        super().__init__()
        self.func = func  # the name under which fastai looks for a wrapped loss

    def forward(self, logits: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
        if reduction != "mean":
            return by_image(self.forward, logits, target, reduction)
        if isinstance(
            self.func, SegmentationLoss
        ):  # ours resize in chunks, which takes less memory
            return self.func(logits, target)
        return self.func(resize(logits, target.shape[-2:]), drop_channel_axis(target))
