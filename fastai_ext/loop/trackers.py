"""Talk to TensorBoard, MLflow and Weights & Biases, each through the same few methods."""

import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, ClassVar
from urllib.parse import urlparse

import numpy as np

from fastai_ext.checkpoints.store import RunFiles
from fastai_ext.checkpoints.table import distinct_columns
from fastai_ext.errors import InputError, cause_of, printable, suggestion

__all__ = ["TRACKERS", "Tracker", "check_trackers"]


class Tracker(ABC):
    """One run in one tracker. It is opened with the `run_id` of an earlier start, if there is one.

    Attributes:
        run_id: What finds the run again.
        next_epoch: The first epoch that it lacks.
        is_remote: Whether what it gets may leave this machine.
    """

    environment: ClassVar[dict[str, str]] = {}  # set before the import, unless the user has
    can_forget = False  # what it has from `next_epoch` on
    run_id = ""
    is_remote = False

    @abstractmethod
    def __init__(self, files: RunFiles, run_id: str | None, next_epoch: int) -> None:
        self.next_epoch = next_epoch

    @staticmethod
    @abstractmethod
    def import_library() -> None:
        """Raise `ImportError` if anything that it needs is missing."""

    @abstractmethod
    def log_settings(self, settings: Mapping[str, Any]) -> None:
        """Store the settings, or update them."""

    @abstractmethod
    def log_epoch(self, epoch: int, values: dict[str, float], picture: np.ndarray | None) -> None:
        """Store a row, and an RGB picture if there is one."""

    @abstractmethod
    def close(self, *, failed: bool) -> None:
        """Send what is left, and end the run."""


class _TensorBoard(Tracker):
    can_forget = True

    @staticmethod
    def import_library() -> None:
        import torch.utils.tensorboard  # noqa: F401

    def __init__(self, files: RunFiles, run_id: str | None, next_epoch: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.next_epoch = next_epoch if files.tensorboard.exists() else 0
        self.writer = SummaryWriter(files.tensorboard, purge_step=self.next_epoch)

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        lines = [f"    {printable(f'{name}: {value}')}" for name, value in settings.items()]
        self.writer.add_text("settings", "\n".join(lines), self.next_epoch)  # as Markdown's code

    def log_epoch(self, epoch: int, values: dict[str, float], picture: np.ndarray | None) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, epoch)
        if picture is not None:
            self.writer.add_image("predictions", picture, epoch, dataformats="HWC")
        self.writer.flush()

    def close(self, *, failed: bool) -> None:
        self.writer.close()


class _MLflow(Tracker):
    environment: ClassVar = {"MLFLOW_DISABLE_TELEMETRY": "true"}

    @staticmethod
    def import_library() -> None:
        from mlflow import get_tracking_uri

        if get_tracking_uri().startswith("sqlite:"):  # the default, which mlflow-skinny can't open
            import_module("alembic")

    def __init__(self, files: RunFiles, run_id: str | None, next_epoch: int) -> None:
        import mlflow

        self.client, active = mlflow.MlflowClient(), mlflow.active_run()
        is_known = run_id is not None
        self.is_users = active is not None and run_id in (None, active.info.run_id)
        if active and self.is_users:
            run_id = active.info.run_id
        elif run_id is None:  # which follows MLflow's variables, and `set_experiment`
            with mlflow.start_run(
                run_name=None if "MLFLOW_RUN_ID" in os.environ else files.save
            ) as run:
                run_id = run.info.run_id
        self.run_id, self.run = run_id, self.client.get_run(run_id)
        self.client.update_run(run_id, "RUNNING")
        # A kill may have come between a row and the note of it.
        steps = {it.step for it in self.client.get_metric_history(run_id, "time")}
        self.next_epoch = next_epoch + (is_known and next_epoch in steps)
        places = (mlflow.get_tracking_uri(), self.run.info.artifact_uri)
        self.is_remote = not all(map(_is_on_disk, places))

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        from mlflow.entities import Param, RunTag

        texts = {name: str(value) for name, value in _for_mlflow(settings).items()}
        before = self.run.data.params  # which can't change, so a later value becomes a tag
        params = [Param(name, text) for name, text in texts.items() if name not in before]
        tags = [
            RunTag(name, text) for name, text in texts.items() if before.get(name, text) != text
        ]
        self.client.log_batch(self.run_id, params=params, tags=tags)

    def log_epoch(self, epoch: int, values: dict[str, float], picture: np.ndarray | None) -> None:
        from mlflow.entities import Metric

        if picture is not None:
            self.client.log_image(self.run_id, picture, f"predictions/epoch_{epoch:04}.png")
        now = round(1000 * time.time())
        metrics = [Metric(name, value, now, epoch) for name, value in _for_mlflow(values).items()]
        self.client.log_batch(self.run_id, metrics)

    def close(self, *, failed: bool) -> None:
        if not self.is_users:
            self.client.set_terminated(self.run_id, "FAILED" if failed else "FINISHED")


