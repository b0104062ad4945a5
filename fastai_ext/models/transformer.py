"""A plain vision transformer as a backbone with four strides."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from timm.layers import to_2tuple
from timm.models import VisionTransformer
from torch import Tensor, nn

from fastai_ext.base.ops import resize, round2nearest_multiple
from fastai_ext.models.backbone import STRIDES, check_stages
from fastai_ext.models.catalogue import Entry, normalisation_of
from fastai_ext.models.cpu_kernels import cpu_kernels
from fastai_ext.models.decoder import block
from fastai_ext.models.layers import leaves, other_leaves
from fastai_ext.models.network import HasSwitches, extended
from fastai_ext.models.resampling import without_padding

__all__ = ["STEM_CHANNELS", "TransformerBackbone"]

STEM_CHANNELS = (32, 64, 96)  # at strides 2, 4 and 8
# Modules of timm.models, by how they take an image of a new size.
_RESAMPLE_POSITIONS = "deit eva vision_transformer vision_transformer_hybrid vitamin"
_ONE_SIZE_ONLY = "beit cait convit vision_transformer_relpos"


class _PlainPositions(VisionTransformer):
    """Resamples its positions as transformers does. timm antialiases them, which moves tokens."""

    def _pos_embed(self, x: Tensor) -> Tensor:
        own: Any = self
        token, grid = own.pos_embed[:, :1], own.pos_embed[:, 1:].mT
        grid = grid.unflatten(2, own.patch_embed.grid_size).float()
        grid = F.interpolate(grid, x.shape[1:3], mode="bicubic").to(token.dtype)
        patches = x.flatten(1, 2) + grid.flatten(2).mT
        first = (own.cls_token + token).expand(x.shape[0], -1, -1)
        return own.pos_drop(torch.cat([first, patches], 1))


class TransformerBackbone(HasSwitches):
    """A timm transformer, beside a small convolutional stem for what is finer than a patch.

    The maps at strides 4 and 8 are the stem's, plus a mix of the ends of all four quarters of the
    blocks. Those at 16 and 32 are the ends of the third and the last quarter.
    """

    switches: ClassVar = {"plain_positions": False, "mirrors_edges": False}
    own_norm = "mix.1"
    mirrors_edges = False  # as in `padded`, and for a pickled model from before it

    def __init__(self, entry: Entry, *, pretrained: bool = False, in_channels: int = 3) -> None:
        super().__init__()
        self.in_channels, self.mirrors_edges = in_channels, True
        options = {"dynamic_img_size": True} if entry.is_in(_RESAMPLE_POSITIONS) else {}
        self.body = entry.create(pretrained, num_classes=0, in_chans=in_channels, **options)
        self.ends = [-(-len(self.body.blocks) * quarter // 4) - 1 for quarter in (1, 2, 3, 4)]
        self.normed = not entry.is_in("vision_transformer_sam")  # whose "norm" is a whole neck
        self.body.prune_intermediate_layers(1, prune_norm=not self.normed)
        if pretrained:
            entry.load_converted(self.body)
        self.plain_positions = entry.has_plain_positions
        self.preprocessing = normalisation_of(self.body, in_channels)
        tokens = self.body.feature_info[-1]
        self.patch, width = to_2tuple(tokens["reduction"]), tokens["num_chs"]
        self.window = self.body.patch_embed.img_size if entry.is_in(_ONE_SIZE_ONLY) else None
        self.stem = nn.ModuleList(
            block(*pair, 3, stride=2) for pair in pairwise((in_channels, *STEM_CHANNELS))
        )
        self.mix = block(4 * width, sum(STEM_CHANNELS[1:]), 1)[:2]
        self.channels = [*STEM_CHANNELS[1:], width, width]

    @property
    def plain_positions(self) -> bool:
        """Whether the positions are resampled without antialiasing."""
        return type(self.body) is _PlainPositions

    @plain_positions.setter
    def plain_positions(self, is_plain: bool) -> None:
        if type(self.body) in (VisionTransformer, _PlainPositions):
            self.body.__class__ = _PlainPositions if is_plain else VisionTransformer

    def layers_by_depth(self) -> list[list[nn.Module]]:
        """Return the layers of `body`, flat: the embedding's, and then each block's."""
        blocks = [leaves(layer) for layer in self.body.blocks]
        blocks[-1] += leaves(self.body.norm) if self.normed else []
        return [other_leaves(self.body, blocks), *blocks]

    def freeze_stages(self, n: int) -> None:
        """Stop training the embedding and the first blocks, which then keep no activations.

        Args:
            n: The number of quarters of the blocks to freeze, from 0 to 4. 0 freezes nothing.
        """
        check_stages(n)
        for layers in self.layers_by_depth()[: self.ends[n - 1] + 2 if n else 0]:
            nn.ModuleList(layers).requires_grad_(False)

    def _blocks(self, images: Tensor) -> list[Tensor]:
        taken = sorted(set(self.ends))  # fewer than four blocks share their ends
        with cpu_kernels(images):
            maps = self.body.forward_intermediates(
                images, indices=taken, norm=self.normed, intermediates_only=True
            )
        return [maps[taken.index(end)] for end in self.ends]

    def _tokens(self, images: Tensor) -> list[Tensor]:
        """Return the `(B,C,h,w)` tokens after each quarter, for the images padded to fit."""
        shape, unit = images.shape[-2:], self.window or self.patch
        height, width = (round2nearest_multiple(*pair) for pair in zip(shape, unit, strict=True))
        images = extended(images, (height, width), mirrors_edges=self.mirrors_edges)
        if self.window is None:
            return self._blocks(images)
        rows, columns = height // unit[0], width // unit[1]
        windows = images.unflatten(3, (columns, -1)).unflatten(2, (rows, -1))
        maps = self._blocks(windows.permute(0, 2, 4, 1, 3, 5).flatten(0, 2))
        grids = (x.unflatten(0, (-1, rows, columns)).permute(0, 3, 1, 4, 2, 5) for x in maps)
        return [grid.flatten(4).flatten(2, 3) for grid in grids]

    def pyramid(self, images: Tensor, largest_stride: int = 32) -> list[Tensor]:
        """Return the maps at strides 2 to 32, none of them coarser than `largest_stride`."""
        shape, tokens = images.shape[-2:], self._tokens(images)
        fine = [images.contiguous(memory_format=torch.channels_last)]
        for layer in self.stem:
            fine.append(layer(fine[-1]))
        mixed = self.mix(torch.cat(tokens, 1)).split(STEM_CHANNELS[1:], 1)
        # The stem's own sizes, since torch.export can't prove that computed ones equal them.
        sizes: list[Sequence[int]] = [level.shape[-2:] for level in fine[2:]]
        for stride in (min(stride, largest_stride) for stride in STRIDES[2:]):
            sizes.append([(length + stride - 1) // stride for length in shape])
        c2, c3, c4, c5 = (
            without_padding(level, self.patch, cells, shape)
            for level, cells in zip((*mixed, *tokens[2:]), sizes, strict=True)
        )
        return [fine[1], fine[2] + c2, fine[3] + c3, c4, c5]

    def forward(self, images: Tensor) -> list[Tensor]:
        height, width = images.shape[-2:]
        if self.training and len(images) == 1 and max(height, width) <= STRIDES[-1]:
            zoom = STRIDES[-1] // max(height, width) + 1  # a batch norm needs two values
            images = resize(images, (zoom * height, zoom * width))
        return self.pyramid(images)[1:]
