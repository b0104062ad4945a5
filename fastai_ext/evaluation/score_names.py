"""What scores are called as columns, such as `mean_dice` or `iou/car`, and where they are read."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from fastai_ext.base.tables import plain
from fastai_ext.errors import InputError, printable, some
from fastai_ext.inference.decision import object_class

__all__ = ["PER_CLASS", "Source", "class_columns", "find_column", "find_columns", "read_columns"]


class Source(NamedTuple):
    """Where a score is: the counter, its attribute, and for an array or a dict, the item."""

    counter: str  # "cm", "boundaries" or "curve"
    attribute: str
    item: int | str | None = None


PER_CLASS = {
    **{score: Source("cm", score) for score in ("iou", "dice", "precision", "recall")},
    "boundary_f1": Source("boundaries", "f1"),
}
_MEANS = {
    **{score: Source("cm", score) for score in ("mean_dice", "mean_precision", "mean_recall")},
    "mean_boundary_f1": Source("boundaries", "mean_f1"),
}
_OF_TWO_CLASSES = {
    "average_precision": Source("curve", "average_precision"),
    **{f"tuned_{key}": Source("curve", "tuned", key) for key in ("iou", "dice", "threshold")},
}


def class_columns(score: str, classes: Sequence[str]) -> dict[str, Source]:
    """Return each class's column of a score. One whose name doesn't identify it goes by `#ID`."""
    names = [printable(str(name)) for name in classes]
    counts, columns = Counter(names), {}
    for index, name in enumerate(names):
        is_clear = counts[name] == 1 and not re.fullmatch(r"\s*|#\d+", name)
        column = f"{score}/{name if is_clear else f'#{index}'}"
        columns[column] = PER_CLASS[score]._replace(item=index)
    return columns


def find_column(name: str, classes: Sequence[str]) -> dict[str, Source]:
    """Return the one column of that name, or else the one that differs in case or punctuation.

    Raises:
        InputError: There is no such column. The message says what is allowed.
    """
    known = _MEANS | (_OF_TWO_CLASSES if object_class(list(classes)) is not None else {})
    overall = ", ".join(known)
    for score in PER_CLASS:
        known |= class_columns(score, classes)
    matches = [name] if name in known else [key for key in known if plain(key) == plain(name)]
    if len(matches) == 1:
        return {matches[0]: known[matches[0]]}
    if matches:
        raise InputError(f"{name!r} could be {some(matches)}. Spell one of them exactly.")
    finding = "is no score"
    if plain(name) in map(plain, _OF_TWO_CLASSES):
        finding = f"needs two classes, and there are {len(classes)}"
    labels = (column.partition("/")[2] for column in class_columns("iou", classes))
    raise InputError(
        f"{name!r} {finding}. Beside miou, pixel_acc and mean_acc, there are {overall} and "
        f"SCORE/CLASS, where SCORE is one of {', '.join(PER_CLASS)}, and CLASS is one of "
        f"{some(labels, 30)}."
    )


def find_columns(names: Iterable[str], classes: Sequence[str]) -> dict[str, Source]:
    """Return the columns that are named, once each. A bare `dice` stands for every class's."""
    scores = {plain(score): score for score in PER_CLASS}
    columns: dict[str, Source] = {}
    for name in names:
        score = None if "/" in name else scores.get(plain(name))
        columns |= class_columns(score, classes) if score else find_column(name, classes)
    return columns


def read_columns(columns: Mapping[str, Source], **counters: Any) -> dict[str, float]:
    """Return each column's value, from the `counters` that its source names."""

    @cache
    def read(counter: str, attribute: str) -> Any:
        return getattr(counters[counter], attribute)

    return {
        name: float(read(counter, attribute) if item is None else read(counter, attribute)[item])
        for name, (counter, attribute, item) in columns.items()
    }
