"""The images that were chosen, their contact sheet and their copies."""

import filecmp
import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fastai_ext.base.files import PathLike, atomic_write, claim, write_text
from fastai_ext.errors import Fault, InputError, printable
from fastai_ext.report.page import TEMPLATES, framed, page_signature

__all__ = ["SHEET", "Suggestion", "Suggestions", "check_copies"]

_GENERATOR = "fastai-ext suggest"
SHEET = page_signature(_GENERATOR)


class Suggestion(NamedTuple):
    """An image's file, or one for each band, and its thumbnail as a data URL."""

    files: tuple[Path, ...]
    thumbnail: str


def check_copies(files: Iterable[Path], source: Path, target: Path) -> Mapping[Path, Path]:
    """Return where each file in `source` is to be copied to, unless it is in `target` already.

    Raises:
        InputError: Another file is in that place.
    """
    copies = {}
    for file in files:
        if not os.path.lexists(copy := target / file.relative_to(source)):
            copies[file] = copy
        elif not (copy.is_file() and filecmp.cmp(file, copy, shallow=False)):
            remedy = "Move it, or copy to another folder."
            raise InputError(printable(f"{copy} is there already, and isn't {file}. {remedy}"))
    return copies


@dataclass(frozen=True, repr=False)
class Suggestions:
    """What `suggest_images` returns. In a notebook it shows its contact sheet.

    Attributes:
        images: The files to label, in the order of their choice.
        n_images: How many images of the folder could be read.
        n_skipped: How many of those the model has seen with a mask, or are related to such.
        faults: Those of the files that were left out, since they can't be read or predicted.
    """

    folder: Path
    chosen: list[Suggestion]
    n_images: int
    n_skipped: int
    faults: list[Fault]

    @property
    def images(self) -> list[Path]:
        return [suggestion.files[0] for suggestion in self.chosen]

    def copy_to(self, folder: PathLike) -> None:
        """Copy the images into a folder, with their subfolders.

        Args:
            folder: It may hold other files. None is replaced.
        """
        files = (file for suggestion in self.chosen for file in suggestion.files)
        for file, copy in check_copies(files, self.folder, Path(folder)).items():
            with file.open("rb") as source, atomic_write(copy) as target:
                shutil.copyfileobj(source, target)

    def report(self, path: PathLike) -> Path:
        """Write the contact sheet as one HTML page, and return its path.

        Args:
            path: The file. Only an earlier sheet is replaced.
        """
        claim({Path(path): SHEET})
        write_text(path, self._page())
        return Path(path)

    def _page(self) -> str:
        names = [image.relative_to(self.folder).as_posix() for image in self.images]
        return TEMPLATES.get_template("suggest.html").render(
            title="Images to label",
            generator=_GENERATOR,
            pictures=zip(names, (suggestion.thumbnail for suggestion in self.chosen), strict=True),
            summary=repr(self),
        )

    def __repr__(self) -> str:
        text = f"Chose {len(self.chosen)} of {self.n_images:,} images, to be as varied as can be."
        skipped = f" {self.n_skipped:,} are among the model's labelled images, or related to them."
        return text + skipped * bool(self.n_skipped)

    def _repr_html_(self) -> str:
        return framed(self._page())
