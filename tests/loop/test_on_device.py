"""Catch device mismatches and host synchronisations without a GPU, and for real with one."""

import contextlib

import pytest
import torch
from fastai.callback import CallbackHandler
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastai_ext as fx
from fastai_ext.loop.optimizer import OptimizerStep
from tests.learners import assert_same_weights, tiny_learner

TABLE = {1: [0, 2], 2: [0, 1, 2]}


class NoTransfers(TorchDispatchMode):
    """Fail when a tensor crosses between the host and the device. Fake tensors refuse `.item()`."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            places = {
                leaf.device.type for leaf in tree_leaves([args, result]) if torch.is_tensor(leaf)
            }
            assert len(places) == 1, f"a copy between {places}"
        return result


def losses():
    weighted = fx.CrossEntropyLoss(weight=[1.0, 2.0, 3.0], label_smoothing=0.1, hardest=0.5)
    return fx.WeightedSum(
        (1, weighted),
        (1, fx.DiceLoss()),
        (1, fx.FocalLoss(alpha=0.2)),
        (1, fx.LovaszLoss()),
        (1, fx.LovaszLoss(bins=8)),
    )


def segmentation(learn):
    model = fx.UPerNet(3, "resnet10t", width=4)
    callbacks = [fx.SegmentationMetrics(learn), fx.ConfusionMatrixClbk(3, include_train=True)]
    metrics = [fx.TopKAccuracy(2), fx.mean_rank]
    return model, losses(), callbacks, metrics, 1


def two_classes(learn):
    extra = ["dice", "boundary_f1", "average_precision"]
    callbacks = [fx.SegmentationMetrics(learn, extra=extra, classes=["road", "crack"])]
    return fx.UPerNet(2, "test_resnet", width=4), fx.CrossEntropyLoss(), callbacks, [], 1


def objects_and_parts(learn):
    table, heads = fx.PartTable(TABLE, n_objects=3), {"object": 3, "part": 5, "scene": 2}
    model = fx.MultiTaskUPerNet(heads, "resnet10t", width=4, precise_pooling=True)
    return model, fx.MultiTaskLoss(table), [fx.ObjectPartMetrics(learn, table)], [], 2


def on_device(module, device):
    """Move a module without touching memory, which a fake device doesn't have."""
    for layer in module.modules():
        for name, weight in layer.named_parameters(recurse=False):
            setattr(
                layer,
                name,
                torch.nn.Parameter(torch.empty(weight.shape, device=device), device != "cuda"),
            )
        for name, buffer in layer.named_buffers(recurse=False):
            setattr(layer, name, torch.empty(buffer.shape, dtype=buffer.dtype, device=device))


@contextlib.contextmanager
def cuda_autocast(device, dtype):
    """Do what `torch.autocast("cuda")` does, which turns itself off where there is no GPU."""
    before = torch.get_autocast_dtype(device)
    torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_enabled(device, True)
    try:
        assert (torch.ones(1, 1, device=device) @ torch.ones(1, 1, device=device)).dtype == dtype
        yield
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, before)


def can_fake_a_gpu():
    try:
        with FakeTensorMode():
            torch.empty(2, device="cuda")[0]
    except RuntimeError:  # older torch asks the driver
        return False
    return True


@pytest.mark.parametrize("task", [segmentation, two_classes, objects_and_parts])
@pytest.mark.parametrize(
    "device", ["fake cuda", "meta", pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_a_batch_never_talks_to_the_host(tmp_path, task, device, monkeypatch):
    if device == "fake cuda" and not can_fake_a_gpu():
        pytest.skip("this torch needs a driver even for fake CUDA tensors")
    learn, is_fake, device = tiny_learner(tmp_path), device == "fake cuda", device.split()[-1]
    if is_fake:
        monkeypatch.setattr(torch, "autocast", cuda_autocast)
    learn.model, learn.loss_func, callbacks, metrics, n_targets = task(learn)
    learn.layer_groups = learn.model.layer_groups()
    callbacks += [
        fx.DataTime(learn),
        fx.ImagesPerSecond(learn),
        fx.BnFreeze(learn),
        fx.Autocast(learn),
    ]
    handler, average = CallbackHandler(callbacks), fx.RunningAverage()
    learn.data.device = torch.device("cpu" if device == "meta" else device)  # meta has no autocast
    handler.on_train_begin(1, None, [])
    stepping = [
        fx.GradientAccumulation(learn, 1),
        fx.GradientNormClipping(learn, 1),
    ]

    def batch(train):
        images = torch.zeros(2, 3, 40, 56, dtype=torch.uint8, device=device)
        masks = [torch.zeros(2, 1, 40, 56, dtype=torch.long, device=device)] * n_targets
        images, _ = fx.UperNetAdapter(resize="never")((images, None))
        fx.Preprocessing().normalize(fx.UperNetValResize(short_size=8).resize(images))
        if not is_fake:  # what is fake isn't kept
            fx.Preprocessing(levels=((0, 2),) * 3).normalize(images)
        fx.resize(masks[0].byte(), 9), fx.binary_score(images, 1)
        handler.on_batch_begin(images, masks, train=train)
        output = handler.on_loss_begin(learn.model(images))
        loss = learn.loss_func(output, *masks)
        for value in (loss, *(metric(output, *masks) for metric in metrics)):
            average.update(value)
        if train and not is_fake:  # backward doesn't run on a fake GPU
            stepping[0].on_backward_begin(last_loss=loss, last_target=masks)
            loss.backward()
            for callback in stepping:
                callback.on_backward_end(skip_step=False)
            OptimizerStep(learn)()
        handler.on_batch_end(loss)
        return loss

    with FakeTensorMode(allow_non_fake_inputs=True) if is_fake else contextlib.nullcontext():
        if is_fake:
            on_device(learn.model, device)
        else:
            learn.model.to(device)
            learn.layer_groups = learn.model.layer_groups()
            learn.create_opt(1e-3, 1e-2)
        handler.on_epoch_begin()
        batch(True), batch(False)  # constants may cross once
        with NoTransfers(), real_synchronisations_fail(device == "cuda" and not is_fake):
            assert [batch(train).device.type for train in (True, False)] == [device] * 2


@contextlib.contextmanager
def real_synchronisations_fail(on_gpu):
    if on_gpu:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if on_gpu:
            torch.cuda.set_sync_debug_mode("default")


def test_the_checks_can_fail():
    with FakeTensorMode(), NoTransfers():
        with pytest.raises(AssertionError, match="a copy between"):
            torch.zeros(2, device="cuda").cpu()
        with pytest.raises(DataDependentOutputException):
            torch.zeros((), device="cuda").item()


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "bf16", "channels_last": True},
        {"precision": "fp16", "clip": 1},
        {"compile": True},
    ],
)
def test_a_run_on_cuda_learns_resumes_and_loads_on_the_cpu(tmp_path, options):
    for _ in range(2):
        learn = tiny_learner(tmp_path, device="cuda", callback_fns=[fx.SegmentationMetrics])
        result = fx.fit_and_log(learn, "miou", "run", 20, lr=3e-2, resume=True, **options)
    assert result.best_score > 0.6
    assert learn.opt.param_groups[0]["fused"]
    on_cpu = tiny_learner(tmp_path).load("run_19")
    assert_same_weights(on_cpu.model, learn.model.cpu())
    on_cpu.fit(1)
