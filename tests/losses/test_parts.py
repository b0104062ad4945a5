import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, jaccard_score

import fastai_ext as fx
from tests.learners import tiny_learner

TABLE = fx.PartTable({3: [0, 7, 2], 1: [0, 2]}, n_objects=4)


@pytest.fixture
def batch():
    logits = {
        "object": torch.randn(3, 4, 9, 9),
        "part": torch.randn(3, 5, 9, 9),
        "scene": torch.randn(3, 6),
    }
    objects = torch.randint(4, (3, 9, 9))
    parts = torch.tensor([0, 2, 7, 9])[torch.randint(4, (3, 9, 9))]
    parts[0][objects[0] == 3] = 0  # object 3 has no labelled parts in image 0
    return logits, objects, parts


def pixels_of(label, logits, objects, parts):
    """Pick one object's logits and true places the slow, plain way."""
    own = TABLE.parts[label]
    places = sum((parts == part) * place for place, part in enumerate(own)) * (objects == label)
    chosen = (objects == label) & places.flatten(1).any(1)[:, None, None]
    return logits["part"][:, TABLE.channels[label]].permute(0, 2, 3, 1)[chosen], places[chosen]


def test_the_loss_is_the_weighted_sum_of_its_definition(batch):
    logits, objects, parts = batch
    scenes = torch.tensor([2, -1, 5])
    expected = (
        F.cross_entropy(logits["object"], objects, ignore_index=0)
        + 0.5 * sum(F.cross_entropy(*pixels_of(label, *batch)) for label in (3, 1))
        + 0.25 * F.cross_entropy(logits["scene"], scenes, ignore_index=-1)
    )
    loss = fx.MultiTaskLoss(TABLE, tasks=("object", "part", "scene"))
    torch.testing.assert_close(loss(logits, objects[:, None], parts[:, None], scenes), expected)


def test_an_unlabelled_batch_gives_zero(batch):
    logits, objects, _ = batch
    loss = fx.MultiTaskLoss(TABLE)(
        {k: v.requires_grad_() for k, v in logits.items()}, 0 * objects, 0 * objects
    )
    loss.backward()
    assert (loss, logits["part"].grad.abs().sum()) == (0, 0)


def test_the_metrics_match_sklearn(tmp_path, batch):
    logits, objects, parts = batch
    metrics = fx.ObjectPartMetrics(learn := tiny_learner(tmp_path), TABLE)
    metrics.on_batch_end(last_output=logits, last_target=[objects, parts], train=False)
    known = objects[objects > 0], logits["object"].argmax(1)[objects > 0]
    own = {TABLE.channels[label].start: pixels_of(label, *batch) for label in (3, 1)}
    truth = torch.cat([first + places for first, (_, places) in own.items()])
    predicted = torch.cat([first + scores.argmax(1) for first, (scores, _) in own.items()])
    assert learn.object_part_metrics.on_epoch_end(last_metrics=[])["last_metrics"] == pytest.approx(
        [
            accuracy_score(*known),
            jaccard_score(*known, labels=[1, 2, 3], average="macro"),
            accuracy_score(truth, predicted),
            jaccard_score(truth, predicted, average="macro"),
        ]
    )


def test_the_table_is_read_in_its_own_order(tmp_path):
    path = tmp_path / "parts.csv"
    path.write_text(
        "object_label,object_name,part_labels,part_names\n3,car,0;7;2,-;a;b\n1,sky,0;2,-;b\n"
    )
    assert fx.PartTable.from_csv(path, n_objects=4).channels == {3: slice(0, 3), 1: slice(3, 5)}
    path.write_text("object_label,part_labels\n3,7;2\n")
    with pytest.raises(fx.InputError, match="start with the background"):
        fx.PartTable.from_csv(path, n_objects=4)
