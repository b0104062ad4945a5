"""Inspection sets, whose sound parts lie in a folder such as `good`, and have no masks."""

from pathlib import Path

from fastai_ext.data.formats import folders
from fastai_ext.data.formats.layout import Layout
from fastai_ext.data.layers import ObjectLayers
from fastai_ext.data.manifest import DataOptions, Source, name_within
from fastai_ext.data.pair import Pair
from fastai_ext.data.words import says_sound
from fastai_ext.errors import some

__all__ = ["add", "among", "read"]


def read(source: Source, root: Path, options: DataOptions) -> Layout:
    """Read folders of images and of masks, and add the sound parts."""
    return add(folders.read(source, root, options), options)


def among(layout: Layout) -> set[Path]:
    """Return the folders that are named for sound parts, and have no image with a mask."""
    masked = {pair.image.parent for pair in layout.pairs}
    # A test split without any mask is unlabelled, whatever its folders are called.
    labelled = (split for name, split in layout.splits.items() if split.pairs or name != "test")
    lone = {image.parent for split in labelled for image in split.lone_images} - masked
    return {it for it in lone if any(map(says_sound, name_within(layout.root, it).split("/")))}


def add(layout: Layout, options: DataOptions) -> Layout:
    """Give the layout's sound parts masks of nothing but background, and return it."""
    if options.skip_unpaired or not (sound := among(layout)):
        return layout
    count = 0
    for split in layout.splits.values():
        for image in (image for image in split.lone_images if image.parent in sound):
            name = name_within(layout.root, image.with_suffix(""))
            split.pairs.append(Pair(name, image, ObjectLayers(image, ())))
            count += 1
        split.lone_images = [image for image in split.lone_images if image.parent not in sound]
    layout.warnings.append(
        f"The {count} image(s) in {some(sorted(sound), 3)} have no masks, and count as sound "
        "parts, which are all background. To leave them out, set skip_unpaired=True."
    )
    return layout
