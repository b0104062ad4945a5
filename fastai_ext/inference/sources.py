"""Find the images to predict, each of which is one file or a file for each channel."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import numpy as np

from fastai_ext.data.formats.nnunet import ChannelFiles
from fastai_ext.data.listing import is_prediction, list_images
from fastai_ext.errors import DataError, InputError, printable
from fastai_ext.imaging.decoding import read_no_data
from fastai_ext.imaging.decoding.pixels import refusal

__all__ = ["Files", "find_images", "no_data_of", "read_channels"]

Files = tuple[Path, ...]  # one image: a file, or one for each of its bands
_CHANNEL = re.compile(r"(.+)_(\d{4})")


def find_images(
    sources: Sequence[Path], out: Path, bands: int, *, channel_files: bool
) -> dict[Files, Path]:
    """Return each image's name within its source. Earlier outputs are no images.

    Args:
        sources, out, bands, channel_files: As in `plan_outputs`.
    """

    def is_output(image: Path) -> bool:
        is_within = Path(os.path.realpath(image)).is_relative_to(os.path.realpath(out))
        return is_within and is_prediction(image)

    names: dict[Path, Path] = {}
    for source in sources:
        if not os.path.exists(source):
            raise InputError(printable(f"There is no {source}. Check the path."))
        if source.is_dir():
            images = (image for image in list_images(source) if not is_output(image))
            names |= {image: image.relative_to(source) for image in images}
        else:
            names[source] = Path(source.name)
    whole: dict[Files, Path] = {(image,): name for image, name in names.items()}
    cases: dict[Path, dict[int, Path]] = defaultdict(dict)
    for image in names:
        if numbered := _CHANNEL.fullmatch(image.stem):
            cases[image.with_stem(numbered[1])][int(numbered[2])] = image
    if bands > 1 and _are_channels(cases, bands, is_expected=channel_files):
        for case, found in cases.items():
            # With a channel too few or too many, it stays one image, which is then refused.
            numbers = sorted({*range(bands), *found})
            files = tuple(case.with_stem(f"{case.stem}_{number:04}") for number in numbers)
            for image in found.values():
                whole[files] = whole.pop((image,)).with_name(case.name)
    return whole


def _are_channels(cases: dict[Path, dict[int, Path]], bands: int, *, is_expected: bool) -> bool:
    """Tell nnU-Net's CASE_0000, CASE_0001 and so on from the numbered frames of a film."""
    is_complete = any(len(found) == bands for found in cases.values())
    is_within = all(max(found) < bands for found in cases.values())
    if not (is_expected or (is_complete and is_within)):
        return False
    # A few are tried, so that one damaged file doesn't decide.
    return any(map(_is_grey, [path for found in cases.values() for path in found.values()][:3]))


def _is_grey(path: Path) -> bool:
    try:
        ChannelFiles((path,)).read()
    except DataError:  # it has colours; or it is damaged, which predicting it will say
        return False
    return True


def read_channels(files: Files) -> np.ndarray:
    """Return the `(H,W,C)` pixels of an image that has a file for each channel."""
    for path in (path for path in files if not os.path.lexists(path)):
        finding = "is missing, and the model takes a file for each channel."
        raise refusal(path, finding, "Add it, or leave out the others of its case.")
    return ChannelFiles(files).read()


def no_data_of(files: Files) -> np.ndarray | None:
    """Return the `(H,W)` pixels at which no file of an image has data, if they mark any."""
    marked = [pixels for pixels in map(read_no_data, files) if pixels is not None]
    return reduce(np.logical_and, marked) if len(marked) == len(files) else None
