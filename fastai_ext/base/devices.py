"""Choose a device and its precision, and explain what is wrong with one."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch
from torch import Tensor

from fastai_ext.errors import ConfigError, FastaiExtError, InputError, ResourceError, cause_of

__all__ = [
    "DTYPES",
    "Precision",
    "cuda_fault",
    "default_device",
    "device_memory",
    "explained_out_of_memory",
    "is_mps",
    "is_out_of_memory",
    "local_device",
    "precision_on",
    "select_device",
    "usable_cores",
    "why_no_precision",
    "widest_float",
]

Precision = Literal["auto", "fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Only CUDA's own allocator raises a type of its own.
_OUT_OF_MEMORY = (
    *("out of memory", "can't allocate memory", "not enough memory", "Insufficient memory"),
    *("_STATUS_ALLOC_FAILED", "std::bad_alloc"),
)


def is_mps(x: Tensor) -> bool:
    """Return whether a tensor is on Apple's GPU, which lacks float64 and some kernels."""
    return x.device.type == "mps"


def widest_float(like: Tensor) -> torch.dtype:
    """Return the type in which to add up many floats on a tensor's device."""
    return torch.float32 if is_mps(like) else torch.float64


def usable_cores() -> int:
    """Return the number of cores that this process may use, which a scheduler can limit."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _missing_kernels(index: int | None) -> str | None:
    """torch only warns of a GPU that is too old for its build, and then fails in a kernel."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not builds:  # as under ROCm
        return None
    try:
        own = torch.cuda.get_device_capability(index)
    except RuntimeError:  # no matter of kernels, and the first use of the GPU raises it again
        return None
    for kind, major, minor in builds:
        # Machine code runs within its generation, and PTX is compiled for any later one.
        if (int(major), int(minor)) <= own and (kind == "compute" or int(major) == own[0]):
            return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
        f"(sm_{own[0]}{own[1]}). Install a torch that is built for it: pytorch.org lists builds "
        "for each version of CUDA."
    )


def cuda_fault(index: int | None = None) -> str | None:
    """Say why torch can't use the machine's GPUs, or the one of that `index`, if that is so."""
    # The count comes from the driver's management library, which answers at any version.
    if not (count := torch.cuda.device_count()):
        return None
    if torch.cuda.is_available():
        return _missing_kernels(index) if (index or 0) < count else None
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        reason = f" ({cause_of(error)})"
    else:
        reason = ""
    return (
        f"This machine has {count} GPU(s), but torch {torch.__version__} can't start CUDA{reason}. "
        "Update the NVIDIA driver, or install a torch that is built for the CUDA version that "
        "nvidia-smi shows."
    )


def default_device() -> torch.device:
    """Return CUDA where it works, or Apple's MPS, or the CPU. Warn if a GPU goes unused."""
    if fault := cuda_fault():
        warnings.warn(f"{fault} Going on with the CPU.", stacklevel=2)
    elif torch.cuda.is_available():
        return torch.device("cuda")
    is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1  # MPS has no collectives
    return torch.device("mps" if is_alone and torch.backends.mps.is_available() else "cpu")


def device_memory(device: torch.device) -> int:
    """Return the bytes that a CUDA GPU has, and 0 for any other device."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def local_device(device: torch.device) -> torch.device:
    """Return this process's own GPU for a CUDA `device` under torchrun, and else `device`."""
    is_free_to_choose = device.index is not None and os.environ.get("WORLD_SIZE") == "1"
    if device.type != "cuda" or "LOCAL_RANK" not in os.environ or is_free_to_choose:
        return device
    rank, count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if rank >= count:
        raise ConfigError(
            f"LOCAL_RANK is {rank}, but torch finds {count} GPU(s) on this machine. Start one "
            "process for each GPU (torchrun --nproc-per-node gpu), or train on the CPU."
        )
    return torch.device("cuda", rank)


def select_device(device: torch.device) -> torch.device:
    """Make a numbered GPU the current one, before anything takes memory on GPU 0."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    return device


def why_no_precision(device: torch.device, precision: str) -> str | None:
    """Say why `device` can't train in `precision` at full speed, or return None if it can."""
    if precision == "fp32":
        return None
    if device.type == "cuda":
        with torch.cuda.device(device):  # emulated, bf16 is slower than fp32
            has_it = precision == "fp16" or torch.cuda.is_bf16_supported(including_emulation=False)
        return None if has_it else "this GPU has no bf16"
    if device.type != "cpu":
        return f"{precision} is untested on {device.type}"
    # Without these, torch emulates the precision, up to forty times slower.
    instructions = {"bf16": "avx512_bf16", "fp16": "amx_fp16"}[precision]
    is_native = getattr(torch.cpu, f"_is_{instructions}_supported")()
    return None if is_native else f"this CPU has no {instructions} instructions"


def precision_on(device: torch.device, precision: Precision) -> Literal["fp32", "bf16", "fp16"]:
    """Return `precision`, or for "auto" the fastest that suits `device`."""
    if precision not in get_args(Precision):
        raise InputError(f"precision must be 'auto', 'fp32', 'bf16' or 'fp16', not {precision!r}.")
    if precision != "auto":
        return precision
    if why_no_precision(device, "bf16") is None:
        return "bf16"
    return "fp16" if device.type == "cuda" else "fp32"


class _OutOfMemoryError(ResourceError, torch.OutOfMemoryError, MemoryError):
    """Also torch's error, so that a program which lowers its batch size still catches it."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed, on any device."""
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or any(sign in str(error) for sign in _OUT_OF_MEMORY)


@contextmanager
def explained_out_of_memory(advice: Callable[[], str]) -> Iterator[None]:
    """Raise a `ResourceError` with `advice()` if the block runs out of memory on any device."""
    try:
        yield
    except FastaiExtError:
        raise
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise _OutOfMemoryError(f"Ran out of memory {advice()}\n{cause_of(error)}") from error
