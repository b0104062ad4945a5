"""Switches that are saved with a model's weights, so that old weights run as they were trained."""

from typing import Any, ClassVar

import torch
from torch import nn

__all__ = ["HasSwitches", "is_switch"]

_PREFIX = "switch_"


def is_switch(key: str) -> bool:
    """Return whether a key of a state dict holds a switch, and not a weight."""
    return key.rpartition(".")[2].startswith(_PREFIX)


class HasSwitches(nn.Module):
    """A module with boolean attributes that its state dict saves and restores.

    They aren't buffers: reading one would wait for a GPU, and a user's average would round it.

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
