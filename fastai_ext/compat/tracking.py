"""Patch `MLFlowTracker` for numpy 2 and MLflow 3."""

from typing import Any

from fastai_ext.compat.arrays import lacks_old_names, use_old_numpy
from fastai_ext.compat.patch import Patch

__all__ = ["PATCHES"]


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


def _patch_tracker(tracking: Any) -> None:
    use_old_numpy(tracking)
    tracking.MLFlowTracker.on_train_begin = _start_run


PATCHES = [
    Patch(
        "mlflow_tracker",
        "MLFlowTracker uses names that numpy and MLflow have removed.",
        module="fastai.callbacks.mlflow",
        needed=lacks_old_names,
        apply=_patch_tracker,
    )
]
