"""A timm network with stages, which returns four feature maps, called C2 to C5."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
from torch import Tensor, nn

from fastai_ext.base.ops import at_least, resize, round2nearest_multiple
from fastai_ext.errors import InputError
from fastai_ext.models.catalogue import Entry, normalisation_of
from fastai_ext.models.layers import freeze_inputs_of, leaves

__all__ = ["STRIDES", "Backbone", "check_stages", "find_multiple", "for_any_size", "freeze_stages"]

STRIDES = (4, 8, 16, 32)
_MULTIPLES = (1, 32, 64, 128, 224, 256)


def for_any_size(create: Callable[..., nn.Module]) -> Any:
    """Return `create(**options)`, with the options under which timm's layers take any size."""
    model = create()
    if any(getattr(layer, "strict_img_size", False) for layer in model.modules()):
        model = create(strict_img_size=False)
    for layer in model.modules():
        if isinstance(layer, timm.layers.PatchEmbed):
            vars(layer)["dynamic_img_pad"] = True  # pad images to a whole number of patches
    return model


@torch.no_grad()
def find_multiple(body: nn.Module, bands: int, name: str) -> int:
    """Find by trial what the height and width must be multiples of. Usually it is 1."""
    body.eval()
    for multiple in _MULTIPLES:
        shape = (70, 90) if multiple == 1 else (multiple, 3 * multiple)
        try:
            body(next(body.parameters()).new_zeros(1, bands, *shape))
        except (RuntimeError, AssertionError) as error:
            failure = error
        else:
            body.train()
            return multiple
    raise InputError(
        f"{name!r} takes images of one size only. Choose another backbone."
    ) from failure


def check_stages(n: int) -> None:
    """Refuse a number of stages to freeze that no backbone has."""
    if not 0 <= n <= len(STRIDES):
        raise InputError(f"A backbone has 4 stages, so {n} of them can't be frozen.")


def freeze_stages(encoder: nn.Module, n: int, probe_shape: tuple[int, ...], first: int = 0) -> None:
    """Freeze `n` stages of an encoder, whose list of maps has stride 4 at the index `first`."""
    check_stages(n)
    if n:
        # Asking autograd what the map depends on works for any architecture.
        was_training = encoder.training
        maps = encoder.eval()(next(encoder.parameters()).new_zeros(1, *probe_shape))
        encoder.train(was_training)
        freeze_inputs_of(maps[first : first + n][-1], encoder)


class Backbone(nn.Module):
    """The timm model of `entry`, returning its feature maps at strides 4, 8, 16 and 32.

    With `fine` they are those at 2, if it has one, 4, 8 and 16, and the last stage is left out.
    """

    in_channels, first = 3, 0  # for the first release's exports

    def __init__(
        self, entry: Entry, *, pretrained: bool = False, in_channels: int = 3, fine: bool = False
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        bands: dict[str, Any] = {} if in_channels == 3 else {"in_chans": in_channels}
        create = partial(entry.create, features_only=True, **bands)  # timm adapts the stem
        self.body = for_any_size(partial(create, pretrained and not fine))
        stages = {stride: i for i, stride in enumerate(self.body.feature_info.reduction())}
        if not all(stride in stages for stride in STRIDES):
            raise InputError(
                f"A backbone needs features at strides {STRIDES}, but {entry.name!r} gives "
                f"{tuple(stages)}. Choose one with stages, such as resnet18 or convnext_tiny, or "
                "a plain vision transformer."
            )
        if fine:
            kept = self.body.feature_info.out_indices[: stages[STRIDES[-2]] + 1]
            self.body = for_any_size(partial(create, pretrained, out_indices=kept))
        strides = [stride for stride in (2, *STRIDES[:-1]) if stride in stages] if fine else STRIDES
        self.stages, self.first = [stages[stride] for stride in strides], strides.index(STRIDES[0])
        self.channels = [self.body.feature_info.channels()[stage] for stage in self.stages]
        self.preprocessing = normalisation_of(self.body, in_channels)
        self.multiple = find_multiple(self.body, in_channels, entry.name)

    def layers_by_depth(self) -> list[list[nn.Module]]:
        """Return the layers of `body`, flat, as one group."""
        return [leaves(self.body)]

    def freeze_stages(self, n: int) -> None:
        """Stop training the stem and the first stages.

        Args:
            n: The number of stages to freeze, from 0 to 4. 0 freezes nothing.
        """
        freeze_stages(self, n, (self.in_channels, 64, 64), self.first)

    def forward(self, images: Tensor) -> list[Tensor]:
        # The coarsest map needs at least one pixel, and a batch norm in training needs two values.
        shape = [
            round2nearest_multiple(at_least(length, STRIDES[-1]), self.multiple)
            for length in images.shape[-2:]
        ]
        if self.training and len(images) == 1 and max(shape) < 2 * STRIDES[-1]:
            shape = [2 * length for length in shape]
        # Convolutions are faster in this layout, and the fusion reads it without a copy.
        maps = self.body(resize(images, shape).contiguous(memory_format=torch.channels_last))
        if getattr(self.body, "output_fmt", None) == "NHWC":
            maps = [level.permute(0, 3, 1, 2) for level in maps]
        return [maps[stage] for stage in self.stages]
