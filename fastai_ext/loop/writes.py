"""Write a fit's files in order, without making training wait for a large one."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

__all__ = ["Writes"]


class Writes:
    """A chain of writes, which ends at the first that fails. Leaving it as a context waits."""

    def __init__(self) -> None:
        self._last: Future[None] | None = None

    def start(self, write: Callable[[], None]) -> None:
        """Call `write` in a thread, after the earlier ones."""
        earlier = self._last

        def in_turn() -> None:
            if earlier is not None:
                earlier.result()
            write()

        thread = ThreadPoolExecutor(1, "fastai_ext save")
        self._last = thread.submit(in_turn)
        thread.shutdown(wait=False)

    def then(self, write: Callable[[], None]) -> None:
        """Call `write` after the earlier ones, which is now if they are done."""
        self.check()
        if self._last is None:
            write()
        else:
            self.start(write)

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._last is not None and self._last.done():
            self.wait()

    def wait(self) -> None:
        """Return once all is written, or raise the error."""
        if (last := self._last) is not None:
            last.exception()  # Ctrl-C here leaves it to be waited for again
            self._last = None
            last.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()
