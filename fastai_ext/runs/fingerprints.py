"""pairs.json: hashes that tell how a run's data has changed, and what its model has seen."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Self
from zlib import crc32

from pydantic import BaseModel, StringConstraints, TypeAdapter, model_validator

from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.data.scan import SampleStats
from fastai_ext.data.seen import images_of, short_digest, without_drafts
from fastai_ext.imaging.card import ImageSet

__all__ = ["DatasetFingerprint"]

_Hashes = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{24} [0-9a-f]{8}( [0-9a-f]{8})?$")]
_IMAGE, _COUNTS = 0, 1  # and then the mask's pixels, which the first two releases left out


def _parts(pairs: Iterable[str], part: int) -> set[str]:
    return {hashes.split()[part] for hashes in pairs}


def _hashes(dataset: SegmentationData, split: str) -> list[str]:
    def counts(facts: SampleStats) -> str:
        return repr((facts.values, facts.counts)) + repr(facts.covered) * dataset.overlapping

    return [
        f"{it.digest} {crc32(counts(it).encode()):08x} {it.mask_digest or 0:08x}"
        for it in checked_split(dataset, split).facts
    ]


class DatasetFingerprint(BaseModel):
    """The hashes of a run's pairs, and of the images that its model has seen."""

    train: list[_Hashes]  # only files have these
    val: list[_Hashes]
    trained_on: ImageSet  # all that was ever in this training split, or in its starting model's
    unlabelled: ImageSet = ImageSet()  # those of them that had no mask
    chosen_on: ImageSet
    taught_by: str = ""  # a hash of the unlabelled images and of the teacher

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        """The first two releases knew images by their exact pixels alone."""
        if not isinstance(stored, dict) or "trained_on" in stored:
            return stored

        def images(*splits: str) -> ImageSet:
            lists = TypeAdapter(list[list[str]]).validate_python(
                [stored.get(it, []) for it in splits]
            )
            return ImageSet(tuple(short_digest(hashes) for pairs in lists for hashes in pairs))

        seen = {"trained_on": images("train", "trained_earlier"), "chosen_on": images("val")}
        return stored | seen

    @classmethod
    def of(cls, dataset: SegmentationData, seen: ImageSet, labelled: ImageSet) -> Self:
        """Hash a data set, for a model that also learns from `seen` and the `labelled` images."""
        train, val = (checked_split(dataset, name) for name in ("train", "val"))
        seen, labelled = seen | images_of(train), labelled | images_of(without_drafts(train))
        return cls(
            train=_hashes(dataset, "train"),
            val=_hashes(dataset, "val"),
            trained_on=seen | labelled,
            unlabelled=seen - labelled,
            chosen_on=images_of(val),
        )

    def overlaps(self, dataset: SegmentationData, *, by_masks_too: bool) -> bool:
        """Return whether half of the smaller training split's images are in the other.

        With `by_masks_too`, half of its masks are enough, as when the images were saved again.
        """
        for part in (_IMAGE, _COUNTS) if by_masks_too else (_IMAGE,):
            own, others = _parts(self.train, part), _parts(_hashes(dataset, "train"), part)
            if 2 * len(own & others) >= min(len(own), len(others)):
                return True
        return False

    def differences(self, dataset: SegmentationData) -> dict[str, str]:
        """Return a sentence for each split that has changed."""
        sentences = {}
        for name, before in (("train", self.train), ("val", self.val)):
            length = len(before[0]) if before else None  # as many hashes as were stored
            after = [hashes[:length] for hashes in _hashes(dataset, name)]
            gone, new = Counter(before) - Counter(after), Counter(after) - Counter(before)
            changed = len(_parts(gone, _IMAGE) & _parts(new, _IMAGE))
            counts = {"added": new.total() - changed, "removed": gone.total() - changed}
            counts["with another mask"] = changed
            if total := sum(counts.values()):
                detail = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
                sentences[name] = (
                    f"{total} {name} pair(s) are new, gone or changed since the run last trained "
                    f"({detail})."
                )
        return sentences
