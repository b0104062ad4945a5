"""The evidence about a data set's labels, and what the rules have made of it so far."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fastai_ext.base.limits import LABEL_VALUES
from fastai_ext.data.discover.labels.classes import ClassTable
from fastai_ext.data.discover.labels.encodings import ids_in
from fastai_ext.data.pair import Pair
from fastai_ext.data.scan import SampleStats
from fastai_ext.errors import Fault, InputError

__all__ = ["NO_TABLE", "Draft", "LabelOptions", "Note"]

NO_TABLE = ClassTable([], {})


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """What the user has said about the masks' values. See `open_dataset`."""

    ignore_index: int | None = None
    label_map: Mapping[int, int | None] | None = None
    first_label: int = 0
    threshold: int | None = None

    def __post_init__(self) -> None:
        for name, value in (("ignore_index", self.ignore_index), ("first_label", self.first_label)):
            if value is not None and not LABEL_VALUES.start <= value < LABEL_VALUES.stop:
                raise InputError(
                    f"{name}={value} is beyond the 32 bits of a label. Give the value that the "
                    "masks hold; the largest uint32 is read as -1."
                )


class Note(NamedTuple):
    """What a rule did. With `advice`, the user is also warned."""

    text: str
    advice: str = ""


@dataclass
class Draft:
    """What the rules read and change. It ends as a `LabelScheme`."""

    facts: Mapping[Pair, SampleStats]
    options: LabelOptions
    table: ClassTable  # at first the user's, or NO_TABLE
    layout_table: ClassTable | None
    run_classes: list[str] | None = None  # those of the run that the data is opened for
    ids_are_known: bool = False  # whether the masks hold exactly the ids of `layout_table`
    palette_ids: bool = False
    ids: dict[int, int | None] = field(default_factory=dict)
    colours: dict[int, int | None] = field(default_factory=dict)
    by_colour: frozenset[str] = frozenset()
    faults: list[Fault] = field(default_factory=list)
    is_final: bool = False  # set by a rule after which no other applies

    def ids_by_mask(self) -> dict[Pair, list[int]]:
        """Return the stored ids of each mask that isn't read by colour, and isn't lossy."""
        coloured = self.by_colour | {"colour"}
        return {
            pair: ids_in(mask, self.by_colour)
            for pair, mask in self.facts.items()
            if mask.kind not in coloured and not mask.lossy
        }

    def stored_ids(self) -> set[int]:
        """Return every id that one of those masks holds."""
        return set().union(*self.ids_by_mask().values())
