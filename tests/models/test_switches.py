"""Masks stay in place at any size, and weights keep the behaviour that they were trained with."""

import numpy as np
import pytest
import torch

import fastai_ext as fx


@pytest.mark.parametrize("size", [(64, 96), (65, 97), (36, 70)])
def test_a_mask_lies_where_it_does_in_a_larger_image(size):
    model, images = fx.UPerNet(3, "test_resnet", width=8).eval(), torch.randn(1, 3, *size)
    larger = torch.from_numpy(
        np.pad(images, [(0, 0), (0, 0), *((0, -n % 32) for n in size)], "symmetric")
    )
    inner = ..., slice(size[0] - 2), slice(size[1] - 2)  # the last cell has no neighbour
    torch.testing.assert_close(model(images)[inner], model(larger)[inner])


def test_each_tasks_map_covers_exactly_the_image():
    model = fx.MultiTaskUPerNet({"object": 3}, "test_resnet", width=8).eval()
    model.heads["object"] = torch.nn.Identity()
    # Let each cell hold the column of its centre.
    model.decoder.register_forward_hook(
        lambda _, __, out: out._replace(fused=torch.arange(2.0, 128, 4).expand_as(out.fused))
    )
    found = model(torch.zeros(1, 3, 40, 97))["object"]
    assert found.shape[2:] == (10, 25)
    torch.testing.assert_close(found[0, 0, 0, 1:], ((torch.arange(25) + 0.5) * 97 / 25)[1:])


@pytest.mark.parametrize("load", [fx.load_weights, torch.nn.Module.load_state_dict])
def test_weights_keep_their_behaviour_through_any_number_of_saves(load):
    first, second, third = (fx.UPerNet(3, "test_resnet", width=8).eval() for _ in range(3))
    new, images = first.state_dict(), torch.randn(1, 3, 40, 50)
    load(second, {key: value for key, value in new.items() if not key.startswith("switch_")})
    load(third, second.state_dict())
    shifted = fx.resize(first.classifier(first.decoder(first.backbone(images)).fused), (40, 50))
    torch.testing.assert_close(third(images), shifted)
    load(third, new)
    third.load_state_dict({key: new[key] for key in new if "backbone" in key}, strict=False)
    third.load_state_dict(dict(first.named_parameters()), strict=False)
    assert torch.equal(third(images), first(images))
    assert not torch.allclose(first(images), shifted, atol=1e-3)
