"""Decide for a whole set what one image can't show: which band is alpha, and what depth it has."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import median, mode
from typing import NamedTuple

from fastai_ext.data.levels import pooled_levels
from fastai_ext.data.pair import Decoded, Pair
from fastai_ext.data.scan import SampleStats, scan_pairs
from fastai_ext.errors import Fault
from fastai_ext.imaging.decoding import CHANNELS, read_image
from fastai_ext.imaging.preprocessing import DARK

__all__ = ["Scan", "decide_byte_white", "scan_alike"]

Stats = Mapping[Pair, SampleStats]
_INTEGER_WHITES = tuple((2**bits - 1) / 65535 for bits in (8, 10, 12, 14, 16))
_FLOAT_WHITES = (1.0, 255.0)
_HEADROOM = 1.5  # hot pixels may take the levels this far beyond the others
_ALPHA_REMEDY = (
    "If it is data, save the files with extrasamples=[0] in tifffile, or ALPHA=UNSPECIFIED in "
    "GDAL. If it is transparency, save them without it."
)


class Scan(NamedTuple):
    """Each split's pairs as they must be read, with what they hold."""

    pairs: dict[str, list[Pair]]
    stats: dict[Pair, SampleStats]
    faults: list[Fault]
    notes: list[str]


def scan_alike(root: Path, pairs: dict[str, list[Pair]], bands: int | None, is_early: bool) -> Scan:
    """Scan pairs, and read again those whose file alone was judged otherwise than its set.

    Args:
        root: The data set's folder.
        pairs: The pairs of each split.
        bands: The number of bands, if a run or a model has settled it.
        is_early: Whether to read them as 0.2 did.
    """
    stats, faults = scan_pairs(root, [pair for split in pairs.values() for pair in split])
    files = {pair: sample for pair, sample in stats.items() if pair.image_source is None}
    wanted, doubts = (bands, []) if bands or is_early else _decide_bands(files)
    again = {
        pair: pair._replace(image_source=Decoded(pair.image, read_image, (wanted, is_early)))
        for pair, sample in files.items()
        if (sample.last_band and wanted not in (None, sample.bands))
        or (is_early and sample.is_inverted)
    }
    if again:
        both, damaged = scan_pairs(root, [*stats, *again.values()])  # all, for the cache's sake
        read = (again.get(pair, pair) for pair in stats)
        stats, faults = {pair: both[pair] for pair in read if pair in both}, faults + damaged
        pairs = {name: [again.get(pair, pair) for pair in split] for name, split in pairs.items()}
    notes = []
    if in_doubt := [sample for sample in stats.values() if sample.last_band]:
        is_kept = in_doubt[0].bands == in_doubt[0].stored_bands
        verdict = "data" if is_kept else "transparency, and left out"
        notes.append(f"The last band of {len(in_doubt)} TIFF(s) is taken for {verdict}.")
    return Scan(pairs, stats, faults + (doubts or _band_faults(stats, bands)), notes)


def _decide_bands(stats: Stats) -> tuple[int | None, list[Fault]]:
    """Return the set's number of bands, if some of its TIFFs have one that may be alpha."""
    doubtful = {pair: sample for pair, sample in stats.items() if sample.last_band}
    looks = Counter(sample.last_band for sample in doubtful.values())
    if not doubtful:
        return None, []
    if others := [sample.bands for sample in stats.values() if not sample.last_band]:
        return mode(others), []
    stored = mode(sample.stored_bands for sample in doubtful.values())
    if looks["varied"] > looks["cut-out"]:
        return stored, []
    if looks["varied"] or (looks["unclear"] and not looks["cut-out"]):
        finding = "has a last band that may be transparency or data, and the set doesn't show which"
        odd = (pair for pair, it in doubtful.items() if it.last_band in ("varied", "unclear"))
        return None, [Fault(str(pair.image), finding, _ALPHA_REMEDY) for pair in odd]
    if looks["cut-out"] or looks["opaque"]:
        return CHANNELS if stored == 2 else stored - 1, []
    return mode(sample.bands for sample in doubtful.values()), []


def _band_faults(stats: Stats, bands: int | None) -> list[Fault]:
    """Name the images whose number of bands isn't `bands`, or else the commonest."""
    usual = bands or mode([sample.bands for sample in stats.values()] or [CHANNELS])
    remedy = "Save every image with the same bands. A grey image counts as three."
    others = f"the run's have {usual}" if bands else f"others have {usual}"
    return [
        Fault(str(pair.image), f"has {sample.bands} bands, where {others}", remedy)
        for pair, sample in stats.items()
        if sample.bands != usual
    ]


def decide_byte_white(stats: Stats, settled: float | None) -> tuple[float, list[Fault]]:
    """Return what a byte's 255 is in the units of the set's deep images, such as 4095 / 65535.

    It is the usual depth that holds their values and gives both kinds about the same contrast.
    Where none does, one kind would look flat, and its images are the faults.
    """
    kinds: dict[str, dict[Pair, SampleStats]] = {"bytes": {}, "integers": {}, "floats": {}}
    for pair, sample in stats.items():
        if sample.contrast:  # a blank image is no evidence
            kind = "floats" if sample.is_float else "integers" if sample.deep else "bytes"
            kinds[kind][pair] = sample
    contrast = {kind: _contrast(own.values()) for kind, own in kinds.items() if own}
    white = settled or 1.0
    if len(contrast) < 2:
        return white, []
    commonest = max(contrast.keys() - {"bytes"}, key=lambda kind: (len(kinds[kind]), kind))
    if settled is None and "bytes" in contrast:
        levels = pooled_levels([sample.sketch for sample in kinds[commonest].values()])
        low, high = min(low for low, _ in levels), max(high for _, high in levels)
        usual = _FLOAT_WHITES if commonest == "floats" else _INTEGER_WHITES
        possible = [it for it in usual if low >= 0 and high <= _HEADROOM * it] or [1.0]
        ratio = contrast[commonest] / contrast["bytes"]
        white = min(possible, key=lambda it: abs(math.log(it / ratio)))
    if "bytes" in contrast:
        contrast["bytes"] *= white
    if min(contrast.values()) >= DARK * max(contrast.values()):
        return white, []
    rarest, *_, other = sorted(contrast, key=lambda kind: len(kinds[kind]))
    finding = f"holds {rarest}, on another scale than the {other} of the other images"
    remedy = "One kind would look flat. Save all the images with one type and one scale."
    return white, [Fault(str(pair.image), finding, remedy) for pair in kinds[rarest]]


def _contrast(samples: Iterable[SampleStats]) -> float:
    return median(sample.contrast for sample in samples)
