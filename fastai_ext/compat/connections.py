"""Let the pack's pieces learn from a Learner what its data, its loss and its model know.

fastai hands a loss, a collate or a batch transform nothing but tensors. So whenever a Learner is
made or used, `connect` passes the ignore label and the normalisation round. While a Learner or a
loader is at work, the pieces can also ask for it.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import asdict
from functools import partial
from typing import Any

from fastai_ext.base.targets import usual_ignore_index
from fastai_ext.compat.patch import patch, wrap
from fastai_ext.inference.learner_card import card_of, loss_layers, stated_label, with_submodules
from fastai_ext.losses.pixels import SegmentationLoss

__all__ = [
    "FollowsLearner",
    "connect",
    "loss_layers",
    "running_learner",
    "running_loader",
    "with_submodules",
]

Method = Callable[..., Any]
_LOADERS = ("train_dl", "valid_dl", "fix_dl", "test_dl", "single_dl")
_learner: ContextVar[Any] = ContextVar("running_learner", default=None)
_loader: ContextVar[Any] = ContextVar("running_loader", default=None)


def running_learner() -> Any:
    """Return the Learner that is fitting, validating or predicting, or None."""
    return _learner.get()


def running_loader() -> Any:
    """Return the loader whose batch is going through its `dl_tfms`, or None."""
    return _loader.get()


class FollowsLearner:
    """The base of a DataBunch or a collate that takes from its Learner what it wasn't given."""

    def _follow(self, learn: Any) -> None:
        raise NotImplementedError

    def _trains(self, model: Any) -> None:
        """Hear that a model is about to be trained on it."""


def connect(learn: Any, *, trains: bool = False) -> None:
    """Pass the ignore label and the normalisation between a Learner's data, loss and model.

    The model keeps a note of its input, for a `Predictor`. Only what `trains` it replaces that.
    """
    data, model = learn.data, getattr(learn.model, "module", learn.model)
    for loss in reversed(with_submodules(loss_layers(learn.loss_func))):  # a sum has the last word
        if isinstance(loss, SegmentationLoss):
            label, n_classes = stated_label(data), getattr(data, "c", None)
            if label is None and isinstance(n_classes, int):
                label = usual_ignore_index(n_classes)
            loss.follow_data("auto" if label is None else label)
            loss.partial_labels = vars(data).get("partial_labels", {})
            if card := vars(data).get("card"):
                loss.overlapping = getattr(card, "overlapping", False)
    loaders = (getattr(vars(data).get(name), "dl", None) for name in _LOADERS)
    for part in (data, *(getattr(loader, "collate_fn", None) for loader in loaders)):
        if isinstance(part, FollowsLearner):
            part._follow(learn)
            if trains:
                part._trains(model)
    if trains or vars(model).get("trained_input") is None:
        preprocessing = card_of(learn).preprocessing
        # Plain values, so that a pickled model doesn't need the pack for them.
        vars(model)["trained_input"] = preprocessing and asdict(preprocessing)


def _run_as(running: ContextVar[Any], method: Method, owner: Any, /, *args: Any, **kw: Any) -> Any:
    token = running.set(owner)
    try:
        return method(owner, *args, **kw)
    finally:
        running.reset(token)


def _connect_before(trains: bool, method: Method, learn: Any, /, *args: Any, **kwargs: Any) -> Any:
    connect(learn, trains=trains)
    return _run_as(_learner, method, learn, *args, **kwargs)


def _connect_after(trains: bool, method: Method, learn: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = method(learn, *args, **kwargs)
    connect(learn, trains=trains)
    return result


@patch("fastai.basic_train")
def connected_learner(basic_train: Any) -> None:
    """The pack's losses, collates and metrics can't learn the ignore label from a Learner, nor a
    Predictor the size and the normalisation.
    """
    for name in ("fit", "validate", "get_preds", "pred_batch", "predict", "export"):
        wrap(basic_train.Learner, name)(partial(_connect_before, name == "fit"))
    for name in ("__post_init__", "load"):
        wrap(basic_train.Learner, name)(partial(_connect_after, name == "load"))

    @wrap(basic_train, "_loss_func2activ")
    def activation(original: Method, loss: Any) -> Any:
        return loss.probabilities if isinstance(loss, SegmentationLoss) else original(loss)


@patch("fastai.basic_data")
def adapter_loaders(basic_data: Any) -> None:
    """UperNetAdapter takes any batch of one image for validation, and resizes it."""
    wrap(basic_data.DeviceDataLoader, "proc_batch")(partial(_run_as, _loader))

    @wrap(basic_data.DataBunch, "__init__")
    def mark_loaders(original: Method, data: Any, *args: Any, **kwargs: Any) -> None:
        original(data, *args, **kwargs)
        vars(data.train_dl)["is_for_training"] = True
        vars(data.single_dl)["stands_for"] = data.valid_dl

    @wrap(basic_data.DeviceDataLoader, "new")
    def keep_mark(original: Method, loader: Any, **kwargs: Any) -> Any:
        made: Any = original(loader, **kwargs)
        vars(made)["is_for_training"] = vars(loader).get("is_for_training", False)
        return made
