"""Cityscapes, as it is published."""

from fastai_ext.data.discover.labels.classes import ClassTable
from fastai_ext.data.discover.pairing import list_images, pair_files
from fastai_ext.data.formats.layout import Layout, Search, subfolders

__all__ = ["read"]

_NAMES = {  # the 19 training classes, by their labelIds
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole",
    19: "traffic light", 20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky",
    24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train", 32: "motorcycle",
    33: "bicycle",
}  # fmt: skip


def read(search: Search) -> Layout | None:
    """Read leftImg8bit with gtFine, whose masks hold labelIds or trainIds."""
    folders = subfolders(search.root)
    kind = "gtCoarse" if (search.masks or "").lower() == "gtcoarse" else "gtFine"
    names = ("leftimg8bit", kind.lower())
    if not set(names) <= folders.keys() or search.names_other_folders(*names):
        return None
    images, masks, suffix = folders[names[0]], folders[names[1]], search.mask_suffix
    if suffix is None:
        has_ids = any(path.stem.endswith("_labelIds") for path in list_images(masks))
        suffix = f"_{kind}_labelIds" if has_ids else f"_{kind}_labelTrainIds"
    if "TrainIds" in suffix:
        table = ClassTable.from_names(_NAMES.values(), "Cityscapes' trainIds", void=[255])
    else:
        table = ClassTable.from_ids(_NAMES, "Cityscapes' labelIds", void=[*range(34), 255])
    # The test split's masks are placeholders, with no training class in them.
    present: dict[str, str] = {
        name: name for name in ("train", "val") if name in subfolders(images)
    }
    splits = {
        split: pair_files(
            images / folder, masks / folder, mask_suffix=suffix, image_suffix="_leftImg8bit"
        )
        for split, folder in (present or {"train": "."}).items()
    }
    return Layout("Cityscapes", splits, table)
