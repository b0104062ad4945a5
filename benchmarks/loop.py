"""An epoch of fit_and_log with our callbacks, less the checkpoint, beside a bare torch loop."""

import copy
import io
import statistics
from contextlib import redirect_stdout
from typing import Any

import torch
from fastai.basic_data import DataBunch
from fastai.basic_train import Learner
from fastai.callback import Callback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastai_ext as fx
from benchmarks.measure import Setting, report, seconds_of
from fastai_ext.loop.order import Order

EPOCHS, BS, N_CLASSES, LR = 16, 4, 12, 1e-4


class BareLoop(Callback):
    """Train a twin of the model by hand after each epoch, so that both meet the same noise."""

    _order = Order.LOG + 1

    def __init__(self, model: nn.Module, loaders: list[DataLoader], device: torch.device) -> None:
        self.model, self.loaders, self.device = model, loaders, device
        self.optimizer = torch.optim.AdamW(model.parameters(), LR, betas=(0.9, 0.99))
        self.seconds: list[float] = []

    def loss(self, images: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(
            self.model(images.to(self.device)), masks.to(self.device)
        )

    def epoch(self) -> None:
        self.model.train()
        for batch in self.loaders[0]:
            self.loss(*batch).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.model.eval()
        with torch.no_grad():
            self.valid_loss = statistics.mean(float(self.loss(*batch)) for batch in self.loaders[1])

    def on_epoch_end(self, **kwargs: Any) -> None:
        self.seconds.append(seconds_of(self.epoch))

    def state_dict(self) -> dict[str, Any]:
        return {}  # keeps the twin out of the checkpoint


def loader(n_batches: int) -> DataLoader:
    images = torch.randn(n_batches * BS, 3, 192, 256)
    return DataLoader(TensorDataset(images, torch.randint(N_CLASSES, images[:, 0].shape)), BS)


def run(setting: Setting) -> None:
    model, loaders = fx.UPerNet(N_CLASSES, width=64).to(setting.device), [loader(4), loader(1)]
    bare = BareLoop(copy.deepcopy(model), loaders, setting.device)
    data = DataBunch(*loaders, device=setting.device, path=setting.scratch)
    columns = [fx.SegmentationMetrics, fx.DataTime, fx.ImagesPerSecond]
    learn = Learner(data, model, loss_func=nn.CrossEntropyLoss(), callback_fns=columns)
    with redirect_stdout(io.StringIO()):
        rows = fx.fit_and_log(
            learn, "miou", "loop", EPOCHS, lr=LR, no_one_cycle=True, callbacks=[bare]
        ).history

    torch.testing.assert_close(rows[-1]["valid_loss"], bare.valid_loss, rtol=1e-3, atol=0)
    pairs = [(row["time"], seconds) for row, seconds in zip(rows, bare.seconds, strict=True)]
    ours, peer = sorted(pairs[1:], key=lambda pair: pair[0] / pair[1])[(EPOCHS - 1) // 2]
    report(
        "the median epoch", {"ours": ours, "bare": peer}, ("ours", "bare"), unit="s", at_most=1.03
    )
