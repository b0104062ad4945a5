"""Write a data set as plain images, palette masks and classes.txt."""

import csv
import io
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from fastai_ext.base.files import locked, write_text, writing
from fastai_ext.base.progress import track
from fastai_ext.base.tables import plain
from fastai_ext.data.classes import BACKGROUNDS, VOID_NAMES
from fastai_ext.data.dataset import SegmentationData
from fastai_ext.data.discover.labels.class_files import EXACT_HEADER, read_class_table
from fastai_ext.data.formats.folders import Layer
from fastai_ext.data.formats.layout import split_name
from fastai_ext.data.listing import READABLE_SUFFIXES, is_hidden
from fastai_ext.data.pair import Decoded, Pair
from fastai_ext.data.predicted import is_unchanged_prediction, pixel_signature
from fastai_ext.data.splits import Split
from fastai_ext.errors import DataError, InputError, some
from fastai_ext.imaging.decoding import read_image
from fastai_ext.imaging.georeference import companions, find_place

__all__ = ["check_destination", "write_dataset"]

_STAGE = ".fastai-ext-convert.partial"
_VOID_COLOUR = (224, 224, 192)  # Pascal VOC's


def check_destination(out: Path, sources: Iterable[Path]) -> None:
    """Raise `InputError` unless `out` is a new or empty folder outside all of `sources`."""
    for source in sources:
        if out.resolve().is_relative_to(source.resolve()):
            raise InputError(f"{out} is inside the data, {source}. Choose another folder.")
    if out.exists() and not (out.is_dir() and all(map(is_hidden, os.listdir(out)))):
        raise InputError(f"{out} is there already, and is no empty folder. Choose another.")


def write_dataset(dataset: SegmentationData, out: Path) -> int:
    """Write `images/SPLIT`, `masks/SPLIT` and `classes.txt`, which read back as `dataset`.

    Classes that overlap get a folder each, within `masks/SPLIT`.

    Args:
        dataset: What `open_dataset` returned.
        out: A new or empty folder outside the data.

    Returns:
        The number of pairs.

    Raises:
        InputError: `out` is no such folder, another conversion is writing to it, or the data set
            isn't made of files.
    """
    splits = {name: split for name, split in dataset.splits.items() if isinstance(split, Split)}
    if len(splits) < len(dataset.splits):
        raise InputError("Only a data set that was opened from files can be converted.")
    if dataset.manifest and dataset.manifest.others:
        raise InputError("Joined data sets can't be converted. Convert each of them by itself.")
    pairs = [pair for split in splits.values() for pair in split.pairs]
    folders = {path.parent for pair in pairs for path in pair.files}
    check_destination(out, [dataset.root, *folders])  # links and lists may lead out of the root
    with locked(out / _STAGE, wait=False):
        _write_staged(dataset, splits, out)
    if dataset.overlapping and dataset.manifest and dataset.manifest.options.overlapping:
        warnings.warn(f"{out} can't store overlapping=True. Set it there too.", stacklevel=2)
    remade = dict.fromkeys(pair.image for pair in pairs if not _is_copied(pair))
    if placed := [image for image in remade if companions(image) or find_place(image).tags]:
        warnings.warn(
            f"{len(placed)} image(s) were cut or joined, and their copies have no place on the "
            f"map: {some(placed, 3)}. Keep the originals.",
            stacklevel=2,
        )
    return len(pairs)


def _write_staged(dataset: SegmentationData, splits: dict[str, Split], out: Path) -> None:
    if (stage := out / _STAGE).exists():  # a killed conversion's
        shutil.rmtree(stage)
    stage.mkdir()
    try:
        # Readers skip hidden folders, so there is no set until the images get their name.
        has_void = False
        for name, split in splits.items():
            write = _write_planes if dataset.overlapping else _write_split
            has_void |= write(dataset, split, stage / ".images" / name, stage / ".masks" / name)
        if dataset.overlapping:  # as such files are read: 0 is what is in none of them
            colours = dataset.colours and [(0, 0, 0), *dataset.colours]
            dataset = replace(dataset, classes=["background", *dataset.classes], colours=colours)
        _write_classes(dataset, stage / ".classes", has_void)
        check_destination(out, [])  # something else may have been written there meanwhile
        for name in ("classes.txt", "masks", "images"):
            (stage / f".{name.removesuffix('.txt')}").rename(out / name)
    finally:
        shutil.rmtree(stage)


def _void(dataset: SegmentationData) -> int:
    return 255 if len(dataset.classes) <= 255 else 65535


