import json

import numpy as np
import pytest
import torch
from fastai.callback import Callback
from torch import nn

from fastai_ext.callbacks.rate_search import RateSearch

RATES = np.geomspace(1e-5, 10, 100)


class Spy(Callback):
    batches = None

    def __init__(self, learn):
        self.learn, Spy.batches = learn, []
        layer = next(part for part in learn.model.modules() if isinstance(part, nn.Conv2d))
        layer.register_forward_hook(lambda *call: setattr(self, "dtype", call[-1].dtype))

    def on_backward_end(self, skip_step, **kwargs):
        Spy.batches.append((skip_step, self.dtype, *self.learn.opt._lr))


def test_the_search_trains_as_the_config_says(tmp_path, scenes, cli):
    settings = [
        *(f"data.path={scenes}", "model.backbone=test_resnet", "model.pretrained=false"),
        *("model.width=4", "device=cpu", "augmentation.crop=32", "data.batch_size=2"),
        *("optimizer.accumulate=3", "optimizer.backbone_lr_factor=0.25", "precision=bf16"),
        *("data.min_batches=0", f"callbacks=[{{target: {__name__}.Spy}}]"),
    ]
    tried = json.loads(cli("find-lr", "--json", "--steps=20", "--out", tmp_path, *settings))[
        "rates"
    ]
    skipped, dtypes, *rates = zip(*Spy.batches, strict=True)
    assert skipped[:8] == (True, True, False, False) * 2  # an epoch has four batches
    assert set(dtypes) == {torch.bfloat16}
    stepped = np.array(rates)[:, ~np.array(skipped)][:, : len(tried)]
    np.testing.assert_allclose(stepped[-1], np.geomspace(1e-5, 10, 20)[: len(tried)])
    np.testing.assert_allclose(stepped[0], stepped[-1] / 4)
    assert [path.name for path in tmp_path.iterdir()] == ["find_lr.png"]


@pytest.mark.parametrize("seed", range(3))
def test_the_suggestion_is_at_the_start_of_the_plateau_and_noise_alone_gets_none(seed):
    noise = np.random.default_rng(seed).normal(0, 0.1, 100)
    valley = np.interp(np.log10(RATES), [-4, -2, 0, 1], [3, 1, 1, 9])
    assert 1e-3 < RateSearch(list(RATES), list(valley + noise), 1).suggestion() < 2e-2
    for losses in (2 + noise, np.full(100, 2.0), 2 + RATES):
        assert RateSearch(list(RATES), list(losses), 1).suggestion() is None
