"""Decode every file once, in parallel, and remember what was found."""

import hashlib
import json
import os
import warnings
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import platformdirs

from fastai_ext.base.devices import usable_cores
from fastai_ext.base.files import remove_leftovers, write_text
from fastai_ext.base.progress import track
from fastai_ext.data import relatives
from fastai_ext.data.crossing import PairCounts, covered_pixels, crossed_pixels
from fastai_ext.data.levels import Sketch, contrast_of, sketch_bands
from fastai_ext.data.pair import Decoded, FileKey, Pair, pieces_of
from fastai_ext.errors import DataError, Fault
from fastai_ext.imaging.decoding import CHANNELS, LastBand, RawMask, deep_pixel_type
from fastai_ext.imaging.decoding.place import displacement
from fastai_ext.moved import names_once_in

__all__ = [
    "SampleStats",
    "cache_file",
    "cache_folder",
    "count_values",
    "image_digest",
    "mask_digest",
    "remember",
    "scan_pairs",
    "stamp_of",
]
__getattr__ = names_once_in(__name__)

_VERSION = 8  # raise it when decoding or `SampleStats` changes
_MOST_VALUES = 4096  # a mask with more is a photo, and its first values are proof enough
_PAIRS_IN_FLIGHT = 256


class SampleStats(NamedTuple):
    """What a pair's files hold. `values` are the mask's distinct ones, with their `counts`."""

    height: int
    width: int
    deep: bool  # whether the image has more than 8 bits a channel
    digest: str  # a hash of the image's pixels
    kind: str  # from here on, of the mask: see `RawMask`
    lossy: bool
    values: list[int]
    counts: list[int]
    colours: list[int]  # for a palette mask, the colour of each value
    trimmed: bool  # whether that palette has only the colours in use, as an optimiser leaves it
    bilevel: bool
    bands: int = CHANNELS  # of the image again
    sketch: Sketch = []  # noqa: RUF012 (never changed; only a deep image has one)
    mask_digest: int | None = None
    stamp: int = 0  # `stamp_of` the pair, when it was last seen to hold all this
    signature: bytes = b""  # for finding relatives. It is large, so a split drops it
    fingerprint: bytes = b""  # which a split keeps in its place
    contrast: float = 0.0  # see `contrast_of`
    is_float: bool = False  # whether the file stores floats
    last_band: LastBand = ""  # this and the next two: see `Survey`
    stored_bands: int = 0
    is_inverted: bool = False
    no_data: dict[int, int] = {}  # noqa: RUF012 (the mask's counts where the image has no data)
    misplaced: tuple[str, str] | None = None  # a mask's file that is elsewhere on the map, and how
    covered: PairCounts = []  # noqa: RUF012 (see `covered_pixels`)
    crossed: PairCounts = []  # noqa: RUF012 (see `crossed_pixels`)


def cache_folder() -> Path:
    """Return where scans are remembered: `fastai_ext` in the user's cache."""
    # platformdirs itself ignores the variable on Windows, and where it is a relative path.
    return Path(os.environ.get("XDG_CACHE_HOME") or platformdirs.user_cache_dir(), "fastai_ext")


def cache_file(kind: str, root: Path) -> Path:
    """Return the file in which something is remembered of the data set at `root`."""
    name = hashlib.blake2b(os.fsencode(root.resolve()), digest_size=12).hexdigest()
    return cache_folder() / f"{kind}-{_VERSION}.{relatives.VERSION}-{name}.json"


def remember(cache: Path, text: str) -> None:
    """Write a `cache_file`, or warn that it can't be."""
    try:
        remove_leftovers(cache, shared=True)
        write_text(cache, text)
    except OSError as error:
        message = f"The scan can't be remembered ({error}). Point XDG_CACHE_HOME elsewhere."
        warnings.warn(message, stacklevel=3)


def count_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask's distinct values and their counts, quickly where it has long runs."""
    flat = values.ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    distinct, inverse = np.unique(flat[starts], return_inverse=True)
    counts = np.bincount(inverse, np.diff(starts, append=flat.size)).astype(np.int64)
    return distinct, counts


def image_digest(image: np.ndarray) -> str:
    """Return a hash of an image's pixels."""
    return hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()[:24]


def mask_digest(mask: RawMask, values: list[int]) -> int:
    """Return a checksum of a mask's pixels, and of its palette's colours for `values`."""
    colours = b"" if mask.palette is None else mask.palette.take(values, mode="clip").tobytes()
    return zlib.crc32(np.ascontiguousarray(mask.values).data, zlib.crc32(colours))


def _examine(pair: Pair) -> SampleStats | list[Fault]:
    parts: list[Any] = []
    faults = []
    for read in (pair.read_image, pair.mask_source.read):
        try:
            parts.append(read())
        except DataError as error:
            faults += error.faults
    if faults:
        return faults
    image, mask = parts
    try:
        return _describe(pair, image, mask)
    except DataError as error:
        return list(error.faults)


