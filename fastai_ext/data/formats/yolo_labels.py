"""YOLO's text files where no YAML file says where they are, as Label Studio exports them."""

from collections.abc import Sequence
from pathlib import Path

from fastai_ext.base.tables import read_rows
from fastai_ext.data.formats import yolo
from fastai_ext.data.formats.annotated import IGNORED, Annotations, class_name
from fastai_ext.data.formats.class_tables import read_class_table
from fastai_ext.data.formats.layout import Layout, split_name
from fastai_ext.data.listing import list_files
from fastai_ext.data.rasterize.index import reading
from fastai_ext.errors import DataError, Fault, some

__all__ = ["knows", "read"]

_NAME_FILES = ("*.yaml", "*.yml", "classes.txt", "*.names", "labels.txt", "class_names.txt")


def knows(path: Path, sample: str) -> bool:
    """Return whether a file begins with a class and a shape, given a sample of its text."""
    return path.suffix.lower() == ".txt" and yolo.LABEL_LINE.match(sample) is not None


def read(files: Sequence[Path], found: Annotations) -> Layout:
    """Read the files, for the images in the folders of those that they are named after."""
    finder, labels = found.finder, dict[Path, Path]()
    folders = {path.parent for path in files}
    # An empty or a damaged file isn't among `files`, and counts if it is named after an image.
    for path in (path for path in list_files(finder.root, {".txt"}) if path.parent in folders):
        name = path.relative_to(finder.root).with_suffix("").as_posix()
        image = finder.find(name, path, finder.split_of(path))
        if image and (first := labels.setdefault(image, path)) != path:
            found.faults.append(found.annotated_twice(image, first, path))
    # Darknet's train.txt and val.txt list each split's images.
    lists = {path: split_name(path.stem) for path in sorted(finder.root.glob("*.txt"))}
    splits = {
        image: split
        for path, split in lists.items()
        if split and path not in labels.values()
        for image in yolo.listed_images(path, split, found)
    }
    images = list(splits) or sorted([*labels, *finder.beside(set(labels))])
    paired = set(labels.values())
    entries = [yolo.annotation(it, labels.get(it), splits.get(it), None) for it in images]
    entries += [yolo.annotation(None, path, None, None) for path in files if path not in paired]
    # Until here a shape's label is its number.
    used = {shape.label for entry in entries for shape in entry.shapes or ()} - {IGNORED}
    names = {str(number): name for number, name in _names(files, {*map(int, used)}, found).items()}
    for entry in entries:
        own = [it._replace(label=names.get(it.label, IGNORED)) for it in entry.shapes or ()]
        found.images.append(entry._replace(shapes=own))
    found.declared += names.values()
    yolo.check_backgrounds(found, paired)
    return found.layout(files, by_area=True)


def _names(files: Sequence[Path], used: set[int], found: Annotations) -> dict[int, str]:
    """Return the names in a file beside the labels or above them, or else make some up."""
    for path in (path for pattern in _NAME_FILES for path in found.files_above(files, pattern)):
        with reading(path):
            readings = [yolo.names_in(path)] if path.suffix in (".yaml", ".yml") else _listed(path)
        if any(readings):
            found.class_files.append(path)
            for names in (names for names in readings if used <= names.keys()):
                return names
            finding = f"has no name for the class {some(sorted(used - readings[0].keys()))}"
            raise DataError([Fault(str(path), finding, "Name every class, counting from 0.")])
    found.warnings.append("No file names YOLO's classes. To name them, add a classes.txt.")
    return {number: f"class {number}" for number in range(max(used, default=0) + 1)}


def _listed(path: Path) -> list[dict[int, str]]:
    """Return a class file's readings, from the likeliest. In the last, no line is a heading."""
    rows = read_rows(path)
    is_list = all(len(row.cells) == 1 for row in rows)
    lines = [dict(enumerate(class_name(row.text) for row in rows))] * is_list
    if len(rows) == 1 and rows[0].text.isalpha():  # such as "label", which is then no heading
        return lines
    table = read_class_table(path)
    readings = [
        {value: IGNORED if at is None else class_name(it.names[at]) for value, at in it.ids.items()}
        for it in filter(None, (table, table.alternative))
    ]
    return readings + lines
