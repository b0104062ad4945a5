"""The versions, the devices and the patches."""

import os
import shutil
from importlib.util import find_spec
from typing import Any

import torch

import _fastai_ext_hook
from fastai_ext.base.devices import cuda_fault
from fastai_ext.compat.registry import all_patches, patch_states
from fastai_ext.experiment.folder import versions

__all__ = ["describe_machine", "why_no_compiler", "why_no_second_gpu"]


def describe_machine() -> dict[str, Any]:
    """Return the versions, the usable GPUs, why others can't be used, and each patch's state."""
    states = patch_states() if _fastai_ext_hook.enabled() else {}
    n_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    apple = ["Apple (mps)"] * torch.backends.mps.is_available()
    return {
        "versions": versions(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(n_gpus)] + apple,
        "cuda_fault": cuda_fault(),
        "mends": [  # scripts read this key from `doctor --json`
            {"name": patch.name, "state": states.get(patch.name, "off"), "symptom": patch.symptom}
            for patch in all_patches()
        ],
    }


def why_no_compiler(device: torch.device) -> str | None:
    """Say what `torch.compile` lacks on `device`, if anything."""
    if device.type == "mps":
        return "torch.compile is untested on mps"
    if device.type == "cpu":
        compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
        return None if any(map(shutil.which, compilers)) else "there is no C++ compiler"
    if find_spec("triton") is None:
        return "Triton isn't installed"
    if torch.cuda.get_device_capability(device) < (7, 0):
        return "this GPU is too old for Triton"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return None if any(map(shutil.which, compilers)) else "Triton needs a C compiler"


def why_no_second_gpu(device: torch.device) -> str | None:
    """Say why two ranks can't each have a GPU, or return None if they can."""
    has_two = device.type == "cuda" and torch.cuda.device_count() > 1
    return None if has_two else "it needs two GPUs"
