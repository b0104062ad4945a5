"""Open a segmentation data set: find its files, scan them, settle their labels, and split them."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from torch.utils.data import Dataset

from fastai_ext.base.files import PathLike
from fastai_ext.base.notebooks import paragraph, swatch, table
from fastai_ext.data.bands import decide_byte_white, scan_alike
from fastai_ext.data.class_maps import JointClasses, MappedSplit
from fastai_ext.data.classes import NO_TABLE
from fastai_ext.data.discover.arrangement import discover, unreadable_halves
from fastai_ext.data.discover.labels.class_files import given_classes
from fastai_ext.data.discover.labels.decide import (
    check_labels,
    decide_labels,
    labels_under,
    with_class_file,
)
from fastai_ext.data.formats.layout import Layout, split_name, split_word
from fastai_ext.data.formats.readers import read_source
from fastai_ext.data.held_out import Groups, find_groups, group_warnings
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.data.layers import SMALLER_WINS
from fastai_ext.data.listing import UNREADABLE_REMEDY, unreadable_faults, unreadable_formats
from fastai_ext.data.manifest import DataOptions, Decoder, Manifest, Sides
from fastai_ext.data.overlap import blank_class, decide_overlap
from fastai_ext.data.pair import Pair, file_hash
from fastai_ext.data.scan import SampleStats, scan_pairs
from fastai_ext.data.splits import CheckedSplit, CustomSplit, Split  # pickles name Split here
from fastai_ext.data.splitting import Splitter, groups_of_relatives
from fastai_ext.errors import DataError, Fault, InputError, printable, some
from fastai_ext.imaging.palette import Palette, default_palette

__all__ = [
    "Known",
    "SegmentationData",
    "Split",
    "checked_split",
    "count_groups_in",
    "existing",
    "open_dataset",
    "open_for_model",
    "open_layout",
    "open_manifest",
    "reopen",
    "with_checked_splits",
]

_MISPLACED = (
    "Warp the mask onto its image's grid, with gdalwarp for example. If its pixels do line up, "
    "give it the image's position, or save it without one."
)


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
        overlapping: Whether a pixel may have several classes. No class is then a background, and
            a mask is `(C,H,W)` uint8: for each class 0, 1 or `ignore_index`.
    """

    splits: Mapping[str, Dataset]
    classes: list[str]
    ignore_index: int = 255
    colours: Palette | None = None
    root: Path = Path()
    layout: str = "your own"
    notes: Sequence[str] = ()
    manifest: Manifest | None = None
    overlapping: bool = False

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
        groups = f"; {count_groups_in(self)} group(s)" if self.manifest else ""
        lines = [f"{self.root}: {len(self.classes)} classes; {sizes}{groups}", *self.notes]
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

    @property
    def relatives(self) -> list[list[tuple[str, int]]]:
        """Each group of several related images, as `(split, index)`, with the largest first."""
        members = defaultdict(list)
        for name in self:
            for index, group in enumerate(checked_split(self, name).group_ids):
                members[group].append((name, index))
        return sorted((own for own in members.values() if len(own) > 1), key=len, reverse=True)


class _NoSuchSplit(InputError, KeyError):
    __str__ = InputError.__str__  # KeyError would quote the message


def checked_split(dataset: SegmentationData, name: str) -> CheckedSplit:
    """Return a split as the type that the pack works with, wrapping a user's own data set."""
    pairs = dataset[name]
    if isinstance(pairs, CheckedSplit):
        return pairs
    return CustomSplit(pairs, len(dataset.classes), dataset.ignore_index, dataset.overlapping)


def count_groups_in(dataset: SegmentationData) -> int:
    """Return the number of groups of relatives. An image that has none is a group of its own."""
    n_images = sum(len(checked_split(dataset, name)) for name in dataset)
    return n_images - sum(len(group) - 1 for group in dataset.relatives)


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
    overlapping: bool | None = None,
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
            "^[^_]+". A group is held out whole, and intervals are drawn over groups. Without it,
            the groups are found from the pixels: copies, variants and overlapping views.
        overlapping: Whether a pixel may have several classes. By default yes, if on average a
            twentieth of a class's pixels have another too. Edges don't count, nor do outlines that
            are painted over others, as a car is over a road.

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
        overlapping=overlapping,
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
    bands: int | None = None,
    is_early: bool = False,
) -> SegmentationData:
    """Open a data set for the first time, with what a model knows of it, if there is one yet.

    Args:
        root: The data set's folder, or a file that lists its pairs.
        options: What the user has said about it.
        classes: The model's classes, which settle a class file that can be read in two ways.
        labels: What its training masks meant. They hold unless the format numbers its own classes.
        decoder: How the model reads images.
        bands: How many the model takes, which settles a band that may be alpha.
        is_early: Whether release 0.1 or 0.2 trained the model, so their split and pixels apply.
    """
    layout = discover(existing(root), options)
    if not options.skip_unpaired:
        layout.faults += unreadable_halves(layout)
    labels = replace(labels, class_file=None) if labels and not layout.table else None
    known = Known(classes, labels, decoder, bands=bands, is_early=is_early)
    return open_layout(layout, options, known._replace(overlapping=False if is_early else None))


