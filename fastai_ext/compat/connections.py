"""Let the pack's pieces learn from a Learner what its data, its loss and its model know.

fastai hands a loss, a collate or a batch transform nothing but tensors. So whenever a Learner is
made or used, `connect` passes the ignore label and the normalisation round. The pieces lie in
layers above this one, and are known by their methods.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from numbers import Integral
from typing import Any

from torch import nn

from fastai_ext.base.targets import NO_LABEL, IgnoreIndex, ignore_index_for
from fastai_ext.compat.patch import Patch, has_method, is_wrapped, replace_everywhere
from fastai_ext.compat.validation_input import validation_input

__all__ = [
    "PATCHES",
    "connect",
    "ignore_index_of",
    "loss_layers",
    "running_learner",
    "tell_collates",
    "with_submodules",
]

_USES = ("fit", "validate", "get_preds", "pred_batch", "predict", "export")
_running: ContextVar[Any] = ContextVar("running_learner", default=None)


def running_learner() -> Any:
    """Return the Learner that is fitting, validating or predicting, or None."""
    return _running.get()


def loss_layers(loss: Any) -> list[Any]:
    """Return a loss and those within it, as in a flattened loss, mixup or a `partial`."""
    inner = next(filter(callable, (getattr(loss, name, None) for name in ("func", "crit"))), None)
    return [loss] if inner is None else [loss, *loss_layers(inner)]


def with_submodules(layers: list[Any]) -> list[Any]:
    """Return the layers of a loss and every module in them, as a user's sum of several has."""
    return [
        it
        for layer in layers
        for it in (layer.modules() if isinstance(layer, nn.Module) else [layer])
    ]


def _ignored_by(losses: list[Any]) -> IgnoreIndex:
    for loss in losses:
        if has_method(loss, "follow_data"):
            return NO_LABEL if loss.ignored is None else loss.ignored
        settings = loss.keywords if isinstance(loss, partial) else {}
        label = settings.get("ignore_index", getattr(loss, "ignore_index", None))
        if isinstance(label, Integral):
            return int(label)
    return "auto"


def _ignored_by_data(data: Any) -> IgnoreIndex:
    label = getattr(data, "ignore_index", None)
    return int(label) if isinstance(label, Integral) else "auto"


def ignore_index_of(learn: Any) -> IgnoreIndex:
    """Return the label that the loss was told to leave out, or else the data's, or else "auto"."""
    layers = loss_layers(learn.loss_func)
    labels = {_ignored_by([term]) for term in with_submodules(layers)} - {"auto", NO_LABEL}
    label = labels.pop() if len(labels) == 1 else _ignored_by(layers)
    return _ignored_by_data(learn.data) if label in ("auto", NO_LABEL) else label


def tell_collates(data: Any, loss: Any = None) -> None:
    """Give the collates a label to pad with: the data's, or one that `loss` leaves out."""
    of_data = _ignored_by_data(data)
    label = of_data if loss is None else _ignored_by(loss_layers(loss))
    if label == NO_LABEL != of_data:  # torch's default is no label that a user chose
        label = "auto"
    for loader in _loaders(data):
        if has_method(getattr(loader.dl, "collate_fn", None), "follow_data"):
            loader.dl.collate_fn.follow_data(None if label == "auto" else label)


def _loaders(data: Any) -> list[Any]:
    loaders = (vars(data).get(f"{name}_dl") for name in ("train", "valid", "fix", "test", "single"))
    return [loader for loader in loaders if hasattr(loader, "dl")]


def connect(learn: Any, *, trains: bool = False) -> None:
    """Pass the ignore label and the normalisation between a Learner's data, loss and model.

    The model keeps a note of its input, for a `Predictor`. Only what `trains` it replaces that.
    """
    data, model = learn.data, getattr(learn.model, "module", learn.model)
    terms = with_submodules(loss_layers(learn.loss_func))
    for loss in reversed(terms):  # a sum has the last word on its terms
        if has_method(loss, "follow_data"):
            label, n_classes = _ignored_by_data(data), getattr(data, "c", None)
            loss.follow_data(
                ignore_index_for(n_classes, label) if isinstance(n_classes, int) else label
            )
    tell_collates(data, learn.loss_func)
    if has_method(data, "follow_model"):
        data.follow_model(model)
    if trains or vars(model).get("trained_input") is None:
        # Plain values, so that a pickled model doesn't need the pack for them.
        vars(model)["trained_input"] = validation_input(data)


def _connecting(method: Callable[..., Any], *, trains: bool) -> Callable[..., Any]:
    @wraps(method)
    def connected(learn: Any, *args: Any, **kwargs: Any) -> Any:
        connect(learn, trains=trains)
        token = _running.set(learn)
        try:
            return method(learn, *args, **kwargs)
        finally:
            _running.reset(token)

    return connected


def _connecting_afterwards(method: Callable[..., Any], *, trains: bool) -> Callable[..., Any]:
    @wraps(method)
    def connected(learn: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(learn, *args, **kwargs)
        connect(learn, trains=trains)
        return result

    return connected


def _connect_learners(basic_train: Any) -> None:
    learner, stock_activation = basic_train.Learner, basic_train._loss_func2activ
    for name in _USES:
        setattr(learner, name, _connecting(getattr(learner, name), trains=name == "fit"))

    learner.__post_init__ = _connecting_afterwards(learner.__post_init__, trains=False)
    learner.load = _connecting_afterwards(learner.load, trains=True)

    def activation(loss: Any) -> Any:
        return loss.probabilities if has_method(loss, "follow_data") else stock_activation(loss)

    replace_everywhere(basic_train, "_loss_func2activ", activation)


def _name_loaders(basic_data: Any) -> None:
    """Tell a batch transform that has `for_loader` whether its loader validates, and on what."""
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

    @wraps(loader.proc_batch)
    def proc_batch(self: Any, batch: Any) -> Any:
        batch = basic_data.to_device(batch, self.device)
        for step in basic_data.listify(self.tfms):
            batch = step.for_loader(batch, self) if has_method(step, "for_loader") else step(batch)
        return batch

    bunch.__init__, loader.new, loader.proc_batch = init, new, proc_batch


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
