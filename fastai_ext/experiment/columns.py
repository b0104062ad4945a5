"""The columns of scores that a config asks for, and the one that a new run monitors."""

from collections.abc import Container
from pathlib import Path

from fastai_ext.base.tables import plain
from fastai_ext.checkpoints.format import read_monitor
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.errors import ConfigError, InputError
from fastai_ext.evaluation.score_names import class_columns, find_column, find_columns
from fastai_ext.experiment.schema import Config
from fastai_ext.inference.decision import object_class

__all__ = ["extra_columns", "has_monitored", "with_object_as_monitor"]

_SCORES = ("miou", "pixel_acc", "mean_acc")
_OTHERS = ("epoch", "train_loss", "valid_loss", "data_time_s", "grad_norm", "time")


def _monitored(config: Config, classes: list[str]) -> list[str]:
    """Return the monitor's column, if it has to be added."""
    monitor = config.monitor
    # A user's callback may add a column of any name, and its runs must not get a second one.
    if plain(monitor) in map(plain, _SCORES + _OTHERS) or (config.callbacks and "/" not in monitor):
        return []
    try:
        [column] = find_column(monitor, classes)
    except InputError as error:
        if config.callbacks:  # the fit refuses it, unless one of them adds it
            return []
        raise ConfigError(f"monitor: {error} It can also be train_loss or valid_loss.") from None
    if column == "tuned_threshold":
        raise ConfigError("monitor: no tuned_threshold is better than another. Use tuned_iou.")
    return [column]


def extra_columns(config: Config, classes: list[str]) -> list[str]:
    """Return the columns of `metrics` and `monitor` that not every run has."""
    names = [name for name in config.metrics if plain(name) not in map(plain, _SCORES)]
    try:
        columns = find_columns(names, classes)
    except InputError as error:
        raise ConfigError(f"metrics: {error}") from None
    return list(dict.fromkeys([*columns, *_monitored(config, classes)]))


def has_monitored(folder: Path, column: str) -> bool:
    """Return whether a run with checkpoints in `folder` chose its best epoch by `column`."""
    return any(read_monitor(path) == column for path in folder.glob("*.pth"))


def with_object_as_monitor(
    config: Config, dataset: SegmentationData, given: Container[str]
) -> Config:
    """Monitor the object's IoU if there are two classes, unless the user has chosen a monitor."""
    index = object_class(dataset.classes)
    if index is None or "monitor" in given or config.monitor != Config().monitor:
        return config
    if "val" not in dataset.splits or not checked_split(dataset, "val").class_pixels()[index]:
        return config  # no epoch would be the best
    column = list(class_columns("iou", dataset.classes))[index]
    return config.model_copy(update={"monitor": column})
