"""Decode every file once, in parallel, and remember what was found."""

import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastai_ext.data.pairing import Pair
from fastai_ext.errors import DataError, Fault
from fastai_ext.files import write_text
from fastai_ext.images import read_image, read_mask
from fastai_ext.progress import track

__all__ = ["Facts", "cache_folder", "scan_pairs"]

_VERSION = 2  # raise it when decoding or `Facts` changes
_MOST_VALUES = 4096  # a mask with more is a photo, and its first values are proof enough
_PAIRS_IN_FLIGHT = 256


class Facts(NamedTuple):
    """What a pair's files hold. `values` are the mask's distinct ones, with their `counts`."""

    height: int
    width: int
    deep: bool
    digest: str
    kind: str
    lossy: bool
    values: list[int]
    counts: list[int]
    colours: list[int]  # for a palette mask, the colour of each value
    trimmed: bool  # whether that palette has only the colours in use, as an optimiser leaves it
    bilevel: bool


def cache_folder() -> Path:
    """Return where scans are remembered: `fastai_ext` in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastai_ext")


def _histogram(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count by runs of equal pixels, of which a mask has few."""
    flat = values.ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    distinct, inverse = np.unique(flat[starts], return_inverse=True)
    counts = np.bincount(inverse, np.diff(starts, append=flat.size)).astype(np.int64)
    return distinct[:_MOST_VALUES], counts[:_MOST_VALUES]


def _examine(pair: Pair) -> Facts | list[Fault]:
    faults = []
    try:
        image = read_image(pair.image)
    except DataError as error:
        faults += error.faults
    try:
        mask = read_mask(pair.mask)
    except DataError as error:
        faults += error.faults
    if faults:
        return faults
    height, width = image.shape[:2]
    if mask.values.shape != (height, width):
        finding = f"is {mask.values.shape[1]}x{len(mask.values)}, but its image is {width}x{height}"
        return [Fault(str(pair.mask), finding, "Save each mask at its upright image's size.")]
    values, counts = _histogram(mask.values)
    colours = [] if mask.palette is None else mask.palette[values].tolist()
    digest = hashlib.sha256(image.data).hexdigest()[:24]
    deep = image.dtype != np.uint8
    return Facts(
        height,
        width,
        deep,
        digest,
        mask.kind,
        mask.lossy,
        values.tolist(),
        counts.tolist(),
        colours,
        mask.palette is not None and not mask.palette[len(values) :].any(),
        mask.bilevel,
    )


def _key(pair: Pair) -> str:
    """Name a pair's present content. The change time also shows an edit that kept the date."""
    parts: list[object] = []
    for path in (pair.image, pair.mask):
        try:
            stat = path.stat()
            parts += [os.path.abspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        except OSError:  # a broken link, which decoding will report
            parts.append(path)
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()


def _recall(path: Path) -> dict[str, Facts]:
    try:
        return {key: Facts(*facts) for key, facts in json.loads(path.read_bytes()).items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        warnings.warn(f"Scanning again, because {path} can't be read ({error}).", stacklevel=2)
        return {}


def _examine_all(pairs: list[Pair]) -> Iterator[Facts | list[Fault]]:
    # Decoders release the GIL, and threads need no importable main module.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        for start in range(0, len(pairs), _PAIRS_IN_FLIGHT):
            yield from pool.map(_examine, pairs[start : start + _PAIRS_IN_FLIGHT])


def scan_pairs(root: Path, pairs: Sequence[Pair]) -> tuple[dict[Pair, Facts], list[Fault]]:
    """Return the facts of the sound pairs, and the faults of the others."""
    name = hashlib.blake2b(os.fsencode(root.resolve()), digest_size=12).hexdigest()
    memory = cache_folder() / f"scan-{_VERSION}-{name}.json"
    known, keys, faults = _recall(memory), {pair: _key(pair) for pair in pairs}, []
    new = [pair for pair, key in keys.items() if key not in known]
    for index, found in enumerate(track(_examine_all(new), len(new), "Checking files")):
        if isinstance(found, Facts):
            known[keys[new[index]]] = found
        else:
            faults += found
    if new:
        try:
            write_text(
                memory, json.dumps({key: known[key] for key in keys.values() if key in known})
            )
        except OSError as error:
            message = f"The scan can't be remembered ({error}). Point XDG_CACHE_HOME elsewhere."
            warnings.warn(message, stacklevel=2)
    return {pair: known[key] for pair, key in keys.items() if key in known}, faults
