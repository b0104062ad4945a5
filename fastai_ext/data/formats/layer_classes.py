"""Decide whether an image's several masks are classes, objects, or rival versions of one mask."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from fastai_ext.base.tables import plain
from fastai_ext.data.discover.labels.class_files import given_classes
from fastai_ext.data.discover.labels.classes import BACKGROUNDS, VOID_NAMES, ClassTable
from fastai_ext.data.discover.pairing import Pairing
from fastai_ext.data.formats.layout import Layout, Search
from fastai_ext.data.layers import UNLABELLED, ClassLayers, ObjectLayers
from fastai_ext.data.masks import MaskSource
from fastai_ext.data.pair import Pair
from fastai_ext.data.samples import are_black_and_white, few, have_own_ids, mostly_overlap
from fastai_ext.data.words import says_annotator, says_labels, says_other
from fastai_ext.errors import DataError, Fault, some

__all__ = ["Layer", "Layered", "compose_layers"]

_MARK = r"(?:class|mask|label|seg|segmentation|gt|object|obj|instance|inst)"
_MARKS = re.compile(rf"(?i)^[\W_]*(?:{_MARK}(?![^\W\d_])[\W_]*)*|(?:[\W_]+{_MARK})*[\W_]*$")
_NUMBER = re.compile(r"[\W_]*\d+$")


class Layer(NamedTuple):
    """One of an image's masks, with its folder's name or what its own adds to the image's."""

    tag: str
    path: Path

    @property
    def label(self) -> str:
        """The tag without words such as `mask`: a class's name, a number, or nothing."""
        return _MARKS.sub("", self.tag)


@dataclass
class Layered:
    """A split's images, and the masks of each, both by the image's name."""

    folder: Path
    images: dict[str, list[Path]]
    layers: dict[str, list[Layer]]
    lone_masks: list[Path] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)

    def all_layers(self) -> list[Layer]:
        return [layer for layers in self.layers.values() for layer in layers]


def compose_layers(
    search: Search, found: Mapping[str, Layered], *, in_folders: bool, is_needed: bool
) -> Layout | None:
    """Return the layout of composed masks, or None if the files are no classes or objects.

    `is_needed` says that the files can't be read in another way, so a doubt is raised.
    """
    groups = [layers for own in found.values() for layers in own.layers.values() if layers]
    layers = [layer for group in groups for layer in group]
    tags = sorted({layer.tag for layer in layers})
    if not tags or "" in tags:
        return None
    labels, folder = {layer.label for layer in layers}, next(iter(found.values())).folder
    given = given_classes(search.root, search.classes)
    known = set(map(plain, given.names)) | VOID_NAMES | BACKGROUNDS
    # In x_car_2 the number counts the cars, unless the classes are called so.
    names = {
        label: label if in_folders or plain(label) in known else _NUMBER.sub("", label) or label
        for label in labels
    }
    kinds = set(names.values())
    if given.names and all(plain(name) in known for name in kinds):
        return _classes(search, found, names, given)

    files = [[layer.path for layer in group] for group in groups]
    says_class = all("class" in tag.lower() for tag in tags)
    is_numbered = all(name.isdecimal() for name in kinds)
    are_versions = any(map(says_annotator, tags)) or (
        not says_class and (any(map(says_other, kinds)) or mostly_overlap(files))
    )
    if are_versions and not (in_folders and is_numbered and len(given.names) > 2):
        if is_needed:
            remedy = (
                "Choose one, as in masks='FOLDER/SUBFOLDER' or with mask_suffix. If they are "
                "classes, list them in classes.txt or with classes=."
            )
            finding = f"has masks that may be versions of the same labels: {some(tags)}"
            raise DataError([Fault(str(folder), finding, remedy)])
        return None

    if is_numbered and (in_folders or says_class) and (len(kinds) > 1 or says_class):
        return _classes(search, found, names, given)
    if in_folders and not says_class and max(map(len, groups)) == 1:  # perhaps only batches
        if given.names or len(kinds) == 1:
            return _objects(found)
        remedy = "List the classes in classes.txt or with classes=, by these names if they are."
        raise DataError(
            [Fault(str(folder), f"has folders that may be classes: {some(tags)}", remedy)]
        )
    if is_numbered:
        return _numbered(search, found, groups, names, given)
    words = {name for name in kinds if name and not name.isdecimal()}
    is_per_image = all(tag.startswith("/") for tag in tags)
    if not in_folders and not says_class:
        is_counted = len(kinds) == 1 or (not words and all(map(says_labels, tags)))
        # Hashes, unlike classes, don't recur from one image to the next.
        is_unique = is_per_image and len(labels) == len(layers) and any(map(_NUMBER.search, labels))
        if is_counted or is_unique:
            return _objects(found) if len(tags) > 1 or is_per_image else None
    if words != kinds or any(map(says_labels, kinds)):
        return None
    samples = few([layer.path for layer in layers], 8)
    # Beside a mask that pairs, other endings may be anything, unless classes are unaccounted for.
    may_be_classes = len(given.names) not in (1, 2) and are_black_and_white(samples)
    if not (is_needed or says_class or may_be_classes):
        return None
    return _classes(search, found, names, given)


