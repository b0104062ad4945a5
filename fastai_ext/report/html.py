"""What the offline pages share: their templates, and pictures that are embedded in them."""

import base64
import io
from collections.abc import Iterable, Sequence
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from fastai_ext.base.files import Signature
from fastai_ext.errors import printable
from fastai_ext.evaluation.scores import percent
from fastai_ext.imaging.palette import Palette
from fastai_ext.report.pictures import Example

__all__ = ["TEMPLATES", "data_url", "gallery_entry", "page_signature"]

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fastai_ext.report"),
    autoescape=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters.update(percent=percent, thousands="{:,}".format)


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _panel_url(pixels: np.ndarray, panel: str) -> str:
    buffer, kind = io.BytesIO(), "png" if panel in ("truth", "label", "prediction") else "jpeg"
    Image.fromarray(pixels).save(buffer, kind)
    return data_url(buffer.getvalue(), kind)


def gallery_entry(
    example: Example,
    pictures: Iterable[tuple[str, np.ndarray]],
    classes: Sequence[str],
    palette: Palette,
) -> dict[str, Any]:
    """Return an example's titled RGB `pictures` and its legend, as example.html takes them."""
    labels = np.union1d(example.truth, example.prediction).tolist()
    legend = [(classes[label], palette[label]) for label in labels if 0 <= label < len(classes)]
    if len(legend) < len(labels):
        legend.append(("unlabelled", (0, 0, 0)))
    return {
        "name": example.name,
        "pictures": {panel: _panel_url(pixels, panel) for panel, pixels in pictures},
        "legend": legend,
    }


def page_signature(generator: str) -> Signature:
    """Return what tells the pages of the command `generator`."""
    return Signature(f'<meta name="generator" content="{generator}">'.encode(), reach=512)
