"""Let the pack's pieces learn from a Learner what its data, its loss and its model know.

fastai hands a loss, a collate or a batch transform nothing but tensors. So whenever a Learner is
made or used, `connect` passes the ignore label and the normalisation round. While a Learner or a
loader is at work, the pieces can also ask for it.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import asdict
from functools import wraps
from typing import Any

from fastai_ext.base.targets import usual_ignore_index
from fastai_ext.compat.learner_card import card_of, loss_layers, stated_label, with_submodules
from fastai_ext.compat.patch import Patch, is_wrapped, replace_everywhere
from fastai_ext.losses.pixels import SegmentationLoss

__all__ = [
    "PATCHES",
    "FollowsLearner",
    "connect",
    "loss_layers",
    "running_learner",
    "running_loader",
    "with_submodules",
]

Method = Callable[..., Any]
_USES = ("fit", "validate", "get_preds", "pred_batch", "predict", "export")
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
    loaders = (getattr(vars(data).get(name), "dl", None) for name in _LOADERS)
    for part in (data, *(getattr(loader, "collate_fn", None) for loader in loaders)):
        if isinstance(part, FollowsLearner):
            part._follow(learn)
    if trains or vars(model).get("trained_input") is None:
        preprocessing = card_of(learn).preprocessing
        # Plain values, so that a pickled model doesn't need the pack for them.
        vars(model)["trained_input"] = preprocessing and asdict(preprocessing)


def _as_running(running: ContextVar[Any], method: Method) -> Method:
    @wraps(method)
    def run(owner: Any, *args: Any, **kwargs: Any) -> Any:
        token = running.set(owner)
        try:
            return method(owner, *args, **kwargs)
        finally:
            running.reset(token)

    return run


def _connecting_before(method: Method, *, trains: bool) -> Method:
    @wraps(method)
    def connected(learn: Any, *args: Any, **kwargs: Any) -> Any:
        connect(learn, trains=trains)
        return method(learn, *args, **kwargs)

    return _as_running(_learner, connected)


def _connecting_after(method: Method, *, trains: bool) -> Method:
    @wraps(method)
    def connected(learn: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(learn, *args, **kwargs)
        connect(learn, trains=trains)
        return result

    return connected


def _connect_learners(basic_train: Any) -> None:
    learner, stock_activation = basic_train.Learner, basic_train._loss_func2activ
    for name in _USES:
        setattr(learner, name, _connecting_before(getattr(learner, name), trains=name == "fit"))
    learner.__post_init__ = _connecting_after(learner.__post_init__, trains=False)
    learner.load = _connecting_after(learner.load, trains=True)

    def activation(loss: Any) -> Any:
        return loss.probabilities if isinstance(loss, SegmentationLoss) else stock_activation(loss)

    replace_everywhere(basic_train, "_loss_func2activ", activation)


def _name_loaders(basic_data: Any) -> None:
    """Let a batch transform find its loader, and mark those for training and `learn.predict`."""
    bunch, loader = basic_data.DataBunch, basic_data.DeviceDataLoader
    stock_init, stock_new = bunch.__init__, loader.new

    @wraps(stock_init)
    def init(data: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(data, *args, **kwargs)
        vars(data.train_dl)["is_for_training"] = True
        vars(data.single_dl)["stands_for"] = data.valid_dl

    @wraps(stock_new)
    def new(self: Any, **kwargs: Any) -> Any:
        made = stock_new(self, **kwargs)
        vars(made)["is_for_training"] = vars(self).get("is_for_training", False)
        return made

    bunch.__init__, loader.new = init, new
    loader.proc_batch = _as_running(_loader, loader.proc_batch)


PATCHES = [
    Patch(
        "connected_learner",
        "The pack's losses, collates and metrics can't learn the ignore label from a Learner, nor "
        "a Predictor the size and the normalisation.",
        module="fastai.basic_train",
        needed=lambda basic_train: not is_wrapped(basic_train.Learner.fit),
        apply=_connect_learners,
    ),
    Patch(
        "adapter_loaders",
        "UperNetAdapter takes any batch of one image for validation, and resizes it.",
        module="fastai.basic_data",
        needed=lambda basic_data: not is_wrapped(basic_data.DeviceDataLoader.proc_batch),
        apply=_name_loaders,
    ),
]
