"""What each mend is for, as a user's code. Nothing here imports fastai until it is called."""

import importlib
import io
import os
import sys
import warnings
from contextlib import redirect_stdout

import numpy as np
import pandas as pd
import pytest
import torch

from tests.processes import LOOPBACK, free_port


def _learner(folder, **options):
    return importlib.import_module("tests.learners").tiny_learner(folder, **options)


def _lists(scenes):
    return importlib.import_module("tests.learners").stock_lists(scenes)


def _stock_learner(folder, scenes, **options):
    from fastai.vision import Learner, get_transforms

    data = _lists(scenes).transform(get_transforms(), size=16, tfm_y=True)
    data = data.databunch(path=folder, **{"bs": 4, "num_workers": 0, **options})
    return Learner(data, torch.nn.Conv2d(3, 6, 1))


def pkg_resources(folder, scenes):
    from fastai.core import have_min_pkg_version

    assert have_min_pkg_version("numpy", "1.0")
    assert not have_min_pkg_version("numpy", "999")
    left = sys.modules.get("pkg_resources")
    assert left is None or hasattr(left, "__file__")  # an old setuptools has the real one


def distributed_without_spacy(folder, scenes):
    from fastai.distributed import DistributedTrainer

    assert DistributedTrainer._order == -20
    assert "fastai.text" not in sys.modules


def solve(folder, scenes):
    from fastai.vision.transform import _find_coeffs

    square = [[-1, -1], [-1, 1], [1, -1], [1, 1]]
    halved = _find_coeffs(square, [[2 * x, 2 * y] for x, y in square])
    torch.testing.assert_close(halved, torch.tensor([0.5, 0, 0, 0, 0.5, 0, 0, 0]))


def zero_grad(folder, scenes):
    from fastai.train import AccumulateScheduler

    learn = _learner(folder)
    learn.fit(1, callbacks=[AccumulateScheduler(learn, 2)])
    assert all(not parameter.grad.any() for parameter in learn.model.parameters())


def numpy_scalars(folder, scenes):
    learn = _learner(folder)
    learn.fit_one_cycle(1)
    learn.save("a")
    assert _learner(folder).load("a").opt.state_dict()["state"][0]["step"] == 4
    learn.lr_find(num_it=3)
    with pytest.raises(Exception, match="Weights only"):  # nothing changed for other callers
        torch.load(folder / "models" / "a.pth")
    torch.save({"weight": folder}, folder / "models" / "object.pth")
    with pytest.raises(Exception, match="Weights only"):
        learn.load("object")


def dropped_optimizer(folder, scenes):
    learn = _learner(folder)
    learn.fit(1, 1e-3)
    learn.save("a")
    learn.freeze()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        learn.load("a")
    assert any("optimizer state doesn't fit" in str(it.message) for it in caught)


def load_learner(folder, scenes):
    from fastai.basic_train import load_learner

    learn = _stock_learner(folder, scenes)
    learn.purge().export()
    assert torch.equal(load_learner(folder).model.weight, learn.model.weight)


def load_data(folder, scenes):
    from fastai.basic_data import load_data

    _stock_learner(folder, scenes).data.save()
    assert load_data(folder, bs=2, num_workers=0).one_batch()[0].shape == (2, 3, 16, 16)


def load_empty(folder, scenes):
    from fastai.basic_data import DataBunch

    _stock_learner(folder, scenes).data.export()
    assert DataBunch.load_empty(folder).classes[0] == "sky"


