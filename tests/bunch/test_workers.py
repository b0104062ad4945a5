import copy
import gc
import multiprocessing
import os
import signal

import pytest
import torch
from fastai.basic_train import Learner
from fastai.callback import Callback
from torchvision.transforms import v2

import fastai_ext as fx

pytestmark = pytest.mark.usefixtures("start_method")


def workers():
    return {child.pid for child in multiprocessing.active_children()}


class Watch(Callback):
    def __init__(self, data):
        self.data, self.seen, self.before = data, set(), workers()

    def on_batch_end(self, **kwargs):
        self.data.one_batch()  # as fastai's own loggers do
        self.seen |= workers() - self.before


def bunch(scenes, path, workers=1):
    return fx.segmentation_bunch(fx.open_dataset(scenes), bs=2, num_workers=workers, path=path)


@pytest.mark.parametrize("driven", [True, False])
def test_workers_last_from_epoch_to_epoch_and_end_with_their_owner(tmp_path, scenes, driven):
    learn = Learner(bunch(scenes, tmp_path), torch.nn.Conv2d(3, 6, 1))
    watch = Watch(learn.data)
    seen = watch.seen
    if driven:
        fx.fit_and_log(learn, "valid_loss", epochs=3, callbacks=[watch])
    else:
        learn.fit(3, callbacks=[watch])
        copy.deepcopy(learn.data.valid_dl.dl)
        del learn, watch
        gc.collect()
    assert len(seen) == 2
    assert not seen & workers()


def test_lasting_workers_change_no_result(tmp_path, scenes):
    def losses(workers):
        torch.manual_seed(0)
        learn = Learner(bunch(scenes, tmp_path, workers), torch.nn.Conv2d(3, 6, 1))
        history = fx.fit_and_log(learn, "valid_loss", epochs=3, seed=0).history
        return [(row["train_loss"], row["valid_loss"]) for row in history]

    assert losses(2) == losses(0)


def test_a_second_pass_and_a_new_collate_are_respected(tmp_path, scenes):
    data = bunch(scenes, tmp_path)
    assert [len(list(data.train_dl)) for _ in data.train_dl] == [4] * 4
    fx.set_collates(data, train=fx.ScaleJitter(17))
    assert {images.shape[-1] for images, _ in data.train_dl} == {17}
    assert len(list(data.train_dl.new(num_workers=0))) == 4


class Switched:
    def blacken(self, image, mask):
        return image * self.on, mask


def test_a_change_between_passes_reaches_the_workers(tmp_path, scenes):
    def brightest(data):
        return max(images.max() for images, _ in data.train_dl.dl)

    switch, fill = Switched(), v2.RandomErasing(p=0, scale=(0.9, 0.99), ratio=(0.75, 0.75))
    switch.on, dataset, plain = 1, fx.open_dataset(scenes), fx.Augmentation(contrast=0)
    by_function, by_object = (
        fx.segmentation_bunch(dataset, bs=2, num_workers=1, transform=transform, augmentation=plain)
        for transform in (switch.blacken, fill)
    )
    assert brightest(by_function) > 100
    switch.on = 0
    assert brightest(by_function) == 0
    list(by_object.train_dl)
    fill.p = 1
    assert all((images == 0).float().mean() > 0.5 for images, _ in by_object.train_dl.dl)


@pytest.fixture
def ctrl_c():
    """A shell's background job ignores SIGINT, and its workers would too."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_a_seed_repeats_a_pass_also_after_ctrl_c_has_ended_the_workers(tmp_path, scenes, ctrl_c):
    data, before = bunch(scenes, tmp_path), workers()

    def checksum():
        torch.manual_seed(0)
        return [images.sum() for images, _ in data.train_dl]

    first = checksum()
    assert checksum() == first
    [worker] = [child for child in multiprocessing.active_children() if child.pid not in before]
    os.kill(worker.pid, signal.SIGINT)
    worker.join()
    assert checksum() == first
