import itertools
from functools import partial

import numpy as np
import pytest
import torch
from fastai.basic_train import Learner, load_learner
from fastai.callback import Callback
from fastai.callbacks import CSVLogger
from fastai.torch_core import add_metrics
from sklearn import metrics as sk

import fastai_ext as fx
from tests.learners import Pixels, Scripted, read_rows, stock_lists, tiny_learner


def seven(*batch):
    return torch.tensor(7.0)


class Batches(fx.LearnerMetrics):
    """Written as research code writes it."""

    def __init__(self, learn):
        super().__init__(learn, ["object-P.A.", "part-mIoU(bg)"])

    def _reset(self):
        self.counts = [0, 0]

    def on_batch_end(self, train, **kwargs):
        self.counts[train] += 1

    def on_epoch_end(self, last_metrics, **kwargs):
        return add_metrics(last_metrics, self.counts)


class Inherited(Batches):
    def on_epoch_end(self, **kwargs):
        return super().on_epoch_end(**kwargs)


def last_row(learn):
    return dict(zip(learn.recorder.metrics_names, learn.recorder.metrics[-1], strict=True))


@pytest.mark.parametrize("n_val", [6, 0])
@pytest.mark.parametrize(
    "places", list(itertools.product(["callbacks", "callback_fns", "fit"], repeat=2))
)
def test_values_stay_under_their_names_in_any_mix_and_a_second_fit(tmp_path, places, n_val):
    learn, for_fit = tiny_learner(tmp_path, n_val=n_val, metrics=[seven]), []
    for place, make in zip(places, [Inherited, partial(Scripted, values=[0.5])], strict=True):
        holder = for_fit if place == "fit" else getattr(learn, place)
        holder.append(make if place == "callback_fns" else make(learn))
    for _ in range(2):
        learn.fit(1, callbacks=[*for_fit, CSVLogger(learn)])
        expected = {"object-P.A.": 2 if n_val else 0, "part-mIoU(bg)": 4, "score": 0.5}
        assert last_row(learn) == {"seven": 7 if n_val else None, **expected}
        assert read_rows(tmp_path / "history.csv")[0]["score"] == "0.500000"


def test_it_works_among_the_plain_metrics_too(tmp_path):
    learn = tiny_learner(tmp_path)
    learn.metrics = [Batches(learn), seven]
    learn.fit(1)
    assert last_row(learn) == {"object-P.A.": 2, "part-mIoU(bg)": 0, "seven": 7}


@pytest.mark.parametrize("values", [[[1, 2]], [[]]])
def test_a_wrong_number_of_values_names_the_class(tmp_path, values):
    learn = tiny_learner(tmp_path)
    with pytest.raises(fx.InputError, match="Scripted added . value"):
        learn.fit(1, callbacks=[Scripted(learn, values)])


def validation_labels(learn):
    logits, target = learn.get_preds()
    known = target[:, 0] != 255
    return target[:, 0][known], logits.argmax(1)[known]


def test_the_counts_are_the_last_epochs_validation_pixels_alone(tmp_path):
    learn = tiny_learner(tmp_path)
    counter, scores = fx.ConfusionMatrixClbk(3, ignore_index=255), fx.SegmentationMetrics(learn)
    learn.callbacks += [counter, scores]
    learn.fit(2, 1e-2)
    row, labels = last_row(learn), validation_labels(learn)  # predicting must not count again
    np.testing.assert_array_equal(counter.matrix, sk.confusion_matrix(*labels))
    np.testing.assert_allclose(scores.iou, sk.jaccard_score(*labels, average=None))
    assert row == pytest.approx(
        {
            "miou": sk.jaccard_score(*labels, average="macro"),
            "pixel_acc": sk.accuracy_score(*labels),
            "mean_acc": sk.balanced_accuracy_score(*labels),
        }
    )


def test_training_pixels_count_on_request(tmp_path):
    counter = fx.ConfusionMatrixClbk(3, ignore_index=255, include_train=True)
    (learn := tiny_learner(tmp_path)).fit(1, callbacks=[counter])
    masks = torch.cat([learn.data.train_ds.masks, learn.data.valid_ds.masks])
    assert counter.matrix.sum() == (masks != 255).sum()


