"""What the words in the names of files, folders and classes say about their content."""

import re
from collections.abc import Iterable

__all__ = [
    "says_annotator",
    "says_images",
    "says_labels",
    "says_other",
    "says_sound",
    "shared_ending",
    "sided_classes",
    "words_in",
]

_LABELS = re.compile(
    r"\w*(mask|label|truth|annot|segment)\w*|gts?|anns?|segs?|segmaps?|lbls?|msks?|targets?"
)
_ANNOTATOR = re.compile(r"(manual|expert|observer|rater|grader|reader|annotator|doctor)s?")
_IMAGES = re.compile(r"\w*(image|img|photo|picture)s?|(frame|input|original|scan|pic)s?|rgb|raw")
_OTHER = re.compile(
    r"(pred|visuali[sz]|overla|preview|thumb|backup|instance|panoptic|boundar|dispar)\w*"
    r"|(old|bak|copy|vis|viz|inst|edge|contour|border|depth|weight|normal|result|output|fov|roi)s?"
    r"|colou?r(ed|s)?"
)
_SOUND = re.compile(
    r"(good|ok|sound|normal|flawless|intact|healthy|negatives?|(defect|crack|anomaly|mt) ?free"
    r"|no[nt]? ?(defect|crack|anomal)\w*)( (parts|samples|images))?"
)


def words_in(name: str) -> list[str]:
    """Return a name's runs of letters and its runs of digits, in lower case."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def shared_ending(names: Iterable[str]) -> str:
    """Return the last word, such as `_sat`, if all the names end in it."""
    matches = (re.search(r"[_.-][^\W\d_]\w*?$", name) for name in names)
    endings = {re.sub(r".*(?=[_.-])", "", match[0]) if match else "" for match in matches}
    return endings.pop() if len(endings) == 1 else ""


def sided_classes(classes: Iterable[object], *, vertical: bool = False) -> list[str]:
    """Return the classes that are named for a side, as `LeftLung`, or `l_eye` with `r_eye`."""
    sides = {"upper", "lower", "top", "bottom"} if vertical else {"left", "right"}
    words = {str(name): set(words_in(str(name))) for name in classes}
    if not vertical and {"l", "r"} <= set().union(*words.values()):
        sides |= {"l", "r"}
    return [name for name, used in words.items() if used & sides]


def says_annotator(name: str) -> bool:
    """Return whether a name is that of one person's labels, such as `1st_manual`."""
    return any(map(_ANNOTATOR.fullmatch, words_in(name)))


def says_labels(name: str) -> bool:
    """Return whether a name is one for labels, such as `PedMasks`."""
    return any(map(_LABELS.fullmatch, words_in(name))) or says_annotator(name)


def says_images(name: str) -> bool:
    """Return whether a name is one for images, such as `PNGImages`."""
    return any(map(_IMAGES.fullmatch, words_in(name))) and not says_labels(name)


def says_other(name: str) -> bool:
    """Return whether a name is one for what only looks like labels, such as `masks_old`."""
    return any(map(_OTHER.fullmatch, words_in(name)))


def says_sound(name: str) -> bool:
    """Return whether a name is one for parts without a defect, such as `good` or `no_defect`."""
    return _SOUND.fullmatch(" ".join(words_in(name))) is not None
