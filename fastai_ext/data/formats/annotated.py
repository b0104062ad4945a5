"""What the readers of annotation files share: from each image's shapes to a `Layout`."""

import os
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastai_ext.base.limits import MOST_CLASSES
from fastai_ext.data.classes import ClassTable, background_of
from fastai_ext.data.drafts import DraftRecord, are_unchanged
from fastai_ext.data.formats.image_finder import ImageFinder
from fastai_ext.data.formats.layout import Layout, Pairing
from fastai_ext.data.listing import is_hidden
from fastai_ext.data.manifest import Source
from fastai_ext.data.pair import ImageSource, Pair
from fastai_ext.data.rasterize.drawing import Size
from fastai_ext.data.rasterize.index import DrawnMask, ShapeIndex
from fastai_ext.errors import DataError, Fault, some

__all__ = [
    "EARLY",
    "IGNORED",
    "Annotations",
    "ImageAnnotation",
    "Shape",
    "class_name",
    "class_table",
    "in_natural_order",
    "stated_size",
]

EARLY = ", as in 0.2"  # ends the `Source.reader` of a run that release 0.1 or 0.2 began
IGNORED = "__ignore__"  # LabelMe's label for pixels that count in no loss or score
_BACKGROUND = re.compile(r"(?i)_*background_*")
_UPLOAD = re.compile(r"^(.*[/\\])?[0-9a-f]{8}(-|__)")  # Label Studio puts that before a name


class Shape(NamedTuple):
    """A class's name, and what `rasterize.drawing` needs to draw it."""

    label: str
    kind: str
    data: Any
    layer: int = 0
    is_box: bool = False


class ImageAnnotation(NamedTuple):
    """What a file says of one image. `shapes` is None if nobody has annotated it."""

    file: Path
    name: str  # as the file spells it
    image: Path | None  # None if it wasn't found
    split: str | None
    shapes: list[Shape] | None
    size: Size | None = None
    image_source: ImageSource | None = None


def class_name(label: object) -> str:
    """Return a label as a class's name, or raise `ValueError` if it is none."""
    if not isinstance(label, str | int | float) or not str(label).strip():
        raise ValueError(f"{label!r} is no name for a class")
    name = unicodedata.normalize("NFC", str(label).strip())
    return "background" if _BACKGROUND.fullmatch(name) else name


