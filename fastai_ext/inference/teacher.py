"""Make masks for a model to learn from: its own, or another's, by the names of the classes."""

import zlib
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from fastai_ext.data.classes import find_class
from fastai_ext.errors import InputError, some
from fastai_ext.imaging.preprocessing import resize_labels
from fastai_ext.inference.decision import RowScores, background_class
from fastai_ext.inference.options import AS_TRAINED
from fastai_ext.inference.predictor import Predictor, read_scores

__all__ = ["UNKNOWN", "Box", "Teacher"]

Box = tuple[slice, slice]
UNKNOWN = -1
_SURE = 0.9
_MOST_KEPT = 1 << 30  # bytes of compressed masks


def _mask(predictor: Predictor, image: Tensor, box: Box, shape: tuple[int, int]) -> np.ndarray:
    """Return the mask of a box of an image, resized to `shape`."""
    steps = predictor.preprocessing
    if not steps.resizes:
        return resize_labels(predictor.predict(image[:, *box]), shape)
    # Such a model sees images whole. A larger one's mask would only be shrunk again.
    mask = predictor.predict(
        steps.resize(image) if steps.scale_for(*image.shape[1:]) < 1 else image
    )
    rows, columns = (
        ((span.start + (np.arange(new) + 0.5) * (span.stop - span.start) / new) * seen / whole)
        for span, new, seen, whole in zip(box, shape, mask.shape[-2:], image.shape[1:], strict=True)
    )
    return mask.take(rows.astype(int), -2).take(columns.astype(int), -1)


class Teacher:
    """Labels images for `student`. The student itself marks any classes that `other` lacks.

    Without `other`, pixels that the student doubts are `UNKNOWN`, if it `may_doubt`.

    Raises:
        InputError: The two share no class, or take other images.
    """

    def __init__(self, student: Predictor, other: Predictor | None, may_doubt: bool = True) -> None:
        self.student, self.other, self.may_doubt = student, other, may_doubt
        self._kept: dict[Hashable, tuple[bytes, tuple[int, ...]]] = {}
        self._room = _MOST_KEPT
        if other is None:
            return
        own, theirs = student.card, other.card
        if own.preprocessing.bands != theirs.preprocessing.bands:
            raise InputError(
                f"The teacher takes {theirs.preprocessing.bands} bands, and the images have "
                f"{own.preprocessing.bands}. Choose a teacher that was trained on such images."
            )
        if (own.preprocessing.levels is None) != (theirs.preprocessing.levels is None):
            raise InputError(
                "Of the teacher's images and the data's, one kind is deeper than a byte, and the "
                "other isn't. Choose a teacher that was trained on images of the data's depth."
            )
        if own.overlapping != theirs.overlapping:
            has, lacks = ("data", "teacher") if own.overlapping else ("teacher", "data")
            raise InputError(
                f"Classes overlap in the {has}, and not in the {lacks}. Choose another teacher."
            )
        background = background_class(own)
        labels = [find_class(name, own.classes) for name in theirs.classes]
        if not set(labels) - {None, background}:
            raise InputError(
                f"The teacher's classes ({some(theirs.classes)}) and the data's "
                f"({some(own.classes)}) share no name. Choose another teacher, or rename them."
            )
        # What the data has no class for is its background. Without one, -1 asks the student.
        unknown = -1 if background is None else background
        self._labels = np.array([unknown if label is None else label for label in labels])
        self._lacking = sorted({*range(len(own.classes))} - {*self._labels})

    @property
    def is_fixed(self) -> bool:
        """Whether the student has no part in the masks, so that they never change."""
        return self.other is not None and not self._lacking and bool(self._labels.min() >= 0)

    def _own_mask(self, part: Tensor) -> np.ndarray:
        def read(chunk: RowScores) -> list[Tensor]:
            labels = chunk.labels(self.student.card)
            sure = chunk.confidence(labels)
            sure = torch.maximum(sure, 1 - sure) if chunk.overlapping else sure
            return [labels.short().masked_fill((sure < _SURE) & self.may_doubt, UNKNOWN)]

        image = self.student.preprocessing.resize(part)
        return read_scores(self.student, [image], AS_TRAINED, read)[0][0]

    def label(self, key: Hashable, image: Tensor, box: Box) -> np.ndarray:
        """Return the mask of a box of an image, at the student's scale.

        The other model's masks never change, so they are kept under `key`.
        """
        part = image[:, *box]
        shape = self.student.preprocessing.shape_for(*part.shape[1:])
        if self.other is None:
            return self._own_mask(part)
        if key in self._kept:
            packed, dimensions = self._kept[key]
            theirs = np.frombuffer(zlib.decompress(packed), np.uint16).reshape(dimensions)
        else:
            theirs = _mask(self.other, image, box, shape).astype(np.uint16)
            if self._room > 0:
                self._kept[key] = (packed := zlib.compress(theirs.tobytes(), 1)), theirs.shape
                self._room -= len(packed)
        if self.is_fixed:
            is_layered = theirs.ndim == 3
            mask = theirs[self._labels.argsort()] if is_layered else self._labels[theirs]
            return mask.astype(np.int16)
        own = _mask(self.student, image, box, shape)
        if own.ndim == 3:
            own[self._labels[self._labels >= 0]] = theirs[self._labels >= 0]
            return own
        named = self._labels[theirs]
        return np.where(np.isin(own, self._lacking) | (named < 0), own, named).astype(np.int16)