def test_coarse_logits_several_targets_and_own_functions():
    logits, first = torch.eye(2).view(1, 2, 1, 2), torch.tensor([[[[0, 0, 1, 1]]]])
    batch = {"last_output": logits, "last_target": [first, 1 - first], "train": False}
    all_ones = fx.cm_pred_func(lambda output, size: (torch.ones(1, *size, dtype=torch.long), None))
    counters = [
        fx.ConfusionMatrixClbk(2),
        fx.ConfusionMatrixClbk(2, all_ones),
        fx.ConfusionMatrixClbk(2, target_func=lambda targets: targets[1]),
    ]
    for counter in counters:
        counter.on_batch_end(**batch)
    assert [counter.matrix.ravel().tolist() for counter in counters] == [
        [2, 0, 0, 2],
        [0, 2, 0, 2],
        [0, 2, 2, 0],
    ]


class Clock:
    """Stands in for `perf_counter`, so that the delays are exact and nothing is timed."""

    now = 0.0

    def __call__(self):
        return self.now


@pytest.mark.parametrize(
    ("unit", "column", "divisor"), [("s", "data_time_s", 1), ("min", "data_time", 60)]
)
def test_data_time_counts_every_wait_and_no_callback(tmp_path, monkeypatch, unit, column, divisor):
    clock, fetch = Clock(), Pixels.__getitem__

    def spend(seconds):
        clock.now += seconds

    class Slow(Callback):
        def __init__(self, order):
            self._order = order
            self.on_epoch_begin = self.on_batch_begin = self.on_batch_end = lambda **state: spend(
                100
            )

    monkeypatch.setattr("fastai_ext.callbacks.data_time.perf_counter", clock)
    monkeypatch.setattr(Pixels, "__getitem__", lambda self, index: spend(1) or fetch(self, index))
    learn = tiny_learner(tmp_path)
    learn.fit(2, callbacks=[Slow(-1000), fx.DataTime(learn, unit=unit), Slow(1000)])
    assert last_row(learn) == {column: (16 + 6) / divisor}
    assert learn.validate(callbacks=[fx.DataTime(learn, unit="s")])[1] == 6
    learn.fit(1, callbacks=[fx.ImagesPerSecond(learn)])
    assert last_row(learn) == {"images_per_s": 1}


def test_every_callback_survives_lr_find_validate_export_and_prediction(tmp_path, scenes):
    data = stock_lists(scenes).databunch(path=tmp_path, bs=4, num_workers=0)
    learn = Learner(data, TakesTarget(), callback_fns=[Batches])
    learn.callbacks += [
        fx.DataTime(learn, unit="s"),
        fx.ImagesPerSecond(learn),
        fx.SegmentationMetrics(learn, ignore_index=1, extra=["mean_boundary_f1", "mean_dice"]),
        fx.ConfusionMatrixClbk(6, ignore_index=1),
        fx.BnFreeze(learn, all_layers=True),
        fx.AddTargetClbk(),
        fx.GradientNormClipping(learn, 1.0),
        fx.GradientAccumulation(learn, 2),
        fx.Autocast(learn, "fp16"),
        fx.ScheduleLR(learn, fx.Polynomial()),
        fx.EarlyStopping(learn, patience=3),
        fx.DistributedTraining(learn),
        fx.Checkpointer(learn, "miou", "run"),
        fx.RunLogger(learn, "run"),
    ]
    learn.lr_find(num_it=3)
    assert not (tmp_path / "run.csv").exists()
    learn.fit(1)
    columns, scores = list(last_row(learn)), learn.validate()
    learn.export()
    loaded = load_learner(tmp_path)
    image = data.valid_ds.x[0]
    assert torch.equal(loaded.predict(image)[1], learn.predict(image)[1])
    loaded.data = data
    assert loaded.validate()[3:8] == scores[3:8]
    loaded.fit(1)
    assert list(last_row(loaded)) == columns
    assert not loaded.model.norm.running_mean.any()


class TakesTarget(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.conv = torch.nn.BatchNorm2d(3), torch.nn.Conv2d(3, 6, 1)

    def forward(self, img, gt=None):
        assert (gt is not None) == self.training
        return self.conv(self.norm(img))
