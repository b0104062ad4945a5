import importlib
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

import fastai_ext as fx
from fastai_ext.data.dataset import checked_split
from tests.processes import FIXTURES

READS = Counter()


class Counted(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        READS[index] += 1
        return torch.zeros(3, 16, 16), torch.randint(2, (16, 16))


def own_data():
    return fx.SegmentationData({"train": Counted()}, ["a", "b"])


def own_config():
    model = "{target: 'torch.nn:Conv2d', args: {in_channels: 3, out_channels: 2, kernel_size: 1}}"
    data = f"{{target: '{__name__}:own_data'}}"
    return fx.load_config(None, [f"data.custom={data}", f"model.custom={model}", "device=cpu"])


def test_a_custom_training_set_is_read_once_at_the_start(tmp_path):
    READS.clear()
    fx.build_learner(own_config(), tmp_path)
    assert dict(READS) == {0: 1, 1: 1, 2: 1, 3: 1}


def test_a_set_that_varies_at_random_gives_every_start_the_same_weights(tmp_path):
    def weights():
        torch.rand(7)
        loss = fx.build_learner(own_config(), tmp_path).loss_func
        return torch.cat([tensor.flatten() for tensor in loss.buffers()])

    assert torch.equal(weights(), weights())


def test_a_custom_set_stays_the_users_own_and_is_counted():
    pairs = [(torch.zeros(3, 1, 4), torch.tensor([[0, 2, 2, 255]]))]
    dataset = fx.SegmentationData({"train": pairs}, ["a", "b", "c"])
    assert checked_split(dataset, "train").class_pixels().tolist() == [1, 0, 2]
    assert dataset["train"] is pairs
    with pytest.raises(fx.InputError, match="label 2; expected 0 to 1"):
        checked_split(fx.SegmentationData({"train": pairs}, ["a", "b"]), "train").class_pixels()


def test_a_data_set_that_the_first_release_pickled_still_works(monkeypatch):
    monkeypatch.chdir(FIXTURES / "release_1")
    exported = torch.load("exports/objects_and_parts.pkl", weights_only=False)
    dataset = exported["model"].belongings[-1]
    masks = [np.array(Image.open(pair.mask)) for pair in dataset["val"].pairs]
    data = fx.segmentation_bunch(dataset, bs=4, cache_mb=1, num_workers=0, device="cpu")
    np.testing.assert_array_equal(next(iter(data.valid_dl))[1][:, 0], masks)


@pytest.mark.parametrize(
    "name",
    [
        "cache.CachedPairs",
        "pipeline.TrainingPairs",
        "sampling.EpochSampler",
        "workers.LastingLoader",
    ],
)
def test_what_a_pickled_databunch_names_keeps_its_path(name):
    module, _, kind = name.partition(".")
    assert getattr(importlib.import_module(f"fastai_ext.data.{module}"), kind).__name__ == kind
