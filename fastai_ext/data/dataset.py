"""Open a segmentation data set: find its files, scan them, decide their labels, and split them."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from fastai_ext.base.files import PathLike
from fastai_ext.base.notebooks import paragraph, swatch, table
from fastai_ext.data.discover.labels.class_files import given_classes
from fastai_ext.data.discover.labels.decide import (
    decide_labels,
    renumbered_classes,
    reuse_labels,
    with_options,
)
from fastai_ext.data.discover.labels.draft import NO_TABLE, Draft, LabelOptions
from fastai_ext.data.first_release import as_first_released
from fastai_ext.data.formats import discover
from fastai_ext.data.formats.layout import Layout, Search, split_name
from fastai_ext.data.held_out import find_groups, group_doubts, group_pattern, hold_out, parse_fold
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.data.listing import list_files
from fastai_ext.data.manifest import DataOptions, Decoder, Manifest, Source, file_hash, name_within
from fastai_ext.data.pair import Pair
from fastai_ext.data.regions import SMALLEST_TO_SPLIT, split_by_region
from fastai_ext.data.scan import SampleStats, scan_pairs
from fastai_ext.data.splits import CheckedSplit, CustomSplit, Split  # pickles name Split here
from fastai_ext.data.unreadable import unreadable_files
from fastai_ext.errors import DataError, Fault, InputError, printable, some
from fastai_ext.imaging.decoding import IMAGE_SUFFIXES
from fastai_ext.imaging.palette import Palette, default_palette

__all__ = [
    "SegmentationData",
    "Split",
    "checked_split",
    "is_edited",
    "labels_under",
    "open_dataset",
    "open_for_model",
    "open_layout",
    "open_manifest",
    "read_dataset",
    "reopen",
    "with_checked_splits",
]


@dataclass(frozen=True, repr=False)
class SegmentationData:
    """A segmentation data set. `data["train"]`, `["val"]` and perhaps `["test"]` are its splits.

    `open_dataset` makes one from files. Make one yourself to train on data sets of your own.

    Args:
        splits: Data sets of `(image, mask)` by name; "valid" and the like become "val". An image
            is a `(C,H,W)` tensor, uint8 or floats in 0-1, and a mask is `(H,W)` integers.
        classes: The name of each label, from 0.
        ignore_index: The label of pixels that count in no loss or score.
        colours: An `(r, g, b)` from 0 to 255 for each class, for pictures.
        root: The folder of the files.
        layout: How those files are arranged, in words.
        notes: What was decided for you, such as the meaning of 255.
        manifest: How the files were read, which a run stores. None for data sets of your own.
    """

    splits: Mapping[str, Dataset]
    classes: list[str]
    ignore_index: int = 255
    colours: Palette | None = None
    root: Path = Path()
    layout: str = "your own"
    notes: Sequence[str] = ()
    manifest: Manifest | None = None

    def __post_init__(self) -> None:
        splits = {split_name(name) or name: split for name, split in self.splits.items()}
        object.__setattr__(self, "splits", splits)

    def __getitem__(self, name: str) -> Dataset:
        if (split := split_name(name) or name) not in self.splits:
            raise _NoSuchSplit(f"{self.root} has no {name!r} split, only {some(self.splits)}.")
        return self.splits[split]

    def __iter__(self) -> Iterator[str]:
        return iter(self.splits)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(checked_split(self, name))} {name}" for name in self)
        lines = [f"{self.root}: {len(self.classes)} classes; {sizes}", *self.notes]
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        sizes = [[len(checked_split(self, name)) for name in self]]
        named = enumerate(zip(self.classes, self.palette, strict=True))
        return "".join(
            [
                paragraph(printable(f"{self.root} ({self.layout} layout) has these images:")),
                table(self.splits, sizes),
                paragraph(
                    f"{len(self.classes)} classes:",
                    *(swatch(rgb, printable(f"{label} {name}")) for label, (name, rgb) in named),
                ),
                *map(paragraph, map(printable, self.notes)),
            ]
        )

    @property
    def palette(self) -> Palette:
        """An `(r, g, b)` for each class: the class file's, or else distinct ones."""
        return self.colours or default_palette(len(self.classes))


class _NoSuchSplit(InputError, KeyError):
    __str__ = InputError.__str__  # KeyError would quote the message


def checked_split(dataset: SegmentationData, name: str) -> CheckedSplit:
    """Return a split as the type that the pack works with, wrapping a user's own data set."""
    pairs = dataset[name]
    if isinstance(pairs, CheckedSplit):
        return pairs
    return CustomSplit(pairs, len(dataset.classes), dataset.ignore_index)


