"""Choose a data set's annotation files, and settle what their format leaves open."""

import glob
import re
from dataclasses import replace
from pathlib import Path

from fastai_ext.data.discover.run_order import go_along_rows
from fastai_ext.data.discover.split_words import not_splits
from fastai_ext.data.formats.annotated import EARLY
from fastai_ext.data.formats.image_finder import split_in
from fastai_ext.data.formats.layout import Layout
from fastai_ext.data.formats.readers import FORMATS, annotation_files, read_annotations
from fastai_ext.data.listing import list_pictures
from fastai_ext.data.manifest import DataOptions, Source
from fastai_ext.errors import DataError, Fault, some

__all__ = ["find_annotations"]


def find_annotations(path: Path, options: DataOptions, *, is_early: bool = False) -> Layout | None:
    """Read the annotation files, if there are any, or raise if they are of several formats."""
    found = annotation_files(path, options, is_early=is_early)
    formats = found.by_format
    if "LabelMe" in formats:  # the folders were made from these files
        formats.pop("converted LabelMe", None)
    if len(formats) > 1:
        finding = f"has annotations as {some(f'{name} ({formats[name][0]})' for name in formats)}"
        raise DataError([Fault(str(path), finding, _how_to_choose(path, formats))])
    for name, files in formats.items():
        is_apart = path.is_file() and name != "YOLO" and _is_apart(path.parent, options.images)
        plain = not_splits(files) if FORMATS[name].names_splits and not is_early else []
        lists = {file.name: "" for file in plain}
        source = Source(reader=name + EARLY * is_early, name=name, is_apart=is_apart, lists=lists)
        layout = read_annotations(source, path, found, options)
        if name == "Kaggle" and layout.source.along_rows is None:
            along_rows = go_along_rows(layout.pairs, is_early=is_early)
            layout.source = replace(layout.source, along_rows=along_rows)
            if along_rows:
                layout = read_annotations(layout.source, path, found, options)
                layout.notes.append("The runs are read along the rows, which fits the images best.")
        if plain:
            layout.warnings.append(
                f"The name of {some(plain)} is taken to name no split. If it is one, rename it to "
                f"{split_in(plain[0].stem)}{plain[0].suffix}."
            )
        return layout
    return None


def _how_to_choose(root: Path, formats: dict[str, list[Path]]) -> str:
    """Offer, for each format, a value of `masks` that chooses all its files and no others."""
    names = {kind: [file.relative_to(root) for file in files] for kind, files in formats.items()}
    choices = []
    for kind, own in names.items():
        first, others = own[0], [name for it in names if it != kind for name in names[it]]
        ending = f"*{first.suffix}"
        for pattern in (
            glob.escape(first.name),
            ending,
            f"{glob.escape(first.parent.name)}/{ending}",
        ):
            if all(it.match(pattern) for it in own) and not any(it.match(pattern) for it in others):
                choices.append(f'masks="{pattern}" for {kind}')
                break
    chosen = f", or set {' or '.join(choices)}" if choices else ""
    return f"Keep only one format's files in the folder{chosen}."


def _is_apart(folder: Path, images: str | None) -> bool:
    """Return whether a folder is `annotations` or the like, so that the images lie beside it."""
    is_named_so = re.search("(?i)ann|label|json|xml|csv|coco|export", folder.absolute().name)
    return bool(is_named_so) and not (
        (folder / images).is_dir() if images else list_pictures(folder)
    )
