"""Bring a run's state from each earlier format to the next."""

import re
from collections.abc import Callable
from typing import Any

from fastai_ext.checkpoints.state import schedule_text
from fastai_ext.checkpoints.table import distinct_columns

__all__ = ["FORMAT", "migrate"]

State = dict[str, Any]
_CALL = re.compile(r"(OneCycle|Flat|FlatCosine|Polynomial|fit_one_cycle)\((.*)\)")
_ARGUMENT = re.compile(r"(\w+)=(.*?)(?=, \w+=|$)")
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d[\d.]*(?:e[-+]?\d+)?|inf)")


def _parsed_schedule(text: str) -> State:
    if not (call := _CALL.fullmatch(text)):
        return {"name": text, "arguments": {}}
    arguments = {key: _NUMBER.findall(value) for key, value in _ARGUMENT.findall(call[2])}
    return {"name": call[1], "arguments": arguments}


def _from_format_1(state: State) -> State:
    """Format 1 had the words of error messages for keys, and kept the seed as a callback's."""
    setup = state["setup"]
    monitor, _, mode = setup["monitor"].removesuffix(")").rpartition(" (")
    samples = setup.get("the schedule's shape")
    return state | {
        "seed": state["ranks"][0]["callbacks"].get("SeededBatches 1", {}).get("seed"),
        "epochs": setup.get("epochs in the schedule"),
        "froze_norms": True,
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
            "schedule": _parsed_schedule(setup["the schedule"]),
            "schedule_samples": samples and [float(sample) for sample in samples.split()],
            "epochs": setup.get("epochs in the schedule"),
        },
    }


def _from_format_2(state: State) -> State:
    """Format 2 let columns share a name."""
    columns = distinct_columns(state["setup"]["columns"])
    return state | {"setup": state["setup"] | {"columns": columns}}


def _from_format_3(state: State) -> State:
    """Format 3 had a field for each thing that is now a part, and a schedule as a dict."""
    state, within = dict(state), state.get("within_epoch")
    progress = {key: state.pop(key) for key in ("iteration", "smoother")}
    rates = {
        "factors": state.pop("rate_factors", None),
        "lengthening": state.pop("lengthening", None),
    }
    seed = state.pop("seed")
    shared = {
        "rates": None if rates["factors"] is None else rates,
        "history": {"patience_from": state.pop("patience_from", 0)},
        "batches": None if seed is None else {"seed": seed},
        "average": state.pop("average", None),
    }

    def parts_of(rank: State) -> State:
        parts = {"rng": rank["rng"], "progress": progress}
        for key, saved in rank["callbacks"].items():
            if isinstance(saved, dict) and (tag := "fastai_ext counters") in saved:
                saved = saved | {name: {tag: counters} for name, counters in saved[tag].items()}
                del saved[tag]
            parts[key] = saved
        return parts

    ranks = [parts_of(rank) for rank in state["ranks"]]
    if within:
        epoch = {key: within[key] for key in ("seconds", "recorded")}
        for parts, buffers in zip(ranks, within["buffers"], strict=True):
            parts.update(progress=progress | epoch, buffers=buffers)
        at_start = [parts_of(rank) for rank in within["at_start"]]
        within = {"batch": within["batch"], "batches": within["batches"], "at_start": at_start}
    return state | {
        "setup": state["setup"] | {"schedule": schedule_text(**state["setup"]["schedule"])},
        "shared": {name: part for name, part in shared.items() if part is not None},
        "ranks": ranks,
        "within_epoch": within,
    }


_MIGRATIONS: list[Callable[[State], State]] = [_from_format_1, _from_format_2, _from_format_3]
FORMAT = len(_MIGRATIONS) + 1


def migrate(saved: State) -> State:
    """Return a saved state in today's format, without its format number."""
    state = {key: value for key, value in saved.items() if key != "format"}
    for migration in _MIGRATIONS[saved["format"] - 1 :]:
        state = migration(state)
    return state
