"""Decide whether an image's several masks are classes, objects, or rival versions of one mask."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

from fastai_ext.base.tables import plain
from fastai_ext.data.classes import BACKGROUNDS, VOID_NAMES, ClassTable, background_of
from fastai_ext.data.discover.labels.class_files import given_classes
from fastai_ext.data.discover.pairing import guess_pairs, paired_layout, rules_of
from fastai_ext.data.discover.pixels import (
    are_black_and_white,
    few,
    have_own_ids,
    mostly_overlap,
    nearly_coincide,
)
from fastai_ext.data.formats.folders import (
    COUNT,
    Layer,
    Layered,
    composed,
    layer_key,
    layers_by_folder,
    layers_by_name,
    layers_per_image,
)
from fastai_ext.data.formats.layout import Layout, Pairing
from fastai_ext.data.formats.pairing import Folders
from fastai_ext.data.layers import UNLABELLED
from fastai_ext.data.manifest import DataOptions, Layers, Source
from fastai_ext.data.words import says_annotator, says_labels, says_other, words_in
from fastai_ext.errors import DataError, Fault, some

__all__ = ["folder_per_image", "folders_layout"]

_Kind = Literal["classes", "objects"]


def folders_layout(root: Path, options: DataOptions, folders: Folders) -> Layout:
    """Pair each image with its one mask, or with several if the files that are left over fit."""
    layout, pairings = paired_layout(root, folders, options.mask_suffix), {}
    if not any(split.has_spare_files or split.lone_images for split in layout.splits.values()):
        return layout

    def pair(images: Path, masks: Path) -> Pairing:
        pairings[masks] = guess_pairs(images, masks, options.mask_suffix)
        return pairings[masks]

    found = layers_by_name(folders, layout.splits) if options.mask_suffix is None else {}
    if in_folders := not layout.pairs and not _groups(found):
        found = layers_by_folder(folders, pair, options)
    used = {path for pair in layout.pairs for path in pair.files}
    if all(layer.path in used for group in _groups(found) for layer in group):
        return layout
    evidence = _Evidence(found, given_classes(root, options.classes), in_folders, options)
    if (kind := evidence.kind(is_needed=not layout.pairs)) is None:
        return layout
    layout.source = replace(layout.source, rules=layout.source.rules | rules_of(root, pairings))
    return evidence.layout(layout, kind, options)


def folder_per_image(root: Path, options: DataOptions) -> Layout | None:
    """Know ID/images with ID/masks, as in the 2018 Data Science Bowl."""
    found = layers_per_image(root, options)
    if not _groups(found) or sum(len(split.images) for split in found.values()) < 2:
        return None
    evidence = _Evidence(found, given_classes(root, options.classes), False, options)
    are_hashes = any(len(words_in(label)) > 4 for label in evidence.names)
    kind = "objects" if are_hashes else evidence.kind(is_needed=True) or "objects"
    source = Source(reader="a folder for each image", name="")
    return evidence.layout(Layout(source, root, {}), kind, options)


def _groups(found: Mapping[str, Layered]) -> list[list[Layer]]:
    return [layers for split in found.values() for layers in split.layers.values() if layers]


class _Evidence:
    """The layers of all splits, and the classes that the user has listed."""

    def __init__(
        self,
        found: Mapping[str, Layered],
        given: ClassTable,
        in_folders: bool,
        options: DataOptions,
    ) -> None:
        self.overlapping = bool(options.overlapping)
        self.found, self.given, self.in_folders = found, given, in_folders
        self.folder, self.groups = next(iter(found.values())).folder, _groups(found)
        self.layers = [layer for group in self.groups for layer in group]
        self.tags = sorted({layer.tag for layer in self.layers})
        self.known = set(map(plain, given.names)) | VOID_NAMES | BACKGROUNDS
        self.names = {  # of each label, without its count unless the classes are called so
            label: label
            if in_folders or plain(label) in self.known
            else COUNT.sub("", label) or label
            for label in {layer.label for layer in self.layers}
        }

    def _question(self, finding: str, remedy: str) -> DataError:
        return DataError([Fault(str(self.folder), f"{finding}: {some(self.tags)}", remedy)])

    def kind(self, *, is_needed: bool) -> _Kind | None:
        """Return what the layers are, or None if they are neither.

        `is_needed` says that the files can't be read in another way, so a doubt is raised.
        """
        tags, names, in_folders = self.tags, set(self.names.values()), self.in_folders
        listed = len(self.given.names)
        if "" in tags:
            return None
        if listed and set(map(plain, names)) <= self.known:
            return "classes"
        files = [[layer.path for layer in group] for group in self.groups]
        says_class = all("class" in tag.lower() for tag in tags)
        is_numbered = all(name.isdecimal() for name in names)
        are_versions = any(map(says_annotator, tags)) or (
            not says_class and (any(map(says_other, names)) or self._are_twins(files))
        )
        if are_versions and not (in_folders and is_numbered and listed > 2):
            if not is_needed:
                return None
            raise self._question(
                "has masks that may be versions of the same labels",
                "Choose one, as in masks='FOLDER/SUBFOLDER' or with mask_suffix. If they are "
                "classes, list them in classes.txt or with classes=.",
            )
        if is_numbered and (says_class or (in_folders and len(names) > 1)):
            return "classes"
        if in_folders and not says_class and max(map(len, files)) == 1:  # perhaps only batches
            if listed or len(names) == 1:
                return "objects"
            remedy = "List the classes in classes.txt or with classes=, by these names if they are."
            raise self._question("has folders that may be classes", remedy)
        if is_numbered:
            return self._kind_of_numbers()
        words = {name for name in names if name and not name.isdecimal()}
        if not in_folders and not says_class:
            is_per_image = all(tag.startswith("/") for tag in tags)
            is_counted = len(names) == 1 or (not words and all(map(says_labels, tags)))
            # Hashes, unlike classes, don't recur from one image to the next.
            is_unique = len(self.names) == len(self.layers) and any(map(COUNT.search, self.names))
            if is_counted or (is_per_image and is_unique):
                return "objects" if len(tags) > 1 or is_per_image else None
        if words != names or any(map(says_labels, names)):
            return None
        # Beside a mask that pairs, other endings may be anything, unless classes are missing.
        samples = few([layer.path for layer in self.layers], 8)
        is_likely = (
            is_needed or says_class or (listed not in (1, 2) and are_black_and_white(samples))
        )
        return "classes" if is_likely else None

    def _are_twins(self, files: list[list[Path]]) -> bool:
        """Return whether the masks cover the same pixels, as two people's labels would."""
        if self.overlapping or not mostly_overlap(files):
            return False
        return not self.in_folders or nearly_coincide(files)

    def _kind_of_numbers(self) -> _Kind:
        """Tell whether the numbers in x_1 and x_2 count objects or name classes."""
        if (
            all("obj" in tag or "inst" in tag for tag in map(str.lower, self.tags))
            or len(self.names) == 1
        ):
            return "objects"
        numbers = [sorted(int(layer.label) for layer in group) for group in self.groups]
        first, varies = min(map(min, numbers)), len(set(map(len, numbers))) > 1
        counts_up = varies and all(row == list(range(first, first + len(row))) for row in numbers)
        files = [layer.path for layer in self.layers]
        if len(self.given.names) > 2 and not (counts_up and have_own_ids(files)):
            return "classes"
        if self.given.names or counts_up:
            return "objects"
        raise self._question(
            "has numbered masks for each image, which may be objects or classes",
            "List the classes in classes.txt or with classes=: background and one more if they "
            "are objects. Or choose one mask with mask_suffix.",
        )

    def layout(self, layout: Layout, kind: _Kind, options: DataOptions) -> Layout:
        """Return the layout with its masks composed."""
        layers, name = Layers(in_folders=self.in_folders), "a mask for each object"
        if kind == "classes":
            names = sorted(set(self.names.values()))
            layout.table, ids = _class_table(names, self.given, self.folder, self.overlapping)
            # Where absent classes have no file, an image of nothing but background has none at all.
            groups = (group for split in self.found.values() for group in split.layers.values())
            fewest = min(len({self.names[layer.label] for layer in group}) for group in groups)
            layers = replace(layers, ids=ids, blanks=fewest < len(names))
            layout.ids_are_known, name = True, "a mask for each class"
        layout.source = replace(
            layout.source, name=name, layers=layers, guessed_classes=kind == "classes"
        )
        return composed(layout, self.found, options)


