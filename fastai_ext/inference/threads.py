"""Let threads work ahead of the model and behind it, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

__all__ = ["in_threads", "results_of"]

T = TypeVar("T")
R = TypeVar("R")


def results_of(begun: Iterable[tuple[Future[R], int]]) -> Iterator[R]:
    """Yield the results in order. Each piece of work says how many may be left under way."""
    waiting: deque[Future[R]] = deque()
    for future, ahead in begun:
        waiting.append(future)
        while len(waiting) > ahead:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def in_threads(work: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """Do as `map`, with up to `ahead` more items begun. `pool.map` would begin them all."""
    if not ahead:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(min(ahead, 4)) as pool:
        yield from results_of((pool.submit(work, item), ahead) for item in items)
