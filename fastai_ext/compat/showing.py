"""Draw masks with one colour for each class, and a legend.

fastai stretches its colour map over each mask's own labels. So a class changes colour from one
picture to the next, and beside an unlabelled 255 all classes share one. With the patch, a class has
the colour of its class file, if that has one, and labels that are no class are black.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastai_ext.base.ops import resize
from fastai_ext.base.targets import top_labels
from fastai_ext.compat.patch import patch, wrap
from fastai_ext.imaging.palette import Palette, default_palette, paint

__all__ = ["add_legend"]

_LEGEND_ROW_INCHES = 0.25


class _Key(NamedTuple):
    """A mask's class names and colours. Unlabelled pixels get the label after the last class."""

    classes: list[str]
    palette: Palette

    def labels_of(self, mask: Any) -> np.ndarray:
        labels = (mask.data[0] if len(mask.data) == 1 else top_labels(mask.data)).cpu().numpy()
        return np.where((labels >= 0) & (labels < len(self.classes)), labels, len(self.classes))

    @property
    def colours(self) -> np.ndarray:
        return paint(np.arange(len(self.palette) + 1), self.palette) / 255


def _key_of(mask: Any) -> _Key | None:
    return getattr(mask, "__dict__", {}).get("key")


def add_legend(figure: Any, masks: Sequence[Any]) -> None:
    """Name the classes that are in `masks`, in a strip that is added under the figure."""
    from matplotlib.patches import Patch

    if not masks or (key := _key_of(masks[0])) is None:
        return
    names = [name.replace("$", r"\$") for name in (*key.classes, "unlabelled")]
    shown = np.unique(np.concatenate([np.unique(key.labels_of(mask)) for mask in masks]))
    width, height = figure.get_size_inches()
    column_inches = 0.7 + 0.08 * max(len(names[label]) for label in shown)
    columns = max(int(width / column_inches), 1)
    strip = _LEGEND_ROW_INCHES * (-(-len(shown) // columns) + 0.5)
    figure.set_size_inches(width, height + strip)
    swatches = [Patch(color=key.colours[label]) for label in shown]
    labels = [names[label] for label in shown]
    figure.legend(swatches, labels, loc="lower center", ncols=columns, frameon=False)
    figure.tight_layout(rect=(0, strip / (height + strip), 1, 1))


def _reconstruct_with_key(original: Any, self: Any, t: Any) -> Any:
    from fastai.core import EmptyLabel

    if not t.ndim:  # a test set's placeholder label
        return EmptyLabel()
    mask = original(self, t)
    # A single class names a binary mask's object, which isn't label 0.
    n_classes = 0 if self.classes is None else len(self.classes)
    planes = n_classes if getattr(type(self), "overlapping", False) else 1
    if n_classes > 1 and t.ndim == 3 and len(t) == planes:
        # The processor is what an export keeps of a list.
        own = [vars(processor).get("palette") for processor in np.ravel(self.processor or [])]
        palette = next(filter(None, own), None) or default_palette(len(self.classes))
        mask.key = _Key(list(map(str, self.classes)), palette)
    return mask


def _show_in_class_colours(
    original: Any, self: Any, ax: Any = None, *args: Any, **options: Any
) -> None:
    from matplotlib.colors import ListedColormap

    if (key := _key_of(self)) is None or "cmap" in options or len(args) > 3:
        return original(self, ax, *args, **options)
    mask = type(self)(self.data.new_tensor(key.labels_of(self)).unsqueeze(0))
    if ax is not None and ax.images:  # a validation mask keeps its size, and its photo doesn't
        mask = type(self)(resize(mask.data, ax.images[0].get_size()))
    colours = {"cmap": ListedColormap(key.colours), "vmax": len(key.colours)}
    return original(mask, ax, *args, **colours | options)


def _show_with_legend(original: Any, self: Any, xs: Any, *args: Any, **options: Any) -> None:
    from matplotlib import pyplot

    original(self, xs, *args, **options)
    groups = [
        group for group in (*args, *map(options.get, ("ys", "zs"))) if isinstance(group, list)
    ]
    if masks := [item for group in groups for item in group if _key_of(item)]:
        add_legend(pyplot.gcf(), masks)


@patch("fastai.vision.data")
def class_colours(data: Any) -> None:
    """A class changes colour between pictures, and beside unlabelled pixels all share one."""
    wrap(data.SegmentationLabelList, "reconstruct")(_reconstruct_with_key)
    wrap(data.ImageSegment, "show")(_show_in_class_colours)
    wrap(data.ImageList, "show_xys")(_show_with_legend)
    wrap(data.ImageList, "show_xyzs")(_show_with_legend)

    @wrap(data.LabelLists, "add_test")
    def add_test(original: Any, self: Any, *args: Any, **options: Any) -> Any:
        result, masks = original(self, *args, **options), self.valid.y
        if isinstance(masks, data.SegmentationLabelList):  # or scores would be drawn as a photo
            vars(self.test.y).update(analyze_pred=masks.analyze_pred, reconstruct=masks.reconstruct)
        return result
