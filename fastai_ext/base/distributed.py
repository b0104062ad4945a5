"""Ask about the other processes of a job, and combine values with them. All of it works alone."""

import atexit
import builtins
import itertools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from fastai_ext.base.devices import default_device, local_device, select_device
from fastai_ext.errors import InputError, RankError, cause_of

__all__ = [
    "all_reduce_sum",
    "announce_failure",
    "backend_for",
    "exchange",
    "explained_loss_of_rank",
    "get_rank",
    "get_world_size",
    "group_rank",
    "group_size",
    "is_dist_avail_and_initialized",
    "is_main_process",
    "is_shared_failure",
    "leads_group",
    "on_main",
    "process_group",
    "reduce_dict",
    "setup_for_distributed",
]

T = TypeVar("T")
_ANNOUNCE_SECONDS, _EXIT_SECONDS = 10, 30
# Noted on an error, which may be of any kind, once it is announced: whether all ranks heard of it.
_HEARD = "fastai_ext_heard_by_all"
_host_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_newest_host_group: list[Any] = []
_joins = itertools.count()
_abandoned = threading.Event()


def is_dist_avail_and_initialized() -> bool:
    """Return whether this process belongs to a process group."""
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    """Return this process's rank: in its group, or else under torchrun, or else 0."""
    return group_rank() if is_dist_avail_and_initialized() else _launched_as()[0]


def get_world_size() -> int:
    """Return the number of processes: in the group, or else under torchrun, or else 1."""
    return group_size() if is_dist_avail_and_initialized() else _launched_as()[1]


def is_main_process() -> bool:
    """Return whether this is rank 0, or the only process. It holds before and after a fit too."""
    return get_rank() == 0


