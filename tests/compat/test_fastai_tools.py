"""What a fastai user does with a Learner: on our DataBunch, and on a stock one with our pieces."""

import copy

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai import callbacks as stock
from fastai.basic_data import DatasetType
from fastai.basic_train import Learner, get_preds, load_learner
from fastai.layers import CrossEntropyFlat
from fastai.vision import imagenet_stats, open_image, open_mask, unet_learner
from fastai.vision.interpret import SegmentationInterpretation
from sklearn.metrics import confusion_matrix
from torch import nn
from torchvision.models.resnet import BasicBlock

import fastai_ext as fx
from fastai_ext.data.synthetic import CLASSES
from fastai_ext.imaging.palette import default_palette
from tests.learners import read_rows, stock_lists


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(params=["ours", "stock"])
def data(request, scenes, tmp_path):
    """Both scale their validation images and not the masks, and pad crops as unlabelled."""
    if request.param == "ours":
        options = {"size": 32, "augmentation": fx.Augmentation(crop=47), "path": tmp_path}
        return fx.segmentation_bunch(fx.open_dataset(scenes), bs=4, num_workers=0, **options)
    adapter = fx.UperNetAdapter(resize="never")
    data = stock_lists(scenes).databunch(tmp_path, 4, num_workers=0, dl_tfms=[adapter])
    collates = {
        "train": fx.ScaleJitter(48, pad_label=255),
        "valid": fx.UperNetValResize(8, short_size=32),
    }
    return fx.set_collates(data, **collates).normalize(([0.0, 1.0, 2.0], [60.0, 61.0, 62.0]))


@pytest.fixture
def learn(data):
    model = fx.UPerNet(data.c, "test_efficientnet", width=8)
    loss = fx.WeightedSum((1, fx.CrossEntropyLoss()), (1, fx.LovaszLoss(bins=64)))
    learn = Learner(data, model, loss_func=loss, layer_groups=model.layer_groups())
    learn.callback_fns += [fx.SegmentationMetrics, fx.DataTime]
    return learn


@pytest.fixture
def photos(scenes):
    return sorted((scenes / "images" / "val").iterdir())


def assert_drawn_by_class(figure, palette=None):
    """Every mask has its classes' own colours, and the legend names just those."""
    colours = dict(
        zip([*CLASSES, "unlabelled"], [*(palette or default_palette(6)), (0, 0, 0)], strict=True)
    )
    drawn = set()
    for ax in (
        axes for axes in figure.axes if axes.images and axes.images[-1].get_array().ndim == 2
    ):
        assert ax.images[-1].get_size() == ax.images[0].get_size()
        labels = ax.images[-1].get_array()
        pixels = np.rint(255 * ax.images[-1].to_rgba(labels)[..., :3])
        np.testing.assert_array_equal(pixels, np.array(list(colours.values()))[labels])
        drawn |= {list(colours)[label] for label in np.unique(labels)}
    [legend] = figure.legends
    named = zip(legend.get_texts(), legend.get_patches(), strict=True)
    found = {
        text.get_text(): tuple(np.rint(255 * np.array(key.get_facecolor()[:3])))
        for text, key in named
    }
    assert found == {name: colours[name] for name in drawn}
    return drawn


def test_batches_and_results_have_a_colour_for_each_class_and_a_legend(learn):
    learn.data.show_batch(rows=2)
    assert assert_drawn_by_class(plt.gcf()) > {"unlabelled", "road", "sky"}
    learn.show_results(rows=2)
    assert "unlabelled" not in assert_drawn_by_class(plt.gcf())


def test_a_class_files_colours_are_shown_and_exported_and_a_cmap_is_respected(tmp_path, scenes):
    dataset, palette = fx.open_dataset(scenes), [(40 * index, 9, 200) for index in range(6)]
    dataset = fx.SegmentationData(dataset.splits, dataset.classes, colours=palette)
    data = fx.segmentation_bunch(dataset, bs=2, num_workers=0, path=tmp_path)
    data.show_batch(rows=1)
    assert_drawn_by_class(plt.gcf(), palette)
    Learner(data, nn.Conv2d(3, 6, 1)).export()
    load_learner(tmp_path).predict(open_image(dataset["val"].pairs[0].image))[0].show()
    assert plt.gca().images[0].to_rgba(np.array([[2]]), bytes=True)[0, 0, :3].tolist() == [
        80,
        9,
        200,
    ]
    data.valid_ds.y.reconstruct(torch.zeros(1, 2, 2)).show(cmap="gray")
    assert plt.gca().images[0].cmap.name == "gray"


