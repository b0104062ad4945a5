import copy
import gc
import multiprocessing

import pytest
import torch
from fastai.basic_train import Learner
from fastai.callback import Callback

import fastai_ext as fx


def workers():
    return {it.pid for it in multiprocessing.active_children()}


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
