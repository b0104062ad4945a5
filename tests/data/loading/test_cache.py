import pytest
import torch

import fastai_ext as fx
from fastai_ext.data.discover import pairing
from fastai_ext.data.loading.cache import CachedPairs


@pytest.mark.usefixtures("start_method")
def test_workers_fill_one_cache_up_to_its_budget(scenes, monkeypatch):
    split = fx.open_dataset(scenes)["train"]
    expected, cached = list(split), CachedPairs(split, budget=3 * 48 * 64 * 4 + 100)
    list(torch.utils.data.DataLoader(cached, num_workers=2))
    monkeypatch.delattr(pairing, "read_image")  # nothing can be decoded now
    torch.testing.assert_close([cached[index] for index in range(3)], expected[:3])
    with pytest.raises(NameError, match="read_image"):
        cached[3]
