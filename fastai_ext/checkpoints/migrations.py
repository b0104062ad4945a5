"""Bring a run's state from each earlier format to the next. A released step never changes."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from fastai_ext.checkpoints.schedule_spec import ScheduleSpec
from fastai_ext.checkpoints.table import distinct_columns

__all__ = ["FORMAT", "migrate"]

State = dict[str, Any]


def _from_format_1(state: State) -> State:
    """Format 1 had the words of error messages for keys, and kept the seed as a callback's."""
    setup = state["setup"]
    monitor, _, mode = setup["monitor"].removesuffix(")").rpartition(" (")
    samples = setup.get("the schedule's shape")
    ranks = [rank | {"callbacks": dict(rank["callbacks"])} for rank in state["ranks"]]
    seeds = [rank["callbacks"].pop("SeededBatches 1", {}).get("seed") for rank in ranks]
    return state | {
        "seed": seeds[0],
        "ranks": ranks,
        "setup": {
            "columns": setup["the list of columns"],
            "monitor": monitor,
            "mode": mode,
            "trainable": setup["the number of trainable weights in the layer groups"],
            "optimizer": setup["the optimizer"],
            "lr": setup["the schedule's lr"],
            "wd": setup["wd"],
            "accumulate": setup["accumulate"],
            "batches": setup["the number of batches in an epoch"],
            "schedule": asdict(ScheduleSpec.from_text(setup["the schedule"])),
            "schedule_samples": samples and [float(sample) for sample in samples.split()],
            "epochs": setup.get("epochs in the schedule"),
        },
    }


def _from_format_2(state: State) -> State:
    """Format 2 knew nothing of its data, and let columns share a name."""
    setup = state["setup"] | {"columns": distinct_columns(state["setup"]["columns"])}
    return state | {"data": None, "setup": setup}


_MIGRATIONS: list[Callable[[State], State]] = [_from_format_1, _from_format_2]
FORMAT = len(_MIGRATIONS) + 1


def migrate(saved: State) -> State:
    """Return a saved state in today's format, without its format number."""
    state = {key: value for key, value in saved.items() if key != "format"}
    for migration in _MIGRATIONS[saved["format"] - 1 :]:
        state = migration(state)
    return state
