"""What the pack's architectures have in common."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastai_ext.base.ops import at_least, is_traced, round2nearest_multiple
from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.models.defaults import Defaults
from fastai_ext.models.layers import freeze_inputs_of, other_leaves, with_norms_marked
from fastai_ext.models.resampling import pooling_for
from fastai_ext.models.spec import ModelSpec

__all__ = ["HasSwitches", "Network", "PaddedNetwork", "extended", "is_switch", "padded"]

_PREFIX = "switch_"


class Network(nn.Module):
    """The base of every architecture.

    One that is a row of `ARCHITECTURES` also has a `spec`. It may define `coarse_logits` and
    `class_layers`, for the `logits` and the `classifiers` of its `Segmenter`.

    Attributes:
        backbone: Has the timm model as `body`, `layers_by_depth()` and `freeze_stages(n)`.
        preprocessing: The normalisation that the model expects.
        training_defaults: The result of `carried_defaults`.
    """

    backbone: Any
    preprocessing: Preprocessing
    training_defaults: Defaults | None = None  # for the first release's exports

    def layer_groups(self) -> list[nn.Sequential]:
        """Split the layers, for `Learner(layer_groups=...)`.

        Returns:
            The backbone's layers, and then all the others. A plain transformer has a group for its
            embedding and one for each block. In these groups fastai recognises timm's norms, so
            `bn_wd=False` and `train_bn` apply to them too.
        """
        groups = self.backbone.layers_by_depth()
        return [with_norms_marked(layers, self) for layers in (*groups, other_leaves(self, groups))]


class PaddedNetwork(Network):
    """A network that takes any size, as it pads the images for `_logits` and crops the result.

    Attributes:
        multiple, smallest: What each side must be a multiple of, and its least length.
        mirrors_edges: Pad with the image's mirror image, and not with zeros.
    """

    spec: ModelSpec
    multiple: int
    smallest = 64  # at which a backbone's last batch norms still get several values
    mirrors_edges = False

    def _logits(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        images = padded(images, self.multiple, self.smallest, mirrors_edges=self.mirrors_edges)
        with pooling_for(images):
            logits = self._logits(images.contiguous(memory_format=torch.channels_last))
        return logits[..., :height, :width].contiguous()

    @torch.enable_grad()
    def _freeze_unused(self) -> None:
        """Freeze what the logits don't depend on: under torchrun each weight needs a gradient."""
        probe = next(self.parameters()).new_zeros(1, self.spec.in_channels, 1, 1)
        freeze_inputs_of(self.eval()(probe), self, invert=True)
        self.train()


def padded(images: Tensor, multiple: int, smallest: int = 0, *, mirrors_edges: bool) -> Tensor:
    """Return the images padded below and to the right, or themselves if they need no padding."""
    shape = [
        round2nearest_multiple(at_least(n, smallest) if smallest else n, multiple)
        for n in images.shape[-2:]
    ]
    return extended(images, shape, mirrors_edges=mirrors_edges)


def extended(images: Tensor, shape: Sequence[int], *, mirrors_edges: bool) -> Tensor:
    """Pad images to `shape`. Zeros make an edge, which a model can take for an object."""
    height, width = images.shape[-2:]
    if not is_traced(images) and (height, width) == tuple(shape):
        return images
    if not mirrors_edges:
        return F.pad(images, (0, shape[1] - width, 0, shape[0] - height))
    # By indices, since torch can't mirror an image by more than its own size.
    for axis, old, new in ((-2, height, shape[0]), (-1, width, shape[1])):
        places = torch.arange(new, device=images.device)
        places = places % places.new_full((), 2 * old)
        images = images.index_select(axis, torch.minimum(places, 2 * old - 1 - places))
    return images


def is_switch(key: str) -> bool:
    """Return whether a key of a state dict holds a switch, and not a weight."""
    return key.rpartition(".")[2].startswith(_PREFIX)


class HasSwitches(nn.Module):
    """A module with boolean attributes that its state dict saves and restores.

    So old weights run as they were trained. The switches aren't buffers: reading one would wait
    for a GPU, and a user's average would round it.

    Attributes:
        switches: Each attribute's name, and its value for weights from before it existed.
        own_norm: A batch norm by which the module's whole state is told from a part, such as its
            backbone or its parameters, which leaves the switches alone.
    """

    switches: ClassVar[dict[str, bool]]
    own_norm: ClassVar[str]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        device = next(self.parameters()).device
        for name in self.switches:
            value = float(getattr(self, name))
            destination[prefix + _PREFIX + name] = torch.full((), value, device=device)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **more: Any) -> None:
        is_whole = all(
            f"{prefix}{self.own_norm}.{key}" in state_dict for key in ("weight", "running_var")
        )
        for name, earlier in self.switches.items():
            saved = state_dict.pop(prefix + _PREFIX + name, None)
            if saved is not None or is_whole:
                setattr(self, name, earlier if saved is None else float(saved) > 0.5)
        super()._load_from_state_dict(state_dict, prefix, *args, **more)
