"""Read a config from YAML and overrides, and explain what is wrong with one."""

import os
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from fastai_ext.checkpoints.policy import Change, MayChange
from fastai_ext.errors import ConfigError, suggestion
from fastai_ext.experiment.facts import Fact
from fastai_ext.experiment.imports import anchored_target
from fastai_ext.experiment.schema import KEYS, LATER_KEYS, Config, Section, keys_with, section_of
from fastai_ext.files import PathLike
from fastai_ext.tables import read_text

__all__ = ["changes", "given_settings", "load_config", "to_yaml", "with_run_values"]

_NOT_PATHS = ("auto", "none")  # keywords, where a key may also be a path


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, where PyYAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-4 for text, which a user's own `args` would receive as such.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _parse(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", error)
        raise ConfigError(
            f"{origin}{place}: {problem}. Write YAML as `key: value`, indented with spaces."
        ) from None


def _anchored(value: Any, folder: Path, location: tuple[Any, ...] = ()) -> Any:
    """Make the paths in the raw value of the key at `location` absolute, starting from `folder`."""
    if _section_at(location):
        if isinstance(value, dict):
            return {
                name: _anchored(item, folder, (*location, name)) for name, item in value.items()
            }
        if isinstance(value, list):
            return [_anchored(item, folder, location) for item in value]
    elif isinstance(value, str):
        facts = _facts_at(location)
        if Fact.CODE in facts:
            return anchored_target(value, folder)
        if Fact.PATH in facts and value not in _NOT_PATHS:
            return os.path.abspath(folder / os.path.expanduser(value))
    return value


def _fill_later_keys(raw: dict[str, Any]) -> None:
    """Give a saved config, recognised by having every original key, the earlier behaviour."""
    if KEYS.keys() - LATER_KEYS.keys() <= dict(_flattened(raw)).keys():
        for key, value in LATER_KEYS.items():
            section, _, name = key.rpartition(".")
            (raw.setdefault(section, {}) if section else raw).setdefault(name, value)


def _apply(raw: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise ConfigError(f"{override!r} is not an override. Write it as key.path=value.")
    *parents, leaf = location = tuple(key.split("."))
    is_path = Fact.PATH in _facts_at(location) and not text.startswith("[") and text != "null"
    for name in parents:
        if raw.get(name) is None:
            raw[name] = {}
        if not isinstance(raw := raw[name], dict):
            raise ConfigError(f"{override}: {name} is a value, and has no keys. Set it as a whole.")
    raw[leaf] = _anchored(text if is_path else _parse(text, override), Path.cwd(), location)


def load_config(path: PathLike | None = None, overrides: Sequence[str] = ()) -> Config:
    """Read and check the settings of a run. docs/config.md lists the keys.

    Args:
        path: A YAML file. Paths in it are relative to its folder. None starts from the defaults.
        overrides: Settings such as `"optimizer.lr=1e-3"`, which win over the file. Paths in them
            are relative to the working directory.

    Returns:
        A frozen config for `build_learner` and `fit_options`, with every key as an attribute.

    Raises:
        ConfigError: The file is missing or isn't YAML, or a key or a value is invalid.
    """
    raw: Any = {}
    if path is not None:
        if not Path(path).is_file():
            raise ConfigError(f"There is no config file at {path}. Check the path.")
        raw = _parse(read_text(Path(path)), str(path)) or {}
        if not isinstance(raw, dict):
            raise ConfigError(f"{path} must hold keys and values, such as `epochs: 10`.")
        raw = _anchored(raw, Path(path).parent)
        _fill_later_keys(raw)
    for override in overrides:
        _apply(raw, override)
    # A heading with everything under it commented out is an empty section.
    raw = {key: value for key, value in raw.items() if value is not None or not _section_at((key,))}
    try:
        return Config.model_validate(raw)
    except ValidationError as error:
        raise ConfigError("\n".join(_explanations(error))) from None


def _section_at(location: Sequence[Any]) -> type[Section] | None:
    """Return the section at a location such as `("callbacks", 0)`, if there is one."""
    section: type[Section] | None = Config
    for name in location:
        if section and not isinstance(name, int):
            field = section.model_fields.get(name)
            section = section_of(field) if field else None
    return section


def _facts_at(location: Sequence[Any]) -> list[Any]:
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


def _values(config: Config, *, exclude_unset: bool = False) -> dict[str, Any]:
    return dict(_flattened(config.model_dump(mode="json", exclude_unset=exclude_unset)))


def _explanations(error: ValidationError) -> Iterator[str]:
    wrong: dict[str, tuple[Any, list[str]]] = {}
    for fault in error.errors():
        location = fault["loc"]
        # Past the key, pydantic's location names the member of a union that it tried.
        depth = max(n for n in range(len(location)) if _section_at(location[:n]))
        key = ".".join(map(str, location[: depth + 1]))
        if fault["type"] == "extra_forbidden":
            yield f"{key} is not a key. {_nearest_key(location)}"
        elif fault["type"] == "missing" and depth + 1 == len(location):
            yield f"{key} is missing."
        else:
            allowed = re.sub(
                r"^(Input should be |Value error, )| or instance of \w+|, unable to .*",
                "",
                fault["msg"],
            )
            wrong.setdefault(key, (fault["input"], []))[1].append(allowed)
    for key, (value, allowed_values) in wrong.items():
        allowed = ", or ".join(dict.fromkeys(allowed_values)).rstrip(".")
        yield f"{key} can't be {value!r}. Allowed: {allowed}."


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
    """Return every key of `config`, as a file that `load_config` reads."""
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def given_settings(config: Config) -> dict[str, Any]:
    """Return the keys that a file or an override set, with their values."""
    return _values(config, exclude_unset=True)


def _fixed_keys() -> list[str]:
    """Return the keys that must not change when a run resumes."""
    free = keys_with(Fact.FREE_ON_RESUME)
    return [key for key in KEYS if key not in free]


def with_run_values(config: Config, run: Config, given_then: dict[str, Any]) -> Config:
    """Return `config`, with the run's own value for each key that the user hasn't changed since.

    So a run resumes unchanged after an upgrade that changes a default or the meaning of `auto`.

    Args:
        config: The config that is asked for now.
        run: The resolved config that the run saved.
        given_then: The `given_settings` of the command that began the run.
    """
    given, unset = given_settings(config), object()
    merged, stored = config.model_dump(), run.model_dump()
    for key in _fixed_keys():
        if given.get(key, unset) == given_then.get(key, unset):
            section, _, name = key.rpartition(".")
            (merged[section] if section else merged)[name] = stored.get(section, stored)[name]
    return Config.model_validate(merged)


def changes(before: Config, now: Config) -> list[Change]:
    """Pair each key's two values, for the policy on continuing a run."""
    old, new, free = _values(before), _values(now), keys_with(Fact.FREE_ON_RESUME)
    return [
        Change(key, old[key], new[key], MayChange.ALWAYS if key in free else MayChange.NEVER)
        for key in KEYS
    ]
