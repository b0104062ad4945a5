"""Join several data sets into one, by the names of their classes."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from fastai_ext.base.targets import PartialLabel
from fastai_ext.data.bands import decide_byte_white
from fastai_ext.data.class_maps import ClassMap, JointClasses, MappedSplit
from fastai_ext.data.classes import find_class
from fastai_ext.data.dataset import SegmentationData, existing
from fastai_ext.data.discover.labels.class_files import find_class_file
from fastai_ext.data.formats.readers import annotation_files
from fastai_ext.data.manifest import DataOptions, Manifest
from fastai_ext.data.overlap import blank_class
from fastai_ext.data.pair import Pair
from fastai_ext.data.scan import SampleStats, scan_pairs
from fastai_ext.data.splits import Split
from fastai_ext.data.splitting import groups_of_relatives
from fastai_ext.errors import DataError, Fault, InputError, printable, some
from fastai_ext.imaging.palette import Palette, default_palette

__all__ = ["join_datasets", "only_from", "options_for_each", "with_classes"]

_SPLITS = ("train", "val", "test")


class _Sample(NamedTuple):
    number: int  # of its set
    split: str
    pair: Pair
    facts: SampleStats
    group: str


class _Set(NamedTuple):
    data: SegmentationData
    manifest: Manifest
    splits: dict[str, Split]

    @classmethod
    def of(cls, data: SegmentationData) -> "_Set":
        splits = {name: it for name, it in data.splits.items() if isinstance(it, Split)}
        if data.manifest is None or data.manifest.others or len(splits) < len(data.splits):
            raise InputError(
                "Only what open_dataset returns can be joined. Join all the sets in one call."
            )
        return cls(data, data.manifest, splits)

    @property
    def background(self) -> int | None:
        return blank_class(self.manifest.labels, self.manifest.source)

    @property
    def objects(self) -> list[str]:
        """The classes but for the background."""
        names, background = self.manifest.labels.classes, self.background
        return [name for label, name in enumerate(names) if label != background]

    @property
    def has_names(self) -> bool:
        """Whether its files or its user named the classes, which are otherwise made up."""
        labels, source = self.manifest.labels, self.manifest.source
        given = self.manifest.options.classes
        return bool(labels.class_file or labels.value_names or source.guessed_classes or given)

    def samples(self, number: int) -> Iterator[_Sample]:
        # A pattern's groups, such as patients, go on from one set into the next.
        prefix = "" if self.manifest.options.group else f"{number}/"
        for name, split in self.splits.items():
            for pair, facts, group in zip(split.pairs, split.facts, split.group_ids, strict=True):
                yield _Sample(number, name, pair, facts, prefix + group)


def join_datasets(first: SegmentationData, *others: SegmentationData) -> SegmentationData:
    """Join data sets, whose classes are matched by name, in any order and letter case.

    The first set's classes come first, and it says whether there is a background. Where a set
    lacks a class, its background is taught and scored as "background or a class that it lacks".
    If the classes of any set overlap, those of the result do.

    Each set keeps its split. But an image is left out if it, or a relative, is on the other side of
    an earlier set's split. One that was held out only for want of a split is trained on instead.

    Args:
        first: The result of `open_dataset`. Let it be the set whose score matters most.
        others: More such results.

    Raises:
        DataError: The sets' images differ in their bands or their depth, or only one of the
            sets names its classes.
        InputError: A set isn't from `open_dataset`, or is given twice.
    """
    if not others:
        return first
    sets = [_Set.of(data) for data in (first, *others)]
    samples = [sample for number, own in enumerate(sets) for sample in own.samples(number)]
    byte_white = _check_alike(sets, samples)
    samples, leaks = _without_leaks(sets, _with_joint_groups(sets, samples))
    classes = _joint_classes(sets)
    maps = [
        classes.map_of(own.manifest.labels, own.background, own.data.root, number)
        for number, own in enumerate(sets)
    ]
    notes = list(first.notes)
    for number, own in enumerate(sets):
        if number:
            notes.append(f"{own.data.root} is joined to it ({own.data.layout} layout).")
            notes += [f"{maps[number].prefix[:-1]}: {note}" for note in own.data.notes]
        if lacking := [classes.names[label] for label in maps[number].lacking]:
            notes.append(
                f"{own.data.root} lacks {some(lacking)}, which may be anywhere in its "
                f"{'images' if classes.overlapping else 'background'}."
            )
        if number and all(find_class(name, sets[0].objects) is None for name in own.objects):
            leaks.append(
                f"{own.data.root} ({some(own.objects)}) shares no class with {first.root} "
                f"({some(sets[0].objects)}). If some are the same, give them one name."
            )
    for warning in leaks:
        warnings.warn(printable(warning), stacklevel=2)
    changes = {"overlapping": classes.overlapping, "byte_white": byte_white}
    manifest = sets[0].manifest.model_copy(
        update=changes | {"others": [own.manifest for own in sets[1:]]}
    )
    joined = _mapped(sets, samples, classes, maps, byte_white)
    return replace(joined, notes=[*notes, *leaks], manifest=manifest)


def with_classes(dataset: SegmentationData, classes: list[str]) -> SegmentationData:
    """Return a data set under a model's `classes`, if it has no others. Else it is unchanged."""
    if dataset.classes == classes or dataset.manifest is None or dataset.manifest.others:
        return dataset
    own, joint = _Set.of(dataset), JointClasses.named(classes, overlapping=dataset.overlapping)
    if any(find_class(name, classes) is None for name in own.objects):
        return dataset
    maps = [joint.map_of(own.manifest.labels, own.background, dataset.root)]
    return _mapped([own], list(own.samples(0)), joint, maps, own.manifest.byte_white)


