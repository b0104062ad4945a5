"""End a fit at its first NaN, say where that came from, and leave good weights behind."""

import math
from typing import Any, NamedTuple, NoReturn

import torch
from fastai.core import is_listy
from fastai.torch_core import get_model
from torch import Tensor, nn

from fastai_ext.base.distributed import exchange
from fastai_ext.base.targets import first_target
from fastai_ext.callbacks.splitting import BatchSplitting
from fastai_ext.compat.connections import loss_layers
from fastai_ext.errors import InputError, NonFiniteError, cause_of, printable, some
from fastai_ext.inference.learner_card import stated_label
from fastai_ext.loop.fit import Fit
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.order import Order
from fastai_ext.loop.outputs import tensors_in
from fastai_ext.loop.sample_names import sample_name
from fastai_ext.loop.tracing import Trace, broken_weights, is_finite

__all__ = ["FiniteLossGuard"]

_HUGE = 1e12  # no sound value is near it, and a product of four overflows
_LEAST_SCALE = 2**-14  # fp16's scaler has then skipped 30 steps, so they weren't overflows
_CLAMP = "Keep the arguments of its log, sqrt, power or division away from 0, as clamp does"


class _Finding(NamedTuple):
    text: str
    has_diverged: bool = False


def _listed(batch: Any) -> Any:
    return batch if is_listy(batch) else [batch]


