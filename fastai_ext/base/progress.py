"""Show, hide and replace progress bars."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Self, TypeVar

from fastprogress import fastprogress

__all__ = ["ProgressBarCtx", "track"]

T = TypeVar("T")
_SECONDS_PER_LOG_LINE = 10


class ProgressBarCtx:
    """A context manager that can hide fastai's progress bars. Rows of metrics are still printed.

    Args:
        show: False hides the bars until the block ends. True changes nothing.
    """

    def __init__(self, show: bool = True) -> None:
        self.show = show
        self._saved: list[list[tuple[object, str, object]]] = []

    def __enter__(self) -> Self:
        changes: list[tuple[object, str, object]] = []
        if not self.show:
            changes.append((fastprogress, "NO_BAR", True))
            # A notebook's bars ignore NO_BAR, so the loop gets the console's.
            if loop := sys.modules.get("fastai.basic_train"):
                changes.append((loop, "master_bar", fastprogress.ConsoleMasterBar))
                changes.append((loop, "progress_bar", fastprogress.ConsoleProgressBar))
        self._saved.append([(owner, name, getattr(owner, name)) for owner, name, _ in changes])
        for change in changes:
            setattr(*change)
        return self

    def __exit__(self, *exception: object) -> None:
        for change in self._saved.pop():
            setattr(*change)


def track(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    """Yield `items` with a bar on a terminal, and with a line now and then in a log."""
    if fastprogress.NO_BAR or not total:
        yield from items
    elif fastprogress.IN_NOTEBOOK or sys.stdout.isatty():
        yield from fastprogress.progress_bar(items, total=total, leave=False, comment=label)
    else:
        last_line = time.monotonic()
        for done, item in enumerate(items, 1):
            yield item
            if time.monotonic() - last_line > _SECONDS_PER_LOG_LINE:
                last_line = time.monotonic()
                print(f"{label}: {done}/{total}", file=sys.stderr, flush=True)