def only_from(dataset: SegmentationData, number: int) -> SegmentationData:
    """Return the pairs of one of the joined sets, counted from 0, to be scored alone."""
    splits, root = dict(dataset.splits), dataset.root
    for name, split in dataset.splits.items():
        if isinstance(split, MappedSplit):
            maps = [split.maps[pair] for pair in split.pairs]
            own = [at for at, it in enumerate(maps) if it.blank == len(dataset.classes) + number]
            splits[name], root = split.subset(own), maps[own[0]].root if own else root
    return replace(dataset, splits=splits, root=root)


def options_for_each(roots: Sequence[Path], options: DataOptions) -> list[DataOptions]:
    """Return each set's options. Those about files don't apply to a later set of annotations."""
    kept = ("skip_unpaired", "val_share", "seed", "fold", "group", "overlapping")
    bare = DataOptions(**{name: getattr(options, name) for name in kept})

    def of_later(root: Path) -> DataOptions:
        if annotation_files(root, bare).by_format:
            return bare
        return (
            replace(options, classes=None) if root.is_dir() and find_class_file(root) else options
        )

    return [options, *(of_later(existing(root)) for root in roots[1:])]


def _check_alike(sets: list[_Set], samples: list[_Sample]) -> float:
    """Refuse sets that one model can't take. Return what a byte's 255 is among all their images."""
    first = sets[0]
    stamps = [{sample.facts.stamp for sample in own.samples(0)} for own in sets]
    for number, own in enumerate(sets):
        if stamps[number] in stamps[:number]:
            raise InputError(f"{own.data.root} is named twice. Name each data set once.")
        is_apart = all(find_class(name, first.objects) is None for name in own.objects)
        if is_apart and own.has_names != first.has_names:
            unnamed, named = (first, own) if own.has_names else (own, first)
            finding = (
                f"doesn't name its classes, so they can't be matched with {some(named.objects)}"
            )
            remedy = "Add a classes.txt, with the name of each of its labels on a line."
            raise DataError([Fault(str(unnamed.data.root), finding, remedy)])
        if own.manifest.bands != first.manifest.bands:
            finding = (
                f"has images of {own.manifest.bands} bands, and {first.data.root} of "
                f"{first.manifest.bands}"
            )
            raise DataError([Fault(str(own.data.root), finding, "Save all with the same bands.")])
    white = first.manifest.byte_white
    stats = {sample.pair: sample.facts for sample in samples}
    white, faults = decide_byte_white(stats, None if white == 1 else white)
    if faults:
        raise DataError(faults)
    return white


def _joint_classes(sets: list[_Set]) -> JointClasses:
    overlapping = any(own.manifest.overlapping for own in sets)
    names = sets[0].objects if overlapping else list(sets[0].manifest.labels.classes)
    for own in sets[1:]:
        names += [name for name in own.objects if find_class(name, names) is None]
    return JointClasses(names, overlapping, None if overlapping else sets[0].background, len(sets))


