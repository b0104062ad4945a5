"""Plain vision transformers as backbones."""

import pytest
import torch
from timm.layers import Attention

import fastai_ext as fx
from fastai_ext.models.catalogue import look_up
from fastai_ext.models.cpu_kernels import cpu_kernels
from fastai_ext.models.resampling import without_padding
from fastai_ext.models.transformer import TransformerBackbone
from fastai_ext.models.weights import load_model_or_backbone

SLIM = {"embed_dim": 32, "depth": 8, "num_heads": 2}


def backbone(name="test_vit", **options):
    return TransformerBackbone(look_up(name, SLIM | options))


@pytest.mark.parametrize(
    "name",
    [
        "vit_small_patch14_reg4_dinov2",
        "vit_small_patch16_dinov3",
        "vit_base_patch32_siglip_256",
        "deit_tiny_distilled_patch16_224",
        "beit_base_patch16_224",
    ],
)
def test_a_family_gives_four_strides_and_uses_every_weight(name):
    model = backbone(name, depth=2)
    maps = model(torch.randn(2, 3, 50, 230))
    assert [tuple(level.shape[2:]) for level in maps] == [(13, 58), (7, 29), (4, 15), (2, 8)]
    sum(level.square().sum() for level in maps).backward()
    assert [key for key, weight in model.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize("stride", [4, 16])
def test_a_map_lies_over_the_image_and_not_over_its_padding(stride):
    # Each token holds the column of its patch's centre, so each cell must get that of its own.
    tokens = (torch.arange(15.0) + 0.5).mul(14).expand(1, 1, 3, 15)
    cells = [-(-length // stride) for length in (30, 197)]
    found = without_padding(tokens, (14, 14), cells, (30, 197))[0, 0, 0]
    centres = (torch.arange(len(found)) + 0.5) * 197 / len(found)
    torch.testing.assert_close(found[2:-2], centres[2:-2], atol=1.0, rtol=0)


def test_a_transformer_of_one_size_sees_the_image_in_windows():
    model, images = backbone("beit_base_patch16_224", img_size=32).eval(), torch.randn(2, 3, 64, 96)
    alone = model.body.forward_intermediates(images[1:, :, 32:, 32:64], 1, norm=True)[1][0]
    torch.testing.assert_close(model._tokens(images)[-1][1:, :, 2:, 2:4], alone)


def test_frozen_quarters_keep_no_activations():
    model, kept = backbone(), []
    model.freeze_stages(3)
    for block in model.body.blocks:
        block.register_forward_hook(lambda _, __, output: kept.append(output.requires_grad))
    model(torch.randn(1, 3, 40, 40))
    assert kept == [False] * 6 + [True] * 2


def test_there_is_a_layer_group_for_each_block():
    model = fx.UPerNet(3, "test_vit", width=8, backbone_options=SLIM)
    first, *blocks, _ = (set(group.parameters()) for group in model.layer_groups())
    body = model.backbone.body
    assert first == {body.cls_token, body.pos_embed, *body.patch_embed.parameters()}
    assert len(blocks) == 8
    assert all(
        set(own.parameters()) <= group for own, group in zip(body.blocks, blocks, strict=True)
    )


def test_timms_own_file_loads_into_a_backbone_of_other_bands(tmp_path):
    source = backbone().body
    torch.save(source.state_dict(), tmp_path / "vit.pth")
    model = fx.UPerNet(3, "test_vit", width=8, backbone_options=SLIM, in_channels=1)
    load_model_or_backbone(model, model.backbone.body, tmp_path / "vit.pth")
    stem = model.backbone.body.patch_embed.proj.weight
    torch.testing.assert_close(stem, source.patch_embed.proj.weight.sum(1, keepdim=True))
    assert torch.equal(model.backbone.body.pos_embed, source.pos_embed)


@pytest.mark.parametrize("mixed", [False, True])
def test_the_cpus_kernels_give_what_torchs_do(mixed):
    layer, tokens = Attention(32, 2, qkv_bias=True), torch.randn(3, 1000, 32)
    with torch.no_grad():
        expected = layer(tokens)
        with cpu_kernels(tokens), torch.autocast("cpu", enabled=mixed):
            found = layer(tokens).float()
    torch.testing.assert_close(found, expected, atol=5e-3 if mixed else 1e-5, rtol=0)
