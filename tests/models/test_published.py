"""outputs.npz comes from the authors' network, and ade20k_outputs.npz from mit-semseg 1.0.0."""

from unittest import mock

import numpy as np
import pytest
import torch

import fastai_ext as fx
from tests.models.stand_ins import write_checkpoints
from tests.processes import FIXTURES


@pytest.fixture(scope="module")
def broden(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("broden"))


def test_broden_logits_match_the_authors_network_and_each_file_is_read_once(broden):
    expected = np.load(FIXTURES / "upernet" / "outputs.npz")
    photo = torch.from_numpy(expected["image"]).permute(2, 0, 1)[None] / 255
    images, _ = fx.UperNetAdapter(resize="never")((photo, None))
    with torch.no_grad(), mock.patch("torch.load", wraps=torch.load) as load:
        logits = fx.load_upernet(*broden)(images)
    assert tuple(call.args[0] for call in load.call_args_list) == broden
    np.testing.assert_allclose(logits.pop("scene"), expected["scene"], atol=1e-4)
    assert logits.keys() == {"object", "part", "material"}
    for task, values in logits.items():
        np.testing.assert_allclose(values[..., ::5, ::5], expected[task], atol=1e-4)


def test_ade20k_probabilities_match_mit_semseg(tmp_path):
    expected = np.load(FIXTURES / "upernet" / "ade20k_outputs.npz")
    model = fx.load_upernet(*write_checkpoints(tmp_path, "ade20k_keys.json"))
    with torch.no_grad():
        logits = model(model.preprocessing.normalize(torch.from_numpy(expected["image"])))
    np.testing.assert_allclose(
        logits.log_softmax(1)[..., ::9, ::9], expected["log_probs"], atol=1e-4
    )


def test_older_ade20k_files_can_be_given_caffes_input(tmp_path):
    files, red = write_checkpoints(tmp_path, "ade20k_keys.json"), torch.eye(3)[0].view(3, 1, 1)
    found = fx.load_upernet(*files, normalisation="caffe").preprocessing.normalize(red)
    assert found.flatten().tolist() == pytest.approx([-102.9801, -115.9465, 255 - 122.7717])
    with pytest.raises(fx.InputError, match="'caffe' or 'imagenet', not 'bgr'"):
        fx.load_upernet(*files, normalisation="bgr")


@pytest.mark.parametrize("n_classes", [5, {"object": 5}])
def test_a_loaded_model_takes_new_classes(broden, n_classes):
    model = fx.load_upernet(*broden, n_classes=n_classes).train()
    logits = model(torch.randn(1, 3, 64, 64))
    logits = logits["object"] if isinstance(n_classes, dict) else logits
    logits.sum().backward()
    assert logits.shape[1] == 5
    assert torch.equal(
        model.decoder.fusion.conv.weight, torch.load(broden[1])["conv_fusion.0.weight"]
    )


def test_a_wrong_file_is_refused_by_its_keys(broden, tmp_path):
    with pytest.raises(fx.CheckpointError, match="not a published UPerNet encoder.*conv3.weight"):
        fx.load_upernet(*broden[::-1])
    state = torch.load(broden[1])
    del state["fpn_out.1.0.0.weight"]
    torch.save(state, tmp_path / "short.pth")
    with pytest.raises(fx.CheckpointError, match="lacks fpn_out.1.0.0.weight|missing.*smooth.1.0"):
        fx.load_upernet(broden[0], tmp_path / "short.pth")


def test_the_published_paths_are_beside_the_root():
    assert fx.upernet_ckpt("a/broden/") == tuple(
        f"a/ckpt/trained/{part}_epoch_40.pth" for part in ("encoder", "decoder")
    )
