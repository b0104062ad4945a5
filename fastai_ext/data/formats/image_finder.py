"""Find the images that annotation files name, wherever in the data set they have been put."""

import operator
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path

from fastai_ext.base.tables import name_spellings
from fastai_ext.data.formats.layout import split_name
from fastai_ext.data.listing import list_pictures
from fastai_ext.errors import DataError, Fault

__all__ = ["ImageFinder", "split_in"]

_Parts = tuple[str, ...]
_FEW = 8  # more images of one name than this are looked up by their folders
_IMAGE_FOLDER = re.compile(r"(?i)(jpeg|png|(train|val|valid|test)[_-]?)?(images?|imgs?)")


@lru_cache(maxsize=4096)
def split_in(*names: str) -> str | None:
    """Return the split in the last name that has one, such as `instances_val2017`."""
    for name in reversed(names):
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
        splits = {split_name(word) for word in words if word.lower() != "dev"} - {None}
        if len(splits) == 1:
            return splits.pop()
    return None


def _key(name: str) -> str:
    # macOS stores an accent apart from its letter, and Windows doesn't mind the case.
    return unicodedata.normalize("NFC", name).lower()


def _shared(first: Iterable[str], second: Iterable[str]) -> int:
    """Count the names with which two paths both begin."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


@lru_cache(maxsize=4096)
def _are_siblings(first: str, second: str) -> bool:
    """Return whether two folders' names differ in their numbers alone, and name no split."""
    one, other = (re.sub(r"\d+", "0", _key(name)) for name in (first, second))
    return one == other and _key(first) != _key(second) and not split_name(first)


