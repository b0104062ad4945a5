"""Draw masks with one colour for each class, and a legend.

fastai stretches its colour map over each mask's own labels. So a class changes colour from one
picture to the next, and beside an unlabelled 255 all classes share one.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple

import numpy as np

from fastai_ext.base.ops import resize
from fastai_ext.compat.patch import Patch
from fastai_ext.imaging.palette import Palette, default_palette, paint

__all__ = ["PATCHES", "add_legend"]

_LEGEND_ROW_INCHES = 0.25


class _Key(NamedTuple):
    """A mask's class names and colours. Unlabelled pixels get the label after the last class."""

    classes: list[str]
    palette: Palette

    def labels_of(self, mask: Any) -> np.ndarray:
        labels = mask.data[0].cpu().numpy()
        return np.where((labels >= 0) & (labels < len(self.classes)), labels, len(self.classes))

    @property
    def colours(self) -> np.ndarray:
        return paint(np.arange(len(self.palette) + 1), self.palette) / 255


def _key_of(mask: Any) -> _Key | None:
    return getattr(mask, "__dict__", {}).get("key")


def _keyed_masks(original: Callable[..., Any]) -> Callable[..., Any]:
    from fastai.core import EmptyLabel

    @wraps(original)
    def reconstruct(self: Any, t: Any) -> Any:
        if not t.ndim:  # a test set's placeholder label
            return EmptyLabel()
        mask = original(self, t)
        # A single class names a binary mask's object, which isn't label 0.
        if self.classes is not None and len(self.classes) > 1 and t.ndim == 3 and len(t) == 1:
            # The processor is what an export keeps of a list.
            own = [vars(processor).get("palette") for processor in np.ravel(self.processor or [])]
            palette = next(filter(None, own), None) or default_palette(len(self.classes))
            mask.key = _Key(list(map(str, self.classes)), palette)
        return mask

    return reconstruct


def _in_class_colours(original: Callable[..., Any]) -> Callable[..., Any]:
    from matplotlib.colors import ListedColormap

    @wraps(original)
    def show(self: Any, ax: Any = None, *args: Any, **options: Any) -> None:
        if (key := _key_of(self)) is None or "cmap" in options or len(args) > 3:
            return original(self, ax, *args, **options)
        mask = type(self)(self.data.new_tensor(key.labels_of(self)).unsqueeze(0))
        if ax is not None and ax.images:  # a validation mask keeps its size, and its photo doesn't
            mask = type(self)(resize(mask.data, ax.images[0].get_size()))
        colours = {"cmap": ListedColormap(key.colours), "vmax": len(key.colours)}
        return original(mask, ax, *args, **colours | options)

    return show


def add_legend(figure: Any, masks: Sequence[Any]) -> None:
    """Name the classes that are in `masks`, in a strip that is added under the figure."""
    from matplotlib.patches import Patch as Swatch

    if not masks or (key := _key_of(masks[0])) is None:
        return
    names = [name.replace("$", r"\$") for name in (*key.classes, "unlabelled")]
    shown = np.unique(np.concatenate([np.unique(key.labels_of(mask)) for mask in masks]))
    width, height = figure.get_size_inches()
    column_inches = 0.7 + 0.08 * max(len(names[label]) for label in shown)
    columns = max(int(width / column_inches), 1)
    strip = _LEGEND_ROW_INCHES * (-(-len(shown) // columns) + 0.5)
    figure.set_size_inches(width, height + strip)
    swatches = [Swatch(color=key.colours[label]) for label in shown]
    labels = [names[label] for label in shown]
    figure.legend(swatches, labels, loc="lower center", ncols=columns, frameon=False)
    figure.tight_layout(rect=(0, strip / (height + strip), 1, 1))


def _with_legend(original: Callable[..., Any]) -> Callable[..., Any]:
    from matplotlib import pyplot

    @wraps(original)
    def show(self: Any, xs: Any, *args: Any, **options: Any) -> None:
        original(self, xs, *args, **options)
        groups = [*args, *map(options.get, ("ys", "zs"))]
        masks = [
            item for group in groups if isinstance(group, list) for item in group if _key_of(item)
        ]
        if masks:
            add_legend(pyplot.gcf(), masks)

    return show


def _predicting_masks(original: Callable[..., Any], mask_list: Any) -> Callable[..., Any]:
    @wraps(original)
    def add_test(self: Any, *args: Any, **options: Any) -> Any:
        result, masks = original(self, *args, **options), self.valid.y
        if isinstance(masks, mask_list):  # or `show_results` would draw the scores as a photo
            vars(self.test.y).update(analyze_pred=masks.analyze_pred, reconstruct=masks.reconstruct)
        return result

    return add_test


def _forgets_classes(data: Any) -> bool:
    labels = data.SegmentationLabelList([], classes=["a", "b"], ignore_empty=True)
    return _key_of(labels.reconstruct(data.torch.zeros(1, 1, 1))) is None


def _colour_by_class(data: Any) -> None:
    data.SegmentationLabelList.reconstruct = _keyed_masks(data.SegmentationLabelList.reconstruct)
    data.LabelLists.add_test = _predicting_masks(
        data.LabelLists.add_test, data.SegmentationLabelList
    )
    data.ImageSegment.show = _in_class_colours(data.ImageSegment.show)
    data.ImageList.show_xys = _with_legend(data.ImageList.show_xys)
    data.ImageList.show_xyzs = _with_legend(data.ImageList.show_xyzs)


PATCHES = [
    Patch(
        "class_colours",
        "A class changes colour between pictures, and beside unlabelled pixels all share one.",
        module="fastai.vision.data",
        needed=_forgets_classes,
        apply=_colour_by_class,
    )
]