def _misplaced(pair: Pair, shape: tuple[int, int]) -> tuple[str, str] | None:
    if pair.annotation:
        return None
    layers = [Path(part.path) for part in pair.mask_source.cache_key() if isinstance(part, FileKey)]
    found = ((str(file), displacement(pair.image, file, shape)) for file in pair.files[1:] + layers)
    return next(((file, finding) for file, finding in found if finding), None)


def _describe(pair: Pair, image: np.ndarray, mask: RawMask) -> SampleStats | list[Fault]:
    height, width = image.shape[:2]
    if mask.values.shape != (height, width):
        finding = f"is {mask.values.shape[1]}x{len(mask.values)}, but its image is {width}x{height}"
        return [
            Fault(pair.mask_source.name, finding, "Save each mask at its upright image's size.")
        ]
    values, counts = (part[:_MOST_VALUES] for part in count_values(mask.values))
    counts[-1] += height * width - counts.sum()  # under a threshold, the rest are of its class
    colours = [] if mask.palette is None else mask.palette[values].tolist()
    deep, survey, no_data = image.dtype != np.uint8, pair.survey(), {}
    if survey.no_data is not None and survey.no_data.any():
        hidden = (
            part[:_MOST_VALUES].tolist() for part in count_values(mask.values[survey.no_data])
        )
        no_data = dict(zip(*hidden, strict=True))
    is_file = pair.image_source is None or isinstance(pair.image_source, Decoded)
    pieces = pieces_of(pair.mask_source, (height, width))
    covered = covered_pixels(pieces, mask.values)
    return SampleStats(
        height,
        width,
        deep,
        image_digest(image),
        mask.kind,
        mask.lossy,
        values.tolist(),
        counts.tolist(),
        colours,
        mask.palette is not None and not mask.palette[len(values) :].any(),
        mask.bilevel,
        image.shape[2],
        sketch_bands(image) if deep else [],
        mask_digest(mask, values.tolist()),
        signature=relatives.signature(image),
        contrast=contrast_of(image),
        is_float=deep
        and (deep_pixel_type(pair.image) == "float32" if is_file else bool(image.max() > 1)),
        last_band=survey.last_band,
        stored_bands=survey.stored_bands,
        is_inverted=survey.is_inverted,
        no_data=no_data,
        misplaced=_misplaced(pair, (height, width)) if is_file and survey.stored_bands else None,
        covered=covered,
        crossed=crossed_pixels(pieces, (height, width)) if covered else [],
    )


def stamp_of(pair: Pair) -> int:
    """Return a number that changes when a pair's files are written to, without reading them."""
    digest = hashlib.blake2b(repr(pair.cache_key()).encode(), digest_size=12).hexdigest()
    return int(digest[:15], 16)  # it fits an int64


def _as_row(sample: SampleStats) -> list[object]:
    return [b64encode(part).decode() if isinstance(part, bytes) else part for part in sample]


def _from_row(row: list[Any]) -> SampleStats:
    sample = SampleStats(*row)
    no_data = {int(value): count for value, count in sample.no_data.items()}
    return sample._replace(signature=b64decode(sample.signature), fingerprint=b"", no_data=no_data)


def _read_cache(path: Path) -> dict[int, SampleStats]:
    try:
        return {sample.stamp: sample for sample in map(_from_row, json.loads(path.read_bytes()))}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, LookupError) as error:
        warnings.warn(f"Scanning again, because {path} can't be read ({error}).", stacklevel=2)
        return {}


def _examine_all(pairs: list[Pair]) -> Iterator[SampleStats | list[Fault]]:
    # Decoders release the GIL, and threads need no importable main module.
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        for start in range(0, len(pairs), _PAIRS_IN_FLIGHT):
            yield from pool.map(_examine, pairs[start : start + _PAIRS_IN_FLIGHT])


def scan_pairs(root: Path, pairs: Sequence[Pair]) -> tuple[dict[Pair, SampleStats], list[Fault]]:
    """Return the statistics of the sound pairs, and the faults of the others."""
    cache = cache_file("scan", root)
    known, stamps, faults = _read_cache(cache), {pair: stamp_of(pair) for pair in pairs}, []
    new = [pair for pair, stamp in stamps.items() if stamp not in known]
    for pair, result in zip(new, track(_examine_all(new), len(new), "Checking files"), strict=True):
        if isinstance(result, SampleStats):
            known[stamps[pair]] = result._replace(stamp=stamps[pair])
        else:
            faults += result
    sound = {pair: known[stamp] for pair, stamp in stamps.items() if stamp in known}
    if new:
        remember(cache, json.dumps(list(map(_as_row, sound.values()))))
    return sound, faults