def _is_on_disk(uri: str) -> bool:
    scheme = urlparse(uri).scheme  # which for a path on Windows is its drive
    return scheme in ("file", "sqlite") or (len(scheme) < 2 and uri != "databricks")


def _for_mlflow(values: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the keys that MLflow refuses, such as `part-mIoU(bg)`, and keep them apart."""
    plain = [re.sub(r"[^\w\-. /]|^[./]+|[./]+$|(?<=/)[./]+", "_", name)[:240] for name in values]
    return dict(zip(distinct_columns([*plain, ""]), values.values(), strict=False))


class _WeightsAndBiases(Tracker):
    environment: ClassVar = {"WANDB_ERROR_REPORTING": "false"}
    is_remote = True  # an offline run is there to be uploaded
    # By default W&B also sends the terminal's text, the code's state and facts of the machine.
    _REDUCED: ClassVar = {
        "console": "off",
        "disable_git": True,
        "disable_code": True,
        "x_disable_meta": True,
        "x_disable_stats": True,
        "x_disable_machine_info": True,
        "x_save_requirements": False,
    }

    @staticmethod
    def import_library() -> None:
        from wandb import init  # noqa: F401 (a folder of runs can be imported as `wandb` too)

    def __init__(self, files: RunFiles, run_id: str | None, next_epoch: int) -> None:
        import wandb

        self.is_users = wandb.run is not None and run_id in (None, wandb.run.id)
        options = {"run_name": files.save, "root_dir": str(files.csv.parent), **self._REDUCED}
        variables = {"run_name": "NAME", "root_dir": "DIR"}
        settings: dict[str, Any] = {
            name: value
            for name, value in options.items()
            if "WANDB_" + variables.get(name, name.removeprefix("x").upper()) not in os.environ
        }
        if run_id is not None:
            settings |= {"run_id": run_id, "resume": "allow"}
        self.run: Any = wandb.run
        if not self.is_users:
            self.run = wandb.init(reinit="create_new", settings=wandb.Settings(**settings))
        self.run_id, self.next_epoch = self.run.id, next_epoch

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        self.run.config.update(dict(settings), allow_val_change=True)

    def log_epoch(self, epoch: int, values: dict[str, float], picture: np.ndarray | None) -> None:
        import wandb

        pictures = {} if picture is None else {"predictions": wandb.Image(picture)}
        step = None if self.is_users else epoch  # the user may count in other steps
        self.run.log({"epoch": epoch, **values, **pictures}, step=step, commit=True)

    def close(self, *, failed: bool) -> None:
        if not self.is_users:
            self.run.finish(exit_code=int(failed))


TRACKERS: dict[str, type[Tracker]] = {
    "tensorboard": _TensorBoard,
    "mlflow": _MLflow,
    "wandb": _WeightsAndBiases,
}


def check_trackers(names: Sequence[str]) -> None:
    """Import each tracker's library, without its telemetry.

    Raises:
        InputError: A tracker is unknown, or its library is missing.
    """
    for name in names:
        if name not in TRACKERS:
            raise InputError(f"There is no tracker {name!r}. {suggestion(str(name), TRACKERS)}")
        for variable, value in TRACKERS[name].environment.items():
            os.environ.setdefault(variable, value)
        try:
            TRACKERS[name].import_library()
        except ImportError as error:
            raise InputError(
                f"The tracker {name} can't be imported ({cause_of(error)}). Install fastai_ext's "
                f"extra [{name}], or run: pip install {name}"
            ) from error
