"""What the data or the model knows reaches the other pieces, without being repeated."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.basic_train import Learner, load_learner
from fastai.layers import BCEWithLogitsFlat, CrossEntropyFlat
from fastai.vision import imagenet_stats
from sklearn.metrics import confusion_matrix
from torch import nn

import fastai_ext as fx
from fastai_ext.inference.learner_card import LearnerCard, card_of
from tests.learners import stock_lists, tiny_learner

OWN_NORMALISATION = {"pretrained_cfg_overlay": {"mean": [0.1] * 3, "std": [0.9] * 3}}


def learner_on(masks, n_classes, ignore_index, **options):
    pairs = [(torch.rand(3, 8, 8), mask) for mask in masks]
    classes = list(map(str, range(n_classes)))
    dataset = fx.SegmentationData({"train": pairs, "val": pairs}, classes, ignore_index)
    data = fx.segmentation_bunch(dataset, bs=len(masks), num_workers=0)
    return Learner(data, nn.Conv2d(3, n_classes, 1), **options)


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = fx.CrossEntropyLoss()

    def forward(self, logits, target):
        return self.inner(logits, target)


def counted(learn):
    callbacks = [fx.ConfusionMatrixClbk(learn.data.c), fx.SegmentationMetrics(learn)]
    loss = learn.validate(callbacks=callbacks)[0]
    np.testing.assert_array_equal(callbacks[0].matrix, callbacks[1].cm.matrix)
    return float(loss), callbacks[0].matrix


@pytest.mark.parametrize(
    ("n_classes", "void"), [(3, 255), (3, -1), (3, 3), (300, -100), (300, 999)]
)
@pytest.mark.parametrize(
    "loss", [fx.CrossEntropyLoss, lambda: fx.WeightedSum((1, fx.CrossEntropyLoss())), OwnLoss]
)
def test_losses_and_metrics_leave_out_the_datas_label_and_no_other(n_classes, void, loss):
    masks = torch.randint(n_classes, (2, 8, 8))
    masks[:, 0], masks[:, 1] = void, min(n_classes - 1, 255)
    learn = learner_on(masks, n_classes, void, loss_func=loss())
    logits, known = learn.model(next(iter(learn.data.valid_dl))[0]).detach(), masks != void
    found, matrix = counted(learn)
    assert found == pytest.approx(
        F.cross_entropy(logits, masks, ignore_index=void).item(), rel=1e-5
    )
    expected = confusion_matrix(masks[known], logits.argmax(1)[known], labels=range(n_classes))
    np.testing.assert_array_equal(matrix, expected)


def test_metrics_leave_out_a_class_that_the_loss_ignores():
    masks = torch.randint(3, (2, 8, 8))
    learn = learner_on(masks, 3, 255, loss_func=CrossEntropyFlat(axis=1, ignore_index=0))
    assert counted(learn)[1].sum(1).tolist() == [0, *masks.flatten().bincount()[1:]]


@pytest.mark.parametrize(
    "callback", [lambda _, **given: fx.ConfusionMatrixClbk(3, **given), fx.SegmentationMetrics]
)
def test_metrics_leave_out_torchs_label_unless_they_were_told_to_leave_out_none(callback):
    masks = torch.randint(3, (2, 8, 8))
    masks[:, 0] = -100
    learn = learner_on(masks, 3, 255, loss_func=CrossEntropyFlat(axis=1))
    learn.validate(callbacks=[by_default := callback(learn)])
    assert by_default.cm.matrix.sum() == 2 * 7 * 8
    with pytest.raises(fx.InputError, match="label -100"):
        learn.validate(callbacks=[callback(learn, ignore_index=None)])


def test_by_themselves_the_counters_leave_out_255_unless_it_is_a_class():
    curve, target = fx.PrecisionRecallCurve(), torch.tensor([0, 1, 255])
    curve.update(torch.tensor([0.1, 0.8, 0.9]), target)
    assert curve.average_precision == 1
    assert fx.mean_rank(torch.eye(3, 2), target) == 1
    pairs = [(None, target.view(1, 3))]
    assert [fx.class_pixels(pairs, n).sum() for n in (2, 256)] == [2, 3]


def own_bunch(scenes, path):
    return fx.segmentation_bunch(fx.open_dataset(scenes), bs=4, size=32, num_workers=0, path=path)


def stock_bunch(scenes, path, *steps, stats=None):
    data = stock_lists(scenes).databunch(path, bs=4, num_workers=0, dl_tfms=list(steps))
    return data.normalize(stats) if stats else data


@pytest.mark.parametrize(
    "bunch",
    [
        own_bunch,
        stock_bunch,
        partial(stock_bunch, stats=([0.2] * 3, [0.7])),
        lambda *place: stock_bunch(*place, fx.UperNetAdapter(), stats=imagenet_stats),
    ],
)
def test_a_predictor_sees_images_as_its_learner_did(tmp_path, scenes, bunch):
    model = fx.UPerNet(6, "test_resnet", width=4, backbone_options=OWN_NORMALISATION)
    learn = Learner(bunch(scenes, tmp_path), model, loss_func=fx.CrossEntropyLoss())
    learn.fit(1)
    seen = []
    model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    learn.get_preds(n_batch=1)
    fx.Predictor(model, learn.data.classes).predict(learn.data.valid_ds.items[0])
    torch.testing.assert_close(seen[-1], seen[0], atol=1e-3, rtol=1e-4)


def test_any_learner_has_a_card_as_far_as_it_tells(tmp_path, scenes):
    dataset, model = fx.open_dataset(scenes), nn.Conv2d(3, 6, 1)
    ours = Learner(own_bunch(scenes, tmp_path), model)
    known = {"classes": dataset.classes, "preprocessing": fx.Preprocessing(size=32)}
    assert card_of(ours) == LearnerCard(**known, ignore_index=255, pad_label=255)
    assert vars(ours.data.card).items() >= {**known, "palette": dataset.palette}.items()

    data = stock_bunch(scenes, tmp_path, stats=([0.25] * 3, [0.5]))
    stock = card_of(Learner(data, model, loss_func=CrossEntropyFlat(axis=1, ignore_index=0)))
    assert (stock.classes, stock.ignore_index) == (list(map(str, data.classes)), 0)
    assert stock.preprocessing == fx.Preprocessing(mean=(0.25,) * 3, std=(0.5,) * 3)

    unknown = dict.fromkeys(["classes", "pad_label", "preprocessing"])
    of_tensors = tiny_learner(tmp_path, loss_func=nn.CrossEntropyLoss())
    assert card_of(of_tensors) == LearnerCard(**unknown, ignore_index="auto")


def test_the_best_model_tells_a_predictor_its_input(tmp_path, scenes):
    learn = Learner(own_bunch(scenes, tmp_path), nn.Conv2d(3, 6, 1))
    fx.load_weights(
        model := nn.Conv2d(3, 6, 1), fx.fit_and_log(learn, "valid_loss", epochs=1).best_path
    )
    assert fx.Predictor(model, "abcdef").preprocessing == fx.Preprocessing(size=32)


def test_an_export_keeps_its_normalisation_when_learners_share_a_bunch(tmp_path, scenes):
    first = Learner(data := own_bunch(scenes, tmp_path), nn.Conv2d(3, 6, 1))
    Learner(data, fx.UPerNet(6, "test_resnet", width=4, backbone_options=OWN_NORMALISATION))
    first.export()
    assert load_learner(tmp_path).data.valid_dl.tfms == [fx.Preprocessing(size=32)]


def test_a_users_own_preparation_of_images_is_left_alone_and_not_guessed(tmp_path):
    data = tiny_learner(tmp_path).data
    data.valid_ds.tfms = data.norm = step = lambda batch: batch
    data.add_tfm(step)
    (learn := Learner(data, nn.Conv2d(3, 3, 1), loss_func=fx.CrossEntropyLoss())).fit(1)
    with pytest.warns(UserWarning, match="prepared by code of your own"):
        fx.Predictor(learn.model, "abc")


def test_a_predictor_takes_the_size_of_fastais_data_block(tmp_path, scenes):
    data = stock_lists(scenes).transform(size=24, tfm_y=True).databunch(tmp_path, num_workers=0)
    assert fx.Predictor(Learner(data, nn.Conv2d(3, 6, 1)).model, "abcdef").preprocessing.size == 24


def test_a_bunch_normalises_for_its_model_unless_it_was_told_how(tmp_path, scenes):
    model = fx.UPerNet(6, "test_resnet", width=4, backbone_options=OWN_NORMALISATION)
    dataset = fx.open_dataset(scenes)
    pixels = dataset["val"][0][0] / 255
    for given, expected in [
        (None, (pixels - 0.1) / 0.9),
        (fx.Preprocessing(mean=(0,) * 3, std=(1,) * 3), pixels),
    ]:
        data = fx.segmentation_bunch(dataset, num_workers=0, preprocessing=given)
        torch.testing.assert_close(next(iter(Learner(data, model).data.valid_dl))[0][0], expected)


@dataclass(frozen=True)
class Output:
    logits: torch.Tensor


class Wrapped(nn.Conv2d):
    def __init__(self, wrap):
        super().__init__(3, 1, 1)
        self.wrap = wrap

    def forward(self, images):
        return self.wrap(super().forward(images - 0.5))


def flat(loss):
    return lambda output, masks: loss(output.flatten(), masks.flatten())


@pytest.mark.parametrize(
    ("wrap", "loss"),
    [
        (torch.clone, nn.BCEWithLogitsLoss()),
        (torch.sigmoid, nn.BCELoss()),
        (lambda logits: logits.squeeze(1), flat(nn.BCEWithLogitsLoss())),
        (Output, fx.CrossEntropyLoss()),
        (lambda logits: {"out": logits}, fx.CrossEntropyLoss()),
    ],
)
def test_one_logit_and_a_float_mask_are_scored_as_two_classes(tmp_path, wrap, loss):
    learn = tiny_learner(tmp_path)
    learn.model, learn.loss_func, val = Wrapped(wrap), loss, learn.data.valid_ds
    val.masks = (val.masks == 1).float()
    learn.model.bias.data.zero_()
    logits = nn.Conv2d.forward(learn.model, val.images - 0.5).detach()
    callbacks = [fx.ConfusionMatrixClbk(2), fx.SegmentationMetrics(learn)]
    found = learn.validate(callbacks=callbacks)[0]
    assert found == pytest.approx(
        F.binary_cross_entropy_with_logits(logits, val.masks).item(), rel=1e-5
    )
    expected = confusion_matrix(val.masks.flatten(), (logits > 0).flatten())
    assert expected.min() > 0
    for callback in callbacks:
        np.testing.assert_array_equal(callback.cm.matrix, expected)


def test_a_model_that_ends_in_a_sigmoid_predicts_its_probabilities():
    model, image = Wrapped(torch.sigmoid), torch.rand(3, 8, 8)
    predictor = fx.Predictor(
        model, "ab", preprocessing=fx.Preprocessing(mean=(0,) * 3, std=(1,) * 3)
    )
    np.testing.assert_allclose(
        predictor.probabilities(image)[1], model(image)[0].detach(), atol=1e-6
    )


def test_a_bce_loss_is_not_taught_the_ignore_label(tmp_path):
    learn = tiny_learner(tmp_path, loss_func=BCEWithLogitsFlat())
    with pytest.raises(fx.InputError, match="outside 0 to 1.*CrossEntropyLoss"):
        fx.fit_and_log(learn, "valid_loss")


def test_one_logit_is_shipped_as_two_classes(tmp_path):
    model, image = fx.UPerNet(1, "test_resnet", width=4).eval(), torch.rand(3, 32, 32)
    expected = model(model.preprocessing.normalize(image[None]))[0, 0].sigmoid().detach()
    loaded = fx.Predictor.load(fx.Predictor(model, ["crack"]).save(tmp_path / "a"), device="cpu")
    assert loaded.classes == ["background", "crack"]
    np.testing.assert_allclose(loaded.probabilities(image)[1], expected, atol=1e-5)


def test_the_focal_loss_of_one_logit_is_torchvisions():
    from torchvision.ops import sigmoid_focal_loss

    logits, masks = torch.randn(2, 1, 5, 5), torch.randint(2, (2, 1, 5, 5))
    expected = sigmoid_focal_loss(logits, masks.float(), alpha=0.3, reduction="mean")
    torch.testing.assert_close(fx.FocalLoss(alpha=0.3)(logits, masks), expected)


def test_a_depth_map_is_never_cut_to_labels():
    with pytest.raises(fx.InputError, match="holds 0.75, which is no class id"):
        fx.DiceLoss()(torch.rand(1, 2, 4, 4), torch.full((1, 4, 4), 0.75))


def test_a_dataclass_is_widened_under_autocast(tmp_path):
    seen = set()
    learn = tiny_learner(
        tmp_path, loss_func=lambda out, _: seen.add(out.logits.dtype) or out.logits.mean()
    )
    learn.model = Wrapped(Output)
    learn.validate(callbacks=[fx.Autocast(learn)])
    assert seen == {torch.float32}
