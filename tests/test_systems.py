"""Other systems, devices and versions, as far as a Linux CPU can pretend to be one."""

import json
import os
from multiprocessing import reduction
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastai_ext as fx
from fastai_ext.base import devices, distributed, files
from fastai_ext.callbacks.synced_norms import synchronised_norms
from fastai_ext.compat.patch import Patch
from fastai_ext.data.loading import decoded
from fastai_ext.models import resampling
from fastai_ext.models.smp import SmpNetwork
from tests.commands.running import succeed
from tests.learners import read_rows, tiny_learner
from tests.processes import ROOT, python


def test_a_probe_that_fails_ends_no_import():
    applied = []
    patch = Patch("odd", "", "fastai", needed=lambda module: [][0], apply=applied.append)
    with pytest.warns(UserWarning, match="patch 'odd' failed .IndexError"):
        patch.after_import(np)
    assert applied == [np]


@pytest.mark.parametrize(
    ("capability", "built", "device"),
    [
        ((6, 0), ["sm_75", "sm_90", "compute_90"], "cpu"),
        ((12, 0), ["sm_75", "sm_90"], "cpu"),
        ((12, 0), ["sm_75", "compute_90"], "cuda"),
        ((8, 9), ["sm_80", "sm_90a", "sm_120"], "cuda"),
    ],
)
@pytest.mark.filterwarnings("ignore:.* has no kernels for the card")
def test_a_gpu_is_taken_only_if_torch_has_kernels_for_it(monkeypatch, capability, built, device):
    answers = {"is_available": True, "device_count": 1, "get_device_name": "card"}
    for name, value in (
        answers | {"get_device_capability": capability, "get_arch_list": built}
    ).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert devices.default_device().type == device


def test_cuda_ranks_talk_through_gloo_where_torch_has_no_nccl(monkeypatch):
    for has_nccl, backend in ((True, "nccl"), (False, "gloo")):
        monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda has=has_nccl: has)
        assert distributed.backend_for(torch.device("cuda")) == backend


def test_torchruns_ranks_are_known_outside_a_fit(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (fx.get_rank(), fx.get_world_size(), fx.is_main_process()) == (1, 2, False)
    assert distributed.on_main(lambda: "alone") == "alone"


def test_sync_bn_covers_an_smp_decoder():
    model = SmpNetwork(2, "test_resnet", name="Unet")
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    with synchronised_norms(model):
        assert all(isinstance(norm, torch.nn.SyncBatchNorm) for norm in norms)


def test_only_the_allotted_cores_count(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {3, 4}, raising=False)
    assert devices.usable_cores() == 2


class LikeMps(TorchDispatchMode):
    """Refuses what Apple's GPU lacks: float64, and pooling to uneven bins."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert "adaptive_avg_pool" not in str(func)
        assert torch.float64 not in [getattr(leaf, "dtype", None) for leaf in tree_leaves(result)]
        return result


@pytest.mark.parametrize("build", [fx.UPerNet, lambda *args: SmpNetwork(*args, name="PSPNet")])
def test_a_step_needs_nothing_that_mps_lacks(monkeypatch, build):
    model, average = build(3, "test_resnet").eval(), fx.RunningAverage()
    images, masks = torch.rand(1, 3, 160, 70), torch.randint(3, (1, 160, 70))
    loss = fx.WeightedSum((1, fx.DiceLoss()), (1, fx.LovaszLoss(bins=8)), (1, fx.LovaszLoss()))
    expected = loss(model(images), masks)  # this also makes the matrices, which is the host's work
    for module in (devices, resampling):
        monkeypatch.setattr(module, "is_mps", lambda x: True)
    with LikeMps():
        (found := loss(model(images), masks)).backward()
        average.update(found)
    assert average.value == pytest.approx(expected.item(), rel=1e-4)


def test_mps_is_the_default_where_it_is_the_only_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.default_device().type == fx.load_config(None, ["device=MPS"]).device == "mps"
    assert devices.precision_on(torch.device("mps"), "auto") == "fp32"


def test_on_windows_a_worker_opens_the_decoded_images_by_name(scenes, monkeypatch):
    monkeypatch.delattr(reduction, "DupFd")
    monkeypatch.setattr(decoded.tempfile, "TemporaryFile", decoded.tempfile.NamedTemporaryFile)
    monkeypatch.setattr(decoded, "get_spawning_popen", SimpleNamespace)
    pairs = decoded.DecodedPairs(split := fx.open_dataset(scenes)["val"], [1])
    rebuild, arguments = pairs.__reduce__()
    torch.testing.assert_close(rebuild(*arguments)[1], split[1])


def test_a_csv_that_excel_holds_open_is_written_later(tmp_path, monkeypatch):
    def replace(source, target, stock=os.replace):
        if target.suffix == ".csv" and len(source.read_text().splitlines()) == 3:
            raise PermissionError(13, "Access is denied")
        stock(source, target)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(files, "_WAITS_TO_REPLACE", (0,))
    with pytest.warns(UserWarning, match="can't be updated .Access is denied"):
        result = fx.fit_and_log(tiny_learner(tmp_path), "valid_loss", epochs=3)
    assert len(read_rows(result.csv_path)) == 3


def test_polygons_name_an_image_on_another_drive_in_full(tmp_path, scenes, monkeypatch):
    def relpath(*paths):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    model = fx.Predictor(fx.UPerNet(2, "test_resnet", width=4), "ab").save(tmp_path / "model")
    monkeypatch.setattr(os.path, "relpath", relpath)
    succeed(
        [
            "predict",
            model,
            image := scenes / "images/val/scene_008.png",
            "--out",
            tmp_path,
            "--polygons",
        ]
    )
    assert json.loads((tmp_path / "scene_008.json").read_text())["imagePath"] == image.as_posix()


def test_a_backbone_without_weights_does_not_blame_the_connection():
    with pytest.raises(fx.CheckpointError, match="No pretrained weights exist.*list_pretrained"):
        fx.UPerNet(2, "mobilenetv2_035", width=4, pretrained=True)


UNGUARDED = """
import multiprocessing, fastai_ext as fx
from tests.learners import tiny_learner
multiprocessing.set_start_method("spawn", force=True)
learn = tiny_learner(".")
learn.data.train_dl.num_workers = 1
fx.fit_and_log(learn, "valid_loss", epochs=1)
"""


@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_of_it(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    output = python("script.py", cwd=tmp_path, PYTHONPATH=str(ROOT)).communicate(timeout=200)[0]
    assert 'if __name__ == "__main__":' in output.splitlines()[-1]
    assert "Another process" not in output
