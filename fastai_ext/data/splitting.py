"""Settle which pairs train and which are scored, so that no score comes from what was learnt."""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fastai_ext import __version__
from fastai_ext.data import relatives
from fastai_ext.data.held_out import (
    Fold,
    Groups,
    hold_out,
    hold_out_relatives,
    hold_out_stretch,
    parse_fold,
    split_by_region,
)
from fastai_ext.data.manifest import DataOptions, Side, Sides
from fastai_ext.data.pair import Pair
from fastai_ext.data.predicted import is_unchanged_prediction
from fastai_ext.data.scan import SampleStats, cache_file, remember
from fastai_ext.errors import some

__all__ = ["Splitter", "groups_of_relatives"]

_SMALLEST_TO_SPLIT = 512  # pixels along the longer side of a set's only image
_KEY_LENGTH = 12
_FEWEST_TO_REMEMBER = 50  # images, of which fewer are grouped in no time
_DRAFTS = "mask(s) are predictions that nobody has changed"


def _group_numbers(signatures: list[bytes], names: list[str], root: Path | None) -> list[int]:
    if root is None or len(names) < _FEWEST_TO_REMEMBER:
        return relatives.find_groups(signatures, names)
    cache, digest = cache_file("groups", root), hashlib.sha256(ascii([__version__, names]).encode())
    for signature in signatures:
        digest.update(signature)
    # The file is `[key, numbers]`. Any other text is of other images, or damaged, and is replaced.
    text = cache.read_text("ascii", "replace") if os.access(cache, os.R_OK) else ""
    known = re.fullmatch(rf'\["{digest.hexdigest()}", \[([\d, ]+)\]\]', text)
    if known and len(cells := known[1].replace(",", " ").split()) == len(names):
        return list(map(int, cells))
    numbers = relatives.find_groups(signatures, names)
    remember(cache, json.dumps([digest.hexdigest(), numbers]))
    return numbers


def groups_of_relatives(stats: Mapping[Pair, SampleStats], root: Path | None = None) -> Groups:
    """Return each pair's group, which is a number. Names can't serve: splits may repeat them.

    The groups of a set at `root` are remembered for as long as its images stay the same.
    """
    pairs = sorted(stats, key=lambda pair: pair.name)
    signatures = [stats[pair].signature for pair in pairs]
    numbers = _group_numbers(signatures, [pair.name for pair in pairs], root)
    by_digest: dict[str, str] = {}  # copies belong together even if they are blank
    return {
        pair: by_digest.setdefault(stats[pair].digest, str(number))
        for pair, number in zip(pairs, numbers, strict=True)
    }


