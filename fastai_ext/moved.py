"""Where the classes and functions are now that a release's pickles name.

An exported Learner, or a pickled model or Predictor, names each class by the module that had it
then. `register` puts a stand-in for each such module into `sys.modules`, so that a plain
`torch.load` finds them. A stand-in imports nothing until it is asked for a name.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

__all__ = ["names_once_in", "register"]

# Each module that is gone, and the one that has its private names. Public ones are always found.
_MODULES = {
    "bunch.adapter": "adapter",
    "bunch.collates": "collates",
    "bunch.segmentation": "bunch",
    "callbacks.columns": "callbacks.learner_metrics",
    "callbacks.model": "callbacks.bn_freeze",
    "callbacks.segmentation": "callbacks.confusion",
    "callbacks.timing": "callbacks.data_time",
    "data.augment": "data.loading.augment",
    "data.cache": "data.loading.cache",
    "data.labels": "data.label_scheme",
    "data.labels.reader": "data.label_scheme",
    "data.pairing": "data.pair",
    "data.pipeline": "data.loading.pipeline",
    "data.sampling": "data.loading.sampling",
    "data.workers": "data.loading.workers",
    "experiment": "runs",
    "experiment.components": "config.network",
    "experiment.learner": "config.build",
    "experiment.schema": "config.schema",
    "models.convolution": "models.decoder",
    "ops": "base.ops",
    "preprocessing": "imaging.preprocessing",
    "training": "loop",
    "training.checkpointer": "callbacks.checkpointer",
    "training.driver": "driver",
    "training.logger": "callbacks.run_logger",
    "training.result": "driver",
}
# Private names that changed.
_NAMES = {
    "Conv3x3": "torch.nn:Conv2d",
    "Facts": "fastai_ext.data.scan:SampleStats",
    "LabelReader": "fastai_ext.data.label_scheme:LabelScheme",
    "_Fitted": "fastai_ext.losses.custom:CustomLoss",
    "_bare_logits": "fastai_ext.models.foreign:unwrap_logits",
}


def names_once_in(module: str, successor: str | None = None) -> Callable[[str], Any]:
    """Return the `__getattr__` of a module that had names which are now elsewhere."""

    def find(name: str) -> Any:
        package = import_module("fastai_ext")
        if name in _NAMES:
            return resolve_name(_NAMES[name])
        if name in package.__all__:
            return getattr(package, name)
        if successor is None or name.startswith("__"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return resolve_name(f"fastai_ext.{successor}:{name}")

    return find


def register() -> None:
    """Let pickle import the modules that are gone."""
    for old, successor in _MODULES.items():
        module = sys.modules[f"fastai_ext.{old}"] = ModuleType(f"fastai_ext.{old}")
        vars(module)["__getattr__"] = names_once_in(module.__name__, successor)
