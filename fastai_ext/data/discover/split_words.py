"""Tell the annotation files that are named for a split from those such as `blood_test.json`."""

from collections.abc import Sequence
from pathlib import Path

from fastai_ext.data.formats.image_finder import split_in
from fastai_ext.data.formats.layout import split_name
from fastai_ext.data.words import says_images, says_labels, words_in

__all__ = ["not_splits"]

_FILLERS = frozenset(
    [
        "instance",
        "instances",
        "coco",
        "via",
        "region",
        "project",
        "export",
        "result",
        "results",
        "data",
        "dataset",
        "set",
        "split",
        "subset",
        "part",
        "all",
        "final",
        "v",
        "json",
        "csv",
        "rle",
        "polygons",
    ]
)


def not_splits(files: Sequence[Path]) -> list[Path]:
    """Return the files whose word for a split belongs to their subject.

    The word counts where it stands alone, or where another file is its counterpart.
    """
    splits = {path: split_in(path.stem) for path in files}
    if len(set(splits.values()) - {None}) > 1:
        return []
    subjects = {path: _subject(path) for path in files}
    plain = {subjects[path] for path in files if not splits[path]}
    doubted = ("test", "val") if len(files) > 1 else ("test",)
    return [
        path for path in files if splits[path] in doubted and subjects[path] not in {(), *plain}
    ]


def _subject(path: Path) -> tuple[str, ...]:
    return tuple(
        word
        for word in words_in(path.stem)
        if word.isalpha()
        and not (word in _FILLERS or split_name(word) or says_labels(word) or says_images(word))
    )
