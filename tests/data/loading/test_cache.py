import pytest
import torch

import fastai_ext as fx
from fastai_ext.data.splits import Split
from fastai_ext.data.synthetic import write_scenes


@pytest.mark.usefixtures("start_method")
def test_what_workers_have_cached_is_not_decoded_again(tmp_path, monkeypatch):
    dataset = fx.open_dataset(write_scenes(tmp_path, train=5, val=1, height=256, width=256))
    data = fx.segmentation_bunch(dataset, bs=1, cache_mb=1, num_workers=1)  # room for four pairs
    expected, decoded, decode = list(data.fix_dl), [], Split.__getitem__
    monkeypatch.setattr(Split, "__getitem__", lambda *at: decoded.append(at[1]) or decode(*at))
    torch.testing.assert_close(list(data.fix_dl.new(num_workers=0)), expected)
    assert decoded == [4]
