"""Store a release's files, and the values that it computes from them.

Run `python -m tests.release.record tests/fixtures/release_N` on the commit that is released.
"""

import contextlib
import importlib
import inspect
import json
import os
import pkgutil
import re
import shutil
import sys
import zipfile
from functools import partial
from pathlib import Path

import torch
from fastai.basic_train import Learner
from fastai.callback import Callback
from fastai.core import defaults
from torch import nn

import fastai_ext as fx
from fastai_ext.data.synthetic import write_scenes
from fastai_ext.models.smp import SmpNetwork
from fastai_ext.models.unet import UNet
from tests.learners import FailAt, Preempted
from tests.release import programs
from tests.release.programs import SLIM

# These exist only during a fit or as bases, so no export names them.
TRANSIENT = {
    *("FitCallback", "HasSwitches", "Network", "PaddedNetwork", "SegmentationLoss", "_Trunk"),
    *("BatchSizes", "BatchSplitting", "CheckedStart", "FiniteLossGuard", "Replay", "TimeLeft"),
    *("Tracking", "ValidateEvery", "_Losses", "_Supervisor", "_Sweep", "_SweepRates"),
    *("_AnyDeviceDDP", "_AsBatchNorm", "_AsLayerNorm", "_Logits", "_PlainPositions", "_View"),
    *("_Synced1d", "_Synced2d", "_Synced3d", "_SyncedAct2d", "_SyncedAny"),
    *("Audit", "Evaluation", "ProgressBarCtx"),
    "_Dpt",  # a megabyte at the least
}

SETTINGS = [
    *(f"model.backbone_options={json.dumps(SLIM)}", "model.pretrained=false", "model.width=8"),
    *("device=cpu", "keep=1", "data.batch_size=2", "optimizer.lr=2e-2", "precision=fp32"),
]


@contextlib.contextmanager
def interrupted(epoch):
    defaults.extra_callback_fns = [lambda learn: FailAt(epoch)]
    with contextlib.suppress(Preempted):
        yield
    defaults.extra_callback_fns = None


def configured(*settings):
    config = fx.load_config(None, [*SETTINGS, *settings])
    return fx.build_learner(config, "exports", dataset=fx.open_dataset("scenes"))


def custom():
    model = "{target: 'torch.nn:Conv2d', args: {in_channels: 3, out_channels: 6, kernel_size: 1}}"
    learn = configured(f"model.custom={model}", "loss.custom={target: 'torch.nn:CrossEntropyLoss'}")
    learn.metrics = [fx.TopKAccuracy(2), fx.mean_rank]
    learn.callbacks += [
        fx.ScheduleLR(learn, fx.OneCycle()),
        fx.GradientAccumulation(learn, 2),
        fx.GradientNormClipping(learn, 1.0),
        fx.EarlyStopping(learn),
        fx.DistributedTraining(learn),
        fx.Checkpointer(learn, "miou", "run"),
        fx.RunLogger(learn, "run"),
    ]
    learn.fit(1)  # what a fit leaves on the callbacks is exported too
    learn.callback_fns.append(partial(fx.Autocast, precision="bf16"))
    return learn


def by_hand():
    data = programs.scenes_bunch()
    data.add_tfm(fx.UperNetAdapter(resize="never"))
    fx.set_collates(data, train=fx.ScaleJitter([32, 48]), valid=fx.UperNetValResize(short_size=32))
    terms = [
        fx.CrossEntropyLoss(weight=torch.linspace(1, 2, 6), label_smoothing=0.1, hardest=0.5),
        *(fx.DiceLoss(smooth=1), fx.FocalLoss(alpha=0.3), fx.LovaszLoss(), fx.LovaszLoss(bins=64)),
    ]
    learn = Learner(
        data,
        fx.UPerNet(6, width=4, backbone_options=SLIM),
        loss_func=fx.WeightedSum(*enumerate(terms, 1)),
    )
    learn.callbacks += [
        fx.SegmentationMetrics(learn),
        fx.ConfusionMatrixClbk(6, ignore_index=255),
        fx.ImagesPerSecond(learn),
        fx.StepProfile(learn),
        fx.BnFreeze(learn, all_layers=True),
    ]
    learn.fit(1)
    return learn


