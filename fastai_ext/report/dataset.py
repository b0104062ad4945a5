"""What `open_dataset` understood, for `fastai-ext check`."""

from collections import Counter, defaultdict
from functools import partial
from typing import Any, cast

import numpy as np

from fastai_ext.data.dataset import SegmentationData, checked_split, count_groups_in
from fastai_ext.data.fitting import levels_of
from fastai_ext.data.splits import Split
from fastai_ext.errors import printable, some
from fastai_ext.losses.weights import class_weights, plane_weights
from fastai_ext.report.terminal import text_table

__all__ = ["describe", "summarise"]


def summarise(data: SegmentationData) -> dict[str, Any]:
    """Return a data set's layout, sizes and class counts as plain values, from its scan alone."""
    splits = {name: cast(Split, checked_split(data, name)) for name in data}
    pixels = {name: split.class_pixels() for name, split in splits.items()}
    copies: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name, split in splits.items():
        for image, facts in zip(split.image_paths, split.facts, strict=True):
            copies[facts.digest].append((name, str(image)))
    training = pixels.get("train", np.zeros(1))
    first = splits.get("train", next(iter(splits.values())))
    levels, area = levels_of(first), sum(height * width for height, width in first.shapes)
    weigh = partial(plane_weights, area=area) if data.overlapping else class_weights
    return {
        "root": str(data.root),
        "layout": data.layout,
        "bands": first.bands,
        "levels": levels and [list(pair) for pair in levels],
        "encoding": dict(Counter(facts.kind for split in splits.values() for facts in split.facts)),
        "classes": data.classes,
        "overlapping": data.overlapping,
        "ignore_index": data.ignore_index,
        "notes": list(data.notes),
        "splits": {
            name: {
                "images": len(split),
                "sizes": {f"{w}x{h}": n for (h, w), n in Counter(split.shapes).most_common()},
                "class_pixels": pixels[name].tolist(),
                "pixels": sum(height * width for height, width in split.shapes),
                "ignored_pixels": split.ignored_pixels(),
                "absent_classes": [data.classes[i] for i in np.flatnonzero(pixels[name] == 0)],
            }
            for name, split in splits.items()
        },
        "groups": count_groups_in(data),
        "identical_images": [
            [path for _, path in same] for same in copies.values() if len(dict(same)) > 1
        ],
        "class_weights": weigh(training).tolist() if training.any() else None,
    }


def _class_table(summary: dict[str, Any]) -> str:
    splits, weights = summary["splits"], summary["class_weights"]

    def amount(count: int, split: dict[str, Any]) -> str:
        return f"{count:,} {count / max(split['pixels'], 1):6.1%}"

    rows = [["id", "class", *(f"{name} pixels" for name in splits), "loss weight"]]
    for label, name in enumerate(summary["classes"]):
        amounts = [amount(split["class_pixels"][label], split) for split in splits.values()]
        rows.append([str(label), name[:32], *amounts, f"{weights[label]:.2f}" if weights else ""])
    ignored = [amount(split["ignored_pixels"], split) for split in splits.values()]
    rows.append([str(summary["ignore_index"]), "ignored", *ignored, ""])
    return text_table(rows, ["right", "left", *["right"] * (len(splits) + 1)])


def _image_lines(summary: dict[str, Any]) -> list[str]:
    """Describe the images, unless they are plain photos."""
    bands, levels = summary["bands"], summary["levels"]
    if levels is None:
        return [] if bands == 3 else [f"Images: {bands} bands of bytes"]
    ranges = some((f"{low:.4g} to {high:.4g}" for low, high in levels), 8)
    return [f"Images: {bands} deep bands, with the levels {ranges} (integers count in 65535ths)"]


def describe(summary: dict[str, Any]) -> str:
    """Lay out what `summarise` returned, for a terminal."""
    splits = summary["splits"]
    encodings = ", ".join(f"{count} {kind}" for kind, count in summary["encoding"].items())
    lines = [
        summary["root"],
        f"Layout: {summary['layout']}",
        *_image_lines(summary),
        f"Masks: {encodings}",
        f"Groups of related images: {summary['groups']}",
        *summary["notes"],
    ]
    for name, split in splits.items():
        sizes = some((f"{size} ({count})" for size, count in split["sizes"].items()), 3)
        lines.append(f"{name}: {split['images']} images, {sizes}")
    lines += ["", *_class_table(summary).splitlines(), ""]
    for name, split in splits.items():
        if split["absent_classes"] and split["images"]:
            lines.append(f"Absent from {name}: {some(split['absent_classes'], 10)}")
    if same := summary["identical_images"]:
        lines.append(f"{len(same)} image(s) are in more than one split, which inflates scores:")
        lines += [f"  {' = '.join(paths)}" for paths in same[:10]]
    lines.append("Every pair was read, and the data is ready to train on.")
    return "\n".join(map(printable, lines))
