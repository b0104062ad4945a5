"""Decode each tool's run lengths. Damaged ones raise `ValueError` before any pixel is made."""

import numpy as np

__all__ = ["alternate", "brush_alpha", "check_runs", "coco_runs", "kaggle_runs"]


def check_runs(runs: np.ndarray, area: int) -> None:
    """Raise unless the runs cover exactly `area` pixels."""
    if not len(runs) or runs.min() < 0 or runs.max() > area or runs.sum() != area:
        raise ValueError(f"the run lengths don't add up to {area} pixels")


def alternate(runs: np.ndarray) -> np.ndarray:
    """Return the flat booleans of runs that are off and on in turn."""
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)


def coco_runs(text: bytes) -> np.ndarray:
    """Return the runs in COCO's string, which pycocotools would read without any check."""
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] >= 32:
        raise ValueError("the run lengths aren't in COCO's code")
    # A number has five bits a letter, lowest first. A sixth bit says that it goes on.
    lasts = np.flatnonzero(codes < 32)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    letters = lasts - firsts + 1
    if letters.max() > 6:
        raise ValueError("a run is too long")
    places = np.arange(len(codes)) - np.repeat(firsts, letters)
    runs = np.add.reduceat((codes & 31) << 5 * places, firsts)
    runs -= (codes[lasts] >> 4) << 5 * letters  # the highest bit is the sign
    # From the fourth on, a number is the difference from the last run but one.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def kaggle_runs(numbers: np.ndarray, area: int) -> np.ndarray:
    """Turn pairs of a start, counted from 1, and a length into runs that are off and on."""
    starts, lengths = numbers.reshape(-1, 2).T
    edges = np.column_stack([starts - 1, starts - 1 + lengths]).ravel()
    runs = np.diff(edges, prepend=0, append=area)
    if runs.min() < 0 or runs.max() > area:
        raise ValueError(f"the runs must be in order, apart, and within the pixels 1 to {area}")
    return runs


def brush_alpha(packed: bytes, area: int) -> np.ndarray:
    """Return the flat alpha channel of Label Studio's brush, a stream of bits over RGBA values."""
    bits, place = (np.unpackbits(np.frombuffer(packed, np.uint8)) + 48).tobytes(), 0

    def take(width: int) -> int:
        nonlocal place
        place += width
        if place > len(bits):
            raise ValueError("the brush's run lengths are cut short")
        return int(bits[place - width : place], 2)

    total, value_width = take(32), take(5) + 1
    if total != 4 * area or value_width > 8:
        raise ValueError(f"the brush's run lengths aren't those of {area} pixels")
    length_widths = [take(4) + 1 for _ in range(4)]
    values: list[int] = []
    ends = [0]
    while (start := ends[-1]) < total:
        repeats = take(1)
        end = start + 1 + take(length_widths[take(2)])
        for stop in [end] if repeats else range(start + 1, end + 1):
            values.append(take(value_width))
            ends.append(stop)
    # Every fourth value is an alpha, so a run holds as many as it passes multiples of four.
    return np.repeat(np.array(values, np.uint8), np.diff(np.minimum(ends, total) // 4))