def _numbered(
    search: Search,
    found: Mapping[str, Layered],
    groups: list[list[Layer]],
    names: dict[str, str],
    given: ClassTable,
) -> Layout:
    """Read x_1 and x_2, whose numbers may count objects or name classes."""
    numbers = [sorted(int(layer.label) for layer in group) for group in groups]
    tags = {layer.tag.lower() for group in groups for layer in group}
    first = min(own[0] for own in numbers)
    is_counted = all(own == list(range(first, first + len(own))) for own in numbers)
    varies = len(set(map(len, numbers))) > 1
    if all("obj" in tag or "inst" in tag for tag in tags) or len(names) == 1:
        return _objects(found)
    files = [layer.path for group in groups for layer in group]
    if len(given.names) > 2 and not (is_counted and varies and have_own_ids(files)):
        return _classes(search, found, names, given)
    if given.names or (is_counted and varies):
        return _objects(found)
    finding = (
        f"has numbered masks for each image, which may be objects or classes: {some(sorted(tags))}"
    )
    remedy = (
        "List the classes in classes.txt or with classes=: background and one more if they are "
        "objects. Or choose one mask with mask_suffix."
    )
    raise DataError([Fault(str(next(iter(found.values())).folder), finding, remedy)])


def _objects(found: Mapping[str, Layered]) -> Layout:
    def mask(image: Path, layers: list[Layer]) -> Path | MaskSource:
        files = tuple(layer.path for layer in layers)
        return files[0] if len(files) == 1 else ObjectLayers(image, files)

    layout = _layout("a mask for each object", found, mask, blanks=False)
    layout.notes.append("Where an image has several masks, they are united.")
    return layout


def _classes(
    search: Search, found: Mapping[str, Layered], names: dict[str, str], given: ClassTable
) -> Layout:
    folder = next(iter(found.values())).folder
    table, ids = _table(sorted(set(names.values())), given, folder)

    def mask(image: Path, layers: list[Layer]) -> Path | MaskSource:
        own = tuple(ids[names[layer.label]] for layer in layers)
        return ClassLayers(image, tuple(layer.path for layer in layers), own, search.threshold)

    # Where absent classes have no file, an image of nothing but background has none at all.
    groups = (layers for own in found.values() for layers in own.layers.values())
    is_sparse = any(len({names[layer.label] for layer in layers}) < len(ids) for layers in groups)
    blanks = is_sparse and not search.skip_unpaired
    layout = _layout("a mask for each class", found, mask, blanks=blanks)
    layout.notes.append("Where the masks of two classes overlap, the smaller one wins.")
    return replace(layout, table=table, ids_are_known=True, applies_threshold=True)


def _table(names: list[str], given: ClassTable, folder: Path) -> tuple[ClassTable, dict[str, int]]:
    """Return the classes, with background first, and the id of each of the layers' names."""
    classes, keys = list(given.names), set(map(plain, names))
    is_numbered = all(name.isdecimal() for name in names) and not keys <= set(map(plain, classes))
    has_background = bool(BACKGROUNDS & set(map(plain, classes)))
    if is_numbered and not classes:
        numbers = sorted({int(name) for name in names})
        classes = ["background", *(f"class {number}" for number in numbers)]
        ids = {name: 1 + numbers.index(int(name)) for name in names}
    elif is_numbered:
        low, high = min(map(int, names)), max(map(int, names))
        shift = int(min(given.ids) == 0 and low > 0 and high == len(classes) and not has_background)
        adds = int(not has_background and (low == 0 or shift or min(given.ids) > 0))
        classes = ["background"] * adds + classes
        values = {name: int(name) - shift for name in names if int(name) - shift in given.ids}
        labels = {name: given.ids[value] for name, value in values.items()}
        ids = {
            name: UNLABELLED if label is None else label + adds for name, label in labels.items()
        }
    else:
        if not classes:
            classes = [name for name in names if plain(name) not in VOID_NAMES | BACKGROUNDS]
        if not classes or (not has_background and plain(classes[0]) in keys):
            classes = ["background", *classes]
        places = dict.fromkeys(VOID_NAMES, UNLABELLED) | dict.fromkeys(BACKGROUNDS, 0)
        places |= {plain(name): label for label, name in enumerate(classes)}
        ids = {name: places[plain(name)] for name in names if plain(name) in places}
    if missing := [name for name in names if name not in ids]:
        finding = f"has masks of {some(missing)}, which {given.source} doesn't have"
        raise DataError([Fault(str(folder), finding, "Add those classes, or rename the masks.")])
    # Pixels in no file are stored as 0, so the background's id changes places with that.
    first = next((label for label, name in enumerate(classes) if plain(name) in BACKGROUNDS), 0)
    swap = {0: first, first: 0}
    stored = {swap.get(label, label): label for label in range(len(classes))}
    colours = given.colours if classes == given.names else {}
    source = f"the classes of the masks in {folder}"
    table = ClassTable(classes, {**stored, UNLABELLED: None}, colours, source, given.file)
    return table, {name: swap.get(label, label) for name, label in ids.items()}


def _layout(
    name: str,
    found: Mapping[str, Layered],
    mask: Callable[[Path, list[Layer]], Path | MaskSource],
    *,
    blanks: bool,
) -> Layout:
    layout, empty = Layout(name), []
    for split, own in found.items():
        pairing = layout.splits[split] = Pairing(lone_masks=own.lone_masks, faults=own.faults)
        for stem, (image, *twins) in own.images.items():
            if twins:
                finding = f"has the same name as {twins[0].name}"
                pairing.faults.append(
                    Fault(str(image), finding, "Remove or rename one of the two.")
                )
            if stem in own.layers or (blanks and own.layers):
                pairing.pairs.append(Pair(stem, image, mask(image, own.layers.get(stem, []))))
                empty += [] if stem in own.layers else [image]
            else:
                pairing.lone_images.append(image)
    if empty:
        layout.doubts.append(
            f"{len(empty)} image(s) have no mask of any class, and count as background: "
            f"{some(empty, 3)}. To leave them out, set skip_unpaired=True."
        )
    return layout
