"""Count and sum by index on any device, without synchronising with the host."""

import torch
from torch import Tensor

from fastai_ext.base.devices import widest_float

__all__ = ["histogram"]

_MOST_COPIES = 256
_MOST_CELLS = 1 << 26
_VALUES_PER_CELL = 16  # so that clearing and adding up the copies stays a small part of the work


def histogram(slots: Tensor, n_slots: int, amounts: Tensor | None = None) -> Tensor:
    """Count how often each index occurs, or sum a value for each, as `numpy.bincount` does.

    Args:
        slots: Integer indices from 0 to `n_slots - 1`, of any shape.
        n_slots: The length of the result.
        amounts: Floats or booleans in the shape of `slots`, to sum in place of counting.

    Returns:
        `(n_slots,)` int64, or for float amounts the device's widest float: a float32 sum drifts.
    """
    if amounts is None:
        amounts = slots.new_ones(()).expand(slots.shape)
    else:  # inductor can't fuse adds of int64
        amounts = amounts.to(widest_float(amounts) if amounts.is_floating_point() else torch.int32)
    # Neighbouring pixels mostly have one slot, and a GPU's atomic adds to one address take turns.
    # So neighbours count in different copies of the histogram.
    cells = min(slots.numel() // _VALUES_PER_CELL, _MOST_CELLS)
    copies = max(min(cells // n_slots, _MOST_COPIES), 1)
    lanes = torch.arange(slots.shape[-1], dtype=slots.dtype, device=slots.device) % copies
    places = torch.add(lanes, slots, alpha=copies).flatten()
    counts = amounts.new_zeros(n_slots * copies).index_add_(0, places, amounts.flatten())
    return counts.view(n_slots, copies).sum(1)
