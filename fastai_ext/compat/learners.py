"""Patches for the Learner's tools: `summary`, saving and the trackers."""

from functools import partial, wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from fastai_ext.compat.patch import Patch, is_wrapped, replace_everywhere
from fastai_ext.metrics.direction import stated_direction

__all__ = ["PATCHES"]


def _skips_weights(hooks: Any) -> bool:
    model = nn.Sequential(nn.Identity())
    model.weight = nn.Parameter(torch.zeros(1))
    return hooks.layers_info(model)[-1].OutputSize is None


def _count_every_weight(hooks: Any) -> None:
    original = hooks.layers_info

    @wraps(original)
    def layers_info(m: Any) -> list[Any]:
        rows = original(m)
        layers = hooks.flatten_model(m.model if isinstance(m, hooks.Learner) else m)
        pairs = list(zip(rows, layers, strict=True))
        called = [layer for row, layer in pairs if row.OutputSize is not None]
        counted = {weight for layer in called for weight in layer.parameters()}
        for place, (row, layer) in enumerate(pairs):
            # A parent may use a layer's weights without calling it.
            if row.OutputSize is None and (weights := set(layer.parameters()) - counted):
                counted |= weights
                size = sum(weight.numel() for weight in weights)
                trains = any(weight.requires_grad for weight in weights)
                rows[place] = row._replace(OutputSize=(), Params=size, Trainable=trains)
        return rows

    replace_everywhere(hooks, "layers_info", layers_info)


def _make_folders(basic_train: Any) -> None:
    try_save, save = basic_train.try_save, basic_train.Learner.save

    @wraps(try_save)
    def try_save_anywhere(state: Any, path: Any = None, file: Any = None) -> None:
        if basic_train.is_pathlike(file):
            Path(path, file).parent.mkdir(parents=True, exist_ok=True)
        try_save(state, path, file)

    @wraps(save)
    def save_anywhere(self: Any, file: Any = None, *args: Any, **kwargs: Any) -> Any:
        if basic_train.is_pathlike(file):
            self._test_writeable_path()
            Path(self.path, self.model_dir, file).parent.mkdir(parents=True, exist_ok=True)
        return save(self, file, *args, **kwargs)

    replace_everywhere(basic_train, "try_save", try_save_anywhere)
    basic_train.Learner.save = save_anywhere


def _half_if_the_model_is(model: nn.Module, batch: Any) -> Any:
    """Cast the batch to fp16 if the model is. A program may call `model.float()` at any time."""
    from fastai.torch_core import batch_to_half

    is_half = any(weight.dtype == torch.float16 for weight in model.parameters())
    return batch_to_half(batch) if is_half else batch


def _halve_loaded_input(basic_train: Any) -> None:
    original = basic_train.load_callback

    @wraps(original)
    def load_callback(class_func: type, state: Any, learn: Any) -> Any:
        if class_func.__name__ == "MixedPrecision":
            learn.data.add_tfm(partial(_half_if_the_model_is, learn.model))
        return original(class_func, state, learn)

    basic_train.load_callback = load_callback


def _ignores_directions(tracker: Any) -> bool:
    recorder = SimpleNamespace(higher_is_better={"cost": False})
    probe = object.__new__(tracker.TrackerCallback)
    vars(probe).update(monitor="cost", mode="auto", operator=np.greater)
    vars(probe)["_learn"] = lambda: SimpleNamespace(recorder=recorder)
    probe.on_train_begin()
    return probe.operator is np.greater


def _follow_directions(tracker: Any) -> None:
    original = tracker.TrackerCallback.on_train_begin

    @wraps(original)
    def on_train_begin(self: Any, **kwargs: Any) -> None:
        if self.mode == "auto" and (recorder := vars(self.learn).get("recorder")):
            higher = stated_direction(self.monitor, recorder, kwargs.get("metrics"))
            if higher is not None and higher != (self.operator is np.greater):
                self.operator = np.greater if higher else np.less
                if "min_delta" in vars(self):  # fastai keeps the direction in its sign too
                    self.min_delta = -self.min_delta
        original(self, **kwargs)

    tracker.TrackerCallback.on_train_begin = on_train_begin


PATCHES = [
    Patch(
        "summary_weights",
        "learn.summary leaves out the weights of layers that aren't called, such as timm's norms.",
        module="fastai.callbacks.hooks",
        needed=_skips_weights,
        apply=_count_every_weight,
    ),
    Patch(
        "new_folders",
        "learn.export and learn.save fail where their folder doesn't exist yet.",
        module="fastai.basic_train",
        # Trying it would touch files.
        needed=lambda basic_train: not is_wrapped(basic_train.try_save),
        apply=_make_folders,
    ),
    Patch(
        "half_exports",
        "A Learner that was exported after to_fp16 can't predict.",
        module="fastai.basic_train",
        # Trying it would take a whole Learner.
        needed=lambda basic_train: not is_wrapped(basic_train.load_callback),
        apply=_halve_loaded_input,
    ),
    Patch(
        "tracker_directions",
        "SaveModelCallback and the other trackers maximise a column that says lower is better.",
        module="fastai.callbacks.tracker",
        needed=_ignores_directions,
        apply=_follow_directions,
    ),
]
