import copy
import gc
import weakref

import pytest
from fastai.basic_train import LearnerCallback
from fastai.callback import Callback

import fastai_ext as fx
from fastai_ext.loop.events import Event
from fastai_ext.loop.fit import Kind, current_fit
from fastai_ext.loop.handler import FitCallback
from fastai_ext.loop.state_ids import state_id
from tests.learners import Preempted, assert_same_weights, read_rows, tiny_learner
from tests.processes import output_of, python


class Trace(FitCallback):
    """Note every event, and the hooks among them."""

    def __init__(self):
        self.seen = []
        for hook in ("train_begin", "epoch_begin", "batch_begin", "backward_end", "epoch_end"):
            setattr(self, f"on_{hook}", lambda hook=hook, **state: self.seen.append(hook))

    def _join(self, fit):
        for event in Event:
            fit.on(event, lambda event=event: self.seen.append(event.name))


@pytest.mark.parametrize("n_val", [4, 0])
def test_the_events_come_in_order_among_the_hooks(tmp_path, n_val):
    tiny_learner(tmp_path, n_train=4, n_val=n_val).fit(1, callbacks=[trace := Trace()])
    batch = "BATCH_LOADED batch_begin BATCH_STARTED {} BATCH_FINISHED BATCH_REQUESTED"
    validation = f"VALIDATION_STARTING {batch.format('')} VALIDATION_FINISHED" if n_val else ""
    expected = f"""
        COLUMNS_KNOWN train_begin EPOCH_STARTING epoch_begin EPOCH_STARTED BATCH_REQUESTED
        {batch.format("backward_end GRADIENTS_READY STEP_TAKEN")} {validation}
        EPOCH_FINISHING ROW_RECORDED epoch_end EPOCH_FINISHED COMPLETED"""
    assert trace.seen == expected.split()


class Watch(FitCallback):
    def __init__(self):
        self.kinds, self.positions = set(), []

    def on_batch_begin(self, last_input, train, **kwargs):
        self.kinds.add(current_fit().kind)
        self.last_input = weakref.ref(last_input)
        if train:
            self.positions.append(current_fit().position)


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


def test_a_fit_knows_its_position(tmp_path):
    tiny_learner(tmp_path, n_train=8).fit(2, callbacks=[watch := Watch()])
    assert watch.positions == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_the_last_batch_is_freed_without_the_garbage_collector(tmp_path):
    learn, watch = tiny_learner(tmp_path), Watch()
    gc.disable()
    try:
        learn.validate(callbacks=[watch, fx.DataTime(learn)])
        assert watch.last_input() is None
    finally:
        gc.enable()


def test_no_callback_is_added_while_a_fit_runs(tmp_path):
    class Roll(FitCallback):
        def _join(self, fit):
            self.first = fit.callbacks

        def on_train_end(self, **kwargs):
            self.last = current_fit().callbacks

    learn = tiny_learner(tmp_path, loss_func=fx.WeightedSum((1, fx.DiceLoss())))
    given = [roll := Roll(), fx.DataTime(learn)]
    options = {"precision": "fp16", "accumulate": 2, "patience": 1}
    fx.fit_and_log(learn, "valid_loss", epochs=1, callbacks=given, **options)
    assert roll.last == roll.first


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


def test_each_public_callback_declares_its_state():
    public = [getattr(fx, name) for name in fx.__all__]
    kinds = [kind for kind in public if isinstance(kind, type) and issubclass(kind, Callback)]
    ids = {kind.__name__: state_id(kind) for kind in kinds if state_id(kind) is not None}
    assert len(kinds) > 10
    assert ids == {"Autocast": "Autocast", "ScheduleLR": "ScheduleLR"}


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
