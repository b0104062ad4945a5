"""nnU-Net's raw layout for 2-D images: imagesTr, labelsTr and dataset.json."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastai_ext.base.tables import read_text
from fastai_ext.data.classes import ClassTable
from fastai_ext.data.formats.layout import Layout, Pairing, subfolders
from fastai_ext.data.listing import READABLE_SUFFIXES, list_files
from fastai_ext.data.manifest import DataOptions, Source
from fastai_ext.data.pair import Pair, file_key
from fastai_ext.errors import DataError, Fault, some
from fastai_ext.imaging.decoding import read_image

__all__ = ["ChannelFiles", "read", "read_description"]

_CHANNEL = re.compile(r"(.+)_(\d{4})")
_FORM = 'Give it "channel_names", "file_ending", and "labels" such as {"background": 0, "cell": 1}.'


@dataclass(frozen=True)
class ChannelFiles:
    """An image whose bands are each a grey file."""

    files: tuple[Path, ...]

    def read(self) -> np.ndarray:
        images = [read_image(path) for path in self.files]
        for path, pixels in zip(self.files, images, strict=True):
            is_grey = np.array_equal(pixels[..., 1:], pixels[..., :-1], equal_nan=True)
            if not is_grey or pixels.shape[:2] != images[0].shape[:2]:
                finding = f"is no grey image of the size of {self.files[0].name}"
                raise DataError([Fault(str(path), finding, "Save one channel in each file.")])
        return np.dstack([pixels[..., 0] for pixels in images])

    def cache_key(self) -> Sequence[object]:
        return [file_key(path) for path in self.files]


def _by_case(images: Sequence[Path]) -> dict[Path, dict[int, Path]]:
    """Return each case's files by their channel, in order. A file with no number is the first."""
    cases: dict[Path, dict[int, Path]] = defaultdict(dict)
    for path in images:
        match = _CHANNEL.fullmatch(path.stem)
        cases[path.with_stem(match[1]) if match else path][int(match[2]) if match else 0] = path
    return {case: dict(sorted(files.items())) for case, files in cases.items()}


class Description(NamedTuple):
    """What dataset.json says. `values` has the stored values of each name."""

    channels: int
    suffixes: Collection[str]
    values: dict[str, list[int]]
    ignored: list[int]


def read_description(path: Path) -> Description:
    """Read a dataset.json of either version."""
    text = read_text(path)
    try:
        about = json.loads(text)
        channels = len(about.get("channel_names") or about["modality"])
        endings = {about["file_ending"].lower()} if "file_ending" in about else READABLE_SUFFIXES
        labels = about["labels"]
        if all(key.isdecimal() and isinstance(name, str) for key, name in labels.items()):
            labels = {name: key for key, name in labels.items()}  # version 1 maps ids to names
        values = {
            name: list(map(int, ids if isinstance(ids, list) else [ids]))
            for name, ids in labels.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        finding = f"is not as nnU-Net has it ({type(error).__name__}: {error})"
        raise DataError([Fault(str(path), finding, _FORM)]) from error
    ignored = values.pop("ignore", [])
    if not any(values.values()):
        raise DataError([Fault(str(path), "names no class", _FORM)])
    return Description(channels, READABLE_SUFFIXES & endings, values, ignored)


def read(source: Source, root: Path, options: DataOptions) -> Layout:
    """Read CASE_0000, CASE_0001 and so on with the mask CASE. imagesTs is the test split.

    The layout has no table if regions overlap. One that shares no value is a class.
    """
    folders, path, splits = subfolders(root), root / "dataset.json", {}
    channels, suffixes, values, ignored = read_description(path)
    for split, tail in (("train", "tr"), ("test", "ts")):
        images, masks = (
            list_files(folders[name], suffixes, predictions=True) if name in folders else []
            for name in (f"images{tail}", f"labels{tail}")
        )
        splits[split] = _pair(images, masks, channels)
    if not splits["train"].pairs and not splits["train"].faults:
        remedy = "Name the files CASE_0000 and CASE, with the file_ending of dataset.json."
        raise DataError([Fault(str(root), "holds no images with masks", remedy)])
    names = sorted(filter(values.get, values), key=lambda name: min(values[name]))
    labels = {value: label for label, name in enumerate(names) for value in values[name]}
    if len(labels) < sum(map(len, values.values())):
        return Layout(source, root, splits, files=[path])
    table = ClassTable(names, {**dict.fromkeys(ignored), **labels}, source=f"those of {path}")
    return Layout(source, root, splits, table, ids_are_known=True, files=[path])


def _pair(images: list[Path], masks: list[Path], channels: int) -> Pairing:
    cases = {case.stem: files for case, files in _by_case(images).items()}
    if channels in (3, 4) and all(len(files) == 1 for files in cases.values()):
        channels = 1  # one file holds them all, as an RGB photo does
    unused, result = {path.stem: path for path in masks}, Pairing()
    for name, by_channel in cases.items():
        files, mask = tuple(by_channel.values()), unused.pop(name, None)
        if mask is None:
            result.lone_images.append(files[0])
        elif list(by_channel) != list(range(channels)):
            finding = f"has the channels {some(by_channel)}, but dataset.json names {channels}"
            remedy = "Give each case a file for each channel, from _0000."
            result.faults.append(Fault(str(files[0]), finding, remedy))
        else:
            bands = ChannelFiles(files) if channels > 1 else None
            result.pairs.append(Pair(name, files[0], mask, bands))
    result.lone_masks = sorted(unused.values())
    return result
