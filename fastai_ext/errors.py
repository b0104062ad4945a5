"""The errors that a user can cause. Each names the culprit and the remedy."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DataError",
    "FastaiExtError",
    "Fault",
    "InputError",
    "MissingFileError",
    "MovedDataError",
    "NoDataError",
    "NonFiniteError",
    "RankError",
    "ResourceError",
    "UntrustedCodeError",
    "WriteError",
    "cause_of",
    "printable",
    "some",
    "suggestion",
]

# Control characters, line separators, surrogates, and the two that XML forbids besides.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


class FastaiExtError(Exception):
    """The base of every error that fastai_ext raises on purpose. Its message gives a remedy."""


class InputError(FastaiExtError, ValueError):
    """An argument, a tensor or a batch has a wrong value, shape or type."""


class ConfigError(InputError):
    """A config file or a `key=value` override is invalid."""


class NoDataError(ConfigError):
    """No data set was named."""


class MovedDataError(ConfigError):
    """A run's data is no longer where it was."""


class UntrustedCodeError(ConfigError):
    """A run names code that the user hasn't allowed to run."""


class CheckpointError(FastaiExtError, RuntimeError):
    """Weights or a run's files can't be read, written or continued."""


class MissingFileError(CheckpointError, FileNotFoundError):
    """The weights or the checkpoint that was asked for isn't there."""


class NonFiniteError(FastaiExtError, FloatingPointError):
    """The loss or the weights became NaN or infinite."""


class RankError(FastaiExtError, RuntimeError):
    """Another process (rank) of this distributed job failed. Its output has the cause."""


class ResourceError(FastaiExtError, RuntimeError):
    """The machine ran out of memory or of shared memory, or a data worker died."""


class WriteError(FastaiExtError, OSError):
    """A file can't be written, as on a full disk. `errno` and `strerror` are the system's."""

    def __str__(self) -> str:
        return (
            f"Can't write {printable(self.filename)} ({self.strerror}). Make room on its disk, or "
            "write to another place."
        )


class Fault(NamedTuple):
    """One thing that is wrong with one file of a data set."""

    file: str
    finding: str
    remedy: str


class DataError(InputError):
    """A data set can't be used as it is.

    Args:
        faults: Each `(file, finding, remedy)`, or a ready message.

    Attributes:
        faults: Every fault, or none for a ready message. The message shows ten for each remedy.
    """

    SHOWN_PER_REMEDY = 10

    def __init__(self, faults: Iterable[Fault] | str) -> None:
        # A DataLoader re-raises a worker's error from its text alone, with the traceback first.
        if isinstance(faults, str) and faults.startswith("Caught DataError in DataLoader worker"):
            faults = faults.rpartition(f"\n{__name__}.DataError: ")[2].rstrip()
        self.faults = [] if isinstance(faults, str) else list(faults)
        super().__init__(faults if isinstance(faults, str) else self._describe())

    def _describe(self) -> str:
        by_remedy: dict[str, list[Fault]] = {}
        for fault in self.faults:
            by_remedy.setdefault(fault.remedy, []).append(fault)
        lines = [f"{len(self.faults)} fault{'s' * (len(self.faults) != 1)} in the data:"]
        for remedy, faults in by_remedy.items():
            lines += [
                f"  {file}: {finding}" for file, finding, _ in faults[: self.SHOWN_PER_REMEDY]
            ]
            if len(faults) > self.SHOWN_PER_REMEDY:
                lines.append(f"  ... and {len(faults) - self.SHOWN_PER_REMEDY} more")
            lines.append(f"    -> {remedy}")
        return "\n".join(map(printable, lines))


def cause_of(error: BaseException) -> str:
    """Return the line of another library's error that says what happened."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1 if "in DataLoader worker" in lines[0] else 0]  # its traceback comes first


def printable(text: str, *, keep: str = "") -> str:
    r"""Spell out what a terminal would obey, or a file can't hold, apart from those in `keep`.

    An escape character becomes `\x1b`, and a Latin-1 é in a file's name becomes `\xe9`.
    """

    def spelt(match: re.Match[str]) -> str:
        if "\udc80" <= match[0] <= "\udcff":  # Python's stand-in for a byte that isn't UTF-8
            return f"\\x{ord(match[0]) - 0xDC00:x}"
        return match[0] if match[0] in keep else ascii(match[0])[1:-1]

    return _UNPRINTABLE.sub(spelt, text)


def some(items: Iterable[object], limit: int = 5) -> str:
    """List the first few items, and count the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return printable(", ".join(texts[:limit])) + rest


def suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest valid name, or else all of them."""
    valid = list(choices)
    nearest = get_close_matches(name, valid, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {some(valid, 20)}."
