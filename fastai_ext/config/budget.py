"""Foresee roughly what training costs on this device, to choose a model that fits a time.

The fit itself times its real steps, so a wrong figure here costs accuracy, and not punctuality.
"""

import math
from dataclasses import dataclass
from time import perf_counter

import torch
from timm.models.vision_transformer import Block

from fastai_ext.base.devices import DTYPES
from fastai_ext.base.rng import seeded
from fastai_ext.models.cpu_kernels import cpu_kernels

__all__ = ["CONVOLUTIONAL", "FOUNDATION", "OVERHEAD", "Budget", "Cost"]

OVERHEAD = 8.0  # seconds, to start, build the model, save it and write the report
_TOKENS, _PATCH = 256, 14


@dataclass(frozen=True)
class Cost:
    """The work for one pixel, in passes of that pixel through one of DINOv2-small's blocks."""

    training: float
    validation: float


FOUNDATION, CONVOLUTIONAL = Cost(36, 24), Cost(13, 6)


@dataclass(frozen=True)
class Budget:
    """A run's seconds, and the device's seconds for one pixel and one block."""

    seconds: float
    pace: float

    @classmethod
    def measured(cls, seconds: float, device: torch.device, precision: str) -> "Budget":
        """Time one block on the device."""
        crops, times = 1 if device.type == "cpu" else 64, []
        with seeded(0), torch.no_grad():
            block, tokens = Block(384, 6).to(device), torch.ones(crops, _TOKENS, 384, device=device)
            mixed = torch.autocast(device.type, DTYPES[precision], precision != "fp32")
            with mixed, cpu_kernels(tokens):
                for _ in range(12):
                    start = perf_counter()
                    float(block(tokens)[0, 0, 0])  # which waits for a GPU
                    times.append(perf_counter() - start)
        return cls(seconds, sorted(times)[len(times) // 2] / (crops * _TOKENS * _PATCH**2))

    def scoring_seconds(self, cost: Cost, pixels: float) -> float:
        """Return the time that predicting so many pixels takes."""
        return self.pace * cost.validation * pixels

    def crops(self, cost: Cost, crop: tuple[int, int], scored_pixels: float) -> float:
        """Return how many crops can be trained on, beside the scoring."""
        left = self.seconds - OVERHEAD - self.scoring_seconds(cost, scored_pixels)
        return left / (self.pace * cost.training * math.prod(crop))
