"""Turn state into tensors and plain values, which load with `weights_only=True`, and back."""

import json
import random
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

__all__ = ["NotPlainError", "from_plain", "to_plain"]

_TAG = "fastai_ext type"
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


class NotPlainError(TypeError):
    """A value can't be saved without pickling code."""


def to_plain(value: Any) -> Any:
    """Return a form of `value` for `from_plain`. Its tensors are on the CPU, and may be shared."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) and not value.requires_grad:
        on_cpu = value.cpu()
        return on_cpu if value.device.type == "cpu" else {_TAG: "device", "value": on_cpu}
    if type(value) in (list, tuple):
        return type(value)(map(to_plain, value))
    if type(value) is Counter:
        return {_TAG: "counter", "value": to_plain(dict(value))}
    if type(value) is defaultdict and value.default_factory in _FACTORIES.values():
        factory: Any = value.default_factory
        return {_TAG: "defaultdict", "value": to_plain([factory.__name__, dict(value)])}
    if type(value) in (dict, OrderedDict, defaultdict):
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {_TAG: kind, "value": torch.from_numpy(np.array(value, order="C"))}
    if type(value) is set:
        return {_TAG: "set", "value": to_plain(list(value))}
    if type(value) is deque:
        return {_TAG: "deque", "value": to_plain([list(value), value.maxlen])}
    if type(value) is random.Random:
        return {_TAG: "random", "value": value.getstate()}
    if isinstance(value, np.random.RandomState):
        return {_TAG: "numpy legacy generator", "value": to_plain(value.get_state())}
    if isinstance(value, np.random.Generator):
        # Its 128-bit integers are too long for torch's restricted unpickler.
        return {
            _TAG: "numpy generator",
            "value": json.dumps(value.bit_generator.state, default=np.ndarray.tolist),
        }
    if isinstance(value, torch.Generator) and value.device.type == "cpu":
        return {_TAG: "torch generator", "value": value.get_state()}
    raise NotPlainError(f"a {type(value).__name__} is neither a tensor nor a plain value")


def from_plain(value: Any, device: torch.device) -> Any:
    """Undo `to_plain`. Tensors that were on a GPU go to `device`."""
    if type(value) in (list, tuple):
        return type(value)(from_plain(item, device) for item in value)
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: from_plain(item, device) for key, item in value.items()}
    content = from_plain(value["value"], device)
    match value[_TAG]:
        case "device":
            return content.to(device)
        case "array":
            return content.numpy()
        case "scalar":
            return content.numpy()[()]
        case "set":
            return set(content)
        case "counter":
            return Counter(content)
        case "defaultdict":
            return defaultdict(_FACTORIES[content[0]], content[1])
        case "deque":
            return deque(*content)
        case "random":
            (python := random.Random()).setstate(content)
            return python
        case "numpy legacy generator":
            (legacy := np.random.RandomState()).set_state(content)
            return legacy
        case "numpy generator":
            state = json.loads(content)
            (bits := getattr(np.random, state["bit_generator"])()).state = state
            return np.random.Generator(bits)
        case _:
            return torch.Generator().set_state(content)