def _with_joint_groups(sets: list[_Set], samples: list[_Sample]) -> list[_Sample]:
    """Unite the groups that have relatives in another set."""
    scans = []  # a split has dropped the signatures, and the scan's cache has them
    for own in sets:
        pairs = [pair for split in own.splits.values() for pair in split.pairs]
        stats, faults = scan_pairs(own.data.root, pairs)
        if faults:
            raise DataError(faults)
        scans.append(stats)
    # Apart by name, or two sets' numbered files would pass for one video's frames.
    renamed = [it.pair._replace(name=f"{it.number}/{it.pair.name}") for it in samples]
    found = groups_of_relatives(
        {pair: scans[it.number][it.pair] for pair, it in zip(renamed, samples, strict=True)}
    )
    members, groups = defaultdict(list), DisjointSet(sample.group for sample in samples)
    for pair, sample in zip(renamed, samples, strict=True):
        members[found[pair]].append(sample)
    for related in members.values():
        if len({sample.number for sample in related}) > 1:
            for sample in related:
                groups.merge(related[0].group, sample.group)
    return [sample._replace(group=groups[sample.group]) for sample in samples]


def _without_leaks(sets: list[_Set], samples: list[_Sample]) -> tuple[list[_Sample], list[str]]:
    """Let each set give way to those before it. Return the samples to use, and the warnings."""
    kept, found = list[_Sample](), []
    for number, own in enumerate(sets):
        trained = {sample.group for sample in kept if sample.split == "train"}
        scored = {sample.group for sample in kept if sample.split != "train"}
        moved, dropped = [], []
        for sample in (sample for sample in samples if sample.number == number):
            is_held_out = sample.split == "val" and bool(own.manifest.sides)
            if sample.group not in (scored if sample.split == "train" else trained):
                kept.append(sample)
            elif is_held_out and sample.group not in scored:
                kept.append(sample._replace(split="train"))
                moved.append(sample.pair.name)
            else:
                dropped.append(sample.pair.name)
        for names, fate in ((dropped, "left out"), (moved, "trained on, and not held out")):
            if names:
                found.append(
                    f"{len(names)} image(s) of {own.data.root} have a copy or a relative on the "
                    f"other side of an earlier set's split. They are {fate}: {some(names, 3)}."
                )
    return kept, found


def _mapped(
    sets: list[_Set],
    samples: list[_Sample],
    classes: JointClasses,
    maps: list[ClassMap],
    byte_white: float,
) -> SegmentationData:
    first, trained = sets[0], {sample.group for sample in samples if sample.split == "train"}
    splits = {}
    for name in (name for name in _SPLITS if any(name in own.splits for own in sets)):
        own = [sample for sample in samples if sample.split == name]
        splits[name] = MappedSplit(
            {sample.pair: sample.facts for sample in own},
            {sample.pair: maps[sample.number] for sample in own},
            classes,
            first.manifest.labels,
            is_region=any(split.is_region for split in first.splits.values()),
            groups={sample.pair: sample.group for sample in own},
            trained=() if name == "train" else trained,
            byte_white=byte_white,
            is_early=first.manifest.is_early,
        )
    # Where there is no background, a wrong find is charged to the commonest class that it may be.
    pixels, partial = np.sum([split.class_pixels() for split in splits.values()], 0).tolist(), {}
    for each, class_map in zip(sets, maps, strict=True):
        if class_map.lacking and each.background is not None and not classes.overlapping:
            likeliest = max(class_map.lacking, key=pixels.__getitem__)
            stand_in = likeliest if classes.background is None else classes.background
            partial[class_map.blank] = PartialLabel(class_map.lacking, stand_in)
    for split in splits.values():
        split.partial_labels = partial
    return replace(
        first.data,
        splits=splits,
        classes=classes.names,
        ignore_index=classes.ignore_index,
        colours=_colours(first.data, classes.names),
        overlapping=classes.overlapping,
    )


def _colours(first: SegmentationData, classes: list[str]) -> Palette | None:
    if first.colours is None:
        return None
    own = dict(zip(first.classes, first.colours, strict=True))
    usual = zip(classes, default_palette(len(classes)), strict=True)
    return [own.get(name, colour) for name, colour in usual]