def open_manifest(manifest: Manifest, root: PathLike) -> SegmentationData:
    """Open the data set at `root` as its manifest says, with the files that it has by now."""
    layout = read_source(manifest.source, existing(root), manifest.options)
    return open_layout(layout, manifest.options, Known.of(manifest))


def reopen(manifest: Manifest, root: PathLike, options: DataOptions) -> SegmentationData:
    """Open a run's data under options that may differ from its manifest's.

    Options of the split change only the split, and an added `ignore_index` or `label_map` entry
    only the values that it names. After any other change, or an edit of the class file, the labels
    are decided again. The files are looked for again only under options that name others.
    """
    path, source, then = existing(root), manifest.source, manifest.options
    labels = labels_under(manifest.labels, then, options)
    labels = with_class_file(labels, manifest.class_file_hash, source.folder_at(path), options)
    places = attrgetter("images", "masks", "mask_suffix")
    if places(options) == places(then) and (labels or not source.guessed_classes):
        layout = read_source(source, path, options)
    else:
        layout = discover(path, options, is_early=manifest.is_early)
    split = attrgetter("val_share", "seed", "fold", "group")
    sides = manifest.sides if split(options) == split(then) else {}
    return open_layout(layout, options, Known.of(manifest)._replace(labels=labels, sides=sides))


def existing(root: PathLike) -> Path:
    """Return the path of a data set, or raise a `DataError` if nothing is there."""
    if not os.path.exists(path := Path(root).expanduser()):
        raise DataError([Fault(str(path), "doesn't exist", "Check the path.")])
    return path


class Known(NamedTuple):
    """What a model or a run knows of the data that is opened for it. See `Manifest`."""

    classes: list[str] | None = None
    labels: LabelScheme | None = None
    decoder: Decoder = "auto"
    mask_decoder: Decoder = "auto"
    class_file_hash: str | None = None
    bands: int | None = None
    byte_white: float | None = None
    is_early: bool = False
    sides: Sides = {}  # noqa: RUF012 (never changed)
    overlapping: bool | None = None

    @classmethod
    def of(cls, manifest: Manifest) -> "Known":
        """Return what a manifest says."""
        return cls(manifest.labels.classes, *(getattr(manifest, key) for key in cls._fields[1:]))


def open_layout(layout: Layout, options: DataOptions, known: Known) -> SegmentationData:
    """Scan a layout's pairs, decide their labels unless those are known, and split them."""
    root, faults = layout.root, _faults_of_unpaired(layout, options)
    (layout.table or NO_TABLE).check_limits()
    try:
        is_settled = known.labels or (layout.ids_are_known and options.classes is None)
        given = NO_TABLE if is_settled else given_classes(root, options.classes)
    except DataError as error:
        raise DataError([*error.faults, *faults]) from None
    pairs = {name: split.pairs for name, split in layout.splits.items() if split.pairs}
    if known.decoder == "pillow_rgb":
        decoded = partial(Pair.through_pillow, mask_too=known.mask_decoder == "pillow_rgb")
        pairs = {name: list(map(decoded, split)) for name, split in pairs.items()}
    pairs, stats, damaged, band_notes = scan_alike(root, pairs, known.bands, known.is_early)
    byte_white = 1.0
    if not (known.is_early or damaged):
        byte_white, damaged = decide_byte_white(stats, known.byte_white)
    if not known.is_early:
        damaged += [Fault(*it.misplaced, _MISPLACED) for it in stats.values() if it.misplaced]
        layout.notes += band_notes + _notes_on_pixels(list(stats.values()), byte_white)
    plain_folder = str if known.is_early else _without_split
    named, unmatched = (
        (None, []) if options.group is None else find_groups(stats, options.group, plain_folder)
    )
    said = options.overlapping, known.overlapping, layout.overlapping
    settled = next((answer for answer in said if answer is not None), None)
    if known.labels:
        (labels, misread), advice = check_labels(layout, stats, known.labels), list[str]()
        class_file_hash = known.class_file_hash
    else:
        labels, misread, advice = decide_labels(
            layout, stats, replace(options, overlapping=settled), given, known.classes
        )
        class_file_hash = labels.class_file and file_hash(root / labels.class_file)
    if faults := [*faults, *damaged, *misread, *unmatched]:
        raise DataError(faults)

    overlapping, overlap_notes = decide_overlap(stats.values(), labels, layout.source, settled)
    kept = [note for note in layout.notes if not (overlapping and note == SMALLER_WINS)]
    layout.notes = [*overlap_notes, *kept]
    groups = named or groups_of_relatives(stats, root)
    layout.notes += _notes_on(groups, are_named=bool(named))
    splitter = Splitter(pairs, stats, groups, options, known.sides, layout.notes, layout.warnings)
    (splitter.split_by_names if known.is_early else splitter.split)()
    if named:
        layout.warnings += group_warnings(pairs, named)
    if regions := splitter.regions:
        stats, damaged = scan_pairs(root, [*stats, *regions])
        if damaged:
            raise DataError(damaged)
        groups = {**groups, **{region: region.name for region in regions}}
    trained = {groups[pair] for pair in pairs.get("train", ())}
    for warning in [*advice, *layout.warnings]:
        warnings.warn(printable(warning), stacklevel=4)
    make_split: Callable[..., Split] = partial(Split, reader=labels)
    classes, ignore_index, palette = labels.classes, labels.ignore_index, labels.palette
    if overlapping:
        blank = blank_class(labels, layout.source)
        classes = [name for label, name in enumerate(classes) if label != blank]
        palette = palette and [rgb for label, rgb in enumerate(palette) if label != blank]
        joint = JointClasses(classes, overlapping=True)
        maps = dict.fromkeys(stats, joint.map_of(labels, blank, root))
        make_split = partial(MappedSplit, maps=maps, classes=joint, reader=labels)
        ignore_index = joint.ignore_index
    splits: dict[str, Dataset] = {
        name: make_split(
            {pair: stats[pair] for pair in pairs[name]},
            is_region=bool(regions),
            groups=groups,
            trained=() if name == "train" else trained,
            byte_white=byte_white,
            is_early=known.is_early,
        )
        for name in ("train", "val", "test")
        if name in pairs
    }
    manifest = Manifest(
        source=layout.source,
        options=options,
        labels=labels,
        class_file_hash=class_file_hash,
        bands=max((sample.bands for sample in stats.values()), default=0),
        decoder=known.decoder,
        mask_decoder=known.mask_decoder,
        byte_white=byte_white,
        is_early=known.is_early,
        sides=splitter.sides,
        overlapping=overlapping,
    )
    notes, name = [*labels.notes, *layout.notes, *layout.warnings], layout.source.name
    return SegmentationData(
        splits, classes, ignore_index, palette, root, name, notes, manifest, overlapping
    )


