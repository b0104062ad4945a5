"""A timm network that returns four feature maps, called C2 to C5."""

from typing import Any

import timm
import torch
from torch import Tensor, nn

from fastai_ext.errors import CheckpointError, InputError, suggestion
from fastai_ext.ops import resize, round2nearest_multiple
from fastai_ext.preprocessing import Preprocessing

__all__ = ["Backbone"]

_STRIDES = (4, 8, 16, 32)
_MULTIPLES = (1, 32, 64, 128, 224, 256)


def _create(name: str, pretrained: bool, options: dict[str, Any]) -> Any:
    if ":" not in name and not timm.is_model(name):
        raise InputError(f"timm has no backbone {name!r}. {suggestion(name, timm.list_models())}")
    try:
        return timm.create_model(name, pretrained=pretrained, features_only=True, **options)
    except Exception as error:  # the hub's client raises many kinds
        if not pretrained:
            raise InputError(f"timm can't build {name!r} as a backbone: {error}") from error
        _create(name, False, options)  # tells a bad backbone from a failed download
        raise CheckpointError(
            f"The pretrained weights of {name!r} can't be downloaded ({type(error).__name__}). "
            "Check the connection to huggingface.co, or train from scratch with pretrained=False "
            "(in a config, model.pretrained=false)."
        ) from error


class Backbone(nn.Module):
    """The timm model `name`, returning its feature maps at strides 4, 8, 16 and 32."""

    in_channels = 3  # for the first release's exports

    def __init__(
        self, name: str, *, pretrained: bool = False, in_channels: int = 3, **options: Any
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        if in_channels != 3:  # timm adapts a pretrained stem
            options = {**options, "in_chans": in_channels}
        self.body = _create(name, pretrained, options)
        if any(getattr(layer, "strict_img_size", False) for layer in self.body.modules()):
            self.body = _create(name, pretrained, {"strict_img_size": False, **options})
        for layer in self.body.modules():
            if isinstance(layer, timm.layers.PatchEmbed):
                vars(layer)["dynamic_img_pad"] = True  # pad images to a whole number of patches
        stages = {stride: i for i, stride in enumerate(self.body.feature_info.reduction())}
        if not all(stride in stages for stride in _STRIDES):
            raise InputError(
                f"UPerNet needs features at strides {_STRIDES}, but {name!r} gives "
                f"{tuple(stages)}. Choose one with stages, such as resnet18 or convnext_tiny."
            )
        self.stages = [stages[stride] for stride in _STRIDES]
        self.channels = [self.body.feature_info.channels()[stage] for stage in self.stages]
        config = self.body.pretrained_cfg
        pretraining = Preprocessing(mean=tuple(config["mean"]), std=tuple(config["std"]))
        self.preprocessing = pretraining.for_bands(in_channels)
        self.multiple = self._find_multiple(name)

    @torch.no_grad()
    def _find_multiple(self, name: str) -> int:
        """Find by trial what the height and width must be multiples of. Usually it is 1."""
        self.body.eval()
        for multiple in _MULTIPLES:
            shape = (70, 90) if multiple == 1 else (multiple, 3 * multiple)
            try:
                self.body(next(self.body.parameters()).new_zeros(1, self.in_channels, *shape))
            except (RuntimeError, AssertionError) as error:
                failure = error
            else:
                self.body.train()
                return multiple
        raise InputError(
            f"{name!r} takes images of one size only. Choose another backbone."
        ) from failure

    def freeze_stages(self, n: int) -> None:
        """Stop training the stem and the first stages.

        Args:
            n: The number of stages to freeze, from 0 to 4. 0 freezes nothing.
        """
        if not 0 <= n <= len(_STRIDES):
            raise InputError(f"A backbone has 4 stages, so {n} of them can't be frozen.")
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if not (n and trainable):
            return
        # Asking autograd what the map depends on works for any architecture.
        was_training, probe = self.training, trainable[0].new_zeros(1, self.in_channels, 64, 64)
        level = self.eval()(probe)[n - 1]
        self.train(was_training)
        if level.requires_grad:
            gradients = torch.autograd.grad(level.sum(), trainable, allow_unused=True)
            for parameter, gradient in zip(trainable, gradients, strict=True):
                parameter.requires_grad_(gradient is None)

    def forward(self, images: Tensor) -> list[Tensor]:
        # The coarsest map needs at least one pixel, and a batch norm in training needs two values.
        shape = [
            round2nearest_multiple(max(length, _STRIDES[-1]), self.multiple)
            for length in images.shape[-2:]
        ]
        if self.training and len(images) == 1 and max(shape) < 2 * _STRIDES[-1]:
            shape = [2 * length for length in shape]
        # Convolutions are faster in this layout, and the fusion reads it without a copy.
        maps = self.body(resize(images, shape).contiguous(memory_format=torch.channels_last))
        if getattr(self.body, "output_fmt", None) == "NHWC":
            maps = [level.permute(0, 3, 1, 2) for level in maps]
        return [maps[stage] for stage in self.stages]
