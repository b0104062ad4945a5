"""Build a predictor's model, and take no more memory than the file's tensors account for."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastai_ext.base.limits import SPARE_TENSORS, SPARE_VALUES, TIMES_THE_FILE
from fastai_ext.errors import CheckpointError, FastaiExtError, InputError, cause_of, printable
from fastai_ext.models.architectures import build_from_spec
from fastai_ext.models.spec import ModelSpec
from fastai_ext.models.weights import load_weights

__all__ = ["rebuild"]

_REMEDY = "Export the predictor again."
_FACTORIES = {
    *(torch.empty, torch.zeros, torch.ones, torch.full, torch.eye),
    *(torch.rand, torch.randn, torch.arange, torch.linspace),
}


class _Budget(TorchFunctionMode):
    """Sizes each new tensor on the meta device, and raises before one goes past the budget.

    A whole build on that device would run forever for a billion layers, and fails for a model
    that reads a tensor's values.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.tensors = TIMES_THE_FILE * len(tensors) + SPARE_TENSORS
        self.values = TIMES_THE_FILE * sum(map(Tensor.numel, tensors.values())) + SPARE_VALUES

    @property
    def is_spent(self) -> bool:
        return min(self.tensors, self.values) < 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            self.tensors -= 1
            self.values -= func(*args, **kwargs | {"device": "meta"}).numel()
            if self.is_spent:
                raise InputError("The model is too large.")
        return func(*args, **kwargs)


def rebuild(path: Path, spec: ModelSpec, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Return the model of the predictor file `path`, with its weights.

    Raises:
        CheckpointError: `spec` can't be built, or isn't the model that `tensors` belong to.
    """
    budget, start = _Budget(tensors), f"The header of {printable(str(path))} describes a model"
    try:
        # Loading must not disturb a seeded program.
        with torch.random.fork_rng(devices=[]), budget:
            model = build_from_spec(spec)
    except Exception as error:  # the options reach other libraries, which fail in any way
        if budget.is_spent:
            raise CheckpointError(f"{start} far larger than its tensors. {_REMEDY}") from error
        # Our own errors have their remedy, such as a package to install.
        cause = error if isinstance(error, FastaiExtError) else f"{cause_of(error)}. {_REMEDY}"
        raise CheckpointError(f"{start} that can't be built: {printable(str(cause))}") from error
    try:
        load_weights(model, tensors)
    except CheckpointError as error:
        raise CheckpointError(f"{start} other than that of its tensors. {error}") from error
    return model
