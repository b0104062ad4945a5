"""The files that a config names, and what becomes of them when folders move."""

import filecmp
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastai_ext.config.load import values_of, with_values
from fastai_ext.config.schema import CODE_KEYS, Config, KeyTag, keys_with

__all__ = ["LOCATION_KEYS", "as_moved", "relocated"]

LOCATION_KEYS = [*keys_with(KeyTag.PATH), *CODE_KEYS]


def _with_paths(config: Config, change: Callable[[str, Path], Path]) -> Config:
    """Replace each path, and each file of the user's code, by `change(key, path)`."""

    def changed(key: str, value: Any) -> Any:
        if isinstance(value, Path):
            return change(key, value)
        if isinstance(value, list):
            return [changed(f"{key}.{index}", item) for index, item in enumerate(value)]
        if isinstance(value, dict):
            file, _, name = value["target"].rpartition(":")
            if file.endswith(".py"):
                return value | {"target": f"{change(key, Path(file))}:{name}"}
        return value

    values = values_of(config)
    return with_values(config, {key: changed(key, values[key]) for key in LOCATION_KEYS})


def relocated(config: Config, old: Path, new: Path) -> Config:
    """Find the files that are gone because they moved with their run, from `old` to `new`."""

    def place(key: str, path: Path) -> Path:
        if os.path.exists(path) or path.anchor != old.anchor:  # or on another drive
            return path
        moved = Path(os.path.abspath(new / os.path.relpath(path, old)))
        return moved if os.path.exists(moved) else path

    return _with_paths(config, place)


def as_moved(before: Config, now: Config) -> Config:
    """Return `before`, with the places at which `now` has the same files.

    The data always takes its new place, because its pairs are compared one by one.
    """
    places: dict[str, Path] = {}
    _with_paths(now, places.setdefault)

    def place(key: str, old: Path) -> Path:
        new = places.get(key, old)
        if key.startswith("data.path") or new == old:
            return new
        if not os.path.exists(old):  # the classes in a class file are compared later
            return new if new.name == old.name or key == "data.classes" else old
        is_same = os.path.exists(new) and (old.samefile(new) or filecmp.cmp(old, new, False))
        return new if is_same else old

    return _with_paths(before, place)
