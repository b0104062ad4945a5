"""Read a config from YAML and overrides, and explain what is wrong with one."""

import os
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fastai_ext.base.files import PathLike
from fastai_ext.config.imports import anchored_target
from fastai_ext.config.migrations import VERSION, upgraded
from fastai_ext.config.schema import KEYS, Config, KeyTag, Section, section_of
from fastai_ext.config.yaml_text import DEEPEST, dump_yaml, parse_yaml, read_yaml
from fastai_ext.errors import ConfigError, printable, suggestion

__all__ = [
    "as_json",
    "config_from",
    "config_of",
    "given_values",
    "load_config",
    "overridden_values",
    "to_yaml",
    "values_of",
    "with_values",
]

_NOT_PATHS = ("auto", "none")  # keywords, where a key may also be a path
_MISTAKES_SHOWN = 20
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 200


def _anchored(value: Any, folder: Path, location: tuple[Any, ...] = ()) -> Any:
    """Make the paths in the raw value of the key at `location` absolute, starting from `folder`."""
    if _section_at(location):
        if isinstance(value, dict):
            return {
                name: _anchored(item, folder, (*location, name)) for name, item in value.items()
            }
        if isinstance(value, list):
            return [_anchored(item, folder, location) for item in value]
    elif isinstance(value, list) and location == ("data", "path"):
        return [_anchored(item, folder, location) for item in value]
    elif isinstance(value, str):
        tags = _tags_at(location)
        if "\0" in value and (KeyTag.CODE in tags or KeyTag.PATH in tags):
            raise ValueError(f"{location[-1]} has a NUL character, as no path does. Remove it.")
        if KeyTag.CODE in tags:
            return anchored_target(value, folder)
        if KeyTag.PATH in tags and value not in _NOT_PATHS:
            return Path(os.path.abspath(folder / os.path.expanduser(value)))
        source, _, place = value.partition(":")
        if KeyTag.MAY_NAME_FOLDER in tags and source in ("transformers", "local-dir") and place:
            local = os.path.abspath(folder / os.path.expanduser(place))
            return f"{source}:{local}" if os.path.isdir(local) else value
    return value