class ImageFinder:
    """The images under `root`, or only those in the folders that the user calls `images`."""

    def __init__(self, root: Path, images: str | None, not_splits: Collection[str] = ()) -> None:
        self.root, self.images = root, images
        self.not_splits = not_splits  # the annotation files whose own names name no split
        self._crowds: dict[int, dict[tuple[_Parts, _Parts], list[Path]]] = {}

    @cached_property
    def _files(self) -> list[Path]:
        if self.images is None:
            return list_pictures(self.root)
        if (self.root / self.images).is_dir():
            return list_pictures(self.root / self.images)
        if files := [path for path in list_pictures(self.root) if self.is_chosen(path)]:
            return files
        finding = f"has no folder {self.images!r} with images"
        raise DataError([Fault(str(self.root), finding, "Correct images=, or leave it out.")])

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        """The files by their names, and by their stems."""
        files = defaultdict(list)
        for path in self._files:
            files[name := _key(path.name)].append(path)
            files[name.rpartition(".")[0]].append(path)
        return files

    @cached_property
    def _by_path(self) -> dict[str, Path]:
        return {os.path.normpath(path): path for path in self._files}

    @cached_property
    def _splits(self) -> set[str | None]:
        return set(map(self.split_of, self._files))

    def _folders(self, path: Path) -> tuple[str, ...]:
        return path.parts[_shared(path.parts[:-1], self.root.parts) : -1]

    def is_chosen(self, image: Path) -> bool:
        """Return whether an image is in a folder that `images` names."""
        wanted = Path(self.images or "").as_posix()
        return self.images is None or f"/{wanted}/" in "/".join(["", *self._folders(image), ""])

    def split_of(self, path: Path) -> str | None:
        """Return the split that a file's folders name. "crash test" and the like name none."""
        return _folder_split(self._folders(path))

    def split_named_by(self, file: Path) -> str | None:
        """Return the split of an annotation file, by its own name or else its folders'."""
        named = None if file.name in self.not_splits else split_in(file.stem)
        return named or self.split_of(file)

    def pair_name(self, image: Path, is_early: bool = False) -> str:
        """Return an image's path within its split's folder of images, less the extension."""
        # The name decides the split, so it mustn't depend on the path by which the set is opened.
        if image.is_absolute() and not (is_early or image.is_relative_to(self.root)):
            image = self.root / os.path.relpath(image, os.path.realpath(self.root))
        kept = (
            name
            for name in self._folders(image)
            if not (name == ".." or split_name(name) or _IMAGE_FOLDER.fullmatch(name))
        )
        return unicodedata.normalize("NFC", "/".join([*kept, image.stem]))

    def beside(self, named: set[Path]) -> list[Path]:
        """Return the other images in the folders of those that are `named`."""
        folders = {path.parts[:-1] for path in named}
        return [path for path in self._files if path.parts[:-1] in folders and path not in named]

    def find(self, name: str, file: Path, split: str | None) -> Path | None:
        """Return the image that an annotation `file` of a `split` calls `name`, if it is there.

        Raises:
            DataError: Several images fit equally well.
        """
        *folders, last = name.replace("\\", "/").split("/")
        named = (self._by_name.get(_key(spelling)) for spelling in name_spellings(last))
        exact = os.path.normpath(os.path.join(file.parent, *folders, last))
        found = next(filter(None, named), [])
        for nearest in self._nearest(found, exact, folders, file):
            found = self._allowed(nearest, folders, split)
            if any(
                split in (None, self.split_of(path)) or split not in self._splits for path in found
            ):
                break
        if len(found) < 2:
            return found[0] if found else None

        def fit(path: Path) -> tuple[int, ...]:
            return (
                os.path.normpath(path) == exact,
                _shared(map(_key, path.parts[-2::-1]), map(_key, folders[::-1])),
                split is not None and self.split_of(path) == split,
                _shared(path.parts[:-1], file.parts[:-1]),
                path.parent == file.parent,
                any(map(_IMAGE_FOLDER.fullmatch, self._folders(path))),
                last == path.name,
                last == path.stem,
            )

        best, second, *_ = sorted(found, key=fit, reverse=True)
        if fit(best) == fit(second):
            finding = f"names {name}, which could be {best} or {second}"
            raise DataError([Fault(str(file), finding, "Name the images' folder with images=.")])
        return best

    def _allowed(self, found: list[Path], folders: list[str], split: str | None) -> list[Path]:
        if split and split in self._splits:  # another split's 0001.jpg is another picture
            allowed = (None, split, _folder_split(tuple(folders)))
            found = [path for path in found if self.split_of(path) in allowed]
        if folders:  # seq2/0001.jpg isn't the seq1/0001.jpg that is missing
            found = [path for path in found if not _are_siblings(folders[-1], path.parent.name)]
        return found

    def _nearest(
        self, found: list[Path], exact: str, folders: list[str], file: Path
    ) -> Iterator[list[Path]]:
        """Yield ever more of the images of one name, so that thousands needn't all be compared."""
        if len(found) > _FEW:
            if exact in self._by_path:
                yield [self._by_path[exact]]
            if (crowd := self._crowds.get(id(found))) is None:
                crowd = self._crowds[id(found)] = defaultdict(list)
                for path in found:
                    for place in _places(self._folders(path), self._folders(path)):
                        crowd[place].append(path)
            yield from (crowd[it] for it in _places(folders, self._folders(file)) if it in crowd)
        yield found


def _places(named: Iterable[str], near: _Parts) -> Iterator[tuple[_Parts, _Parts]]:
    """Yield each end of one path with each beginning of another, from the longest."""
    folders = tuple(map(_key, named))
    for start in range(len(folders) + 1):
        yield from ((folders[start:], near[:stop]) for stop in range(len(near), -1, -1))


@lru_cache(maxsize=4096)
def _folder_split(folders: tuple[str, ...]) -> str | None:
    words = r"(?i)images?|imgs?|labels?|annotations?|anns?|jsons?|data|v?\d+$"
    bare = (re.sub(words, "", name).strip("_- ") for name in reversed(folders))
    return next(filter(None, map(split_name, bare)), None)
