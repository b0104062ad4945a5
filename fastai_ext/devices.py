"""Choose a device and its precision, and explain what is wrong with one."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch

from fastai_ext.errors import ConfigError, FastaiExtError, InputError, ResourceError, cause_of

__all__ = [
    "DTYPES",
    "Precision",
    "cuda_fault",
    "default_device",
    "explained_out_of_memory",
    "local_device",
    "precision_on",
    "select_device",
]

Precision = Literal["auto", "fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Only CUDA's own allocator raises a type of its own.
_OUT_OF_MEMORY = (
    *("out of memory", "can't allocate memory", "not enough memory", "Insufficient memory"),
    *("_STATUS_ALLOC_FAILED", "std::bad_alloc"),
)


def cuda_fault() -> str | None:
    """Say why torch can't use the GPUs that the machine has, if that is so."""
    # The count comes from the driver's management library, which answers at any version.
    if torch.cuda.is_available() or not (count := torch.cuda.device_count()):
        return None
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
    """Return CUDA where it works, and else the CPU, with a warning if a GPU goes unused."""
    if fault := cuda_fault():
        warnings.warn(f"{fault} Going on with the CPU.", stacklevel=2)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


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


def _has_native_bf16(device: torch.device) -> bool:
    """torch's `is_bf16_supported` also counts emulation, which is slower than fp32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def precision_on(device: torch.device, precision: Precision) -> Literal["fp32", "bf16", "fp16"]:
    """Return `precision`, or for "auto" the fastest that suits `device`."""
    if precision not in get_args(Precision):
        raise InputError(f"precision must be 'auto', 'fp32', 'bf16' or 'fp16', not {precision!r}.")
    if precision != "auto":
        return precision
    return "bf16" if _has_native_bf16(device) else "fp16" if device.type == "cuda" else "fp32"


class _OutOfMemoryError(ResourceError, torch.OutOfMemoryError, MemoryError):
    """Also torch's error, so that a program which lowers its batch size still catches it."""


@contextmanager
def explained_out_of_memory(advice: Callable[[], str]) -> Iterator[None]:
    """Raise a `ResourceError` with `advice()` if the block runs out of memory on any device."""
    try:
        yield
    except FastaiExtError:
        raise
    except Exception as error:
        is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not (is_typed or any(sign in str(error) for sign in _OUT_OF_MEMORY)):
            raise
        raise _OutOfMemoryError(f"Ran out of memory {advice()}\n{cause_of(error)}") from error