def with_checked_splits(dataset: SegmentationData) -> SegmentationData:
    """Return a copy that reads a user's own splits only once, however often it is asked."""
    return replace(dataset, splits={name: checked_split(dataset, name) for name in dataset})


def open_dataset(
    root: PathLike,
    *,
    classes: PathLike | Sequence[str] | None = None,
    ignore_index: int | None = None,
    label_map: Mapping[int, int | None] | None = None,
    first_label: int = 0,
    threshold: int | None = None,
    mask_suffix: str | None = None,
    skip_unpaired: bool = False,
    val_share: float = 0.2,
    seed: int = 0,
    images: str | None = None,
    masks: str | None = None,
    fold: str | None = None,
    group: str | None = None,
) -> SegmentationData:
    """Check every image and mask of a data set, and open it. Nothing is written under `root`.

    Args:
        root: The data set's folder, or a file that lists its pairs.
        classes: The class file or the names, if `root` has no class file of a usual name.
        ignore_index: The stored value of unlabelled pixels, if not 255.
        label_map: Stored values to class ids, or to None for unlabelled. Others keep their meaning.
        first_label: 1 if the first class is stored as 1. Then 0 is unlabelled.
        threshold: The grey level from which a pixel of a black-and-white mask is the object.
            With 1, masks of instance ids become one class.
        mask_suffix: What follows an image's stem in its mask's name.
        skip_unpaired: Leave out the images that have no mask.
        val_share: The fraction of the training pairs to hold out, if there is no validation split.
        seed: Chooses those pairs.
        images: The name of the images' folder, within the set or within each split.
        masks: The same for the masks, such as "1st_manual".
        fold: Validate on one of several folds, such as "2/5", and train on the others. The data's
            own validation pairs join the training pairs first, and its test split stays apart.
        group: A regular expression that finds the patient or the video in a pair's name, such as
            "^[^_]+". A group is held out whole, and intervals are drawn over groups.

    Returns:
        The splits and the classes. Its `notes` say what was decided for you.

    Raises:
        DataError: Files are missing, damaged or ambiguous. One error lists them all.
        InputError: An option is out of range, or can't apply to these masks.
    """
    options = DataOptions(
        classes=_file_or_names(classes),
        ignore_index=ignore_index,
        label_map=None if label_map is None else dict(label_map),
        first_label=first_label,
        threshold=threshold,
        mask_suffix=mask_suffix,
        skip_unpaired=skip_unpaired,
        val_share=val_share,
        seed=seed,
        images=images,
        masks=masks,
        fold=fold,
        group=group,
    )
    return open_for_model(root, options)


def _file_or_names(classes: PathLike | Sequence[str] | None) -> Path | list[str] | None:
    if isinstance(classes, str | os.PathLike):
        return Path(classes)
    return None if classes is None else list(classes)


def open_for_model(
    root: PathLike,
    options: DataOptions,
    *,
    classes: list[str] | None = None,
    labels: LabelScheme | None = None,
    decoder: Decoder = "auto",
) -> SegmentationData:
    """Open a data set for the first time, with what a model knows of it, if there is one yet.

    Args:
        root: The data set's folder, or a file that lists its pairs.
        options: What the user has said about it.
        classes: The model's classes, which settle a class file that can be read in two ways.
        labels: What its training masks meant. They hold unless the format numbers its own classes.
        decoder: How the model reads images.
    """
    layout = discover(root, options)
    return open_layout(layout, options, None if layout.table else labels, classes, decoder)


def open_manifest(manifest: Manifest, root: PathLike) -> SegmentationData:
    """Open the data set at `root` as its manifest says, with the files that it has by now."""
    layout = discover(root, manifest.options, manifest.labels.classes)
    return open_layout(
        layout, manifest.options, manifest.labels, None, manifest.decoder, manifest.mask_decoder
    )


def reopen(manifest: Manifest, root: PathLike, options: DataOptions) -> SegmentationData:
    """Open a run's data under options that may differ from its manifest's.

    Options of the split change only the split, and an added `ignore_index` or `label_map` entry
    only the values that it names. After any other change, or an edit of the class file, the labels
    are decided again.
    """
    layout = discover(root, options, manifest.labels.classes)
    labels = labels_under(manifest.labels, manifest.options, options)
    if name := manifest.labels.class_file:
        file = options.classes if isinstance(options.classes, Path) else layout.root / name
        labels = None if labels is None or is_edited(file, manifest.class_file_hash) else labels
    return open_layout(
        layout, options, labels, manifest.labels.classes, manifest.decoder, manifest.mask_decoder
    )


