"""When memory runs out, pass each batch through the model in pieces.

Each piece runs under torch's activation checkpointing, and their outputs are joined. So the loss,
the callbacks and DistributedDataParallel still see one whole batch and one backward pass, in which
the pieces' gradients add up. That is exact for any loss, and takes a second forward pass.
"""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from fastai.torch_core import get_model
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from fastai_ext.base.devices import is_out_of_memory
from fastai_ext.base.distributed import exchange
from fastai_ext.base.rng import derive_seed, seeded
from fastai_ext.callbacks.gradients import loss_denominator
from fastai_ext.loop.acceleration import replace_next_forward
from fastai_ext.loop.failures import BatchSizes
from fastai_ext.loop.fit import Fit
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.history import say
from fastai_ext.loop.order import Order
from fastai_ext.loop.outputs import map_tensors, tensors_in
from fastai_ext.loop.replay import Replay
from fastai_ext.losses.pixels import WeightedSum

__all__ = ["BatchSplitting"]


def _length(batch: Any) -> int:
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 0)


def _cut(batch: Any, rows: slice, n_samples: int) -> Any:
    return map_tensors(lambda it: it[rows] if it.shape[:1] == (n_samples,) else it, batch)


def _joined(sizes: list[int], *pieces: Tensor) -> Tensor:
    if all(piece.shape[:1] == (size,) for piece, size in zip(pieces, sizes, strict=True)):
        return torch.cat(pieces)
    if not pieces[0].is_floating_point():
        return pieces[0]
    # It is of the whole piece, as an auxiliary loss is.
    return torch.stack([it * size for it, size in zip(pieces, sizes, strict=True)]).sum(0) / sum(
        sizes
    )


def _recomputed(function: Callable[..., Any], seed: int, arguments: Any) -> Any:
    """Call `function` without keeping its activations. The backward pass calls it again."""
    if not torch.is_grad_enabled():
        return function(*arguments)

    def repeatable(*arguments: Any) -> Any:
        with seeded(seed):  # torch repeats its own random numbers, but not Python's or numpy's
            return function(*arguments)

    return checkpoint(repeatable, *arguments, use_reentrant=False)


def _loss_of_pieces(loss: Any, pieces: list[Any], seed: int) -> Tensor:
    """Weigh the loss of each `(output, *targets)` as gradient accumulation weighs a batch."""
    values = []
    if isinstance(loss, WeightedSum):
        for factor, term in zip(loss.factors, loss._children(), strict=True):
            value = factor * _loss_of_pieces(term, pieces, seed)
            scale = 1 if term.gradient_scale is None else term.gradient_scale
            values.append(value.detach() + (value - value.detach()) * scale)
        return torch.stack(values).sum()
    weights: list[Any] = [loss_denominator(loss, piece[1:]) for piece in pieces]
    if weights[0] is None or not any(weights):
        return torch.stack([_recomputed(loss, seed, piece) for piece in pieces]).sum()
    for piece, weight in zip(pieces, weights, strict=True):
        if weight:  # torch's loss is NaN where every pixel is ignored
            values.append(_recomputed(loss, seed, piece) * weight / sum(weights))
    return torch.stack(values).sum()


