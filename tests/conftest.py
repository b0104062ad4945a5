import multiprocessing
import os

# Two test processes run on two cores, and their children inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(MPLBACKEND="Agg", NO_ALBUMENTATIONS_UPDATE="1", HF_HUB_OFFLINE="1")

import numpy as np
import pytest
import torch
from hypothesis import settings

from fastai_ext.base.rng import seed_everything
from fastai_ext.cli import main
from fastai_ext.data.synthetic import write_scenes
from tests.processes import FIXTURES

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # fastai and the pack default to a GPU, and the other tests' tensors are on the CPU.
    if config.option.markexpr != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, and `make test-cuda`")
    seed_everything(0)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def start_method(request):
    """Start workers as Linux does, and as macOS and Windows do."""
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method(request.param, force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture(scope="session")
def reference():
    """Values that were computed on torch 1.4."""
    return {key: torch.from_numpy(array) for key, array in np.load(FIXTURES / "values.npz").items()}


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A tiny data set on disk. Don't change it."""
    return write_scenes(tmp_path_factory.mktemp("scenes"), train=8, val=5, height=48, width=64)


@pytest.fixture
def cli(capsys):
    """Run a command, check its status, and return what it printed."""

    def run(*command, status=0):
        capsys.readouterr()
        found, output = main(list(map(str, command))), capsys.readouterr()
        assert found == status, output
        return output.err if status else output.out

    return run