def is_edited(class_file: Path, known_hash: str | None) -> bool:
    """Return whether a class file has changed, and warn if so. One that is gone hasn't."""
    if edited := file_hash(class_file) not in (None, known_hash):
        message = f"{class_file} has changed since the run began, so it is read again."
        warnings.warn(printable(message), stacklevel=2)
    return edited


def labels_under(labels: LabelScheme, then: DataOptions, now: DataOptions) -> LabelScheme | None:
    """Return the labels of `then` under the options of `now`, or None if they must be decided.

    Two class files count as the same here, since only their content can tell.
    """
    keys = (
        "classes",
        "ignore_index",
        "label_map",
        "first_label",
        "threshold",
        "mask_suffix",
        "masks",
    )
    changed = {key for key in keys if getattr(then, key) != getattr(now, key)}
    if isinstance(then.classes, Path) and isinstance(now.classes, Path):
        changed.discard("classes")
    if not changed:
        return labels
    keeps_map = (then.label_map or {}).keys() <= (now.label_map or {}).keys()
    keeps_void = then.ignore_index in (None, now.ignore_index)
    if changed - {"ignore_index", "label_map"} or not (keeps_map and keeps_void):
        return None
    return with_options(
        labels, LabelOptions(ignore_index=now.ignore_index, label_map=now.label_map)
    )


def read_dataset(
    root: PathLike,
    *,
    classes: PathLike | Sequence[str] | None,
    stored: LabelScheme | None = None,
    carried: LabelScheme | None = None,
    run_classes: list[str] | None = None,
    is_runs_own: bool = False,
    rgb_only: bool = False,
    **given: Any,
) -> SegmentationData:
    """Open a data set for a run that keeps its labels without a manifest."""
    options = DataOptions(classes=_file_or_names(classes), **given)
    begun = stored.classes if stored else run_classes if is_runs_own else None
    layout = discover(root, options, begun)
    decoder: Decoder = "pillow_rgb" if rgb_only else "auto"
    labels = stored or (None if layout.table else carried)
    return open_layout(layout, options, labels, run_classes, decoder, decoder if begun else "auto")


def open_layout(
    layout: Layout,
    options: DataOptions,
    stored: LabelScheme | None,
    run_classes: list[str] | None,
    decoder: Decoder,
    mask_decoder: Decoder = "auto",
) -> SegmentationData:
    """Scan a layout's pairs, decide their labels unless those are given, and split them."""
    root, search, path = layout.root, layout.search, layout.search.root
    classes, skip_unpaired, val_share, seed = (
        options.classes,
        options.skip_unpaired,
        options.val_share,
        options.seed,
    )
    held_fold = None if options.fold is None else parse_fold(options.fold)
    pattern = None if options.group is None else group_pattern(options.group)
    label_options = {key: getattr(options, key) for key in vars(LabelOptions())}
    if layout.table:
        layout.table.check_limits()
    faults, notes = _pairing_faults(layout, skip_unpaired)
    refused, left_out = unreadable_files(search, layout)
    faults += refused
    if layout.applies_threshold:
        label_options["threshold"] = None
    try:
        has_own = layout.ids_are_known and classes is None
        given = NO_TABLE if stored or has_own else given_classes(root, classes)
    except DataError as error:
        raise DataError([*error.faults, *faults]) from None

    pairs = {name: split.pairs for name, split in layout.splits.items() if split.pairs}
    if decoder == "pillow_rgb":
        pairs = {
            name: [as_first_released(pair, mask_too=mask_decoder == decoder) for pair in own]
            for name, own in pairs.items()
        }
    facts, damaged = scan_pairs(root, [pair for split in pairs.values() for pair in split])
    groups, unmatched = (None, []) if pattern is None else find_groups(facts, pattern)

    if stored:
        reader, unreadable, doubts = reuse_labels(facts, stored)
        if layout.table and layout.ids_are_known:
            unreadable += renumbered_classes(layout.table, stored)
    else:
        draft = Draft(facts, LabelOptions(**label_options), given, layout.table, run_classes)
        draft.ids_are_known = layout.ids_are_known
        infer = not (layout.ids_are_known or given.is_exact)
        reader, unreadable, doubts = decide_labels(draft, infer=infer)
    if faults := [*faults, *damaged, *unreadable, *unmatched]:
        raise DataError(faults)
    notes += [*layout.notes, *layout.doubts, *left_out]
    doubts += [*layout.doubts, *left_out]

    needs_val = "train" in pairs and "val" not in pairs and val_share
    regions: Sequence[Pair] = ()
    if held_fold:
        pooled = " of train and val together" * ("val" in pairs)
        pool = list(dict.fromkeys([*pairs.get("train", ()), *pairs.get("val", ())]))
        pairs["train"], pairs["val"] = hold_out(pool, held_fold, seed, groups)
        notes.append(f"Fold {held_fold}{pooled}: {len(pairs['val'])} image(s) are held out.")
    elif needs_val and not groups and (regions := _regions(pairs["train"], facts, val_share)):
        facts, damaged = scan_pairs(root, [*facts, *regions])
        if damaged:
            raise DataError(damaged)
        pairs["train"], pairs["val"] = ([region] for region in regions)
        notes.append(f"There is only one image, so a strip is held out: {regions[1].name}.")
    elif needs_val:
        pairs["train"], pairs["val"] = hold_out(pairs["train"], val_share, seed, groups)
        notes.append(f"There is no validation split: {len(pairs['val'])} image(s) are held out.")
        if (
            path.is_dir()
            and layout.table is None
            and (unused := _unused_folders(search, root, layout))
        ):
            notes.append(f"The images in {some(unused)} are in no split. Is one of them val?")
            doubts.append(notes[-1])
    if groups:
        names, warned = dict.fromkeys(groups.values()), group_doubts(pairs, groups)
        notes += [f"The images are in {len(names)} group(s): {some(names)}.", *warned]
        doubts += warned
    for doubt in doubts:
        warnings.warn(printable(doubt), stacklevel=3)
    splits: dict[str, Dataset] = {
        name: Split(
            {pair: facts[pair] for pair in pairs[name]},
            reader,
            is_region=bool(regions),
            groups=groups,
        )
        for name in ("train", "val", "test")
        if name in pairs
    }
    notes = [*reader.notes, *notes]
    file = (
        options.classes if isinstance(options.classes, Path) else root / (reader.class_file or "")
    )
    manifest = Manifest(
        source=Source(layout.name),
        options=options,
        labels=replace(reader, class_file=reader.class_file and name_within(root, file)),
        class_file_hash=file_hash(file),
        bands=next((stats.bands for stats in facts.values()), 3),
        decoder=decoder,
        mask_decoder=mask_decoder,
    )
    return SegmentationData(
        splits,
        reader.classes,
        reader.ignore_index,
        reader.palette,
        root,
        layout.name,
        notes,
        manifest,
    )