def _launched_as() -> tuple[int, int]:
    if {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def group_rank() -> int:
    """Return this process's rank among those that it exchanges with. Without a group it is 0."""
    return dist.get_rank() if is_dist_avail_and_initialized() else 0


def group_size() -> int:
    """Return the number of processes that take part in an exchange."""
    return dist.get_world_size() if is_dist_avail_and_initialized() else 1


def leads_group() -> bool:
    """Return whether this process writes for its group, as one without a group does."""
    return group_rank() == 0


class _RankPrint:
    """Replaces `print`, and takes `force=True`."""

    def __init__(self, original: Callable[..., None], enabled: bool) -> None:
        self.original, self.enabled = original, enabled
        self.__name__ = "print"

    def __call__(self, *args: Any, force: bool = False, **kwargs: Any) -> None:
        # Text for a file or for standard error is no duplicate of rank 0's.
        if self.enabled or force or kwargs.get("file") not in (None, sys.stdout):
            self.original(*args, **kwargs)


def setup_for_distributed(is_master: bool) -> Callable[[], None]:
    """Silence `print` unless `is_master`, except for `print(..., force=True)`.

    A later call overrides this one. Text for a file or for standard error still gets through.

    Args:
        is_master: Whether this process keeps printing.

    Returns:
        A function that puts back the `print` that was there.
    """
    before = builtins.print
    original = before.original if isinstance(before, _RankPrint) else before
    builtins.print = _RankPrint(original, is_master)
    return lambda: setattr(builtins, "print", before)


@cache
def _store() -> tuple[Any, int, int]:
    return next(dist.rendezvous("env://"))


@contextmanager
def process_group(device: torch.device | str | None = None) -> Iterator[None]:
    """Join torchrun's processes in a process group, for the length of a `with` block.

    Without torchrun, or within a group that exists already, it joins nothing.

    Args:
        device: A CUDA device selects NCCL where torch has it, and the CPU gloo. By default,
            CUDA if there is a GPU.

    Raises:
        RankError: The block failed in another process, or the processes can't connect.
    """
    joins = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not is_dist_avail_and_initialized()
    if joins:
        _join(select_device(local_device(torch.device(device or default_device()))))
    try:
        exchange(None)
        yield
        exchange(None)
    except BaseException as error:
        if isinstance(error, Exception):
            announce_failure(error)
        if joins and vars(error).get(_HEARD):
            dist.destroy_process_group()
        elif joins:
            # NCCL would wait for ever for ranks that are in a collective, and hide the error.
            _abandoned.set()
        raise
    if joins:
        dist.destroy_process_group()


def backend_for(device: torch.device) -> str:
    """Return NCCL for CUDA where torch has it, which it doesn't on Windows, and else gloo."""
    if device.type == "mps":
        raise InputError(
            "torch can't train on MPS in several processes. Start it without torchrun."
        )
    return "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


def _join(device: torch.device) -> None:
    store, rank, world_size = _store()
    # torchrun's store outlives a group, and a later group must not read an earlier one's keys.
    prefix = f"fastai_ext/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_joins)}"
    with _connecting():
        dist.init_process_group(
            backend_for(device),
            store=dist.PrefixStore(prefix, store),
            rank=rank,
            world_size=world_size,
        )


@atexit.register
def _bound_exit() -> None:
    """End the process if the destructor of an abandoned group waits for the other ranks."""
    if _abandoned.is_set() and hasattr(signal, "alarm"):
        signal.alarm(_EXIT_SECONDS)


@contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankError(
            f"The processes can't connect to each other ({cause_of(error)}). On several "
            "machines, set GLOO_SOCKET_IFNAME to the network interface that joins them, such as "
            "eth0: the hosts talk through gloo, also beside NCCL."
        ) from error


class _Failure(NamedTuple):
    message: str


def _host_group() -> Any:
    """Return a gloo group beside the default one, so that small exchanges need no GPU."""
    if dist.group.WORLD not in _host_groups:
        with _connecting():
            _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
        # Freed right after its last exchange, a group of older torch can deadlock with its thread.
        _newest_host_group[:] = [_host_groups[dist.group.WORLD]]
    return _host_groups[dist.group.WORLD]


def exchange(value: T) -> list[T]:
    """Return every rank's `value`, in rank order. Raise `RankError` if one failed or is gone."""
    if group_size() == 1:
        return [value]
    values: list[Any] = [None] * group_size()
    with explained_loss_of_rank():
        dist.all_gather_object(values, value, group=_host_group())
    for rank, other in enumerate(values):
        if isinstance(other, _Failure):
            error = RankError(f"Rank {rank} failed with {other.message}")
            vars(error)[_HEARD] = True
            raise error
    return values


@contextmanager
def explained_loss_of_rank() -> Iterator[None]:
    """Turn gloo's error for a rank that died or doesn't answer into a `RankError`."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, RankError) or "gloo/transport" not in str(error):
            raise
        raise RankError(
            f"Rank {group_rank()} lost its connection to another rank, which was killed or doesn't "
            "answer. Look for the cause in that rank's output, and run again to resume."
        ) from error


def is_shared_failure(error: BaseException | None) -> bool:
    """Return whether the other ranks have been told of `error`, or it reports one of theirs."""
    return isinstance(error, RankError) or (error is not None and _HEARD in vars(error))


def announce_failure(error: BaseException) -> None:
    """Make the other ranks' next `exchange` raise, so that none waits for this one."""
    if group_size() == 1 or is_shared_failure(error):
        return
    vars(error)[_HEARD] = False

    def tell() -> None:
        try:
            exchange(_Failure(f"{type(error).__name__}: {error}"))
        except RuntimeError as answer:  # the echo of our own failure, or the others are gone
            vars(error)[_HEARD] = vars(answer).get(_HEARD, False)

    # The others may be stuck in another collective, which only this process's exit can end.
    messenger = threading.Thread(target=tell, daemon=True)
    messenger.start()
    messenger.join(_ANNOUNCE_SECONDS)


def on_main(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone, and return its result on every rank."""
    result: list[Any] = [work() if leads_group() else None]
    if len(exchange(None)) > 1:
        dist.broadcast_object_list(result, group=_host_group())
    return result[0]


def _summed(value: Any) -> Any:
    """Sum a tensor, an array or a number over the ranks, and return the same kind."""
    own = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    total = own.detach().to(
        "cpu",  # the default group may be the user's, and take only CUDA tensors
        dtype=torch.long if own.dtype == torch.bool else None,
        copy=True,
        memory_format=torch.contiguous_format,
    )
    dist.all_reduce(total, group=_host_group())
    if isinstance(value, Tensor):
        return total.to(value.device)
    return total.numpy() if getattr(value, "ndim", 0) else total.item()


def all_reduce_sum(value: Any) -> Any:
    """Sum a value over all ranks. Every rank must call it; in a single process it does nothing.

    Args:
        value: A tensor, an array or a number. It is left unchanged.

    Returns:
        The sum, of the same kind and on the same device.

    Raises:
        RankError: Another process has failed or is lost.
    """
    return value if len(exchange(None)) == 1 else _summed(value)


def reduce_dict(input_dict: Mapping[Any, Any], average: bool = True) -> dict[Any, Any]:
    """Average or sum each value of a dict over all ranks. Every rank must call it.

    Args:
        input_dict: Tensors of any shape, or numbers.
        average: Divide the sums by the number of ranks.

    Raises:
        InputError: The ranks' keys or shapes differ.
    """
    layouts = exchange({key: tuple(getattr(v, "shape", ())) for key, v in input_dict.items()})
    if len(layouts) == 1:
        return dict(input_dict)
    for rank, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise InputError(
                f"reduce_dict needs the same keys and shapes on every rank, but rank 0 has "
                f"{layouts[0]} and rank {rank} has {layout}. Fill the missing ones with zeros."
            )
    totals = {key: _summed(input_dict[key]) for key in layouts[0]}  # in one order on all ranks
    return {key: totals[key] / len(layouts) if average else totals[key] for key in input_dict}