class FiniteLossGuard(FitCallback):
    """Raise on a loss or a gradient that is NaN, infinite or meaningless, before the step."""

    _order = Order.GUARD

    def __init__(self, splitting: BatchSplitting) -> None:
        self.splitting, self.replay = splitting, splitting.replay
        self._has_diverged = False
        self._batch: dict[str, Any] = {}
        self._at_start: dict[str, Tensor] = {}

    def _join(self, fit: Fit) -> None:
        self._fit = fit
        fit.set(self, "_batch", {})
        fit.set(self, "_at_start", {})
        fit.at("epoch_begin", Order.LAST, self._start_epoch)
        fit.at("backward_end", Order.LAST, self._check_gradients)  # a callback may mend them
        fit.at("train_end", Order.FIRST + 1, self._leave_good_weights)

    def _tensors(self) -> dict[str, Tensor]:
        model = get_model(self._fit.learn.model)
        return dict([*model.named_parameters(), *model.named_buffers()])

    def _start_epoch(self) -> None:
        self._validated = 0
        self._at_start = {}  # first, so that there are never two copies
        self._at_start = {
            name: it.detach().to("cpu", copy=True) for name, it in self._tensors().items()
        }

    @torch.no_grad()
    def _leave_good_weights(self) -> None:
        learn = self._fit.learn
        if not isinstance(self._fit.error, NonFiniteError):
            return
        learn.model.zero_grad()
        if self._has_diverged or broken_weights(learn.model):
            learn.opt.opt.state.clear()
            for name, tensor in self._tensors().items():
                if (saved := self._at_start.get(name)) is not None and saved.shape == tensor.shape:
                    tensor.copy_(saved)

    def on_batch_begin(self, last_input: Any, last_target: Any, **state: Any) -> None:
        self._batch = {"input": last_input, "target": last_target}  # before mixup and the like
        target, loss = first_target(last_target), loss_layers(self._fit.learn.loss_func)[-1]
        # torch would learn it without a word.
        if isinstance(loss, nn.BCEWithLogitsLoss) and ((target < 0) | (target > 1)).any():
            raise InputError(
                "A target has a value outside 0 to 1, such as an ignore label, which a BCE loss "
                "would learn. Use fastai_ext.CrossEntropyLoss(), which takes one channel too."
            )

    def on_backward_begin(self, smooth_loss: Tensor, **state: Any) -> None:
        if not math.isfinite(value := float(smooth_loss)):  # which is of all ranks
            self._fail(f"The training loss is {value}", on_all_ranks=True)

    def on_batch_end(self, last_loss: Tensor, train: bool, **state: Any) -> None:
        if not train:
            if not math.isfinite(value := float(last_loss)):
                self._fail(f"The validation loss is {value}", on_all_ranks=False)
            self._validated += 1

    def _check_gradients(self) -> None:
        fit = self._fit
        if fit.state["skip_step"] and not fit.state["skip_zero"]:  # a callback has dropped them
            return
        found = [it for parameter in self.replay.parameters if (it := parameter.grad) is not None]
        norm = nn.utils.get_total_norm([it._values() if it.is_sparse else it for it in found])
        if norm.isfinite() or is_finite(found):  # the norm itself may overflow
            return
        if not (fit.step and fit.step.scaler and fit.step.scaler.get_scale() > _LEAST_SCALE):
            is_shared = not fit.state["skip_step"]  # ranks exchange gradients only when they step
            self._fail("A gradient is NaN or infinite", on_all_ranks=is_shared, backward=True)

    def _fail(self, event: str, *, on_all_ranks: bool, backward: bool = False) -> NoReturn:
        fit = self._fit
        batch = fit.position.batch if fit.state["train"] else self._validated
        own = self._blame_samples(batch) or self._blame_pass(backward=backward)
        self.replay.rewind()
        finding = next(filter(None, exchange(own) if on_all_ranks else [own]), None) or _Finding(
            "A replay of the batch was finite, so look at the callbacks that change the input, "
            "the output, the loss or the gradients."
        )
        self._has_diverged = finding.has_diverged
        when = "the start of that epoch" if finding.has_diverged else "before that batch"
        raise NonFiniteError(
            f"{event} in epoch {fit.position.epoch}, batch {batch}. {printable(finding.text)} "
            f"That epoch was not saved, and the Learner has the weights from {when}."
        )

    def _blame_samples(self, batch: int) -> _Finding | None:
        data = self._fit.learn.data
        loader = data.train_dl if self._fit.state["train"] else data.valid_dl
        for part, holder in self._batch.items():
            for tensor in filter(Tensor.is_floating_point, tensors_in(holder)):
                values = torch.atleast_1d(tensor.detach().to_dense()).unsqueeze(-1).flatten(1)
                if not (is_bad := ~(values.float().abs() < _HUGE)).any():
                    continue
                rows, value = is_bad.any(1).nonzero().flatten().tolist(), float(values[is_bad][0])
                names = [sample_name(loader, batch, row, part) for row in rows]
                is_all = part == "input" and 1 < len(rows) == len(values)
                return _Finding(
                    f"The batch's {part} holds {'a NaN' if math.isnan(value) else f'{value:g}'}, "
                    f"in {some(names, 3)}. Remove that sample, or replace such values in the data "
                    "set, as torch.where does."
                    + " All samples have one, so check the normalisation for a std of 0."
                    * is_all
                )
        return None

    def _blame_pass(self, *, backward: bool) -> _Finding | None:
        fit, model = self._fit, get_model(self._fit.learn.model)
        had_sound_output = is_finite(fit.state["last_output"])
        is_loss_bad = not is_finite(fit.state["last_loss"])
        self.replay.rewind()
        if broken := broken_weights(model):
            text = f"There is a NaN or an infinity in {some(broken, 3)}. Lower lr or set clip."
            return _Finding(text, has_diverged=True)
        try:
            trace = self._replayed(model, backward=backward)
        except Exception as error:  # such as a lack of memory, which mustn't hide the NaN
            return _Finding(f"A replay failed ({cause_of(error)}). Try a lower lr, or set clip.")

        culprit = trace.bad_output or trace.bad_gradient
        if trace.largest > _HUGE and (culprit or is_loss_bad):
            return _Finding(
                f"The weights have diverged: outputs reach {trace.largest:.0e}, and overflow in "
                f"{culprit or 'the loss'}. Lower lr or set clip.",
                has_diverged=True,
            )
        if trace.bad_output:
            is_fp16 = fit.step is not None and fit.step.scaler is not None
            remedy = "fp16 ends at 65504, so set precision to bf16 or fp32" if is_fp16 else _CLAMP
            return _Finding(f"It begins in the output of {culprit}. {remedy}.")
        if is_loss_bad and had_sound_output and not backward:
            return _Finding(
                f"It begins in the loss, from finite values. {self._remedy_for_loss()}."
            )
        return _Finding(f"It begins in the gradient of {culprit}. {_CLAMP}.") if culprit else None

    def _replayed(self, model: nn.Module, *, backward: bool) -> Trace:
        fit, trace = self._fit, Trace(model)
        with torch.set_grad_enabled(backward), torch.compiler.set_stance("force_eager"):
            output = trace.forward(self.splitting.forward, _listed(fit.state["last_input"]))
            if backward:
                trace.assign(output := fit.handler.on_loss_begin(output), "a callback's output")
                loss = self.splitting.loss(output, *_listed(fit.state["last_target"]))
                trace.assign(loss, "the loss")
                trace.assign(loss := fit.handler.on_backward_begin(loss)[0], "a callback's loss")
                for parameter in self.replay.parameters:
                    parameter.grad = None
                loss.backward()
        return trace

    def _remedy_for_loss(self) -> str:
        target = first_target(self._fit.state["last_target"])
        label = stated_label(loss_layers(self._fit.learn.loss_func)[-1])
        is_one_label = isinstance(target, Tensor) and target.min() == target.max()
        if is_one_label and label in (None, target.max()):
            return (
                f"Every pixel has the label {target.max():g}. If that is the ignore label, use "
                "fastai_ext.CrossEntropyLoss, since torch's gives NaN for such a batch. If not, "
                "add a small number to what the loss divides by"
            )
        return _CLAMP
