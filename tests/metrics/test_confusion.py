import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import fastai_ext as fx


def on_host(cm, pred, target):
    cm.update(pred, target)


def as_on_a_device(cm, pred, target):
    cm._count_on_device(pred.flatten(), target.flatten())


both_kernels = pytest.mark.parametrize("update", [on_host, as_on_a_device])


@both_kernels
@given(
    n=st.sampled_from([1, 5, 100]),
    dtype=st.sampled_from([torch.uint8, torch.int16, torch.int32, torch.int64]),
    ignore=st.sampled_from([0, 255]),
    bs=st.integers(1, 7),
)
def test_counts_match_sklearn_however_batched(update, n, dtype, ignore, bs):
    pred, target = torch.randint(n, (2, 7, 90, 60), dtype=dtype).transpose(2, 3)
    target[:, 0], target[0, 1, 0] = ignore, n - 1
    cm = fx.ConfusionMatrix(n, ignore_index=ignore)
    for batch in zip(pred.split(bs), target.split(bs), strict=True):
        update(cm, *batch)
    known = target != ignore
    if known.any():
        expected = metrics.confusion_matrix(target[known], pred[known], labels=range(n + 1))
        np.testing.assert_array_equal(cm.matrix, expected[:n, :n])
    assert (cm.matrix.dtype, cm.matrix.sum()) == (np.int64, known.sum())


def test_scores_match_sklearn_and_leave_an_absent_class_out():
    pred, target = np.random.choice([0, 1, 3], 500), np.random.choice([0, 1, 4], 500)
    cm = fx.ConfusionMatrix(5)
    cm.update(pred, target)
    macro = {"y_true": target, "y_pred": pred, "average": "macro", "zero_division": 0}
    assert cm.miou == pytest.approx(metrics.jaccard_score(**macro))
    assert cm.mean_dice == pytest.approx(metrics.f1_score(**macro))
    assert cm.mean_precision == pytest.approx(metrics.precision_score(**macro))
    assert cm.mean_recall == pytest.approx(metrics.recall_score(**macro, labels=[0, 1, 4]))
    assert cm.pixel_accuracy == pytest.approx(metrics.accuracy_score(target, pred))
    each = metrics.precision_recall_fscore_support(
        target, pred, labels=range(5), zero_division=np.nan
    )
    np.testing.assert_allclose([cm.precision, cm.recall, cm.dice], each[:3])
    assert np.isnan(cm.iou).tolist() == [False, False, True, False, False]
    cm.reset()
    assert np.isnan(cm.miou)


@both_kernels
@pytest.mark.parametrize(
    ("pred", "target", "message"),
    [
        (0, 3, "target has the label 3"),
        (0, -1, "label -1"),
        (3, 0, "prediction has the label 3"),
        (-1, 1, "label -1"),
    ],
)
def test_a_label_out_of_range_is_an_error(update, pred, target, message):
    cm = fx.ConfusionMatrix(3, ignore_index=255)

    def count():
        update(cm, torch.tensor([1, pred, 255]), torch.tensor([1, target, 255]))
        return cm.matrix

    with pytest.raises(fx.InputError, match=message):
        count()


def test_a_channel_axis_is_fine_and_other_mismatches_are_not():
    cm, labels = fx.ConfusionMatrix(2), torch.ones(2, 3, 4, dtype=torch.long)
    cm.update(labels, labels[:, None])
    cm.update(labels[:, None].bool(), labels)
    cm.update(labels[0], labels[:1])
    assert cm.matrix.tolist() == [[0, 0], [0, 60]]
    with pytest.raises(fx.InputError, match=r"\(2, 4, 3\)"):
        cm.update(labels.transpose(1, 2), labels)
    with pytest.raises(fx.InputError, match="argmax"):
        cm.update(labels.float(), labels)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.uint64])
def test_every_integer_type_is_counted(dtype):
    pred, target = np.random.randint(2, size=(2, 300)).astype(dtype)
    cm = fx.ConfusionMatrix(2)
    cm.update(pred, target)
    np.testing.assert_array_equal(cm.matrix, metrics.confusion_matrix(target, pred))


@pytest.mark.parametrize(("label", "dtype"), [(-1, np.int8), (-1, np.int64), (256, np.int16)])
def test_a_label_that_would_wrap_into_a_byte_is_refused(label, dtype):
    with pytest.raises(fx.FastaiExtError, match=str(label)):
        fx.ConfusionMatrix(2, ignore_index=255).update(
            np.zeros(2, int), np.array([0, label], dtype)
        )


def test_a_count_past_float32s_integers_is_exact():
    labels, cm = np.zeros(2**24 + 1, np.uint8), fx.ConfusionMatrix(1)
    cm.update(labels, labels)
    assert cm.matrix.item() == 2**24 + 1
