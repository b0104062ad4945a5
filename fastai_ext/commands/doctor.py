"""`fastai-ext doctor`: show the versions, devices and patches, and try the pack on a device."""

from argparse import Namespace
from itertools import chain
from typing import Any

import torch

import _fastai_ext_hook
from fastai_ext.base.devices import cuda_fault
from fastai_ext.commands.output import say, show, stdout_kept_for_json
from fastai_ext.compat.registry import all_patches, patch_states
from fastai_ext.config.network import choose_device
from fastai_ext.report.terminal import text_table
from fastai_ext.runs.record import versions

__all__ = ["run"]

# Each check is printed as it ends, so these columns can't be fitted to their contents.
_CHECK_COLUMNS = "{:<25}{:<9}{:>8}"


def run(args: Namespace) -> int:
    found = _machine()
    if not args.json:
        say(_machine_table(found, with_patches=not args.train))
    if args.train:
        with stdout_kept_for_json(args):
            found |= _checkup(args)
    if args.json:
        show(args, found, "")
    return int(any(row["result"] == "failed" for row in found.get("checks", ())))


def _machine() -> dict[str, Any]:
    """Return the versions, the usable GPUs, why others can't be used, and each patch's state."""
    states = patch_states() if _fastai_ext_hook.enabled() else {}
    n_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    apple = ["Apple (mps)"] * torch.backends.mps.is_available()
    return {
        "versions": versions(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(n_gpus)] + apple,
        "cuda_fault": cuda_fault(),
        "patches": [
            {"name": patch.name, "state": states.get(patch.name, "off"), "symptom": patch.symptom}
            for patch in all_patches()
        ],
    }


def _machine_table(machine: dict[str, Any], *, with_patches: bool) -> str:
    device = ", ".join(machine["gpus"]) or "cpu"
    patches = machine["patches"]
    blocks = [text_table([*machine["versions"].items(), ("device", device)], ["left"] * 2)]
    if machine["cuda_fault"]:
        blocks.append(machine["cuda_fault"])
    if all(patch["state"] == "off" for patch in patches):
        blocks.append("FASTAI_EXT_COMPAT=0 has turned the patches off.")
    if with_patches:
        rows = [[patch["name"], patch["state"], patch["symptom"]] for patch in patches]
        blocks.append(text_table(rows, ["left"] * 3))
    return "\n\n".join(blocks)


def _checkup(args: Namespace) -> dict[str, Any]:
    from fastai_ext.commands.trials import Outcome, run_checks  # it imports fastai

    device, rows = choose_device(args.device), []
    fault = cuda_fault() if args.device == "auto" else None
    unusable = [Outcome("start CUDA", "failed", reason=fault)] if fault else []
    say(f"\nChecking {device}. Compiling can take minutes for each precision.\n")
    say(_CHECK_COLUMNS.format("check", "result", "images/s"))
    for outcome in chain(unusable, run_checks(device, debug=args.debug)):
        rows.append(outcome._asdict())
        speed = "-" if outcome.images_per_s is None else f"{outcome.images_per_s:.0f}"
        columns = _CHECK_COLUMNS.format(outcome.check, outcome.result, speed)
        say(f"{columns}  {outcome.reason or ''}".rstrip())
    return {"device": str(device), "checks": rows}