@pytest.mark.parametrize("loss", [fx.CrossEntropyLoss(), fx.DiceLoss(), fx.LovaszLoss(bins=64)])
def test_get_preds_gives_the_loss_of_each_image(data, loss):
    learn = Learner(data, nn.Conv2d(3, 6, 1), loss_func=loss)
    logits, masks, losses = learn.get_preds(with_loss=True, activ=lambda logits: logits)
    wanted = [loss(logits[[index]], masks[[index]]) for index in range(5)]
    torch.testing.assert_close(losses, torch.stack(wanted))
    with pytest.raises(fx.InputError, match="'mean' or 'none', not 'sum'"):
        loss(logits, masks, reduction="sum")


def assert_interprets(learn):
    found = SegmentationInterpretation.from_learner(learn)
    losses, shares = [], []
    for images, masks in learn.data.valid_dl:
        logits = F.interpolate(learn.model.eval()(images), masks.shape[-2:], mode="bilinear")
        losses += [
            learn.loss_func(x[None], y[None]).item() for x, y in zip(logits, masks, strict=True)
        ]
    for truth, predicted in zip(found.y_true, found.pred_class, strict=True):
        counts = confusion_matrix(truth.flatten(), predicted.flatten(), labels=range(6))
        shares.append(
            np.ma.masked_invalid(counts / np.where(counts.any(1), counts.sum(1), np.nan)[:, None])
        )
    top, order = found.top_losses((48, 64), k=3)
    np.testing.assert_allclose(top, np.take(losses, order), rtol=1e-4)
    np.testing.assert_allclose(top, sorted(losses)[:-4:-1], rtol=1e-4)
    mean, single = found._generate_confusion()
    np.testing.assert_allclose(mean, np.ma.mean(np.ma.stack(shares), 0).filled(np.nan), rtol=1e-5)
    assert set(found._plot_intersect_cm(single[order[0]]).label) == set(CLASSES)
    found.show_xyz(order[0])
    assert len(assert_drawn_by_class(plt.gcf())) > 2
    found.show_xyz(order[0], classes=["road"])
    assert assert_drawn_by_class(plt.gcf()) == {"road", "unlabelled"}


def test_the_interpretation_ranks_images_and_plots_confusion(learn):
    learn.fit(1)
    assert_interprets(learn)


def test_the_interpretation_with_fastais_own_loss(tmp_path, scenes):
    data = stock_lists(scenes).databunch(tmp_path, 4, num_workers=0)
    assert_interprets(Learner(data, nn.Conv2d(3, 6, 1), loss_func=CrossEntropyFlat(axis=1)))


def test_images_of_mixed_sizes_with_unlabelled_pixels_are_predicted_as_lists(tmp_path, scenes):
    pairs = [
        (x[:, : 40 + i], y[: 40 + i].clone())
        for i, (x, y) in enumerate(fx.open_dataset(scenes)["val"])
    ]
    pairs[0][1][:5] = 255
    dataset = fx.SegmentationData({"train": pairs, "val": pairs}, list(CLASSES))
    data = fx.segmentation_bunch(dataset, bs=2, num_workers=0, path=tmp_path)
    learn = Learner(data, nn.Conv2d(3, 6, 1))
    assert [logits.shape for logits in learn.get_preds()[0]] == [(6, 40 + i, 64) for i in range(5)]
    assert data.train_ds.x[3].size == data.train_ds.y[3].size == (43, 64)
    assert_interprets(learn)
    with pytest.raises(fx.InputError, match="TTA needs images of one size"):
        learn.TTA()


