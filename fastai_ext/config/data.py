"""Open the data set that a config names."""

from pathlib import Path

from fastai_ext.config.imports import call_import
from fastai_ext.config.schema import Config, KeyTag, values_with
from fastai_ext.data.dataset import SegmentationData, open_for_model, with_checked_splits
from fastai_ext.data.joining import join_datasets, options_for_each
from fastai_ext.data.manifest import DataOptions, Decoder
from fastai_ext.errors import ConfigError, NoDataError

__all__ = ["data_options", "data_roots", "decoder_of", "open_data"]


def data_options(config: Config) -> DataOptions:
    """Return how the data is read. `seed` isn't passed on, so other seeds have the same split."""
    return DataOptions(**values_with(config, KeyTag.FOR_OPEN_DATASET))


def data_roots(config: Config) -> list[Path]:
    """Return the places that `data.path` names: none, one or several."""
    path = config.data.path
    return path if isinstance(path, list) else [] if path is None else [path]


def decoder_of(config: Config) -> Decoder:
    """Return how the config's model reads image files."""
    return "pillow_rgb" if config.model.in_channels == "rgb" else "auto"


def open_data(config: Config) -> SegmentationData:
    """Discover the config's data set, or call the user's code for it."""
    if config.data.custom is None:
        if not (roots := data_roots(config)):
            raise NoDataError("No data was named. Set data.path.")
        each = zip(roots, options_for_each(roots, data_options(config)), strict=True)
        return join_datasets(*(open_for_model(*one, decoder=decoder_of(config)) for one in each))
    if config.data.fold is not None or config.data.group is not None:
        raise ConfigError(
            "data.fold and data.group can't apply to data.custom, which makes its own splits. "
            "Pass them to open_dataset in that code, through its args."
        )
    dataset = call_import(config.data.custom, "data.custom", root=config.data.path)
    if not isinstance(dataset, SegmentationData):
        raise ConfigError(
            f"data.custom returned a {type(dataset).__name__}. Return "
            'SegmentationData({"train": ..., "val": ...}, classes).'
        )
    return with_checked_splits(dataset)