def _class_table(
    names: list[str], given: ClassTable, folder: Path, overlapping: bool
) -> tuple[ClassTable, dict[str, int]]:
    """Return the classes, with a background, and the value to draw for each `layer_key`."""
    classes, keys = list(given.names), set(map(plain, names))
    is_numbered = all(name.isdecimal() for name in names) and not keys <= set(map(plain, classes))
    has_background = background_of(classes) is not None
    if is_numbered and not classes:
        numbers = sorted(set(map(int, names)))
        classes = ["background", *(f"class {number}" for number in numbers)]
        labels = {str(number): label for label, number in enumerate(numbers, 1)}
    elif is_numbered:
        low, high = min(map(int, names)), max(map(int, names))
        shift = int(min(given.ids) == 0 and low > 0 and high == len(classes) and not has_background)
        adds = int(not has_background and (low == 0 or shift or min(given.ids) > 0))
        classes = ["background"] * adds + classes
        labels = {
            str(value + shift): UNLABELLED if label is None else label + adds
            for value, label in given.ids.items()
        }
    else:
        classes = classes or [name for name in names if plain(name) not in VOID_NAMES | BACKGROUNDS]
        if not classes or (not has_background and (overlapping or plain(classes[0]) in keys)):
            classes = ["background", *classes]
        labels = dict.fromkeys(sorted(VOID_NAMES), UNLABELLED)
        labels |= dict.fromkeys(sorted(BACKGROUNDS), 0)
        labels |= {name: label for label, name in enumerate(classes)}
    # Pixels in no file are stored as 0, so the background's id changes places with that.
    first = background_of(classes) or 0
    swap = {0: first, first: 0}
    stored = {swap.get(label, label): label for label in range(len(classes))}
    colours = given.colours if classes == given.names else {}
    source = f"the classes of the masks in {folder}"
    table = ClassTable(classes, {**stored, UNLABELLED: None}, colours, source, given.file)
    return table, {layer_key(str(name)): swap.get(label, label) for name, label in labels.items()}
