"""The memory that the configs for a GPU need, counted on the meta device."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastai_ext as fx
from fastai_ext.config.network import build_model
from tests.processes import ROOT

T4_BYTES = 15e9


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.held, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for storage in (it.untyped_storage() for it in tree_leaves(result) if torch.is_tensor(it)):
            if id(storage) not in self.held:
                self.held[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.held.pop, id(storage))
        self.peak = max(self.peak, sum(self.held.values()))
        return result


def step_bytes(name, n_classes):
    """The meta device has no autocast, so this is in fp32, which needs more than a T4's fp16."""
    path = ROOT / "examples" / "configs" / f"{name}.yaml"
    config = fx.load_config(path, ["model.pretrained=false", "model.architecture=upernet"])
    loss = fx.WeightedSum((1, fx.CrossEntropyLoss()), (1.5, fx.LovaszLoss(bins=1024)))
    bs, crop = config.data.batch_size, config.augmentation.crop
    with torch.device("meta"):
        model = build_model(config, n_classes, download=False)
        images, masks = torch.empty(bs, 3, *crop), torch.empty(bs, *crop, dtype=torch.long)
    with PeakMemory() as memory:
        loss(model(images), masks).backward()
    # The weights, the gradients of earlier batches, and Adam's two averages.
    return memory.peak + 4 * sum(weights.nbytes for weights in model.parameters())


def test_a_step_of_the_ade20k_config_fits_a_t4():
    assert T4_BYTES / 5 < step_bytes("ade20k", 150) < T4_BYTES - 1e9  # CUDA itself takes some