def _faults_of_unpaired(layout: Layout, options: DataOptions) -> list[Fault]:
    """Return the faults of the layout's files, and add notes on those that are left out."""
    faults, may_skip = [], options.skip_unpaired or layout.source.skips_lone_images
    remedy = "Add the mask, set mask_suffix if it is named otherwise, or set skip_unpaired=True."
    by_words = (split for split in layout.splits.values() if split.rule and split.rule.by_words)
    for image, mask in [split.pairs[0].files for split in by_words if split.pairs][:1]:
        layout.notes.append(f"Files are paired as {image.name} is with its mask {mask.name}.")
    for name, split in layout.splits.items():
        faults += split.faults
        is_unlabelled_test = name == "test" and not split.pairs and not split.lone_masks
        if (lone := split.lone_images) and ((may_skip and split.pairs) or is_unlabelled_test):
            layout.notes.append(f"{len(lone)} {name} image(s) without a mask are left out.")
        else:
            faults += [Fault(str(image), "has no mask", remedy) for image in lone]
        if lone := split.lone_masks:
            layout.notes.append(
                f"{len(lone)} mask(s) have no image, and are left out: {some(lone, 3)}."
            )
            warnings.warn(layout.notes[-1], stacklevel=5)  # now, since it may explain a fault
    if files := layout.unreadable:
        used = {path for pair in layout.pairs for path in pair.files}
        faults += unreadable_faults(path for path in files if path in used or not used)
        layout.warnings.append(
            f"{len(files)} {unreadable_formats(files)} file(s) can't be read, and are left out: "
            f"{some(files, 3)}. {UNREADABLE_REMEDY}"
        )
    return list(dict.fromkeys([*faults, *layout.faults]))


def _notes_on_pixels(stats: list[SampleStats], byte_white: float) -> list[str]:
    notes = []
    if byte_white != 1:
        white = byte_white if byte_white > 1 else byte_white * 65535
        count = sum(not sample.deep for sample in stats)
        notes.append(
            f"{count} 8-bit image(s) are scaled to the deep ones: 255 becomes {white:.0f}."
        )
    if gaps := [sum(sample.no_data.values()) for sample in stats if sample.no_data]:
        notes.append(
            f"{len(gaps)} image(s) have no data in {sum(gaps):,} pixel(s), which are neither "
            "trained on nor scored."
        )
    return notes


def _without_split(folder: str) -> str:
    split, other_words = split_word(folder)
    return (other_words or "*") if split else folder


def _notes_on(groups: Groups, *, are_named: bool) -> list[str]:
    sizes = Counter(groups.values())
    if are_named:
        return [f"The images are in {len(sizes)} group(s): {some(sizes)}."]
    if not (several := [size for size in sizes.values() if size > 1]):
        return []
    return [
        f"The {len(groups)} images are in {len(sizes)} group(s): {sum(several)} of them have "
        f"relatives, such as copies, variants or overlapping views. The largest has {max(several)}."
    ]
