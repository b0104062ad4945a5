"""Which device is chosen, with torch's view of the GPUs mocked."""

from contextlib import nullcontext

import pytest
import torch

import fastai_ext as fx
from fastai_ext.base.devices import precision_on
from fastai_ext.cli import main
from fastai_ext.config.network import choose_device


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


@pytest.fixture
def old_driver(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", init)


def test_an_old_driver_is_named(old_driver, capsys):
    with pytest.warns(UserWarning, match="too old.*Update the NVIDIA driver.*with the CPU"):
        assert choose_device("auto").type == "cpu"
    with pytest.raises(fx.ConfigError, match="too old"):
        choose_device("cuda")
    assert main(["doctor"]) == 0
    assert "too old" in capsys.readouterr().out


def test_each_rank_gets_its_own_gpu_or_is_told_why_not(two_gpus, monkeypatch):
    def chosen(name, rank, world_size):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))
        return str(choose_device(name))

    assert chosen("auto", 1, 2) == chosen("cuda:1", 0, 1) == "cuda:1"
    with pytest.raises(fx.ConfigError, match="LOCAL_RANK is 2, but torch finds 2 GPU"):
        chosen("auto", 2, 3)


@pytest.mark.parametrize(
    ("kind", "is_native", "expected"),
    [
        ("cpu", True, "bf16"),
        ("cpu", False, "fp32"),
        ("cuda", True, "bf16"),
        ("cuda", False, "fp16"),
    ],
)
def test_auto_precision_counts_only_native_bf16(monkeypatch, kind, is_native, expected):
    def is_bf16_supported(including_emulation=True):
        return is_native or including_emulation

    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_bf16_supported)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    assert precision_on(torch.device(kind), "auto") == expected
    assert precision_on(torch.device(kind), "fp32") == "fp32"
