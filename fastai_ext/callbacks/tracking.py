"""Send a run's settings, its rows and a few predictions to experiment trackers."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
from fastai.torch_core import get_model

from fastai_ext.base.distributed import leads_group
from fastai_ext.base.files import write_text
from fastai_ext.base.ops import drop_channel_axis
from fastai_ext.base.rng import get_rng_state, set_rng_state
from fastai_ext.base.targets import class_scores, first_target, whole_labels
from fastai_ext.callbacks.checkpointer import Checkpointer
from fastai_ext.errors import InputError, cause_of, printable
from fastai_ext.imaging.palette import default_palette
from fastai_ext.imaging.row_chunks import labels_at
from fastai_ext.inference.learner_card import card_of
from fastai_ext.loop.fit import Fit
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.order import Order
from fastai_ext.loop.trackers import TRACKERS, Tracker, check_trackers
from fastai_ext.report.pictures import Example, panels

__all__ = ["Tracking"]

_PICTURES, _LONGEST_SIDE = 4, 256
_OF_SETUP = (
    "monitor",
    "mode",
    "optimizer",
    "lr",
    "wd",
    "schedule",
    "batch_size",
    "accumulate",
    "ema",
)


@contextmanager
def _keeping_generators() -> Iterator[None]:
    """Undo a library's random draws, so that a tracker changes no result."""
    state = get_rng_state("cpu")
    try:
        yield
    finally:
        set_rng_state(state, "cpu")


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Give nested settings dotted names, and values that JSON can hold."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flat |= _flat(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = json.loads(json.dumps(value, default=str))
    return flat


def _pictures(fit: Fit, most: int) -> list[np.ndarray]:
    """Draw the first samples of a batch, each as its photo, truth, prediction and errors."""
    state, learn = fit.state, fit.learn
    try:
        scores = class_scores(state["last_output"])[:most]
        truth = drop_channel_axis(whole_labels(first_target(state["last_target"])))[:most]
    except InputError:  # the task is no segmentation
        return []
    images = first_target(state["last_input"])[:most]
    if (images.ndim, scores.ndim, truth.ndim) != (4, 4, 3):
        return []
    images, predicted = images.float().cpu(), labels_at(scores, truth.shape[-2:]).cpu()
    if preprocessing := card_of(learn).preprocessing:
        images = preprocessing.inverse(images)
    card = vars(learn.data).get("card")
    palette = card.palette if card else default_palette(scores.shape[1])
    examples = (Example("", *sample) for sample in zip(images, truth.cpu(), predicted, strict=True))
    return [np.hstack([*panels(example, palette, _LONGEST_SIDE).values()]) for example in examples]


def _stacked(pictures: list[np.ndarray]) -> np.ndarray:
    width = max(picture.shape[1] for picture in pictures)
    return np.vstack([np.pad(it, [(0, 0), (0, width - it.shape[1]), (0, 0)]) for it in pictures])


