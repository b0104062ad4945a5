"""nnU-Net's raw layout for 2-D images: imagesTr, labelsTr and dataset.json."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastai_ext.base.tables import read_text
from fastai_ext.data.discover.labels.class_files import given_classes
from fastai_ext.data.discover.labels.classes import ClassTable
from fastai_ext.data.discover.pairing import Pairing
from fastai_ext.data.formats.layout import Layout, Search, subfolders
from fastai_ext.data.listing import READABLE_SUFFIXES, list_files
from fastai_ext.data.masks import file_key
from fastai_ext.data.pair import Pair
from fastai_ext.errors import DataError, Fault, some
from fastai_ext.imaging.decoding import read_image

__all__ = ["ChannelFiles", "channel_files", "read"]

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


def channel_files(images: Sequence[Path], bands: int) -> dict[Path, tuple[Path, ...]] | None:
    """Group files by case, if all are CASE_0000 up to the last of `bands` and the first is grey."""
    cases: dict[Path, dict[int, Path]] = defaultdict(dict)
    for path in images:
        if not (match := re.fullmatch(r"(.+)_(\d{4})", path.stem)):
            return None
        cases[path.with_stem(match[1])][int(match[2])] = path
    if not cases or any(own.keys() != set(range(bands)) for own in cases.values()):
        return None
    try:
        ChannelFiles((images[0],)).read()
    except DataError:  # frames in colour; or it is damaged, which predicting it will say
        return None
    return {case: tuple(map(own.__getitem__, range(bands))) for case, own in cases.items()}


def read(search: Search) -> Layout | None:
    """Read CASE_0000, CASE_0001 and so on with the mask CASE. imagesTs is the test split."""
    folders, path = subfolders(search.root), search.root / "dataset.json"
    if not (path.is_file() and {"imagestr", "labelstr"} <= folders.keys()):
        return None
    if search.names_other_folders("imagestr", "labelstr"):
        return None
    text = read_text(path)
    try:
        about = json.loads(text)
        channels = len(about.get("channel_names") or about["modality"])
        suffixes = (
            READABLE_SUFFIXES & {about["file_ending"].lower()}
            if "file_ending" in about
            else READABLE_SUFFIXES
        )
        ids = _ids(about["labels"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        finding = f"is not as nnU-Net has it ({type(error).__name__}: {error})"
        raise DataError([Fault(str(path), finding, _FORM)]) from error
    splits = {}
    for split, tail in (("train", "tr"), ("test", "ts")):
        images, masks = (
            list_files(folders[name], suffixes, predictions=True) if name in folders else []
            for name in (f"images{tail}", f"labels{tail}")
        )
        splits[split] = _pair(images, masks, channels)
    if not splits["train"].pairs and not splits["train"].faults:
        remedy = "Name the files CASE_0000 and CASE, with the file_ending of dataset.json."
        raise DataError([Fault(str(search.root), "holds no images with masks", remedy)])
    return Layout("nnU-Net", splits, _table(search, path, ids), ids_are_known=True)


def _ids(labels: dict[str, Any]) -> dict[str, list[int]]:
    """Return each name's stored values. Version 1 maps ids to names, and version 2 the reverse."""
    if all(key.isdecimal() and isinstance(name, str) for key, name in labels.items()):
        labels = {name: key for key, name in labels.items()}
    return {
        name: [int(value) for value in (own if isinstance(own, list) else [own])]
        for name, own in labels.items()
    }


def _table(search: Search, path: Path, ids: dict[str, list[int]]) -> ClassTable:
    void = ids.pop("ignore", [])
    values = [value for own in ids.values() for value in own]
    if not values:
        raise DataError([Fault(str(path), "names no class", _FORM)])
    if len(values) == len(set(values)):  # a region that shares no value is one class
        names = sorted(filter(ids.get, ids), key=lambda name: min(ids[name]))
        labels = {value: label for label, name in enumerate(names) for value in ids[name]}
        return ClassTable(names, {**dict.fromkeys(void), **labels}, source=f"those of {path}")
    given = given_classes(search.root, search.classes)
    if not given.names:
        regions = some(name for name, own in ids.items() if len(own) > 1) or some(ids)
        finding = f"has regions that overlap ({regions}), and a pixel can have only one class"
        remedy = "To train on the stored values, name each of them in classes.txt or with classes=."
        raise DataError([Fault(str(path), finding, remedy)])
    return ClassTable(
        given.names, dict.fromkeys(void) | given.ids, source=given.source, file=given.file
    )


def _pair(images: list[Path], masks: list[Path], channels: int) -> Pairing:
    cases: dict[str, dict[int, Path]] = defaultdict(dict)
    for path in images:
        match = re.fullmatch(r"(.+)_(\d{4})", path.stem)
        name, channel = (match[1], int(match[2])) if match else (path.stem, 0)
        cases[name][channel] = path
    # One file may hold all channels, as an RGB photo does.
    count = (
        1 if all(len(files) == 1 for files in cases.values()) and channels in (3, 4) else channels
    )
    unused, result = {path.stem: path for path in masks}, Pairing()
    for name, by_channel in cases.items():
        files, mask = tuple(path for _, path in sorted(by_channel.items())), unused.pop(name, None)
        if mask is None:
            result.lone_images.append(files[0])
        elif sorted(by_channel) != list(range(count)):
            finding = f"has the channels {some(sorted(by_channel))}, but dataset.json names {count}"
            remedy = "Give each case a file for each channel, from _0000."
            result.faults.append(Fault(str(files[0]), finding, remedy))
        else:
            result.pairs.append(
                Pair(name, files[0], mask, ChannelFiles(files) if count > 1 else None)
            )
    result.lone_masks = sorted(unused.values())
    return result
