"""The size of the image that shapes are drawn on."""

from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from fastai_ext.base.limits import MOST_PIXELS
from fastai_ext.data.pair import ImageSource
from fastai_ext.data.rasterize.drawing import Size
from fastai_ext.imaging.decoding import read_image

__all__ = ["upright_size"]

_HEADERS = {
    **dict.fromkeys((".jpg", ".jpeg"), JpegImagePlugin.JpegImageFile),
    ".png": PngImagePlugin.PngImageFile,
}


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