@pytest.mark.parametrize("split", [DatasetType.Train, DatasetType.Fix])
def test_the_interpretation_of_another_split_shows_its_own_photos(data, split):
    learn = Learner(data, nn.Conv2d(3, 6, 1), loss_func=fx.CrossEntropyLoss())
    SegmentationInterpretation.from_learner(learn, split).show_xyz(7)
    photo, truth, _ = (ax.images[0].get_array() for ax in plt.gcf().axes)
    np.testing.assert_allclose(photo, data.train_ds.x[7].data.permute(1, 2, 0), atol=1e-6)
    np.testing.assert_array_equal(truth, data.train_ds.y[7].data[0])


def test_the_interpretation_of_masks_with_a_channel_for_each_class(data):
    labels = torch.randint(6, (5, 48, 64))
    masks = F.one_hot(labels).permute(0, 3, 1, 2).float()
    found = SegmentationInterpretation(Learner(data, nn.Conv2d(3, 6, 1)), masks, masks, masks)
    found.show_xyz(0)
    np.testing.assert_array_equal(plt.gcf().axes[1].images[0].get_array(), labels[0])
    np.testing.assert_array_equal(found._generate_confusion()[0], np.eye(6))


def test_batches_of_several_rows_are_still_joined():
    rows = [(torch.rand(count, 3), torch.zeros(count, dtype=torch.long)) for count in (1, 2, 3)]
    loader = torch.utils.data.DataLoader(rows, collate_fn=lambda samples: samples[0])
    assert [tensor.shape for tensor in get_preds(nn.Linear(3, 2), loader)] == [(6, 2), (6,)]


def test_tta_keeps_sides_that_a_strided_model_can_take(tmp_path, scenes):
    model = nn.Sequential(nn.PixelUnshuffle(16), nn.PixelShuffle(16), nn.Conv2d(3, 6, 1))
    learn = Learner(stock_lists(scenes).databunch(tmp_path, 4, num_workers=0), model)
    assert learn.TTA()[0].shape == (5, 6, 48, 64)


def test_tta_turns_each_view_back(data):
    learn = Learner(data, nn.Conv2d(3, 6, 1))  # which gives every view the same answer
    torch.testing.assert_close(learn.TTA(scale=1)[0], plain := learn.get_preds()[0])
    assert 0 < (learn.TTA()[0] - plain).abs().mean() < 0.01


def test_lr_find_and_freezing_leave_what_they_should(learn):
    before = copy.deepcopy(learn.model.state_dict())
    learn.lr_find(num_it=20, end_lr=0.1)
    learn.recorder.plot(skip_start=0, skip_end=1, suggestion=True)
    torch.testing.assert_close(learn.model.state_dict(), before)
    learn.freeze_to(1)
    learn.fit_one_cycle(1, slice(1e-3, 1e-2))
    now = learn.model.state_dict()
    changed = {key for key in before if not torch.equal(before[key], now[key])}
    assert {"classifier.weight", "backbone.body.bn1.weight"} <= changed
    assert "backbone.body.conv_stem.weight" not in changed


def test_the_summary_counts_every_weight(learn):
    learn.freeze()
    weights = list(learn.model.parameters())
    summary = str(learn.summary())
    assert f"Total params: {sum(weight.numel() for weight in weights):,}\n" in summary
    assert (
        f"trainable params: {sum(weight.numel() for weight in weights if weight.requires_grad):,}\n"
        in summary
    )


def test_half_precision_trains_shows_and_exports(learn, photos):
    learn.to_fp16().fit(1)
    learn.show_results(rows=1)
    rough = learn.predict(open_image(photos[0]))[2]
    learn.export("half.pkl")
    assert torch.equal(
        load_learner(learn.path, "half.pkl").predict(open_image(photos[0]))[2], rough
    )
    served = load_learner(learn.path, "half.pkl")
    served.model.float()
    torch.testing.assert_close(
        served.predict(open_image(photos[0]))[2], rough.float(), atol=0.01, rtol=0
    )
    learn.to_fp32().export()
    exact = load_learner(learn.path).predict(open_image(photos[0]))[2]
    torch.testing.assert_close(rough.float(), exact, atol=0.01, rtol=0)


