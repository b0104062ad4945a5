"""Time implementations in turns, measure their memory, and report a ratio against its target."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], Any]


@dataclass(frozen=True)
class Setting:
    """What every benchmark is given. `data` is a folder laid out like CamVid."""

    device: torch.device
    data: Path
    scratch: Path


def seconds_of(work: Work) -> float:
    """Time one call, waiting for the GPU if there is one."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def race(rivals: Mapping[str, Work], repeats: int, *, warm_ups: int = 1) -> dict[str, float]:
    """Return each rival's median milliseconds. Taking turns spreads the machine's noise."""
    turns = range(warm_ups + repeats)
    times = [[seconds_of(work) for work in rivals.values()] for _ in turns][warm_ups:]
    columns = zip(rivals, zip(*times, strict=True), strict=True)
    return {name: 1000 * statistics.median(own) for name, own in columns}


def peak_megabytes(work: Work, device: torch.device) -> float:
    """Return the most memory that torch holds during `work`, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return (
        max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
        / 2**20
    )


def report(
    work: str,
    figures: Mapping[str, float],
    ratio: tuple[str, str],
    *,
    unit: str = "ms",
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """Print the ratio of two of `figures`, and whether it meets its target."""
    value, verdict = figures[ratio[0]] / figures[ratio[1]], ""
    if at_least is not None:
        verdict = f"; target {at_least} or more: {'met' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        verdict = f"; target {at_most} or less: {'met' if value <= at_most else 'MISSED'}"
    operands = " / ".join(f"{name} {float(f'{figures[name]:.4g}'):g} {unit}" for name in ratio)
    print(f"  {work}: {operands} = {value:.2f}{verdict}", flush=True)