class Tracking(FitCallback):
    """On rank 0, keep each tracker's run level with the table. None of them can end the fit.

    `<save>.trackers.json` has each one's run and the first epoch that it lacks. A checkpoint can't
    hold that, since it is written before its epoch is logged.
    """

    _order = Order.LOG

    def __init__(
        self,
        checkpointer: Checkpointer,
        names: Sequence[str],
        settings: Mapping[str, Any],
        *,
        upload_pictures: bool,
    ) -> None:
        self.names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
        with _keeping_generators():
            check_trackers(self.names)
        self.checkpointer, self.settings = checkpointer, settings
        self.upload_pictures = upload_pictures
        self._open: dict[str, Tracker] = {}
        self._failed: set[str] = set()
        self._pictures: list[np.ndarray] = []
        self._can_draw = True

    def _join(self, fit: Fit) -> None:
        self._fit = fit
        fit.at("train_ready", Order.LOG, self._start)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        """Give a tracker up, with one warning, if the block fails."""
        try:
            with _keeping_generators():
                yield
        except Exception as error:  # another library, and its server, may fail in any way
            if name not in self._failed:
                self._failed.add(name)
                message = (
                    f"The tracker {name} failed ({type(error).__name__}: {cause_of(error)}). "
                    "Training goes on without it, and resuming sends it the rows that it missed. "
                    f"To begin a new run there, first delete {self.checkpointer.files.trackers}."
                )
                warnings.warn(printable(message), stacklevel=2)

    def _working(self) -> list[tuple[str, Tracker]]:
        return [(name, it) for name, it in self._open.items() if name not in self._failed]

    def _start(self) -> None:
        if not leads_group():
            return
        fit, files, saver = self._fit, self.checkpointer.files, self.checkpointer._saver
        self._runs: dict[str, Any] = {}
        setup = asdict(saver.setup)
        settings = {
            **{name: setup[name] for name in _OF_SETUP},
            "epochs": fit.epochs,
            "model_class": type(get_model(fit.learn.model)).__name__,
            **self.settings,
        }
        fit.enter(self._closing())
        if not any(saver.saved):  # a new run
            files.trackers.unlink(missing_ok=True)
        for name in self.names:
            with self._guarded(name):
                if files.trackers.exists():
                    self._runs = json.loads(files.trackers.read_text("utf-8"))
                run = self._runs.get(name, {"run_id": None, "next_epoch": 0})
                if TRACKERS[name].can_forget:  # the epochs that are trained anew
                    run["next_epoch"] = min(run["next_epoch"], saver.saved.epoch)
                self._open[name] = tracker = TRACKERS[name](files, **run)
                self._note(name, tracker)
                tracker.log_settings(_flat(settings))
        self._send_rows()

    def _note(self, name: str, tracker: Tracker) -> None:
        self._runs[name] = {"run_id": tracker.run_id, "next_epoch": tracker.next_epoch}
        write_text(self.checkpointer.files.trackers, json.dumps(self._runs))

    def _may_see(self, tracker: Tracker) -> bool:
        return self.upload_pictures or not tracker.is_remote

    def on_batch_end(self, train: bool, **kwargs: Any) -> None:
        if train or not self._can_draw or len(self._pictures) >= _PICTURES:
            return
        try:
            if any(self._may_see(tracker) for _, tracker in self._working()):
                self._pictures += _pictures(self._fit, _PICTURES - len(self._pictures))
        except Exception as error:  # a user's batch may hold anything
            self._can_draw = False
            message = f"Predictions can't be drawn ({cause_of(error)}), so trackers get only rows."
            warnings.warn(printable(message), stacklevel=2)

    def on_epoch_end(self, **kwargs: Any) -> None:
        pictures, self._pictures = self._pictures, []
        self._fit.writes.wait()  # a tracker can't take back an epoch that a kill has lost
        self._send_rows(_stacked(pictures) if pictures else None)

    def _send_rows(self, picture: np.ndarray | None = None) -> None:
        """Send each tracker the rows that it lacks. The `picture` is of the current epoch."""
        history = self._fit.history
        for name, tracker in self._working():
            with self._guarded(name):
                for epoch, *cells in [row for row in history.rows if row[0] >= tracker.next_epoch]:
                    named = zip(map(printable, history.columns[1:]), cells, strict=True)
                    values = {column: cell for column, cell in named if cell is not None}
                    if is_current := epoch == self._fit.position.epoch:
                        values = {"lr": float(self._fit.learn.opt.lr), **values}
                    shown = picture if is_current and self._may_see(tracker) else None
                    tracker.log_epoch(epoch, values, shown)
                    tracker.next_epoch = epoch + 1
                    self._note(name, tracker)

    @contextmanager
    def _closing(self) -> Iterator[None]:
        failed = True
        try:
            yield
            failed = False
        finally:
            for name, tracker in self._open.items():
                with self._guarded(name):
                    tracker.close(failed=failed)
