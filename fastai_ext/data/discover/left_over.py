"""Refuse, or warn of, the unused files that look like a part of the data."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from fastai_ext.data.discover.labels.class_files import find_class_file
from fastai_ext.data.discover.pixels import few
from fastai_ext.data.discover.unused import ANNOTATIONS, IMAGES, label_files, unused_files
from fastai_ext.data.formats.layout import Layout, split_name
from fastai_ext.data.listing import READABLE_SUFFIXES
from fastai_ext.data.manifest import DataOptions, name_within
from fastai_ext.data.words import says_other, words_in
from fastai_ext.errors import Fault, some

__all__ = ["check_left_over", "unknown_annotations"]

_Unused = dict[str, list[Path]]
_MOST_WAYS = 3  # where each pair is named in a way of its own, there is nothing to go by
_EXPORT = (
    "Export the labels as a PNG mask for each image, or as COCO, YOLO, LabelMe, CVAT for images, "
    "Label Studio's JSON, VIA 2, Supervisely or ISAT."
)


def unknown_annotations(root: Path) -> list[Fault]:
    """Return the fault that names a folder's annotation files, when none of them was read."""
    if not (files := unused_files(root, filter(None, [find_class_file(root)])).get(ANNOTATIONS)):
        return []
    # One of each kind comes first, so that a thousand text files don't hide the JSON file.
    firsts = sorted({file.suffix: file for file in reversed(files)}.values())
    names = some(file.relative_to(root) for file in dict.fromkeys([*firsts, *files]))
    finding = f"has files that may be annotations, but in no format that is read: {names}"
    return [Fault(str(root), finding, _EXPORT)]


def check_left_over(layout: Layout, options: DataOptions, unused: _Unused) -> None:
    """Add the faults of labels that would be dropped, or would become background."""
    source = layout.source
    is_public = source.guessed_classes and not source.layers  # it has parts that nobody trains on
    if not (options.skip_unpaired or is_public):
        _check_labelled(layout, options, _labelled_among(unused, layout))
        layout.faults += _masks_astray(layout)
        lone = sum(
            len(split.lone_images) for name, split in layout.splits.items() if name != "test"
        )
        if lone > len(layout.pairs) and not (layout.files or source.skips_lone_images):
            layout.faults += unknown_annotations(layout.root)  # a few photos have paired by chance
    layout.warnings += _folders_in_no_split(layout, options, unused.get(IMAGES, []))


def _check_labelled(layout: Layout, options: DataOptions, images: list[Path]) -> None:
    if not images:
        return
    folders = some(dict.fromkeys(image.parent for image in images), 3)
    finding = f"has {len(images)} labelled image(s) in no split, such as {images[0].name}"
    # Lists and options are the user's own choice among the files.
    has_lists = any(file.suffix == ".txt" and split_name(file.stem) for file in layout.files)
    if has_lists or layout.source.lists or options.images or options.masks:
        layout.warnings.append(f"{folders} {finding}. They are left out.")
    else:
        remedy = "Move them and their labels into a split, or leave them out: skip_unpaired=True."
        layout.faults.append(Fault(folders, finding, remedy))


def _masks_astray(layout: Layout) -> list[Fault]:
    """Where an image without a mask file is background, a mask without an image may be its own."""
    if not (layout.source.layers and layout.source.layers.blanks):
        return []
    empty = some((pair.image.name for pair in layout.pairs if not label_files(pair)), 3)
    finding = f"belongs to no image, and {empty} has no mask"
    remedy = "Rename or remove it. To leave such images out, set skip_unpaired=True."
    masks = (mask for split in layout.splits.values() for mask in split.lone_masks)
    return [Fault(str(mask), finding, remedy) for mask in masks if empty]


def _folders_in_no_split(layout: Layout, options: DataOptions, images: list[Path]) -> list[str]:
    """Before pairs are held out, warn of any folder that may be meant for validation."""
    paired = {name for name, split in layout.splits.items() if split.pairs}
    holds_out = paired & {"train", "val"} == {"train"} and options.val_share and not options.fold
    is_plain = not layout.table and all(isinstance(pair.mask, Path) for pair in layout.pairs)
    if not (holds_out and is_plain) or options.images or options.masks or layout.warnings:
        return []  # other folders are to be expected, or have been named already
    files = [*layout.lone_files, *(file for pair in layout.pairs for file in pair.files)]
    unused = {file.parent for file in images} - {file.parent for file in files} - {layout.root}
    text = f"The images in {some(sorted(unused))} are in no split. Is one of them val?"
    return [text] if unused and not layout.faults else []


def _labelled_among(unused: _Unused, layout: Layout) -> list[Path]:
    """Return the unused images that have a label file, named as those of the used images are."""
    if IMAGES not in unused:
        return []
    samples = [(pair.image, it) for pair in few(layout.pairs, 16) for it in label_files(pair)[:1]]
    by_ending = any(image.with_suffix("") == label.with_suffix("") for image, label in samples)

    def words(path: Path) -> Counter[str]:
        # Among images, the ending counts only where nothing else tells a mask from its image.
        ending = path.suffix.lower()
        counts = ending not in READABLE_SUFFIXES or by_ending
        return Counter(
            [*words_in(name_within(layout.root, path.with_suffix(""))), *[ending] * counts]
        )

    # Each way is the words that only an image's path has, and those that only its labels' has.
    ways, usual = list[tuple[Counter[str], Counter[str]]](), set[str]()
    for image, label in samples:
        way = words(image) - words(label), words(label) - words(image)
        ways += [way] * (way not in ways)
        usual |= words(image).keys()
    files = {path: words(path) for path in [*unused[IMAGES], *unused.get(ANNOTATIONS, ())]}

    def keys(paths: Iterable[Path], marks: Counter[str]) -> dict[tuple[str, ...], Path]:
        marked = (path for path in paths if marks <= files[path])
        return {tuple(sorted((files[path] - marks).elements())): path for path in marked}

    found = set()
    for of_images, of_labels in ways[:_MOST_WAYS]:
        labels = keys(files, of_labels)
        for key, image in keys(unused[IMAGES], of_images).items():
            if labels.get(key, image) != image and not any(map(says_other, set(key) - usual)):
                found.add(image)
    return sorted(found)