def _write_split(dataset: SegmentationData, split: Split, images: Path, masks: Path) -> bool:
    """Write the pairs, and return whether any pixel is ignored."""
    void, has_void = _void(dataset), False
    palette = np.full((256, 3), _VOID_COLOUR, np.uint8)
    if void == 255:
        palette[: len(dataset.classes)] = dataset.palette
    work = zip(split.pairs, split.facts, _file_names(split.pairs), strict=True)
    for pair, facts, name in track(work, len(split), f"Writing {images.name}"):
        with writing(images / name):
            (images / name).parent.mkdir(parents=True, exist_ok=True)
            _write_image(pair, images / name)
        source = pair.mask_source
        labels = split.reader.read(source.read(), facts, source.name)
        values = labels.astype(np.uint8 if void == 255 else np.uint16)
        values[labels == dataset.ignore_index] = void
        if facts.no_data and not _is_copied(pair):  # the new image won't mark it
            values[pair.survey().no_data] = void
        has_void |= bool(values.max() == void)
        mask = Image.fromarray(values)
        if void == 255:
            mask.putpalette(palette.tobytes())
        text = PngImagePlugin.PngInfo()
        if is_unchanged_prediction(pair):  # its copy must not be validated on either
            as_read = values if void == 255 else values.astype(np.int32)
            text.add_text("Comment", pixel_signature(as_read))
        with writing(masks / f"{name}.png"):
            (masks / name).parent.mkdir(parents=True, exist_ok=True)
            mask.save(masks / f"{name}.png", pnginfo=text)
    return has_void


def _class_folders(classes: list[str]) -> list[str]:
    """Return a folder for each class and one for ignored pixels: by name, if all can be so."""
    keys = {plain(name) for name in classes} - VOID_NAMES - BACKGROUNDS
    are_plain = all(
        re.fullmatch(r"[A-Za-z][\w -]{0,60}(?<! )", name)
        and Layer(name, Path()).label == name
        and not split_name(name)
        for name in classes
    )
    if are_plain and len(keys) == len(classes):
        return [*classes, "ignore"]
    return [*map(str, range(1, len(classes) + 1)), "255" if len(classes) < 255 else "65535"]


def _write_planes(dataset: SegmentationData, split: Split, images: Path, masks: Path) -> bool:
    """Write the pairs with a file for each class, and return whether any pixel is ignored."""
    *folders, void = _class_folders(dataset.classes)
    has_void, work = False, enumerate(_file_names(split.pairs))
    for index, name in track(work, len(split), f"Writing {images.name}"):
        with writing(images / name):
            (images / name).parent.mkdir(parents=True, exist_ok=True)
            _write_image(split.pairs[index], images / name)
        planes = split[index][1].numpy()
        layers = dict(zip(folders, planes == 1, strict=True))
        if (ignored := planes[0] == dataset.ignore_index).any():
            layers[void], has_void = ignored, True
        for folder, inside in layers.items():
            with writing(path := masks / folder / f"{name}.png"):
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(inside * np.uint8(255)).save(path)
    return has_void


def _file_names(pairs: Iterable[Pair]) -> Iterator[str]:
    """Yield the pairs' names, changing those that would be hidden, outside the folder, or taken."""
    taken = set()
    for pair in pairs:
        path = Path(pair.name)
        parts = [part for part in path.parts if part not in ("..", path.anchor)]
        name = stem = "/".join(f"_{part}" if is_hidden(part) else part for part in parts)
        copy = 1
        while name.casefold() in taken:  # some file systems ignore case
            name = f"{stem}-{(copy := copy + 1)}"
        taken.add(name.casefold())
        yield name


def _is_copied(pair: Pair) -> bool:
    """Return whether an image is one whole file. The copied set settles its bands alike."""
    source = pair.image_source
    is_whole = source is None or (isinstance(source, Decoded) and source.decode is read_image)
    return is_whole and pair.image.suffix.lower() in READABLE_SUFFIXES


def _write_image(pair: Pair, stem: Path) -> None:
    if _is_copied(pair):
        for path in (pair.image, *companions(pair.image)):
            shutil.copyfile(path, f"{stem}{path.name[len(pair.image.stem) :]}")
        return
    pixels = pair.read_image()
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        Image.fromarray(pixels).save(f"{stem}.png")
        return
    import tifffile

    bands, order = (pixels[..., 0], None) if pixels.shape[2] == 1 else (pixels, "contig")
    tifffile.imwrite(
        f"{stem}.tif", bands, photometric="minisblack", planarconfig=order, compression="zlib"
    )


def _write_classes(dataset: SegmentationData, path: Path, has_void: bool) -> None:
    """Write a name on each line, or an exact table where that would lose or change something."""
    names = dataset.classes
    write_text(path, "".join(f"{name}\n" for name in names))
    # With two classes, a reader may take 255 for the object.
    if (
        dataset.colours
        or (has_void and (len(names) <= 2 or dataset.overlapping))
        or not _lists_exactly(path, names)
    ):
        rows = [[label, name, "class"] for label, name in enumerate(names)]
        for row, colour in zip(rows, dataset.colours or (), strict=False):
            row.append(f"#{bytes(colour).hex()}")
        header, text = EXACT_HEADER.split(",") + ["shown as"] * bool(dataset.colours), io.StringIO()
        csv.writer(text).writerows([header, *rows, [_void(dataset), "void", "unlabelled"]])
        write_text(path, text.getvalue())


def _lists_exactly(path: Path, names: list[str]) -> bool:
    try:
        table = read_class_table(path)
    except DataError:  # the names look like a damaged table
        return False
    is_in_order = table.ids == {label: label for label in range(len(names))}
    return table.names == names and is_in_order and not (table.alternative or table.colours)
