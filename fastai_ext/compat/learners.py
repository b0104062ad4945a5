"""Patches for the Learner's tools: `summary`, saving and the trackers.

`summary` lists a layer whose weights are used without a call with the shape `[]`.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fastai_ext.compat.arrays import lacks_old_names, use_old_numpy
from fastai_ext.compat.patch import patch, wrap
from fastai_ext.metrics.direction import stated_direction


@patch("fastai.callbacks.hooks")
def summary_weights(hooks: Any) -> None:
    """learn.summary leaves out the weights of layers that aren't called, such as timm's norms."""

    @wrap(hooks, "layers_info")
    def layers_info(original: Any, m: Any) -> list[Any]:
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


@patch("fastai.basic_train")
def new_folders(basic_train: Any) -> None:
    """learn.export and learn.save fail where their folder doesn't exist yet."""

    @wrap(basic_train, "try_save")
    def try_save(original: Any, state: Any, path: Any = None, file: Any = None) -> None:
        if basic_train.is_pathlike(file):
            Path(path, file).parent.mkdir(parents=True, exist_ok=True)
        original(state, path, file)

    @wrap(basic_train.Learner, "save")
    def save(original: Any, self: Any, file: Any = None, *args: Any, **kwargs: Any) -> Any:
        if basic_train.is_pathlike(file):
            self._test_writeable_path()
            Path(self.path, self.model_dir, file).parent.mkdir(parents=True, exist_ok=True)
        return original(self, file, *args, **kwargs)


def _half_if_the_model_is(model: nn.Module, batch: Any) -> Any:
    """Cast the batch to fp16 if the model is. A program may call `model.float()` at any time."""
    from fastai.torch_core import batch_to_half

    is_half = any(weight.dtype == torch.float16 for weight in model.parameters())
    return batch_to_half(batch) if is_half else batch


@patch("fastai.basic_train")
def half_exports(basic_train: Any) -> None:
    """A Learner that was exported after to_fp16 can't predict."""

    @wrap(basic_train, "load_callback")
    def load_callback(original: Any, class_func: type, state: Any, learn: Any) -> Any:
        if class_func.__name__ == "MixedPrecision":
            learn.data.add_tfm(partial(_half_if_the_model_is, learn.model))
        return original(class_func, state, learn)


@patch("fastai.callbacks.tracker")
def tracker_directions(tracker: Any) -> None:
    """SaveModelCallback and the other trackers maximise a column that says lower is better."""

    @wrap(tracker.TrackerCallback, "on_train_begin")
    def on_train_begin(original: Any, self: Any, **kwargs: Any) -> None:
        if self.mode == "auto" and (recorder := vars(self.learn).get("recorder")):
            higher = stated_direction(self.monitor, recorder, kwargs.get("metrics"))
            if higher is not None and higher != (self.operator is np.greater):
                self.operator = np.greater if higher else np.less
                if "min_delta" in vars(self):  # fastai keeps the direction in its sign too
                    self.min_delta = -self.min_delta
        original(self, **kwargs)


def _start_run(self: Any, **kwargs: Any) -> None:
    """Start a run in the experiment, which is created if need be, and record the parameters."""
    from mlflow.tracking import MlflowClient

    self.client = client = MlflowClient(self.uri)
    if (experiment := client.get_experiment_by_name(self.exp_name)) is None:
        self.exp_id = client.create_experiment(self.exp_name)
    else:
        self.exp_id = experiment.experiment_id
    self.run = client.create_run(self.exp_id).info.run_id  # MLflow 3 has no run_uuid
    for name, value in self.params.items():
        client.log_param(self.run, name, value)


@patch("fastai.callbacks.mlflow", needed=lacks_old_names)
def mlflow_tracker(tracking: Any) -> None:
    """MLFlowTracker uses names that numpy and MLflow have removed."""
    use_old_numpy(tracking)
    tracking.MLFlowTracker.on_train_begin = _start_run
