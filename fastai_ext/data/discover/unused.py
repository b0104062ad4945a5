"""Account for every file under a data set's root that no pair uses."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from fastai_ext.data.discover.labels.class_files import find_class_file
from fastai_ext.data.formats.layout import Layout
from fastai_ext.data.formats.lists import lists_of
from fastai_ext.data.listing import READABLE_SUFFIXES, is_array, list_files, walk
from fastai_ext.data.manifest import DataOptions
from fastai_ext.data.pair import Decoded, Pair
from fastai_ext.data.words import words_in
from fastai_ext.errors import some

__all__ = ["ANNOTATIONS", "IMAGES", "label_files", "notes_on", "unused_files", "used_files"]

# The reasons, each of which ends the sentence "3 file(s) are not used, since they ..."
IMAGES = "are images or masks that are in no pair"
ANNOTATIONS = "are annotations or tables that this layout doesn't read"
_ARRAYS = "are arrays that are in no pair"
_PREDICTED = "were written by predict"
_OTHER = "are neither images nor annotations"
_HIDDEN = "are hidden, a system's or a run's"
_ANNOTATION_ENDINGS = frozenset(
    [
        ".json",
        ".jsonl",
        ".ndjson",
        ".geojson",
        ".xml",
        ".csv",
        ".tsv",
        ".txt",
        ".yaml",
        ".yml",
        ".mat",
        ".npz",
        ".h5",
        ".roi",
        ".shp",
        ".gpkg",
        ".parquet",
        ".xlsx",
        ".pkl",
        ".tfrecord",
    ]
)
_PROSE = frozenset({"readme", "license", "licence", "copyright", "citation", "requirements"})


def unused_files(root: Path, used: Iterable[Path]) -> dict[str, list[Path]]:
    """Return the files under `root` that aren't among `used`, by the reason."""
    known, unused = set(map(os.path.abspath, used)), defaultdict(list)
    genuine: set[Path] | None = None  # listed only if needed, since that opens some files
    for parent, visible, hidden in walk(root, with_hidden=True):
        folder = os.path.abspath(parent)
        for names in (visible, hidden):
            for name in (name for name in names if os.path.join(folder, name) not in known):
                path = Path(parent, name)
                if names is hidden:
                    reason = _HIDDEN
                elif path.suffix.lower() in READABLE_SUFFIXES:
                    genuine = set(list_files(root)) if genuine is None else genuine
                    is_genuine = path in genuine
                    reason = _PREDICTED if not is_genuine else _ARRAYS if is_array(path) else IMAGES
                else:
                    is_data = path.suffix.lower() in _ANNOTATION_ENDINGS
                    reason = (
                        ANNOTATIONS if is_data and _PROSE.isdisjoint(words_in(name)) else _OTHER
                    )
                unused[reason].append(path)
    return dict(unused)


def used_files(layout: Layout, options: DataOptions) -> Iterator[Path]:
    """Yield the files that a layout reads, and those that it reports as left out itself."""
    yield from chain(layout.files, layout.lone_files, layout.unreadable)
    yield from lists_of(layout.source, layout.root) if not layout.files else ()
    if isinstance(options.classes, Path):
        yield options.classes
    elif layout.table and layout.table.file:
        yield layout.table.file
    elif options.classes is None and not layout.ids_are_known:
        yield from filter(None, [find_class_file(layout.root)])
    for pair in layout.pairs:
        yield from chain([pair.image], getattr(pair.image_source, "files", ()), label_files(pair))


def label_files(pair: Pair) -> list[Path]:
    """Return the files that a pair's mask is made from."""
    if pair.annotation:
        return [pair.annotation]
    source = pair.mask_source  # one file, or else several layers
    return [source.path] if isinstance(source, Decoded) else list(getattr(source, "files", ()))


def notes_on(root: Path, unused: dict[str, list[Path]]) -> list[str]:
    """Return a sentence for each reason, with the count and the first few files."""
    return [
        f"{len(files)} file(s) are not used, since they {reason}: "
        f"{some((path.relative_to(root) for path in files), 3)}."
        for reason, files in unused.items()
    ]