def test_an_export_in_a_new_folder_predicts_one_image_and_a_test_set(learn, photos):
    learn.fit(1)
    wanted = learn.get_preds()[0]
    learn.save("new/weights")
    learn.export("new/folder/export.pkl")
    load_learner(learn.path / "new/folder").export("again.pkl")
    loaded = load_learner(learn.path / "new/folder", "again.pkl", test=photos, num_workers=0)
    learn.data.add_test(photos)
    for user in (learn, loaded):
        torch.testing.assert_close(user.get_preds(DatasetType.Test)[0], wanted, atol=2e-3, rtol=0)
        shown, _, _, scores = user.predict(open_image(photos[0]), return_x=True)
        torch.testing.assert_close(scores, wanted[0], atol=2e-3, rtol=0)
        assert (shown.data - fx.resize(open_image(photos[0]).data, shown.size)).abs().mean() < 0.03


def test_a_test_set_shows_its_photos_and_predictions(learn, photos):
    learn.data.add_test(photos)
    learn.data.show_batch(rows=1, ds_type=DatasetType.Test)
    assert len(plt.gcf().axes[0].images) == 1
    learn.show_results(DatasetType.Test, rows=1)
    assert assert_drawn_by_class(plt.gcf())


def test_the_lists_give_each_file_photo_and_mask(data, photos):
    assert list(data.valid_ds.items) == photos
    assert torch.equal(data.valid_ds.x[2].data, open_image(photos[2]).data)
    assert torch.equal(
        data.valid_ds.y[2].data, open_mask(str(photos[2]).replace("images", "masks")).data
    )


def test_a_configs_own_loss_gives_probabilities_and_a_loss_for_each_image(tmp_path, scenes):
    settings = [f"data.path={scenes}", "model.backbone=test_resnet", "model.pretrained=false"]
    config = fx.load_config(None, [*settings, "loss.custom={target: 'torch.nn:CrossEntropyLoss'}"])
    scores, masks, losses = fx.build_learner(config, tmp_path).get_preds(with_loss=True)
    torch.testing.assert_close(losses, -scores.gather(1, masks).log().mean((1, 2, 3)))


def test_normalize_is_refused_only_the_second_time(data):
    with pytest.raises(Exception, match="Can not call normalize twice"):
        data.normalize(imagenet_stats)


def slim_resnet(pretrained):
    down = [nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1), BasicBlock(8, 8)) for _ in range(2)]
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), *down, nn.AdaptiveAvgPool2d(1))


def test_fastais_unet_trains_and_predicts(data, photos):
    learn = unet_learner(data, slim_resnet, pretrained=False, loss_func=fx.CrossEntropyLoss())
    result = fx.fit_and_log(learn, "miou", epochs=3, callbacks=[fx.SegmentationMetrics(learn)])
    assert result.history[-1]["valid_loss"] < result.history[0]["valid_loss"]
    learn.export()
    assert load_learner(learn.path).predict(open_image(photos[0]))[1].shape[:2] == (1, 32)


@pytest.mark.parametrize("driven", [False, True])
def test_fastais_trackers_and_logger_follow_our_columns(data, driven):
    learn = Learner(data, nn.Conv2d(3, 6, 1), loss_func=fx.CrossEntropyLoss())
    learn.callback_fns += [fx.DataTime, fx.SegmentationMetrics]
    best, quickest = (
        stock.SaveModelCallback(learn, name, name=name) for name in ("miou", "data_time")
    )
    callbacks = [
        *(quickest, best, stock.CSVLogger(learn)),
        stock.ReduceLROnPlateauCallback(learn, "pixel_acc", min_delta=1, factor=0.5),
        stock.EarlyStoppingCallback(learn, "mean_acc", min_delta=1, patience=2),
    ]
    if driven:
        fx.fit_and_log(learn, "miou", epochs=9, lr=0.08, no_one_cycle=True, callbacks=callbacks)
    else:
        learn.fit(9, 0.08, callbacks=callbacks)
    rows = read_rows(learn.path / "history.csv")
    assert (len(rows), learn.opt.lr) == (4, pytest.approx(0.01))
    assert quickest.best == pytest.approx(min(float(row["data_time"]) for row in rows), abs=1e-6)
    scores = learn.validate(callbacks=[fx.SegmentationMetrics(learn)])
    assert scores[1] == pytest.approx(max(float(row["miou"]) for row in rows), abs=1e-6)
