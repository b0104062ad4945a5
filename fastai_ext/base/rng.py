"""Seed, save and restore the random generators of Python, numpy and torch."""

import hashlib
import operator
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch

__all__ = [
    "derive_seed",
    "draw_seed",
    "get_rng_state",
    "get_torch_state",
    "seed_everything",
    "seeded",
    "set_rng_state",
    "set_torch_state",
    "shared_choice",
]

T = TypeVar("T")
_GPUS = ("cuda", "mps")
_shared_seed: ContextVar[int | None] = ContextVar("shared_seed", default=None)


def derive_seed(*parts: int | str) -> int:
    """Mix `parts` into a 63-bit seed, the same on every machine."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def draw_seed() -> int:
    """Draw a seed from torch's global generator, which DataLoader seeds apart in each worker."""
    return int(torch.randint(2**62, (), device="cpu"))


def seed_everything(seed: int) -> None:
    """Seed Python, numpy and torch, on the CPU and every GPU.

    Args:
        seed: Any integer that torch accepts. numpy gets its lowest 32 bits.
    """
    _seed_host(seed)
    torch.manual_seed(seed)


def _seed_host(seed: int) -> None:
    seed = operator.index(seed)  # numpy's integers too
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int, *, shared: int | None = None) -> Iterator[None]:
    """Run a block on freshly seeded CPU generators, and leave them as they were before it.

    `shared` fixes `shared_choice`, for the draws that must be the same in all processes.
    """
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    token = _shared_seed.set(shared)
    _seed_host(seed)
    try:
        yield
    finally:
        _shared_seed.reset(token)
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


def shared_choice(options: Sequence[T]) -> T:
    """Pick an option at random. Within a distributed training step, all ranks pick the same."""
    seed = _shared_seed.get()
    return options[(draw_seed() if seed is None else seed) % len(options)]


def get_torch_state(device: torch.device | str) -> dict[str, Any]:
    """Return the state of torch's generators alone, which is quick enough for every batch."""
    state = {"torch": torch.get_rng_state()}
    if (kind := torch.device(device).type) in _GPUS:
        state[kind] = torch.get_device_module(kind).get_rng_state(device)
    return state


def set_torch_state(state: dict[str, Any], device: torch.device | str) -> None:
    """Restore what `get_torch_state` returned."""
    torch.set_rng_state(state["torch"])
    if (kind := torch.device(device).type) in state:
        torch.get_device_module(kind).set_rng_state(state[kind], device)


def get_rng_state(device: torch.device | str) -> dict[str, Any]:
    """Return the state of the host's generators and `device`'s, as tensors and plain values."""
    numpy: Any = np.random.get_state()
    version, words, gauss = random.getstate()
    return {
        "python": (version, torch.tensor(words), gauss),
        "numpy": (numpy[0], torch.from_numpy(numpy[1].astype(np.int64)), *numpy[2:]),
        **get_torch_state(device),
    }


def set_rng_state(state: dict[str, Any], device: torch.device | str) -> None:
    """Restore what `get_rng_state` returned."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    name, keys, *rest = state["numpy"]
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    set_torch_state(state, device)
