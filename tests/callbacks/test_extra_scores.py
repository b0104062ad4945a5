import pytest
import torch
from sklearn import metrics as sk

import fastai_ext as fx
from tests.learners import read_rows, tiny_learner
from tests.metrics.test_boundary import boundary_scores

ODD = ["=C", "=C++", "door", "door", "#2", "", "a/b\x1b", "Tree loss"]


def last_row(learn, callback, monitor):
    return fx.fit_and_log(learn, monitor, epochs=1, lr=0.1, callbacks=[callback]).history[-1]


def test_each_classes_columns_match_sklearn_and_scipy(tmp_path):
    learn, extra = tiny_learner(tmp_path), ["dice", "precision", "recall", "boundary_f1", "IoU b"]
    callback = fx.SegmentationMetrics(learn, extra=extra, classes=list("abc"), tolerance=1)
    row = last_row(learn, callback, "iou/b")

    logits, target = learn.get_preds()
    labels, target = logits.argmax(1), target[:, 0]
    pixels = target[target != 255], labels[target != 255]
    precision, recall, dice, _ = sk.precision_recall_fscore_support(
        *pixels, zero_division=torch.nan
    )
    outlines = boundary_scores(labels, target, 3, 1)[2]
    expected = {
        f"{score}/{name}": value
        for score, values in zip(extra, (dice, precision, recall, outlines), strict=False)
        for name, value in zip("abc", values, strict=True)
    } | {"iou/b": sk.jaccard_score(*pixels, average=None)[1]}
    assert list(row)[6:-1] == list(expected)
    assert {column: row[column] for column in expected} == pytest.approx(expected, nan_ok=True)


def test_odd_names_give_columns_that_can_be_monitored_and_resumed(tmp_path):
    for epochs in (1, 2):
        learn = tiny_learner(tmp_path)
        learn.model[-1] = torch.nn.Conv2d(8, len(ODD), 1)
        learn.split([learn.model[-1]])
        learn.callbacks.append(fx.SegmentationMetrics(learn, extra="recall", classes=ODD))
        result = fx.fit_and_log(learn, "recall/=C++", "run", epochs, resume=True)
    labels = ["=C", "=C++", "#2", "#3", "#4", "#5", r"a/b\x1b", "Tree loss"]
    assert list(read_rows(tmp_path / "run.csv")[1])[6:-1] == [f"recall/{name}" for name in labels]
    assert result.best_score == max(row["recall/=C++"] for row in result.history)
    titles = [ax.get_title() for ax in fx.plot_history(result.history).axes]
    assert titles == ["loss", "scores", "recall by class"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra": ["iou/dor"]}, "mean_dice.*one of iou, dice.*one of =C, =C\\+\\+, #2, #3"),
        ({"extra": ["iou_c"]}, "could be iou/=C, iou/=C\\+\\+"),
        ({"extra": ["average_precision"]}, "needs two classes, and there are 8"),
        ({"extra": ["dice"], "classes": None}, "Pass classes="),
        ({"extra": ["dice"]}, r"\(B,8,h,w\) logits"),
    ],
)
def test_a_mistake_says_what_is_allowed(tmp_path, options, message):
    learn = tiny_learner(tmp_path)
    with pytest.raises(fx.InputError, match=message):
        learn.validate(callbacks=[fx.SegmentationMetrics(learn, **{"classes": ODD, **options})])
