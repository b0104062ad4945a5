"""Decide whether a table's run lengths go down the columns or along the rows."""

from collections.abc import Sequence

import cv2
import numpy as np

from fastai_ext.data.discover.pixels import few
from fastai_ext.data.pair import Pair
from fastai_ext.data.rasterize.drawing import draw
from fastai_ext.data.rasterize.index import DrawnMask, upright_size
from fastai_ext.errors import DataError, Fault

__all__ = ["go_along_rows"]

_IMAGES = 100


def go_along_rows(pairs: Sequence[Pair], *, is_early: bool) -> bool:
    """Return whether the runs go along the rows, as in a few competitions.

    Raises:
        DataError: The two orders give other masks, and nothing says which is right.
    """
    masks = ((pair, pair.mask) for pair in pairs)
    drawn = [(pair, mask) for pair, mask in masks if isinstance(mask, DrawnMask) and mask.shapes()]
    drawn = drawn[:_IMAGES] if is_early else list(few(drawn, _IMAGES))
    # A shape covers much the same pixels in one line as in the next, if the line's length is right.
    votes = 0
    for pair, mask in drawn:
        height, width = upright_size(pair.image)
        for _, _, runs, _ in mask.shapes()[:20]:
            votes += np.sign(_shared_pixels(runs, width) - _shared_pixels(runs, height))
    if votes or is_early:
        return bool(votes > 0)
    # That is so either way in a square image. But a true outline follows the picture's edges.
    leads = np.array([lead for both in drawn if (lead := _lead_of_rows(*both)) is not None])
    if not len(leads):
        return False
    if abs(leads.mean()) > 0.2 or abs(leads.sum()) > 2.5 * np.linalg.norm(leads):
        return bool(leads.sum() > 0)
    finding = "has runs that may go down the columns or along the rows, and its images don't tell"
    remedy = 'Head their column "rle by column", as is usual on Kaggle, or "rle by row".'
    raise DataError([Fault(str(drawn[0][1].file), finding, remedy)])


def _shared_pixels(runs: bytes, shift: int) -> float:
    """Count the pixels that are in the runs, and also `shift` pixels further on."""
    starts, lengths = np.frombuffer(runs, np.int64).reshape(-1, 2).T.astype(float)
    edges = np.column_stack([starts, starts + lengths]).ravel()
    before = np.column_stack([lengths.cumsum() - lengths, lengths.cumsum()]).ravel()
    shifted = np.interp(edges + shift, edges, before)
    return float((shifted[1::2] - shifted[::2]).sum())


def _lead_of_rows(pair: Pair, mask: DrawnMask) -> float | None:
    """Compare the edges under both readings' outlines, from -1 to 1. None if the masks agree."""
    columns = mask.read().values
    shapes = [(value, "row runs", runs, layer) for value, _, runs, layer in mask.shapes()]
    rows = draw(shapes, (len(columns), columns.shape[1]), mask.index.dtype, by_area=False)
    if np.array_equal(columns, rows):
        return None
    square, image = np.ones((3, 3), np.uint8), np.nan_to_num(pair.read_image()[..., :3])
    edges = np.atleast_3d(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, square))
    down, along = (
        float(edges[cv2.morphologyEx(it.astype(np.uint16), cv2.MORPH_GRADIENT, square) > 0].mean())
        for it in (columns, rows)
    )
    return (along - down) / (along + down or 1)
