import copy
import gc
import weakref

import pytest
from fastai.basic_train import LearnerCallback
from fastai.callback import Callback

import fastai_ext as fx
from fastai_ext.loop.fit import Kind, current_fit
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.order import Order
from tests.learners import Preempted, assert_same_weights, read_rows, tiny_learner
from tests.processes import output_of, python


class Counts(FitCallback):
    """A feature as it is added to the pack: an action, and a part for what it has counted."""

    def _join(self, fit):
        self.seen = []
        fit.register("counts", self, shared=True)
        fit.at("batch_end", Order.LAST, lambda: self.seen.append("last"))
        fit.at("batch_end", Order.FIRST, lambda: self.seen.append("first"))
        fit.at("validation_begin", 0, lambda: self.seen.append("validation"))

    def on_batch_end(self, **kwargs):
        self.seen.append("hook")

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state


def test_actions_come_in_order_among_the_hooks_and_a_part_resumes(tmp_path):
    for epochs in (1, 2):
        learn, counts = tiny_learner(tmp_path, n_train=4, n_val=4), Counts()
        fx.fit_and_log(learn, "valid_loss", epochs=epochs, resume=True, callbacks=[counts])
    assert counts.seen == ["first", "hook", "last", "validation", "first", "hook", "last"] * 2


class Watch(FitCallback):
    def __init__(self):
        self.kinds = set()

    def on_batch_begin(self, last_input, **kwargs):
        self.kinds.add(current_fit().kind)
        self.last_input = weakref.ref(last_input)


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (Kind.FIT, lambda learn: learn.fit(1)),
        (Kind.RATE_SEARCH, lambda learn: learn.lr_find(num_it=2)),
        (Kind.VALIDATION, lambda learn: learn.validate()),
        (Kind.PREDICTION, lambda learn: learn.get_preds()),
    ],
)
def test_a_fit_knows_its_kind(tmp_path, kind, call):
    learn = tiny_learner(tmp_path)
    learn.callbacks.append(watch := Watch())
    call(learn)
    assert watch.kinds == {kind}


def test_the_last_batch_is_freed_without_the_garbage_collector(tmp_path):
    learn, watch = tiny_learner(tmp_path), Watch()
    gc.disable()
    try:
        learn.validate(callbacks=[watch, fx.DataTime(learn)])
        assert watch.last_input() is None
    finally:
        gc.enable()


def test_a_wrapper_need_not_pass_on_every_keyword(tmp_path):
    class Wrapper(Callback):
        def __init__(self, inner):
            self.inner = inner

        def on_train_begin(self, **kwargs):
            self.inner.on_train_begin()

        def on_epoch_end(self, **kwargs):
            return self.inner.on_epoch_end()

    learn = tiny_learner(tmp_path)
    learn.fit(9, callbacks=[Wrapper(fx.EarlyStopping(learn, patience=2, min_delta=9))])
    assert len(learn.recorder.val_losses) == 3


def test_a_failed_jump_to_a_later_epoch_releases_the_run(tmp_path):
    class FailedJump(Callback):
        def jump_to_epoch(self, epoch):
            raise Preempted

    learn = tiny_learner(tmp_path)
    loader, options = learn.data.train_dl, {"no_one_cycle": True, "resume": True}
    fx.fit_and_log(learn, "valid_loss", epochs=1, **options)
    with pytest.raises(Preempted):
        fx.fit_and_log(learn, "valid_loss", epochs=2, callbacks=[FailedJump()], **options)
    assert learn.data.train_dl is loader
    assert not list(tmp_path.rglob("*.lock"))


def test_a_validation_within_an_epoch_disturbs_no_callback_of_the_learner(tmp_path):
    class Validates(LearnerCallback):
        def on_batch_end(self, train, **kwargs):
            if train:
                self.learn.validate()

    def run(name, *kinds):
        learn = tiny_learner(tmp_path, plain=True)
        learn.data.train_dl = learn.data.train_dl.new(shuffle=False)
        learn.callbacks += [fx.GradientAccumulation(learn, 2), fx.RunLogger(learn, name)]
        learn.fit(2, callbacks=[kind(learn) for kind in kinds])
        return learn.model

    assert_same_weights(run("disturbed", Validates), run("quiet"))
    assert len(read_rows(tmp_path / "disturbed.csv")) == 2


def test_a_subclass_may_settle_its_arguments_as_the_fit_begins(tmp_path):
    class LateAccumulation(fx.GradientAccumulation):
        def on_train_begin(self, **kwargs):
            self.n_batches = 2
            super().on_train_begin(**kwargs)

    class LateMonitor(fx.Checkpointer):
        def on_train_begin(self, **kwargs):
            self.monitor = "valid_loss"
            return super().on_train_begin(**kwargs)

    learn = tiny_learner(tmp_path)
    schedule = fx.ScheduleLR(learn, lambda step, total: 1 - step / total)
    learn.fit(1, 1.0, callbacks=[LateAccumulation(learn, 1), LateMonitor(learn, "?"), schedule])
    assert learn.recorder.lrs == [1, 1, 0.5, 0.5]


def test_a_callback_can_copy_a_loader_during_a_fit(tmp_path):
    class Copies(LearnerCallback):
        def on_epoch_end(self, **kwargs):
            self.sizes = [len(x) for x, _ in copy.deepcopy(self.learn.data.valid_dl)]

    learn = tiny_learner(tmp_path)
    fx.fit_and_log(learn, "valid_loss", epochs=1, callbacks=[copies := Copies(learn)])
    assert copies.sizes == [4, 2]


@pytest.mark.slow
def test_without_compat_an_import_alters_nothing_and_the_callbacks_work(tmp_path):
    code = """if 1:
        import sys, types, torch
        sys.modules["pkg_resources"] = types.SimpleNamespace(require=len)  # a user's own stub
        from torch.utils.data import DataLoader
        own_init = DataLoader.__init__
        from fastai.basic_data import DataBunch
        from fastai.basic_train import Learner
        from fastai.callback import CallbackHandler
        before = dict(vars(CallbackHandler))
        import fastai_ext as fx
        fx.fit_and_log, fx.DataTime
        assert dict(vars(CallbackHandler)) == before

        DataLoader.__init__ = own_init  # fastai's refuses newer options
        DataLoader.init_kwargs = {}
        from tests.learners import Pixels
        loaders = [DataLoader(Pixels(8, seed), 4) for seed in (1, 2)]
        data = DataBunch(*loaders, device=torch.device("cpu"), path=sys.argv[1], no_check=True)
        learn = Learner(data, torch.nn.Conv2d(3, 3, 1), loss_func=fx.CrossEntropyLoss())
        learn.fit(2, callbacks=[
            fx.SegmentationMetrics(learn), fx.DataTime(learn), fx.ScheduleLR(learn, fx.OneCycle()),
            fx.GradientAccumulation(learn, 2), fx.EarlyStopping(learn, "miou"), fx.Autocast(learn),
            fx.DistributedTraining(learn), fx.Checkpointer(learn, "miou", "a"),
            fx.RunLogger(learn, "a"),
        ])"""
    output_of(python("-c", code, tmp_path, FASTAI_EXT_COMPAT="0"))
    rows = read_rows(tmp_path / "a.csv")
    assert [float(row["miou"]) > 0 < float(row["data_time"]) for row in rows] == [True, True]
    assert (tmp_path / "models" / "a_1.pth").exists()
