import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix, jaccard_score, precision_recall_fscore_support

from fastai_ext.errors import InputError
from fastai_ext.metrics.boundary import BoundaryF1
from fastai_ext.metrics.overlapping import OverlapBoundaryF1, OverlapCounts


def masks():
    pred, target = torch.randint(2, (2, 5, 3, 6, 7), generator=torch.Generator().manual_seed(0))
    target[:, 1, :2] = 255
    return pred.bool(), target.byte()


def test_each_class_is_scored_as_sklearn_scores_it_alone():
    (pred, target), counts = masks(), OverlapCounts(3)
    counts.update(pred[:4], target[:4])
    counts.update(pred[4].numpy(), target[4].numpy())

    for label in range(3):
        known = target[:, label] != 255
        pair = target[:, label][known], pred[:, label][known].byte()
        np.testing.assert_array_equal(counts.matrix[label], confusion_matrix(*pair))
        expected = precision_recall_fscore_support(*pair, average="binary")[:3]
        found = [it[label] for it in (counts.precision, counts.recall, counts.dice, counts.iou)]
        assert found == pytest.approx([*expected, jaccard_score(*pair)])
    assert counts.pixel_accuracy == pytest.approx((pred == target)[target != 255].float().mean())


def test_each_class_has_the_boundary_score_of_its_plane():
    (pred, target), outlines = masks(), OverlapBoundaryF1(3, tolerance=0)
    outlines.update(pred, target)
    alone = BoundaryF1(2, tolerance=0)
    alone.update(pred[:, 1], target[:, 1])
    assert outlines.f1[1] == alone.f1[1] != outlines.f1[0]


def test_a_value_that_is_no_answer_is_refused():
    pred, target = masks()
    with pytest.raises(InputError, match="ignore_index=255"):
        OverlapCounts(3, ignore_index=None).update(pred, target)