def _apply(raw: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    origin = printable(override if len(override) <= 80 else f"{override[:77]}...")
    if not equals:
        raise ConfigError(f"{origin!r} is not an override. Write it as key.path=value.")
    *parents, leaf = location = tuple(key.split("."))
    if len(location) > DEEPEST:
        raise ConfigError(f"{origin}: keys are nested over {DEEPEST} deep. Flatten them.")
    is_path = KeyTag.PATH in _tags_at(location) and not text.startswith("[") and text != "null"
    is_text = KeyTag.TEXT in _tags_at(location) and text[:1] not in "'\"" and text != "null"
    for name in parents:
        if raw.get(name) is None:
            raw[name] = {}
        if not isinstance(raw := raw[name], dict):
            raise ConfigError(f"{origin}: {name} is a value, and has no keys. Set it as a whole.")
    value = text if is_path or is_text else parse_yaml(text, origin)
    try:
        raw[leaf] = _anchored(value, Path.cwd(), location)
    except ValueError as error:
        raise ConfigError(f"{origin}: {error}") from None


def overridden_values(overrides: Sequence[str]) -> dict[str, Any]:
    """Return what overrides give each key that they set, in whole or in part."""
    raw: dict[str, Any] = {}
    for override in overrides:
        _apply(raw, override)
    return dict(_flattened(raw))


def load_config(path: PathLike | None = None, overrides: Sequence[str] = ()) -> Config:
    """Read and check the settings of a run. The manual lists them under "Config keys".

    Args:
        path: A YAML file. Paths in it are relative to its folder. None starts from the defaults.
        overrides: Settings such as `"optimizer.lr=1e-3"`, which win over the file. Paths in them
            are relative to the working directory.

    Returns:
        A frozen config for `build_learner` and `fit_options`, with every key as an attribute.

    Raises:
        ConfigError: The file is missing, too large or no YAML, or a key or a value is invalid.
    """
    if path is None:
        return _validated({}, overrides, None)
    if not os.path.isfile(path):
        raise ConfigError(f"There is no config file at {path}. Check the path.")
    return config_from(read_yaml(Path(path)), Path(path), overrides)


def config_from(raw: Any, path: Path, overrides: Sequence[str] = ()) -> Config:
    """Do the work of `load_config`, for the YAML value `raw` of the file `path`."""
    if not isinstance(raw := raw or {}, dict):
        raise ConfigError(f"{path} must hold keys and values, such as `epochs: 10`.")
    try:
        raw = upgraded(_anchored(raw, path.parent))
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    return _validated(raw, overrides, path)


def _validated(raw: dict[str, Any], overrides: Sequence[str], path: Path | None) -> Config:
    for override in overrides:
        _apply(raw, override)
    # A heading with everything under it commented out is an empty section.
    raw = {key: value for key, value in raw.items() if value is not None or not _section_at((key,))}
    try:
        return Config.model_validate(raw)
    except ValidationError as error:
        typed = tuple(f"{key}." for key in overridden_values(overrides))
        lines = [
            f"{path}: {text}" if path and not f"{key}.".startswith(typed) else text
            for key, text in islice(_explanations(error), _MISTAKES_SHOWN)
        ]
        raise ConfigError("\n".join(map(printable, lines))) from None


def _section_at(location: Sequence[Any]) -> type[Section] | None:
    """Return the section at a location such as `("callbacks", 0)`, if there is one."""
    section: type[Section] | None = Config
    for name in location:
        if section and not isinstance(name, int):
            field = section.model_fields.get(name)
            section = section_of(field) if field else None
    return section


def _tags_at(location: Sequence[Any]) -> list[Any]:
    """Return what the key at `location` declares, or nothing for an unknown key."""
    section = _section_at(location[:-1])
    field = section.model_fields.get(location[-1]) if section else None
    return field.metadata if field else []


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and not prefix:
            yield from _flattened(value, f"{name}.")
        else:
            yield f"{prefix}{name}", value


def _explanations(error: ValidationError) -> Iterator[tuple[str, str]]:
    """Yield each wrong key, and what is wrong with it."""
    wrong: dict[str, tuple[Any, list[str]]] = {}
    for fault in error.errors():
        location = tuple(part[:80] if isinstance(part, str) else part for part in fault["loc"])
        # Past the key, pydantic's location names the member of a union that it tried.
        depth = max((n for n in range(len(location)) if _section_at(location[:n])), default=0)
        key = ".".join(map(str, location[: depth + 1])) or "A key"
        if fault["type"] in ("extra_forbidden", "invalid_key"):
            yield key, f"{key} is not a key. {_nearest_key(location)}"
        elif fault["type"] == "missing" and depth + 1 == len(location):
            yield key, f"{key} is missing."
        else:
            allowed = re.sub(
                r"^(Input should be |Value error, )| or instance of \w+|, unable to .*",
                "",
                fault["msg"][:400],
            )
            wrong.setdefault(key, (fault["input"], []))[1].append(allowed)
    for key, (value, allowed_values) in wrong.items():
        allowed = ", or ".join(dict.fromkeys(allowed_values)).rstrip(".")
        shown = _BRIEF.repr(str(value) if isinstance(value, Path) else value)
        yield key, f"{key} can't be {shown}. Allowed: {allowed}."


def _nearest_key(location: Sequence[Any]) -> str:
    """Suggest a key of exactly that name from another section, or else a similar one."""
    *parents, name = map(str, location)
    if elsewhere := [key for key in KEYS if key.rpartition(".")[2] == name]:
        return f"Did you mean {' or '.join(map(repr, elsewhere))}?"
    section = _section_at(location[:-1]) or Config
    prefix = "".join(f"{parent}." for parent in parents)
    nearest = get_close_matches(name, section.model_fields, n=1)
    if nearest:
        return f"Did you mean {prefix + nearest[0]!r}?"
    return suggestion(
        prefix + name, [prefix + key for key in section.model_fields] if parents else KEYS
    )


def to_yaml(config: Config) -> str:
    """Return every key of `config`, as a file that `load_config` reads back the same."""
    return dump_yaml({"version": VERSION} | config.model_dump())


def as_json(value: Any) -> Any:
    """Return a key's value as JSON gives it back, to store or to compare.

    pydantic's own JSON mode fails on a path that isn't UTF-8, and on bytes in a user's `args`.
    """
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, set):
        return sorted(map(as_json, value), key=str)
    is_plain = isinstance(value, str | int | float | None) and value == value  # NaN isn't
    return value if is_plain else str(value)


def values_of(config: Config) -> dict[str, Any]:
    """Return every key's value, by its dotted name."""
    return dict(_flattened(config.model_dump()))


def given_values(config: Config) -> dict[str, Any]:
    """Return the values of the keys that a file or an override set."""
    return dict(_flattened(config.model_dump(exclude_unset=True)))


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Return `config` with other values for some keys, as `values_of` gives them."""
    return config_of(values_of(config) | dict(values))


def config_of(values: Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Return the config that sets these dotted keys alone, and then the overrides."""
    raw: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (raw.setdefault(section, {}) if section else raw)[name] = value
    return _validated(raw, overrides, None)
