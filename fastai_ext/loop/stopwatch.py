"""Divide time among named parts, on the host's clock or on a GPU's."""

from collections import defaultdict, deque
from time import perf_counter
from typing import Any

import torch

__all__ = ["Stopwatch"]


class Stopwatch:
    """Charges the time between two calls of `switch` to the part that the first one named.

    On CUDA it records events, and reads only those that the GPU has passed. So it never waits,
    and the host's work counts only where it leaves the GPU idle.
    """

    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.part: str | None = None
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._marks: deque[tuple[str | None, Any]] = deque()

    def switch(self, part: str | None) -> None:
        """Begin `part`, or with None a time that isn't counted."""
        if part == self.part:
            return
        self.part = part
        if self._stream is None:
            self._marks.append((part, perf_counter()))
        else:
            event = torch.cuda.Event(enable_timing=True)
            self._marks.append((part, self._stream.record_event(event)))

    def add_up(self) -> None:
        """Add the parts that have ended to `seconds`."""
        marks, on_host = self._marks, self._stream is None
        while len(marks) > 1 and (on_host or marks[1][1].query()):
            (part, start), (_, end) = marks.popleft(), marks[0]
            if part is not None:
                self.seconds[part] += end - start if on_host else start.elapsed_time(end) / 1000

    def stop(self) -> None:
        """End the last part, wait for the GPU, and add up."""
        self.switch(None)
        if self._stream is not None:
            self._stream.synchronize()
        self.add_up()
