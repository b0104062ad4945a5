"""Open the DATA that `check` and `convert` name."""

from argparse import Namespace

from fastai_ext.data.dataset import SegmentationData, open_for_model
from fastai_ext.data.manifest import DataOptions

__all__ = ["data_overrides", "named_data"]


def data_overrides(args: Namespace) -> list[str]:
    """Return the command's settings as keys of `data`."""
    return [word if word.startswith("data.") else f"data.{word}" for word in args.settings]


def named_data(args: Namespace) -> SegmentationData:
    """Open DATA, under the `data.KEY=VALUE` words."""
    if not args.settings:
        return open_for_model(args.data, DataOptions())
    # Only now, since a config knows the models, whose libraries take seconds to import.
    from fastai_ext.config.data import data_options
    from fastai_ext.config.load import load_config

    return open_for_model(args.data, data_options(load_config(None, data_overrides(args))))
