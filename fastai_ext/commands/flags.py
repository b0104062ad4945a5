"""Turn the flags that several commands share into the library's values."""

import os
from argparse import Namespace
from pathlib import Path

from fastai_ext.commands.named_data import data_overrides
from fastai_ext.errors import ConfigError
from fastai_ext.inference.options import PredictOptions
from fastai_ext.runs.scoring import DataRequest

__all__ = ["data_override", "data_request", "file_and_overrides", "predict_options"]


def predict_options(args: Namespace) -> PredictOptions:
    """Return what --flip, --scales, --window, --overlap and --size ask for."""
    return PredictOptions(args.flip, args.scales, args.window, args.overlap, args.size)


def data_request(args: Namespace) -> DataRequest:
    """Return what --data, --set and --split ask for."""
    return DataRequest(args.data, data_overrides(args), args.split)


def data_override(*paths: Path) -> str:
    """Return the override that names these data sets."""
    places = [os.path.abspath(path.expanduser()) for path in paths]  # "[a]" and "null" stay names
    if len(places) == 1:
        return f"data.path={places[0]}"
    # Python's escapes are YAML's too.
    escaped = (place.encode("unicode_escape").decode().replace('"', r"\"") for place in places)
    return 'data.path=["' + '", "'.join(escaped) + '"]'


def file_and_overrides(args: Namespace) -> tuple[Path | None, list[str]]:
    """Return the config file and the overrides of a command that trains."""
    files = [word for word in args.settings if "=" not in word or os.path.isfile(word)]
    if len(files) > 1:
        raise ConfigError(f"Expected one config file, and settings as key=value, but got {files}.")
    if files and os.path.isdir(files[0]):
        raise ConfigError(
            f"{files[0]} is a folder, not a config file. For data, write --data {files[0]}."
        )
    flags = {"epochs": args.epochs, "data.size": args.size, "time": vars(args).get("time")}
    for key in ("unlabelled", "teacher"):
        flags[key] = (path := vars(args).get(key)) and os.path.abspath(path.expanduser())
    overrides = [] if args.data is None else [data_override(*args.data)]
    overrides += [f"{key}={value}" for key, value in flags.items() if value is not None]
    overrides += [word for word in args.settings if word not in files]
    return Path(files[0]) if files else None, overrides
