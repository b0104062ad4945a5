"""Pool the statistics of batch norms across GPUs."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from timm.layers import BatchNormAct2d, SyncBatchNormAct
from torch import nn
from torch.nn.modules.instancenorm import _InstanceNorm

from fastai_ext.errors import some
from fastai_ext.models.smp import _AnyBatchNorm

__all__ = ["synchronised_norms"]


# Each stays an instance of its own kind, which is how fastai's BnFreeze and `freeze` find it.
class _Synced1d(nn.SyncBatchNorm, nn.BatchNorm1d): ...


class _Synced2d(nn.SyncBatchNorm, nn.BatchNorm2d): ...


class _Synced3d(nn.SyncBatchNorm, nn.BatchNorm3d): ...


class _SyncedAct2d(SyncBatchNormAct, BatchNormAct2d): ...


class _SyncedAny(nn.SyncBatchNorm, _AnyBatchNorm): ...


_SYNCED: dict[type, type] = {
    kind.__bases__[1]: kind for kind in (_Synced1d, _Synced2d, _Synced3d, _SyncedAct2d, _SyncedAny)
}


def _keeps_batch_statistics(layer: nn.Module) -> bool:
    is_running = hasattr(layer, "running_var") and hasattr(layer, "momentum")
    return is_running and not isinstance(layer, nn.SyncBatchNorm | _InstanceNorm)


@contextmanager
def synchronised_norms(model: nn.Module) -> Iterator[None]:
    """Change the norms' class in place: torch's converter would orphan the layer groups."""
    norms = {layer: type(layer) for layer in model.modules() if type(layer) in _SYNCED}
    left_out = [
        f"{name} ({type(layer).__name__})"
        for name, layer in model.named_modules()
        if _keeps_batch_statistics(layer) and layer not in norms
    ]
    if left_out:
        warnings.warn(
            f"sync_bn can't pool {some(left_out, 3)}, so each GPU normalises by its own batch "
            "there. Use torch's BatchNorm layers or timm's BatchNormAct2d.",
            stacklevel=3,
        )
    for layer, kind in norms.items():
        layer.__class__ = _SYNCED[kind]
        vars(layer)["process_group"] = None
    try:
        yield
    finally:
        for layer, kind in norms.items():
            layer.__class__ = kind
            del layer.process_group
