"""Keep all of a data set's shapes in one buffer, and draw an image's mask when it is needed."""

import hashlib
import pickle
from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from fastai_ext.base.limits import MOST_PIXELS
from fastai_ext.data.pair import ImageSource, Piece
from fastai_ext.data.rasterize.drawing import Size, draw, hidden, may_cover, pieces
from fastai_ext.errors import DataError, Fault
from fastai_ext.imaging.decoding import RawMask, read_image

__all__ = ["DrawnMask", "ShapeIndex", "reading", "upright_size"]

_VERSION = 1  # raise it when any shape is drawn otherwise, so that old scans aren't used
_HEADERS = {
    **dict.fromkeys((".jpg", ".jpeg"), JpegImagePlugin.JpegImageFile),
    ".png": PngImagePlugin.PngImageFile,
}
# What Python raises where a file's content hasn't the form that its format promises.
_MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError),
    *(SyntaxError, OSError, Image.DecompressionBombError),
)


@contextmanager
def reading(culprit: object, place: str = "") -> Iterator[None]:
    """Turn any failure on malformed content into a `DataError` that names the `culprit`."""
    try:
        yield
    except DataError:
        raise
    except _MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        finding = f"is damaged{place and ' at '}{place} ({cause[:200]})"
        raise DataError(
            [Fault(str(culprit), finding, "Correct it, or export it again.")]
        ) from error


def upright_size(path: Path, source: ImageSource | None = None) -> Size:
    """Return the height and width of an image as it is read: from its header, if that is enough.

    Raises:
        DataError: The image can't be read.
    """
    if source is None and (header := _HEADERS.get(path.suffix.lower())):
        # After a failure the decoder reads the file by its content, or says what is wrong.
        with suppress(OSError, SyntaxError, ValueError), header(path) as image:
            # A PNG's own getexif would decode its pixels.
            turn = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            if image.width * image.height <= MOST_PIXELS:
                return image.size if turn in (5, 6, 7, 8) else (image.height, image.width)
    height, width = (read_image(path) if source is None else source.read()).shape[:2]
    return height, width


class ShapeIndex:
    """A record for each image, in two flat buffers.

    Forked workers share those. Python objects would be copied as their counts of references change.
    """

    def __init__(self, dtype: type, *, by_area: bool) -> None:
        self.dtype, self.by_area = dtype, by_area
        self._records, self._ends = bytearray(), array("q", [0])

    def add(self, size: Size | None, shapes: list[tuple[int, str, Any, int]]) -> int:
        """Store the size that a file states and the shapes for `draw`, and return their place."""
        self._records += pickle.dumps((size, shapes), protocol=4)
        self._ends.append(len(self._records))
        return len(self._ends) - 2

    def __getitem__(self, place: int) -> bytearray:
        return self._records[self._ends[place] : self._ends[place + 1]]


@dataclass(frozen=True, slots=True)
class DrawnMask:
    """The mask of one image in an annotation file."""

    index: ShapeIndex
    place: int
    file: Path
    image: Path
    image_source: ImageSource | None = None
    is_draft: bool | None = None  # among COCO drafts, whether nobody has changed it

    @property
    def name(self) -> str:
        return str(self.file) if self.image_source else f"{self.file}, for {self.image}"

    def read(self) -> RawMask:
        stated, shapes = pickle.loads(self.index[self.place])
        # The image's own size bounds what is allocated, whatever the file says.
        size = upright_size(self.image, self.image_source)
        if stated not in (None, size):
            finding = f"is drawn on {stated[1]}x{stated[0]}, but the image is {size[1]}x{size[0]}"
            remedy = "Use the images that were annotated, at their size."
            if stated == size[::-1]:
                remedy = (
                    "Images are turned upright by their EXIF tag. If the shapes were drawn without "
                    "it, remove the tag. Otherwise correct the size in the annotation file."
                )
            raise DataError([Fault(self.name, finding, remedy)])
        with reading(self.name), np.errstate(all="ignore"):
            return RawMask(draw(shapes, size, self.index.dtype, by_area=self.index.by_area), "grey")

    def shapes(self) -> list[tuple[int, str, Any, int]]:
        """Return the shapes, as `draw` takes them."""
        return pickle.loads(self.index[self.place])[1]

    def pieces(self, size: Size) -> list[Piece]:
        """Return each shape's pixels, if there are several classes."""
        if len({shape[0] for shape in self.shapes()}) < 2:
            return []
        with reading(self.name), np.errstate(all="ignore"):
            return pieces(self.shapes(), size)

    def hidden_values(self, classes: Collection[int], held: Collection[int]) -> list[int]:
        """Return the value of each shape of these `classes` that the mask shows nothing of.

        The mask is drawn again only if the values that it `held`, or the outlines, leave a doubt.
        """
        shapes = [
            shape for shape in self.shapes() if shape[0] in classes and shape[1] != "everything"
        ]
        is_lost = any(shape[0] not in held for shape in shapes)
        in_doubt = is_lost or (not self.index.by_area and may_cover(shapes))
        return hidden(shapes, self.read().values) if in_doubt else []

    def cache_key(self) -> Sequence[object]:
        digest = hashlib.blake2b(self.index[self.place], digest_size=12).hexdigest()
        return [_VERSION, self.index.by_area, digest]