@contextmanager
def _then(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` after a block that succeeds. One that fails is rewound instead."""
    yield
    action()


def _marks(parameters: list[nn.Parameter]) -> list[int]:
    """Return a number for each parameter that changes when it receives a gradient."""
    return [-1 if (gradient := it.grad) is None else gradient._version for it in parameters]


class BatchSplitting(FitCallback):
    """Repeat a batch that ran out of memory in halves, and split the later ones alike.

    The model is split first. The loss is split too only if it still doesn't fit.
    """

    _order = Order.SUPERVISOR

    def __init__(self, replay: Replay, batch_sizes: BatchSizes) -> None:
        self.replay, self.batch_sizes = replay, batch_sizes
        self._limits: dict[str, int] = {}  # the most samples in a piece, as for "training model"
        self._has_said = False
        self._until_gradients = ExitStack()

    def _join(self, fit: Fit) -> None:
        self._fit = fit
        fit.run_batch = self._run_batch
        fit.at("loss_begin", Order.FIRST, partial(self._reach, "loss"))
        fit.at("backward_end", Order.FIRST, partial(self._reach, "step"))
        fit.at("backward_end", Order.FIRST, self._until_gradients.close)
        fit.at("batch_end", Order.RANKS + 1, self._agree_on_training)
        fit.at("epoch_end", Order.RANKS, self._agree_on_validation)

    def _reach(self, stage: str) -> None:
        self._stage = stage

    def _key(self, part: str) -> str:
        return f"{'training' if self._fit.state['train'] else 'validation'} {part}"

    def _most_pieces(self, part: str) -> int:
        state, model = self._fit.state, get_model(self._fit.learn.model)
        if (n_samples := _length(state["last_input"])) != _length(state["last_target"]):
            return 1  # the first axis isn't the samples'
        if part == "loss":
            return n_samples
        norms = [
            layer
            for layer in model.modules()
            if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None)
        ]
        # A recurrent model has a state for each sample, and synced norms wait for the other ranks.
        if hasattr(model, "reset") or any(isinstance(norm, nn.SyncBatchNorm) for norm in norms):
            return 1
        return n_samples // 2 if norms else n_samples

    def _rows(self, part: str) -> list[slice]:
        """Return the samples of each piece, for the "model" or the "loss"."""
        n_samples, count = _length(self._fit.state["last_input"]), 1
        if limit := self._limits.get(self._key(part)):
            count = max(min(math.ceil(n_samples / limit), self._most_pieces(part)), 1)
        ends = [math.ceil(n_samples * index / count) for index in range(count + 1)]
        return [slice(*pair) for pair in pairwise(ends)]

    def _halve(self, part: str) -> bool:
        rows = self._rows(part)
        if len(rows) >= self._most_pieces(part):
            return False
        self._limits[self._key(part)] = limit = math.ceil(rows[0].stop / 2)
        self._fit.requests.add((self._key(part), limit))
        return True

    def _make_room(self) -> bool:
        """Halve what ran out of memory, and return whether that was possible."""
        if self._stage == "step":  # the batch's activations are gone by then
            self.batch_sizes.despite = "in the optimizer's step"
            return False
        parts = ["model", "loss"] if self._stage == "loss" else ["model"]
        if any(map(self._halve, parts[::-1] if len(self._rows("model")) > 1 else parts)):
            return True
        if (least := self._rows("model")[0].stop) <= 2:
            self.batch_sizes.despite = f"even with {least} sample(s) at a time"
        return False

    def _seed(self, index: int) -> int:
        return derive_seed(torch.initial_seed(), self._fit.state["iteration"], index)

    def forward(self, *inputs: Any) -> Any:
        """Return the model's output for the current batch."""
        if len(rows := self._rows("model")) == 1:
            return self.replay.forward(*inputs)
        outputs = [
            _recomputed(self.replay.forward, self._seed(it.start), _cut(inputs, it, rows[-1].stop))
            for it in rows
        ]
        output = map_tensors(partial(_joined, [it.stop - it.start for it in rows]), *outputs)
        for tensor in tensors_in(output):
            if tensor.requires_grad:
                tensor.register_hook(lambda gradient: self._reach("model"))
        return output

    def loss(self, *arguments: Any) -> Tensor:
        """Return the loss of the current batch's output and targets."""
        if len(rows := self._rows("loss")) == 1:
            return self._loss_func(*arguments)
        pieces = [_cut(arguments, it, rows[-1].stop) for it in rows]
        return _loss_of_pieces(self._loss_func, pieces, self._seed(-1))

    def _run_batch(self, run: Callable[[Any, Any], Tensor], model: Any, loss_func: Any) -> Tensor:
        self._loss_func, parameters = loss_func, self.replay.parameters
        before = _marks(parameters) if self._fit.state["train"] else []
        done: list[nn.Parameter] = []
        while True:
            self._stage = "model"
            try:
                if self._limits:
                    return self._run_in_pieces(run, model, done)
                return run(model, loss_func)
            except Exception as error:
                if not (is_out_of_memory(error) and self._make_room()):
                    raise
            marks = zip(parameters, before, _marks(parameters), strict=False)
            done = [parameter for parameter, old, new in marks if old != new]
            self.replay.rewind()
            gc.collect()

    def _run_in_pieces(
        self, run: Callable[[Any, Any], Tensor], model: Any, done: list[nn.Parameter]
    ) -> Tensor:
        """Run the batch, and leave out the parameters that a failed backward pass has `done`.

        Their gradients are whole, and may be mixed with earlier batches' or sent to other ranks.
        DistributedDataParallel is then still waiting for the rest, so it isn't called again.
        """
        with self._until_gradients as undo:

            def forward(*inputs: Any) -> Any:
                output = self.forward(*inputs)
                undo.enter_context(_then(self.replay.keep_statistics()))  # counts only this pass
                return output

            def loss(*arguments: Any) -> Tensor:
                value = self.loss(*arguments)
                return value.requires_grad_() if done else value  # they may be all

            if any(key.startswith("training") for key in self._limits):
                # The second pass could get another compiled graph, as the pieces' sizes differ.
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            for parameter in done:
                undo.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(False)
            undo.callback(replace_next_forward(get_model(model), forward))
            return run(get_model(model) if done else model, loss)

    def _agree_on_training(self) -> None:
        if self._fit.state["train"]:  # the ranks have just shared their requests
            self._agree({request for request in self._fit.requests if isinstance(request, tuple)})

    def _agree_on_validation(self) -> None:
        self._agree(set().union(*exchange(set(self._limits.items()))))

    def _agree(self, limits: set[tuple[str, int]]) -> None:
        """Take the smallest pieces that any rank needs, and say so the first time."""
        for key, limit in sorted(limits):
            self._limits[key] = min(limit, self._limits.get(key, limit))
        if self._limits and not self._has_said:
            self._has_said, phase = True, min(self._limits).split()[0]
            least = min(limit for key, limit in self._limits.items() if key.startswith(phase))
            advice = " In a new run, a lower batch size with a higher accumulate would be faster."
            say(
                f"Ran out of memory in {phase}, so batches are split into pieces of {least} "
                f"sample(s), and no sample is left out.{advice if phase == 'training' else ''}"
            )

    def state_dict(self) -> dict[str, int]:
        """Return the most samples in a piece, for each part that is split."""
        return dict(self._limits)

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Restore the `state` that `state_dict` returned."""
        self._limits.update(state)
        self._has_said |= bool(state)