def objects_and_parts():
    table = fx.PartTable({1: [0, 2], 2: [0, 1, 2]}, n_objects=3)
    model = fx.MultiTaskUPerNet(
        {"object": 3, "part": 5}, width=4, precise_pooling=True, backbone_options=SLIM
    )
    learn = Learner(programs.scenes_bunch(), model, loss_func=fx.MultiTaskLoss(table))
    learn.callbacks += [
        fx.ObjectPartMetrics(learn, table),
        fx.ConfusionMatrixClbk(3, fx.cm_pred_func(fx.resize)),
        fx.AddTargetClbk(),
        fx.LearnerMetrics(learn, []),
    ]
    model.belongings = [  # a user's model or callback may hold any public object
        *(fx.Flat(), fx.FlatCosine(), fx.Polynomial(), fx.RunningAverage(), fx.Augmentation()),
        *(fx.ScaleJitter(32), fx.BalancingSampler([0, 1]), fx.Predictor(nn.Identity(), ["a"])),
        fx.FitResult([], None, None, Path(), Path(), Path(), []),
        fx.SegmentationData({"train": []}, ["a"]),
    ]
    return learn


def other_networks():
    """Hold one of each later network, which `use_export` runs."""
    plain = {"embed_dim": 8, "depth": 1, "num_heads": 1, "patch_size": 14, "img_size": 28}
    networks = [
        fx.UPerNet(6, "test_vit", width=4, backbone_options=plain),
        fx.UPerNet(6, width=4, backbone_options=SLIM, detail=True),
        UNet(6, width=4, backbone_options=SLIM),
        SmpNetwork(6, "test_vit", name="Linknet", backbone_options=plain),
    ]
    learn = Learner(programs.scenes_bunch(), nn.ModuleList(networks))
    learn.callbacks.append(fx.AveragedWeights(learn))
    learn.model.belongings = [fx.PrecisionRecallCurve(), fx.BoundaryF1(2)]
    return learn


def with_threshold():
    """Store a predictor of two classes in both kinds of file, and return some probabilities."""
    fx.seed_everything(0)
    image = min(Path("scenes/images/val").iterdir())
    predictor = fx.Predictor(fx.UPerNet(2, width=8, backbone_options=SLIM), ["road", "crack"])
    predictor.threshold = float(torch.tensor(predictor.probabilities(image)[1]).median())
    predictor.save("threshold.safetensors")
    predictor.save("threshold.onnx")
    return predictor.probabilities(image)[1, ::8, ::8].tolist()


def classes_left_out():
    """Return the public classes, layers, losses and callbacks that no export names."""
    named = set()
    for path in Path("exports").glob("*.pkl"):
        with zipfile.ZipFile(path) as archive:
            [pickle] = [
                archive.read(name) for name in archive.namelist() if name.endswith("data.pkl")
            ]
        named |= {name.decode() for name in re.findall(rb"cfastai_ext[\w.]*\n(\w+)\n", pickle)}
    ours = set()
    for module in pkgutil.walk_packages(fx.__path__, "fastai_ext."):
        if not module.name.endswith("__main__"):
            members = inspect.getmembers(importlib.import_module(module.name), inspect.isclass)
            ours |= {kind for _, kind in members if kind.__module__ == module.name}
    return {
        kind.__name__
        for kind in ours
        if issubclass(kind, nn.Module | Callback)
        or (kind.__name__ in fx.__all__ and not issubclass(kind, Exception))
    } - (named | TRANSIENT)


def make_portable(run):
    """Replace the absolute paths, which is the only edit to what the release wrote."""
    for name in ("config.yaml", "run.json", "train.log"):
        path = Path(run, name)
        text = path.read_text().replace(f"path: {Path.cwd()}", "path: ..")  # also in its copy
        path.write_text(text.replace(str(Path.cwd()), "."))


def record():
    Path("settings.txt").write_text("\n".join(SETTINGS) + "\n")
    write_scenes(Path("scenes"), train=8, val=4, height=48, width=64)
    expected = {"train": programs.train("finished"), "evaluate": programs.evaluate("finished")}
    programs.command("export", "finished", "predictor.safetensors")
    programs.predict("finished", "masks")
    expected["threshold"] = with_threshold()
    with interrupted(2):
        programs.train("interrupted")
    for run in ("finished", "interrupted"):
        make_portable(run)
    for program in (programs.fit, programs.fit_frozen, programs.fit_by_default):
        expected[program.__name__] = program("unbroken")
        shutil.rmtree("unbroken")
        with interrupted(2):
            program(program.__name__)

    Path("exports").mkdir()
    for build in (configured, custom, by_hand, objects_and_parts, other_networks):
        build().export(f"{build.__name__}.pkl")
        expected[build.__name__] = programs.use_export(build.__name__)
    for path in Path("exports").iterdir():
        if path.suffix != ".pkl":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert not classes_left_out(), classes_left_out()
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    sys.argv = ["fastai-ext", "train"]
    record()
