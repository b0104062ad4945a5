"""pairs.json: a hash of each of a run's pairs, to tell how its data has changed."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Self
from zlib import crc32

from pydantic import BaseModel, StringConstraints

from fastai_ext.data.dataset import SegmentationData, checked_split

__all__ = ["DatasetFingerprint"]

_Hashes = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{24} [0-9a-f]{8}$")]
_IMAGE, _MASK = 0, 1


def _parts(pairs: Iterable[str], part: int) -> set[str]:
    return {hashes.split()[part] for hashes in pairs}


def _hashes(dataset: SegmentationData, split: str) -> list[str]:
    return [
        f"{facts.digest} {crc32(repr((facts.values, facts.counts)).encode()):08x}"
        for facts in checked_split(dataset, split).facts
    ]


class DatasetFingerprint(BaseModel):
    """For each pair, a hash of its image and one of its mask's counts. Only files have them."""

    train: list[_Hashes]
    val: list[_Hashes]
    trained_earlier: list[_Hashes] = []

    @classmethod
    def of(cls, dataset: SegmentationData, earlier: Self | None = None) -> Self:
        """Hash a data set, and remember which of the `earlier` training pairs it has lost."""
        train = _hashes(dataset, "train")
        lost = {*earlier.train, *earlier.trained_earlier} - set(train) if earlier else ()
        return cls(train=train, val=_hashes(dataset, "val"), trained_earlier=sorted(lost))

    def trained_on(self, dataset: SegmentationData, split: str) -> list[bool]:
        """Return for each of a split's images whether it was ever in this training split."""
        trained = _parts([*self.train, *self.trained_earlier], _IMAGE)
        return [hashes.split()[_IMAGE] in trained for hashes in _hashes(dataset, split)]

    def overlaps(self, other: Self, *, by_masks_too: bool) -> bool:
        """Return whether half of the smaller training split's images are in the other.

        With `by_masks_too`, half of its masks are enough, as when the images were saved again.
        """
        for part in (_IMAGE, _MASK) if by_masks_too else (_IMAGE,):
            own, others = _parts(self.train, part), _parts(other.train, part)
            if 2 * len(own & others) >= min(len(own), len(others)):
                return True
        return False

    def differences(self, now: Self) -> list[str]:
        """Return a sentence for each split that has changed."""
        sentences = []
        for name, before, after in (("train", self.train, now.train), ("val", self.val, now.val)):
            gone, new = Counter(before) - Counter(after), Counter(after) - Counter(before)
            changed = len(_parts(gone, _IMAGE) & _parts(new, _IMAGE))
            counts = {"added": new.total() - changed, "removed": gone.total() - changed}
            counts["with another mask"] = changed
            if total := sum(counts.values()):
                detail = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
                sentences.append(
                    f"{total} {name} pair(s) are new, gone or changed since the run last trained "
                    f"({detail})."
                )
        return sentences
