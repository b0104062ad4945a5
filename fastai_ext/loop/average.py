"""The moving average of a model's weights, which a fit validates and a checkpoint keeps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

__all__ = ["WeightAverage"]

# Step n gets the share 9 / (n + 8), until that falls to 1 - decay. So the first step replaces the
# initial weights, and the average then lags by a tenth of the steps so far.
_WARM_UP = 9


class WeightAverage:
    """Averages the parameters that have been trainable, and the norms' running statistics.

    Every other tensor is the model's own, and isn't copied.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay, self.first_epoch = decay, 0  # before which it is the model itself
        self._parameters = dict(model.named_parameters())
        # By their layers, because a norm may replace its buffers as it runs.
        self._statistics = {
            f"{path}.{name}".lstrip("."): (layer, name)
            for path, layer in model.named_modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if name.startswith("running_") and buffer.is_floating_point()
        }
        self._averages: dict[str, Tensor] = {}
        self._steps: Any = 0  # on the device, once a step may have been skipped there
        self._raw: list[Tensor] | None = None

    def _live(self, name: str) -> Tensor:
        if name in self._parameters:
            return self._parameters[name]
        return getattr(*self._statistics[name])

    def _start(self, name: str) -> Tensor:
        live = self._live(name).detach()
        precise = torch.promote_types(live.dtype, torch.float32)  # 16 bits would lose small shares
        self._averages[name] = live.to(precise, copy=True)
        return self._averages[name]

    @property
    def statistics(self) -> list[Tensor]:
        """The averaged running statistics, which differ between ranks until they are sent."""
        return [self._averages[name] for name in self._statistics if name in self._averages]

    def track(self) -> None:
        """Before a step, begin to average whatever has become trainable."""
        trainable = [name for name, weight in self._parameters.items() if weight.requires_grad]
        for name in (*trainable, *self._statistics):
            if name not in self._averages:
                self._start(name)

    @torch.no_grad()
    def update(self, was_taken: Tensor | None = None) -> None:
        """Count a step. `was_taken` is a flag on the device, for one that may have overflowed."""
        averages = list(self._averages.values())
        live = [self._live(name).to(average.dtype) for name, average in self._averages.items()]
        self._steps = self._steps + (1 if was_taken is None else was_taken.long())
        share = _WARM_UP / (self._steps + _WARM_UP - 1)
        if was_taken is None:
            torch._foreach_lerp_(averages, live, max(share, 1 - self.decay))
        else:  # lerp would read its share on the host
            changes = torch._foreach_sub(live, averages)
            torch._foreach_mul_(changes, share.clamp(min=1 - self.decay) * was_taken)
            torch._foreach_add_(averages, changes)

    @torch.no_grad()
    def _put(self, values: list[Tensor]) -> None:
        for name, value in zip(self._averages, values, strict=True):
            self._live(name).copy_(value)  # in place, for the optimizer, DDP and compiled code

    def apply(self) -> None:
        """Put the average into the model, unless it is there, and keep the raw weights."""
        if self._raw is None:
            self._raw = [self._live(name).detach().clone() for name in self._averages]
            self._put(list(self._averages.values()))

    def restore(self) -> None:
        """Undo `apply`, even one that was interrupted."""
        if self._raw is not None:
            self._put(self._raw)
            self._raw = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Keep the average in the model for the length of a block."""
        try:
            self.apply()
            yield
        finally:
            self.restore()

    def finish(self, *, keep: bool) -> None:
        """Leave the average in the model for good, or else the raw weights."""
        self.restore()
        if keep:
            self._put(list(self._averages.values()))

    def state_dict(self) -> dict[str, Any]:
        """Return the number of steps and the averages, on the CPU and in the plain layout."""
        averages = {name: value.cpu().contiguous() for name, value in self._averages.items()}
        return {"steps": int(self._steps), "averages": averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the `state` that `state_dict` returned."""
        self._steps, self._averages = state["steps"], {}
        for name, value in state["averages"].items():
            self._start(name).copy_(value)
