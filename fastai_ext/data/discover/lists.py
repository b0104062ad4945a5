"""Find the text files that list a data set's pairs."""

import re
from pathlib import Path

from fastai_ext.data.formats import lists
from fastai_ext.data.formats.layout import Layout, Pairing, split_name, split_word
from fastai_ext.data.listing import is_hidden
from fastai_ext.data.manifest import DataOptions, Source
from fastai_ext.errors import DataError, Fault, some
from fastai_ext.imaging.decoding import IMAGE_SUFFIXES

__all__ = ["any_lists", "named_list", "usual_lists"]


def _source(files: dict[str, str]) -> Source:
    return Source(reader="lists", name="lists of pairs", lists=files)


def _split_listed_in(path: Path) -> str | None:
    return split_name(path.stem.lower().removesuffix("_pairs").removesuffix("_list"))


def _tables(root: Path) -> list[Path]:
    files = (path for path in root.iterdir() if path.suffix.lower() in lists.SUFFIXES)
    return sorted(path for path in files if path.is_file() and not is_hidden(path.name))


def named_list(path: Path, options: DataOptions) -> Layout:
    """Read the one list that the user has named."""
    if options.images is not None or options.masks is not None:
        remedy = "Pass the data set's folder, or leave those options out."
        raise DataError([Fault(str(path), "is a file, so images= and masks= can't apply", remedy)])
    files = (
        {path.name: _split_listed_in(path) or "train"}
        if path.suffix.lower() in lists.SUFFIXES
        else {}
    )
    if not (layout := lists.read(_source(files), path.parent, options)).splits:
        raise DataError([Fault(str(path), "lists no pairs", "Pass the data set's folder.")])
    return layout


def usual_lists(root: Path, options: DataOptions) -> Layout | None:
    """Read train.txt, val.txt and test.txt, or pairs.csv, if the folder has such lists."""
    if options.images is not None or options.masks is not None:
        return None
    files = {
        path.name: split or "train"
        for path in _tables(root)
        if (split := _split_listed_in(path)) or path.stem.lower() == "pairs"
    }
    layout = lists.read(_source(files), root, options)
    # A column of arrays may hold anything, so such a list waits until the folders have been tried.
    endings = ({file.suffix.lower() for file in pair.files} for pair in layout.pairs)
    return layout if any(both <= IMAGE_SUFFIXES for both in endings) else None


def any_lists(root: Path) -> Layout | None:
    """Read the folder's lists of pairs, whatever they are called."""
    files, splits = {}, dict[str, Pairing]()
    for path in filter(_starts_with_pairs, _tables(root)):
        default = split_word(path.stem)[0] or _split_listed_in(path) or "train"
        listed = lists.read_list(path, default)
        if any(pairing.pairs for pairing in listed.values()):
            files[path.name] = default
            if listed.keys() & splits.keys():
                finding = f"has several lists of pairs: {some(files)}"
                remedy = "Pass one in place of the folder, or put train and val in their names."
                raise DataError([Fault(str(root), finding, remedy)])
            splits |= listed
    note = f"The pairs are those in {some(files)}."
    return Layout(_source(files), root, splits, notes=[note]) if files else None


def _starts_with_pairs(path: Path) -> bool:
    """Return whether an early line names two files, so that other tables needn't be read."""
    with path.open("rb") as file:
        start = file.read(4096).replace(b"\0", b"").decode("latin-1")  # endings are ASCII
    lines = (re.split(r"[\s,;|\"]", line) for line in start.splitlines())
    return any(sum(map(lists.is_image_name, words)) > 1 for words in lines)
