"""Guess how the names of images and their masks correspond."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from fastai_ext.data.discover.pixels import look_like_masks
from fastai_ext.data.formats.layout import Layout, Pairing
from fastai_ext.data.formats.pairing import (
    Folders,
    Named,
    divided,
    key_of,
    name_words,
    pair_folders,
    pair_names,
    pair_splits,
    without_extension,
)
from fastai_ext.data.manifest import PairingRule, Source, name_within
from fastai_ext.data.words import says_labels, shared_ending
from fastai_ext.errors import Fault

__all__ = ["guess_names", "guess_pairs", "paired_layout", "rules_of"]

_JPEG = {".jpg", ".jpeg", ".jpe", ".jfif"}


def paired_layout(
    root: Path, folders: Folders, mask_suffix: str | None, image_suffix: str = ""
) -> Layout:
    """Return the layout in which each image of these folders has one mask."""
    pair = partial(guess_pairs, mask_suffix=mask_suffix, image_suffix=image_suffix)
    splits = pair_splits(folders, pair)
    names = {
        split: (name_within(root, images), name_within(root, masks) if masks else None)
        for split, (images, masks) in folders.items()
    }
    rules = rules_of(root, {masks: splits[split] for split, (_, masks) in folders.items() if masks})
    return Layout(Source(reader="folders", name="folders", splits=names, rules=rules), root, splits)


def rules_of(root: Path, pairings: dict[Path, Pairing]) -> dict[str, PairingRule]:
    """Return the rule of each folder of masks whose pairs leave no doubt of it."""
    return {
        name_within(root, folder): pairing.rule
        for folder, pairing in pairings.items()
        if pairing.rule and pairing.pairs and not pairing.faults
    }


def guess_pairs(
    image_folder: Path, mask_folder: Path, mask_suffix: str | None = None, image_suffix: str = ""
) -> Pairing:
    """Pair by relative path and whole stem. The masks' suffix is inferred unless it is given.

    If that pairs nothing, names may differ in a word, as `image_7` and `gt_7` do. The two folders
    may be one, if a word or the extension tells the masks apart.
    """
    together = image_folder == mask_folder
    match = partial(
        guess_names,
        mask_folder,
        mask_suffix=mask_suffix,
        image_suffix=image_suffix,
        together=together,
    )
    return pair_folders(image_folder, mask_folder, match)


def guess_names(
    folder: Path,
    images: Named,
    masks: Named,
    mask_suffix: str | None = None,
    image_suffix: str = "",
    *,
    together: bool = False,
) -> Pairing:
    """Pair names that have been listed, as `guess_pairs` does. A fault names `folder`."""
    given = without_extension(f"x{mask_suffix or ''}")[1:]
    names = {name if together or name in images else without_extension(name) for name in masks}
    ending, votes = image_suffix, _suffix_votes(images, image_suffix, names)
    if not ending and not votes:
        votes = _suffix_votes(images, ending := shared_ending(images), names)
    if together:
        del votes[""]
    most = max(votes.values(), default=0)
    best = [suffix for suffix, count in votes.items() if count == most] or ["_mask" * together]
    best = best if mask_suffix is None else [given]
    by_suffix = PairingRule(image_suffix=ending, mask_suffix=best[0])
    pairing = pair_names(by_suffix, together, images, masks)
    if len(best) > 1:
        finding = f"has several masks for each image, with the suffixes {sorted(best)}"
        pairing.faults.append(Fault(str(folder), finding, "Choose one with mask_suffix."))
    if pairing.pairs or not (rule := _word_rule(images, masks, given, together)):
        return pairing
    by_words = pair_names(rule, together, images, masks)
    return by_words if by_words.pairs else pairing


def _suffix_votes(images: Iterable[str], ending: str, masks: Iterable[str]) -> Counter[str]:
    """Count, for each suffix that could replace the images' `ending`, the pairs that it gives."""
    stems = {name.removesuffix(ending) for name in images}
    return Counter(
        mask[cut:]
        for mask in sorted(masks)
        for cut in range(mask.rfind("/") + 2, len(mask) + 1)
        # A cut inside a number would pair image 1 with mask 10.
        if mask[:cut] in stems and not mask[cut : cut + 1].isdigit()
    )


def _word_counts(names: Iterable[str]) -> Counter[str]:
    return Counter(word for name in names for word in set(name_words(name)))


def _marks(named: Named) -> tuple[str, ...]:
    """Return what tells one folder's masks from its images: words, or else extensions."""
    counts = _word_counts(named)
    words = {word for word, count in counts.items() if count < len(named) and says_labels(word)}
    if 4 * sum(not words.isdisjoint(name_words(name)) for name in named) > len(named):
        return tuple(sorted(words))
    twins = defaultdict(list)
    for path in (path for files in named.values() if len(files) > 1 for path in files):
        twins[path.suffix.lower()].append(path)
    return tuple(sorted(end for end in twins.keys() - _JPEG if look_like_masks(twins[end])))


def _words_only_of(names: Collection[str], others: Collection[str]) -> tuple[str, ...]:
    """Return the words that nearly all of `names` have, and none of `others`."""
    counts = _word_counts(names)
    words = filter(str.isalpha, counts.keys() - _word_counts(others).keys())
    return tuple(sorted(word for word in words if counts[word] > 0.75 * len(names)))


def _word_rule(images: Named, masks: Named, suffix: str, together: bool) -> PairingRule | None:
    """Drop the words that mark nearly all names of one side, if the names still differ then."""
    rule = PairingRule(by_words=True, mask_suffix=suffix, marks=_marks(images) if together else ())
    if together:
        images, masks = divided(images, rule)
    masks = {name: files for name, files in masks.items() if name.endswith(suffix)}
    image_words, mask_words = _words_only_of(images, masks), _words_only_of(masks, images)
    rule = replace(rule, image_words=image_words, mask_words=mask_words)
    image_keys = {key_of(name, rule, is_mask=False) for name in images}
    mask_keys = {key_of(name, rule, is_mask=True) for name in masks}
    return rule if (len(image_keys), len(mask_keys)) == (len(images), len(masks)) else None