@dataclass
class Splitter:
    """Turns the splits that the files came in into those that are used, by changing `pairs`."""

    pairs: dict[str, list[Pair]]
    stats: Mapping[Pair, SampleStats]
    groups: Groups
    options: DataOptions
    sides: Sides  # what was decided when the data was last opened, and then what is decided now
    notes: list[str]
    warnings: list[str]
    regions: Sequence[Pair] = ()  # the strips of a set's only image
    _drafts: set[Pair] = field(default_factory=set)

    def split(self) -> None:
        """Keep relatives on one side, and copies and unchanged predictions out of every score."""
        self._drafts = set(filter(is_unchanged_prediction, self.stats))
        if self.options.fold is None:
            self._dissolve_repeated_val()
        part = self._part()
        for name in ("val", "test"):
            self._drop_drafts(name)
        self._drop_from_train("test")
        if part:
            self._hold_out(part)
        if not self.regions:
            self._drop_from_train("val")
            self._note_shared_relatives(["test"] if part else ["val", "test"])
        if self._drafts and self.pairs.get("val") == []:
            self.warnings.append(
                f"Nothing is left to validate on: {len(self._drafts)} {_DRAFTS}. Correct some."
            )

    def split_by_names(self) -> None:
        """Split as the first two releases did, by a hash of each name."""
        if (part := self._part()) and not self._cut_only_image(part):
            self._hold_out_by_names(part)

    def _part(self) -> float | Fold | None:
        """Return what is to be held out of train. For a fold, val joins train first."""
        if self.options.fold is None:
            return self.options.val_share if self.pairs.keys() - {"test"} == {"train"} else None
        fold = parse_fold(self.options.fold)
        if "val" in self.pairs:
            self.notes.append(f"The {fold.total} folds are of train and val together.")
        pool = [*self.pairs.get("train", ()), *self.pairs.pop("val", ())]
        self.pairs["train"] = list(dict.fromkeys(pool))
        return fold

    def _digests(self, name: str) -> set[str]:
        return {self.stats[pair].digest for pair in self.pairs.get(name, ())}

    def _outside(self, name: str, other: str) -> list[Pair]:
        """Return the pairs of one split whose image the other lacks."""
        taken = self._digests(other)
        return [pair for pair in self.pairs.get(name, ()) if self.stats[pair].digest not in taken]

    def _repeats_train(self, name: str) -> bool:
        """Return whether a split has all of train's images, or nine in ten."""
        train = self.pairs.get("train", ())
        return bool(train) and 10 * len(self._outside("train", name)) <= len(train)

    def _dissolve_repeated_val(self) -> None:
        if self._repeats_train("val") and len(self._digests("train")) > 1:
            self.pairs["train"] = [*self.pairs["train"], *self._outside("val", "train")]
            del self.pairs["val"]
            self.notes.append("The data's own val split repeats train, so it isn't used.")

    def _drop_drafts(self, name: str) -> None:
        if drafts := [pair.name for pair in self.pairs.get(name, ()) if pair in self._drafts]:
            self.pairs[name] = [pair for pair in self.pairs[name] if pair not in self._drafts]
            self.notes.append(f"{len(drafts)} {name} {_DRAFTS}, and are left out: {some(drafts)}.")
        if name == "test" and self.pairs.get(name) == []:
            del self.pairs[name]

    def _drop_from_train(self, name: str) -> None:
        train, kept = self.pairs.get("train", []), self._outside("train", name)
        if self._repeats_train(name):
            self.notes.append(f"The {name} images are the training images, so they prove nothing.")
        elif lost := sorted(pair.name for pair in set(train) - set(kept)):
            self.pairs["train"] = kept
            self.notes.append(
                f"{len(lost)} train image(s) are also in {name}, and are not trained on: "
                f"{some(lost, 3)}."
            )

    def _note_shared_relatives(self, names: list[str]) -> None:
        trained = {self.groups[pair] for pair in self.pairs.get("train", ())}
        for name in names if self.options.group is None else ():  # a pattern has its own warning
            scored = self.pairs.get(name, ())
            if related := [pair.name for pair in scored if self.groups[pair] in trained]:
                self.notes.append(
                    f"{len(related)} of {len(scored)} {name} image(s) have a relative in train, "
                    f"which inflates their scores: {some(related, 3)}. The data's own split is "
                    + ("kept." if name == "test" else "kept; set fold to split it anew.")
                )
        if shared := len(self._digests("val") & self._digests("test")):
            self.notes.append(f"{shared} test image(s) are also in val, which chooses the epoch.")

    def _cut_only_image(self, part: float | Fold) -> bool:
        if isinstance(part, Fold) or self.options.group or len(self.pairs["train"]) > 1:
            return False
        [pair] = self.pairs["train"]
        shape = self.stats[pair].height, self.stats[pair].width
        if max(shape) < _SMALLEST_TO_SPLIT or pair in self._drafts:
            return False
        self.regions = split_by_region(pair, shape, part)
        self.pairs["train"], self.pairs["val"] = ([region] for region in self.regions)
        self.notes.append(
            f"There is only one image, so a strip is held out: {self.regions[1].name}."
        )
        return True

    def _hold_out_by_names(self, part: float | Fold) -> None:
        groups = self.groups if self.options.group else None
        divided = hold_out(self.pairs["train"], part, self.options.seed, groups)
        self.pairs["train"], self.pairs["val"] = divided
        self._note_held_out(part)

    def _note_held_out(self, part: float | Fold) -> None:
        reason = f"Fold {part}" if isinstance(part, Fold) else "There is no validation split"
        self.notes.append(f"{reason}: {len(self.pairs['val'])} image(s) are held out.")

    def _hold_out(self, part: float | Fold) -> None:
        if self._cut_only_image(part):
            return
        if len(self._digests("train")) <= 1 and not self._drafts:  # no split of it is any better
            self._hold_out_by_names(part)
            return
        if self.options.group is None and len(set(self.groups.values())) == len(self.groups):
            self.notes.append(f"No image has a relative, so there are {len(self.groups)} groups.")
        pool = self.pairs["train"]
        keys = {pair: self._key(pair) for pair in pool}
        side_of = self._sides_of(keys, part)
        self.sides = {
            side: " ".join(sorted(key for key in side_of if side_of[key] == side))
            for side in sorted(set(side_of.values()))
        }
        self.pairs["train"] = [pair for pair in pool if side_of[keys[pair]] == "train"]
        labelled = (pair for pair in pool if pair not in self._drafts)
        self.pairs["val"] = [pair for pair in labelled if side_of[keys[pair]] == "val"]
        self._note_held_out(part)
        if drafts := len(self._drafts.intersection(self.pairs["train"])):
            self.notes.append(f"{drafts} {_DRAFTS}. They are trained on, but never held out.")
        used = {*self.pairs["train"], *self.pairs["val"]}
        if unused := [pair.name for pair in pool if pair not in used]:
            self.notes.append(
                f"{len(unused)} image(s) can't be validated on, and are too like the held-out "
                f"ones to train on. They are left out: {some(unused, 3)}."
            )

    def _key(self, pair: Pair) -> str:
        """Return what a pair's side is stored under. Pairs that share it are never parted."""
        if self.options.group is None:
            return self.stats[pair].digest[:_KEY_LENGTH]
        name = self.groups[pair].encode(errors="backslashreplace")
        return hashlib.sha256(name).hexdigest()[:_KEY_LENGTH]

    def _sides_of(self, keys: Mapping[Pair, str], part: float | Fold) -> dict[str, Side]:
        """Give each key a side. Those that have one keep it, and new ones follow their group."""
        side_of = {key: side for side, text in self.sides.items() for key in text.split()}
        labelled = [pair for pair in keys if pair not in self._drafts]
        is_one_group = len({self.groups[pair] for pair in keys}) == 1
        if is_one_scene := is_one_group and self.options.group is None and len(labelled) > 1:
            self.notes.append(
                "All the images are related, as one video's frames are. So a stretch of them is "
                "held out, in the order of their names. The score holds only for this scene."
            )
        if side_of.keys() >= set(keys.values()):
            return side_of
        if is_one_scene:
            val, train = hold_out_stretch(list(keys), labelled, part)
            stretches: dict[Side, list[Pair]] = {"neither": [*keys], "train": train, "val": val}
            fresh = {keys[pair]: side for side, pairs in stretches.items() for pair in pairs}
            return fresh | side_of
        earlier: dict[str, set[Side]] = defaultdict(set)
        for pair, key in keys.items():
            if key in side_of and side_of[key] != "neither":
                earlier[self.groups[pair]].add(side_of[key])
        held = self._groups_to_hold_out(labelled, part)
        for pair, key in keys.items():
            group = self.groups[pair]
            sides = earlier[group] or {"val" if group in held else "train"}
            side_of.setdefault(key, min(sides) if len(sides) == 1 else "neither")
        return side_of

    def _groups_to_hold_out(self, labelled: list[Pair], part: float | Fold) -> set[str]:
        groups, seed = {self.groups[pair] for pair in labelled}, self.options.seed
        if self._drafts and len(groups) < 2:  # the predictions are there to train on
            return groups
        if self.options.group is not None:
            held = hold_out(labelled, part, seed, self.groups)[1]
        elif len(groups) == len(set(labelled)):
            held = hold_out(list(dict.fromkeys(labelled)), part, seed, None)[1]
        else:
            held = hold_out_relatives(labelled, part, seed, self.groups)
        return {self.groups[pair] for pair in held}
