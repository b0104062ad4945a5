"""Keep a model busy: read ahead of it, and group what can share a batch."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Executor, Future
from itertools import groupby, islice
from typing import TypeVar

__all__ = ["batches", "started_ahead"]

T = TypeVar("T")
R = TypeVar("R")


def started_ahead(
    pool: Executor, work: Callable[[T], R], items: Iterable[T], ahead: int
) -> Iterator[Future[R]]:
    """Yield the `work` on each item, with that on the next few begun. `pool.map` begins all."""
    begun: deque[Future[R]] = deque()
    for item in items:
        begun.append(pool.submit(work, item))
        if len(begun) > ahead:
            yield begun.popleft()
    while begun:
        yield begun.popleft()


def batches(
    items: Iterable[T], kind: Callable[[T], Hashable], size: Callable[[T], int]
) -> Iterator[list[T]]:
    """Yield runs of items of one `kind`, each up to the `size` that its first item allows."""
    for _, run in groupby(items, kind):
        yield from ([first, *islice(run, size(first) - 1)] for first in run)  # noqa: B031