def loader_options(folder, scenes):
    importlib.import_module("fastai.basic_data")
    options = {"persistent_workers": True, "prefetch_factor": 3, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(
        [5, 6], None, num_workers=1, generator=torch.Generator(), **options
    )
    assert list(loader) == [5, 6]
    assert not loader.pin_memory
    assert loader.init_kwargs["prefetch_factor"] == 3


def tta_workers(folder, scenes):
    learn = _stock_learner(folder, scenes, num_workers=1, persistent_workers=True)
    plain = learn.get_preds()[0]
    assert not any(torch.equal(plain, varied) for varied in learn.tta_only())
    assert torch.equal(plain, learn.get_preds()[0])


def barrier_without_group(folder, scenes):
    os.environ.update(WORLD_SIZE="2", RANK="0")
    learn = _learner(folder)
    learn.save("a")
    assert learn.load("a") is learn


def metrics_without_group(folder, scenes):
    os.environ.update(WORLD_SIZE="2", RANK="0")
    assert _learner(folder).validate(metrics=[lambda *batch: torch.tensor(3.0)])[1] == 3


def distributed_on_cpu(folder, scenes):
    importlib.import_module("fastai.distributed")
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    if not torch.distributed.is_initialized():
        address = f"tcp://127.0.0.1:{free_port()}"
        torch.distributed.init_process_group("gloo", address, rank=0, world_size=1)
    learn = _learner(folder).to_distributed(0)
    learn.fit(1)
    assert len(learn.recorder.losses) == 4


def _images(scenes, cls="ImageList"):
    lists = getattr(importlib.import_module("fastai.vision"), cls)
    return lists.from_folder(scenes / "images" / "train", presort=True).split_by_idx([0, 1])


def _varying(path):
    return int(path.stem[-1]) % 2 + 1


def ragged_arrays(folder, scenes):
    tags = _images(scenes).label_from_func(lambda it: ["a", "b"][: _varying(it)])
    assert [tags.valid.y[index].data.tolist() for index in (0, 1)] == [[1, 0], [1, 1]]
    for point in (torch.tensor([24.0, 16.0]), torch.tensor([[24.0, 16.0]])):
        points = _images(scenes, "PointsItemList").label_from_func(lambda it, point=point: point)
        assert points.databunch(bs=2, num_workers=0).one_batch()[1].tolist() == [[[0, -0.5]]] * 2


def numpy_labels(folder, scenes):
    from fastai.data_block import _decode

    assert _decode(pd.DataFrame({"a": [1, 1], "b": [0, 1]})).tolist() == [["a"], ["a", "b"]]


def numpy_boxes(folder, scenes):
    from fastai.vision import bb_pad_collate

    for count in (_varying, lambda path: 2):
        boxes = _images(scenes, "ObjectItemList").label_from_func(
            lambda it, count=count: [[[0, 0, 24, 32]] * count(it), ["car"] * count(it)]
        )
        batch = boxes.databunch(bs=2, num_workers=0, collate_fn=bb_pad_collate).one_batch()
        assert batch[1][0][:, -1].tolist() == [[-1, -1, 0, 0]] * 2


def numpy_interpretation(folder, scenes):
    from fastai.vision.interpret import SegmentationInterpretation, plt

    SegmentationInterpretation.from_learner(_stock_learner(folder, scenes)).show_xyz(
        0, classes=["road"]
    )
    assert plt.get_fignums()


def categorify(folder, scenes):
    from fastai.tabular.transform import Categorify

    train, test = pd.DataFrame({"a": ["y", "x"]}), pd.DataFrame({"a": ["z", "y"]})
    step = Categorify(["a"], [])
    step(train)
    step(test, test=True)
    assert (train.a.cat.codes.tolist(), test.a.cat.codes.tolist()) == ([1, 0], [-1, 1])


def own_gpu(folder, scenes):
    """The GPUs are pretended, which is enough to see which one is chosen."""
    from fastai.basic_data import DataBunch

    def chosen_for(device):
        loaders = [torch.utils.data.DataLoader([0])] * 3
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LOCAL_RANK", "1")
            patch.setattr(torch.cuda, "device_count", lambda: 2)
            patch.setattr(torch.cuda, "set_device", (chosen := []).append)
            DataBunch(*loaders, device=torch.device(device), no_check=True)
        return chosen

    assert [chosen_for(it) for it in ("cuda", "cuda:0", "cpu")] == [[1], [], []]


def dates(folder, scenes):
    from fastai.tabular.transform import add_datepart

    row = add_datepart(pd.DataFrame({"date": ["2021-01-03"]}), "date").iloc[0]
    assert (row.Week, row.Dayofweek, row.Elapsed) == (53, 6, 1_609_632_000)


def _printed_by_early_stop(folder, terminal):
    from fastai.callback import Callback
    from fastprogress import fastprogress

    class Stop(Callback):
        def on_batch_end(self, **kwargs):
            return {"stop_epoch": True}

    fastprogress.stdout = output = io.StringIO()
    output.isatty = lambda: terminal
    with redirect_stdout(output):
        _learner(folder).fit(1, callbacks=[Stop()])
    return output.getvalue()


def glued_rows(folder, scenes):
    assert _printed_by_early_stop(folder, terminal=True).split("\r")[-1].startswith("0   ")


def bars_in_logs(folder, scenes):
    rows = _printed_by_early_stop(folder, terminal=False).splitlines()
    assert [row[:5] for row in rows] == ["epoch", "0    "]


def exported_adapter(folder, scenes):
    from fastai.basic_train import load_learner

    from fastai_ext import UperNetAdapter

    learn = _stock_learner(folder, scenes, dl_tfms=[UperNetAdapter(resize="never")])
    learn.export()
    image = learn.data.valid_ds.x[0]
    np.testing.assert_array_equal(load_learner(folder).predict(image)[2], learn.predict(image)[2])