def stated_size(height: Any, width: Any) -> Size | None:
    """Return the size that a file gives an image, if it gives one."""
    size = int(float(height or 0)), int(float(width or 0))
    return size if min(size) > 0 else None


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sort names, with 2 before 10."""
    return sorted(
        names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name)
    )


def class_table(
    declared: Iterable[str],
    used: Iterable[str],
    source: str,
    exact: Mapping[str, str] | None = None,
) -> tuple[ClassTable, dict[str, int]]:
    """Return the classes, and the value that is drawn for each label.

    The background is first, then come the declared classes, and then the others by name. A
    model's `exact` classes, each label with its spelling, replace the first two. They need have no
    background.
    """
    spelt = exact or {}
    background = background_of(spelt) if exact else 0
    others = (name for name in in_natural_order(used) if name != "background" or background is None)
    labels = dict.fromkeys([*(spelt or ["background", *declared]), *others])
    names = [name for name in labels if name != IGNORED]
    if len(names) > MOST_CLASSES:
        finding = f"are {len(names):,}, over the limit of {MOST_CLASSES:,}"
        raise DataError([Fault(source, finding, "Label each shape with its class alone.")])
    bare = {name: unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in names}
    spellings = Counter(bare.values())
    if alike := [name for name in names if spellings[bare[name]] > 1]:
        advice = "If they are one class, correct the files, or merge them with label_map."
        warnings.warn(
            f"Among {source}, {some(alike)} differ only in case or spelling. {advice}", stacklevel=2
        )
    void = 255 if len(names) <= 255 else 65535
    values = {name: value for value, name in enumerate(names)} | {IGNORED: void}
    if background is not None:
        values.setdefault("background", background)
    names = [spelt.get(name, name) for name in names]
    return ClassTable.from_names(names, source, void=[void]), values


@dataclass
class Annotations:
    """All that a reader has found in a data set's files."""

    source: Source
    finder: ImageFinder
    skip_unpaired: bool = False
    declared: list[str] = field(default_factory=list)
    exact: dict[str, str] = field(default_factory=dict)  # the classes of the model that drew them
    overlapping: bool | None = None  # whether that model's classes overlap
    records: dict[Path, DraftRecord | None] = field(default_factory=dict)  # of COCO drafts, by file
    images: list[ImageAnnotation] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # the shapes with no area, by kind
    unnamed_shapes: int = 0  # those without a class, whose pixels are ignored
    class_files: list[Path] = field(default_factory=list)  # and any lists of images that were read
    warnings: list[str] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)

    @property
    def is_early(self) -> bool:
        """Whether the files are to be read as the first releases did, for a run that they began."""
        return self.source.reader.endswith(EARLY)

    def find_upload(self, name: str, file: Path, split: str | None) -> Path | None:
        """Find an image by its name on Label Studio's server, or else by its original name."""
        if file not in self.records:
            self.records[file] = DraftRecord.of(file)
        finder, record = self.finder, self.records[file]
        if record and not finder.images and (image := record.image(name, file, finder.root)):
            return image
        find = finder.find
        return find(name, file, split) or find(_UPLOAD.sub("", name), file, split)

    def files_above(self, files: Iterable[Path], pattern: str) -> list[Path]:
        """Return the files of a name in the folders of `files` and above them, within the set."""
        folders = {
            folder for own in {file.parent for file in files} for folder in (own, *own.parents)
        }
        within = sorted(folder for folder in folders if folder.is_relative_to(self.finder.root))
        found = (path for folder in within for path in sorted(folder.glob(pattern)))
        return [path for path in found if not is_hidden(path.name)]

    @staticmethod
    def annotated_twice(image: Path, first: Path, second: Path) -> Fault:
        """Return the fault of two files that annotate one image."""
        finding = f"annotates {image}, as {first} has done already"
        remedy = 'Keep one, or choose the files with masks=, as in masks="*_v2.json".'
        return Fault(str(second), finding, remedy)

    def add(
        self,
        file: Path,
        name: str,
        split: str | None,
        shapes: list[Shape] | None,
        size: Size | None,
    ) -> None:
        """Look for the image that a file calls `name`, and note what the file says of it."""
        image = (self.finder.find if self.is_early else self.find_upload)(name, file, split)
        self.images.append(ImageAnnotation(file, name, image, split, shapes, size))

    def layout(
        self, files: Sequence[Path], *, by_area: bool = False, lists_images: bool = True
    ) -> Layout:
        """Pack the shapes, and pair them with their images.

        Args:
            files: The files that were read.
            by_area: The smaller of two shapes is on top, and not the later one.
            lists_images: An image that the files don't name is no part of the set.

        Raises:
            DataError: `files` hold no outline, or none of their images is there.
        """
        self._check(files)
        records = [*filter(None, self.records.values())]
        if records and all(self.records.values()):  # beside the user's own files, theirs hold
            self.exact = {class_name(name): name for record in records for name in record.classes}
            self.overlapping = any(record.overlapping for record in records)
        if self.overlapping:  # what nobody drew on then has no class, and isn't unlabelled
            self.exact = {"background": "background", **self.exact}
        unchanged = {it.image for it in self.images if are_unchanged(it.shapes or (), it.size)}
        used = {shape.label for entry in self.images for shape in entry.shapes or ()}
        title = f"the {self.source.name} files' classes"
        table, values = class_table(self.declared, used, title, self.exact)
        # What nobody drew on is the background. Of a model that has none, it is unlabelled.
        blank = background_of(self.exact) if self.exact else 0
        ground = [] if blank == 0 else [(blank or values[IGNORED], "everything", None, 0)]
        index = ShapeIndex(np.uint8 if values[IGNORED] == 255 else np.int32, by_area=by_area)
        splits, blanks = dict[str, Pairing](), list[Path]()
        for split, entries in self._by_split().items():
            pairing = splits[split] = Pairing()
            # A split with no shape at all is unlabelled, as a challenge's test images are.
            is_labelled = any(entry.shapes for entry in entries)
            seen: dict[Path, ImageAnnotation] = {}
            for entry in entries:
                file, name, image, _, shapes, size, embedded = entry
                if image is None:
                    pairing.lone_masks += [Path(name)] if shapes is not None and is_labelled else []
                elif shapes is None or not is_labelled:
                    pairing.lone_images.append(image)
                elif (first := seen.setdefault(image, entry)) is not entry:
                    pairing.faults.append(self.annotated_twice(image, first.file, file))
                else:
                    drawn = [(values[shape.label], *shape[1:4]) for shape in shapes]
                    place = index.add(size, [*ground, *drawn])
                    # An image with no shape can't show that anybody has looked at it.
                    is_draft = image in unchanged or not shapes if unchanged or records else None
                    mask = DrawnMask(index, place, file, image, embedded, is_draft)
                    pair = Pair(
                        self.finder.pair_name(image, self.is_early), image, mask, embedded, file
                    )
                    pairing.pairs.append(pair)
                    blanks += [image] * (not shapes)
            pairing.lone_images = [image for image in pairing.lone_images if image not in seen]
            pairing.pairs = _named_apart(pairing.pairs)
        for image in self.unnamed_images():
            split = self.finder.split_of(image) or "train"
            if split in splits or not lists_images:
                splits.setdefault(split, Pairing()).lone_images.append(image)
        source = replace(self.source, skips_lone_images=lists_images)
        layout = Layout(source, self.finder.root, splits, table, ids_are_known=True)
        layout.overlapping = self.overlapping
        if blanks:
            text = f"{len(blanks)} image(s) have no shape, and count as background"
            layout.notes.append(f"{text}: {some((image.name for image in blanks), 3)}.")
        if count := self.unnamed_shapes:
            self.warnings.append(f"{count} shape(s) have no class, so their pixels are ignored.")
        read = [*files, *self.class_files]
        return replace(layout, warnings=self.warnings, faults=self.faults, files=read)

    def unnamed_images(self) -> list[Path]:
        """Return the images that no file names, in the folders of those that one does."""
        return self.finder.beside({entry.image for entry in self.images if entry.image})

    def _by_split(self) -> dict[str, list[ImageAnnotation]]:
        splits = defaultdict(list)
        for entry in self.images:
            by_folder = entry.image and self.finder.split_of(entry.image)
            splits[entry.split or by_folder or "train"].append(entry)
        return splits

    def _check(self, files: Sequence[Path]) -> None:
        culprit, drawn = some(files, 3), [entry for entry in self.images if entry.shapes]
        kinds = Counter(
            "outline" if not shape.is_box else "ignored" if shape.label == IGNORED else "box"
            for entry in drawn
            for shape in entry.shapes or ()
        )
        if not kinds["outline"]:
            finding = "has only bounding boxes" if kinds else "has no shape with an area"
            remedy = "Segmentation needs polygons or masks. Draw those, or export with them."
            raise DataError([Fault(culprit, finding, remedy)])
        if not any(entry.image for entry in drawn):
            finding = f"names images that aren't there: {some((entry.name for entry in drawn), 3)}"
            remedy = f"Put them under {self.finder.root}, or name their folder with images=."
            raise DataError([Fault(culprit, finding, remedy)])
        if kinds["ignored"]:
            count = kinds["ignored"]
            text = f"{count} object(s) have a box and no outline, so the box's pixels are ignored."
            warnings.warn(f"{culprit}: {text}", stacklevel=2)
        if self.skipped:
            counts = some(f"{count} of the kind {kind}" for kind, count in self.skipped.items())
            warnings.warn(f"{culprit}: shapes with no area are left out: {counts}.", stacklevel=2)


def _named_apart(pairs: list[Pair]) -> list[Pair]:
    """Tell pairs of one name apart by their extensions, or else by their number."""
    counts, taken = Counter(pair.name for pair in pairs), Counter[str]()
    for place, pair in enumerate(pairs):
        if counts[pair.name] > 1:
            name = f"{pair.name}_{os.path.splitext(pair.image)[1][1:]}"
            taken[name] += 1
            pairs[place] = pair._replace(name=name + f"_{taken[name]}" * (taken[name] > 1))
    return pairs
