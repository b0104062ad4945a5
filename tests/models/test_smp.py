"""What is particular to smp's architectures. test_architectures.py has the rest."""

import pytest
import segmentation_models_pytorch as smp
import torch

import fastai_ext as fx
from fastai_ext.models.smp import NAMES, SmpNetwork


def test_every_architecture_of_smp_is_a_row():
    assert {name.lower() for name in NAMES} == set(smp.MODEL_ARCHITECTURES_MAPPING)


def test_smps_own_weights_load_and_give_its_logits():
    theirs = smp.DeepLabV3Plus("tu-resnet10t", encoder_weights=None, classes=3).eval()
    ours, images = (
        SmpNetwork(3, "resnet10t", name="DeepLabV3Plus").eval(),
        torch.randn(1, 3, 60, 96),
    )
    assert fx.load_weights(ours, theirs.state_dict()).complete
    padded = torch.nn.functional.pad(images, (0, 0, 0, 4))
    torch.testing.assert_close(ours(images), theirs(padded)[:, :, :60], atol=1e-4, rtol=0)


def test_an_unsuitable_backbone_and_a_failed_download_are_told_apart():
    with pytest.raises(fx.InputError, match="smp:FPN can't be built on 'convmixer_768_32'"):
        SmpNetwork(3, "convmixer_768_32", name="FPN", pretrained=True)
    with pytest.raises(fx.CheckpointError, match="can't be downloaded"):
        SmpNetwork(3, "test_resnet", name="FPN", pretrained=True)  # the tests are offline