def _pairing_faults(layout: Layout, skip_unpaired: bool) -> tuple[list[Fault], list[str]]:
    faults: list[Fault] = []
    notes = [pairing.note for pairing in layout.splits.values() if pairing.note][:1]
    remedy = "Add the mask, set mask_suffix if it is named otherwise, or set skip_unpaired=True."
    for name, pairing in layout.splits.items():
        faults += pairing.faults
        lone = pairing.lone_images
        unlabelled_test = name == "test" and not pairing.pairs and not pairing.lone_masks
        skips = (skip_unpaired or layout.lone_images_are_normal) and pairing.pairs
        if lone and (skips or unlabelled_test):
            notes.append(f"{len(lone)} {name} image(s) without a mask are left out.")
        else:
            faults += [Fault(str(image), "has no mask", remedy) for image in lone]
        if pairing.lone_masks:
            count, names = len(pairing.lone_masks), some(pairing.lone_masks, 3)
            notes.append(f"{count} mask(s) have no image, and are left out: {names}.")
            warnings.warn(notes[-1], stacklevel=4)
    return faults, notes


def _unused_folders(search: Search, root: Path, layout: Layout) -> list[Path]:
    pairs = (pair for split in layout.splits.values() for pair in split.pairs)
    is_composed = any(not isinstance(pair.mask, Path) for pair in pairs)
    if is_composed or search.images or search.masks or layout.doubts:
        return []  # other folders are to be expected, or have been named already
    used = set()
    for split in layout.splits.values():
        paired = (file for pair in split.pairs for file in pair.files)
        used |= {file.parent for file in (*split.lone_images, *split.lone_masks, *paired)}
    return sorted({file.parent for file in list_files(root, IMAGE_SUFFIXES)} - used - {root})


def _regions(
    pairs: list[Pair], facts: Mapping[Pair, SampleStats], fraction: float
) -> Sequence[Pair]:
    """Return the two regions of a single large image, or nothing for any other set."""
    shape = facts[pairs[0]].height, facts[pairs[0]].width
    is_one_large = len(pairs) == 1 and max(shape) >= SMALLEST_TO_SPLIT
    return split_by_region(pairs[0], shape, fraction) if is_one_large else ()
