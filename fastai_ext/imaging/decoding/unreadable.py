"""Name the formats that are images to their owners, but that we don't decode."""

from pathlib import Path

from fastai_ext.errors import DataError
from fastai_ext.imaging.decoding.pixels import refusal

__all__ = ["UNREADABLE_FORMATS", "unknown_format"]

# By their ending. They are refused by name, never skipped.
UNREADABLE_FORMATS = {
    **dict.fromkeys((".dcm", ".dicom", ".ima"), "DICOM"),
    **dict.fromkeys((".nii", ".nii.gz"), "NIfTI"),
    **dict.fromkeys((".heic", ".heif"), "HEIC"),
}
_MARKS = {(128, b"DICM"): "DICOM", (344, b"n+1\0"): "NIfTI", (4, b"ftyphei"): "HEIC"}
_REMEDIES = {
    "DICOM": "Save each slice as TIFF or .npy, with pydicom for example.",
    "NIfTI": "Save each slice as TIFF or .npy, with nibabel for example.",
    "HEIC": "Convert it to JPEG or PNG, with pillow-heif for example.",
}


def unknown_format(path: Path) -> DataError:
    """Return the error for a file that no decoder knows, with its format's name if possible."""
    with open(path, "rb") as file:
        start = file.read(512)
    names = [name for (offset, mark), name in _MARKS.items() if start.startswith(mark, offset)]
    names += [name for end, name in UNREADABLE_FORMATS.items() if str(path).lower().endswith(end)]
    if names:
        return refusal(path, f"is a {names[0]} file, which isn't read", _REMEDIES[names[0]])
    return refusal(path, "is not an image that Pillow can read" if start else "is empty")
