"""A model's layers as fastai's optimizer and `freeze` need them: flat, with the norms known."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

__all__ = [
    "freeze_inputs_of",
    "leaves",
    "marked_weights",
    "other_leaves",
    "regrouped_state",
    "set_batch_norm_momentum",
    "with_norms_marked",
]

_KNOWN_TO_FASTAI = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LayerNorm)


class _AsBatchNorm(nn.BatchNorm1d):
    """Holds a batch norm's weights, under a type that fastai neither decays nor freezes."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(1, affine=False, track_running_stats=False)
        self.layer = layer


class _AsLayerNorm(nn.LayerNorm):
    """Holds another norm's weights, under a type that fastai doesn't decay."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(1, elementwise_affine=False)
        self.layer = layer


def leaves(module: nn.Module, *, own_last: bool = False) -> list[nn.Module]:
    """Return the layers of `module`, flat. Each of a parent's own weights is a layer too.

    Those come before its children, or with `own_last` after them, as in fastai's `flatten_model`.
    Neither order may change, since a saved optimizer knows its weights only by their places.
    """
    if not (children := list(module.children())):
        return [module]
    inner = [leaf for child in children for leaf in leaves(child, own_last=own_last)]
    own = list(module.parameters(recurse=False))
    shared = set(nn.ModuleList(children).parameters()) if own else set()
    loose = [nn.ParameterList([weight]) for weight in own if weight not in shared]
    return [*inner, *loose] if own_last else [*loose, *inner]


def other_leaves(module: nn.Module, groups: Iterable[Iterable[nn.Module]]) -> list[nn.Module]:
    """Return those `leaves` of `module` that are in none of the `groups` of leaves."""
    # A parent's own weights are wrapped anew each time, so layers are known by their weights.
    taken = {next(layer.parameters(), layer) for layer in chain(*groups)}
    return [layer for layer in leaves(module) if next(layer.parameters(), layer) not in taken]


def freeze_inputs_of(output: Tensor, model: nn.Module, *, invert: bool = False) -> None:
    """Freeze the weights that `output` depends on, or with `invert` those that it doesn't."""
    if output.requires_grad:
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(output.sum(), trainable, allow_unused=True)
        for weight, gradient in zip(trainable, gradients, strict=True):
            weight.requires_grad_((gradient is None) != invert)


def set_batch_norm_momentum(model: nn.Module, momentum: float) -> None:
    """Set how fast the running statistics of every 2-D batch norm in `model` move."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = momentum


def _is_norm(module: nn.Module) -> bool:
    """Recognise a norm by its class name: timm's RmsNorm, EvoNorm and others have no base."""
    has_only_vectors = all(weight.squeeze().ndim <= 1 for weight in module.parameters(False))
    return has_only_vectors and any("Norm" in kind.__name__ for kind in type(module).__mro__)


def with_norms_marked(layers: Iterable[nn.Module], model: nn.Module) -> nn.Sequential:
    """Make a layer group of flat `layers`, in which fastai recognises every norm of `model`.

    fastai knows only a few norm classes, and misses any with children, such as `BatchNormAct2d`.
    """
    norms = filter(_is_norm, model.modules())
    norm_of = {weight: norm for norm in norms for weight in norm.parameters(recurse=False)}

    def marked(layer: nn.Module) -> nn.Module:
        norm = norm_of.get(next(layer.parameters(), None))  # type: ignore[arg-type]
        if norm is None or isinstance(layer, _KNOWN_TO_FASTAI):
            return layer
        return _AsBatchNorm(layer) if isinstance(norm, _BatchNorm) else _AsLayerNorm(layer)

    return nn.Sequential(*map(marked, layers))


def marked_weights(group: nn.Module, *, batch_norms_only: bool = False) -> set[Tensor]:
    """Return the weights that `with_norms_marked` wrapped. The first release decayed them."""
    kinds = _AsBatchNorm if batch_norms_only else (_AsBatchNorm, _AsLayerNorm)
    holders = [layer for layer in group.children() if isinstance(layer, kinds)]
    return {weight for holder in holders for weight in holder.parameters()}


def regrouped_state(
    state: dict[str, Any], optimizer: Any, layer_groups: Sequence[nn.Module]
) -> dict[str, Any]:
    """Migrate an optimizer state of the first release for `optimizer`. Others are unchanged.

    That release didn't know the `marked_weights` for norms, so it decayed them or froze them.
    """
    saved, live = (
        [group["params"] for group in groups]
        for groups in (state["param_groups"], optimizer.param_groups)
    )
    if _sizes(saved) == _sizes(live) or not len(saved) == len(live) == 2 * len(layer_groups):
        return state
    number_of: dict[Tensor, int] = {}
    for index, group in enumerate(layer_groups):
        pair = slice(2 * index, 2 * index + 2)  # fastai's decayed weights, and the spared ones
        layouts = _possible_layouts(group, *live[pair])
        if not (fitting := [layout for layout in layouts if _sizes(layout) == _sizes(saved[pair])]):
            return state
        number_of.update(zip(chain(*fitting[0]), chain(*saved[pair]), strict=True))
    unused = count(sum(_sizes(saved)))  # for weights that were frozen, and so have no state
    regrouped = [
        settings | {"params": [number_of.get(weight, next(unused)) for weight in weights]}
        for settings, weights in zip(state["param_groups"], live, strict=True)
    ]
    return state | {"param_groups": regrouped}


def _sizes(groups: Iterable[list[Any]]) -> list[int]:
    return list(map(len, groups))


def _possible_layouts(
    group: nn.Module, decayed: list[Tensor], spared: list[Tensor]
) -> Iterator[list[list[Tensor]]]:
    """Yield the (decayed, spared) lists: today's, then the first release's, unfrozen and frozen."""
    moved = marked_weights(group) & set(spared)
    decayed_before = moved | set(decayed)
    rest = [weight for weight in spared if weight not in moved]
    yield [decayed, spared]
    yield [[weight for weight in group.parameters() if weight in decayed_before], rest]
    yield [decayed, rest]
