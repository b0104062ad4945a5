"""Learning from images without masks. The brightest channel of a pixel is its class."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from fastai.basic_train import Learner
from fastai.callback import Callback
from PIL import Image
from torch import nn

import fastai_ext as fx
from fastai_ext.data.synthetic import write_scenes
from fastai_ext.inference.photos import open_photos
from fastai_ext.inference.teacher import Teacher
from tests.learners import (
    FailAt,
    Preempted,
    Scripted,
    assert_same_run,
    assert_same_weights,
    saved_weights,
    stock_lists,
    tiny_learner,
)
from tests.processes import run_ranks

PLAIN = fx.Preprocessing(mean=(0,) * 3, std=(1,) * 3)


def picker(channels, classes, **options):
    """Return a predictor whose class i wins where `channels[i]` is the brightest."""
    model = nn.Conv2d(3, len(channels), 1, bias=False)
    model.weight.data = torch.eye(3)[channels][..., None, None]
    return fx.Predictor(model, classes, preprocessing=PLAIN, **options)


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 40, (7, 6, 12, 3))):
        pixels[..., index % 3] += 200
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    return folder


class Batches(Callback):
    def __init__(self):
        self.seen = []

    def on_batch_begin(self, last_input, last_target, train, epoch, **kwargs):
        self.seen += [(epoch, last_input, last_target)] * train


def fit(path, photos, *callbacks, epochs=4, **options):
    options |= {"callbacks": callbacks, "resume": True, "unlabelled": photos}
    return fx.fit_and_log(tiny_learner(path), "valid_loss", "run", epochs, seed=0, **options)


def test_the_first_part_is_the_fit_on_the_labels_alone(tmp_path, photos):
    fit(tmp_path / "plain", None, epochs=2)
    fit(tmp_path / "both", photos, keep="all")
    folders = (tmp_path / name / "models" for name in ("plain", "both"))
    assert_same_weights(*(saved_weights(folder / "run_1.pth") for folder in folders))


def test_a_teachers_masks_reach_the_batches_under_the_datas_ids(tmp_path, photos):
    teacher = picker([2, 0, 1], ["2", "0", "1"])
    fit(tmp_path, photos, batches := Batches(), teacher=teacher, epochs=2)
    assert {(epoch, len(images)) for epoch, images, _ in batches.seen} == {(0, 4), (1, 4)}
    images, masks = (torch.cat([it[part][1:] for it in batches.seen[4:]]) for part in (1, 2))
    known = masks[:, 0] != 255  # the labelled boxes bring some
    assert masks.min() == 0
    assert (images.amax(1) - images.median(1).values > 0.4)[
        known
    ].float().mean() > 0.5  # the photos'
    assert (images.argmax(1) == masks[:, 0])[known].float().mean() > 0.98


@pytest.mark.parametrize(
    ("own", "theirs", "expected"),
    [
        (["background", "a", "b"], ["B", "x", "A"], [2, 0, 1]),  # x is the data's background
        (["b", "a", "c"], ["c", "x", "b"], [2, 1, 0]),  # there is none, so the student decides
        (["a", "b", "new"], ["b", "a", "a"], [1, 0, 2]),  # the student marks what only it knows
    ],
)
def test_classes_are_matched_by_name(own, theirs, expected):
    teacher = Teacher(picker([0, 1, 2][: len(own)], own), picker([0, 1, 2], theirs))
    for _ in range(2):  # the second is kept
        assert teacher.label("key", torch.eye(3)[:, None], np.s_[0:1, 0:3]).tolist() == [expected]


def test_overlapping_classes_are_matched_by_name():
    own, theirs = (picker([0, 1], names, overlapping=True, threshold=0.6) for names in ("ab", "cA"))
    mask = Teacher(own, theirs).label("key", torch.eye(3)[:, None], np.s_[0:1, 0:3])
    assert mask.tolist() == [[[0, 1, 0]], [[0, 1, 0]]]


def test_a_teacher_that_sees_images_whole_labels_a_part_of_one():
    whole = picker([0, 1, 2], "abc")
    whole.preprocessing = replace(PLAIN, size=2)
    image = torch.eye(3).repeat_interleave(4, 1)[:, None].expand(3, 4, 12)
    mask = Teacher(picker([0, 1, 2], "abc"), whole).label("key", image, np.s_[0:1, 6:10])
    assert mask.tolist() == [[1, 1, 2, 2]]


def test_with_no_image_left_the_fit_is_on_the_labels(tmp_path, scenes):
    data = fx.segmentation_bunch(fx.open_dataset(scenes), bs=4, num_workers=0, path=tmp_path)
    learn, batches = Learner(data, nn.Conv2d(3, data.c, 1)), Batches()
    with pytest.warns(UserWarning, match="No image is left"):
        fx.fit_and_log(learn, "valid_loss", epochs=2, unlabelled=scenes, callbacks=[batches])
    assert {len(images) for _, images, _ in batches.seen} == {4}


def test_a_teacher_of_other_classes_is_refused(tmp_path, photos):
    with pytest.raises(fx.InputError, match=r"classes \(x, y\) .* share no name"):
        fit(tmp_path, photos, teacher=picker([0, 1], "xy"))


def broken_and_whole(path, photos):
    fit(path / "whole", photos, checkpoint_every=1)
    for failure in (FailAt(2, 3), FailAt(3, 0)):
        with pytest.raises(Preempted):
            fit(path / "broken", photos, failure, checkpoint_every=1)
    fit(path / "broken", photos, checkpoint_every=1)


def test_it_resumes_exactly(tmp_path, photos):
    broken_and_whole(tmp_path, photos)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def stopped_on_a_rank(path, photos, name, *failure):
    try:
        fit(path / name, photos, *failure, checkpoint_every=1)
    except (Preempted, fx.RankError):
        assert failure


@pytest.mark.slow
def test_two_ranks_resume_exactly(tmp_path, photos):
    for arguments in (["whole"], ["broken", FailAt(3, 1)], ["broken"]):
        run_ranks(tmp_path, 2, stopped_on_a_rank, tmp_path, photos, *arguments)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_a_longer_run_goes_on_with_them(tmp_path, photos):
    fit(tmp_path, photos, epochs=2)
    result = fit(tmp_path, photos, batches := Batches(), epochs=6)
    last, first, second = result.rate_factors[7:10]
    assert first - last == pytest.approx(second - first)  # a ramp
    assert {(epoch, len(images)) for epoch, images, _ in batches.seen} == {
        (epoch, 6) for epoch in range(2, 6)
    }


def test_where_they_dont_help_the_labels_model_is_kept(tmp_path, photos, capsys):
    learn = tiny_learner(tmp_path)
    options = {"callbacks": [Scripted(learn, [0, 0.7, 0, 0.6])], "mode": "max"}
    result = fx.fit_and_log(
        learn, "score", epochs=4, unlabelled=photos, validate_every=9, **options
    )
    assert (result.best_epoch, result.history[1]["valid_loss"] > 0) == (1, True)
    assert "didn't help: score went from 0.7000 on the labels" in capsys.readouterr().out


@pytest.fixture
def mixed(tmp_path, scenes):
    """A folder with the data itself, variants of its val images, and three new images."""
    folder = write_scenes(tmp_path / "more", train=30, val=1, height=48, width=64) / "images/val"
    for path in sorted((folder.parent / "train").iterdir())[-2:]:
        shutil.copy(path, folder)
    for path in (scenes / "images" / "val").iterdir():
        Image.open(path).transpose(Image.FLIP_LEFT_RIGHT).save(folder / f"m{path.stem[::-1]}.png")
    shutil.copy(scenes / "images" / "train" / "scene_000.png", folder / "copy.png")
    return folder


def test_held_out_and_labelled_images_are_left_out(mixed, scenes):
    data = fx.segmentation_bunch(fx.open_dataset(scenes), bs=2)
    found = open_photos(mixed, data.card, data.splits)
    names = [photo.files[0].stem for photo in found.usable]
    assert (names, found.n_held_out, found.n_labelled) == (
        ["scene_028", "scene_029", "scene_030"],
        5,
        1,
    )
    own = open_photos(scenes, data.card, data.splits)  # whose masks are no images
    assert (own.usable, own.n_held_out, own.n_labelled) == ([], 5, 8)
    assert open_photos(mixed, data.card, data.splits, r"^scene_0\d").n_held_out == 5
    assert open_photos(mixed, data.card, data.splits, r"^scene").usable == []
    (mixed / "torn.png").write_bytes(b"\x89PNG")
    with pytest.raises(fx.DataError, match="torn.png"):
        open_photos(mixed, data.card, data.splits)


def test_a_stock_learner_takes_them(tmp_path, mixed, scenes):
    data = (
        stock_lists(scenes).transform(size=32, tfm_y=True).databunch(tmp_path, bs=2, num_workers=0)
    )
    loss = fx.CrossEntropyLoss(ignore_index=255)
    learn = Learner(data.normalize(), nn.Conv2d(3, data.c, 1), loss_func=loss)
    fx.fit_and_log(learn, "valid_loss", epochs=2, unlabelled=mixed, callbacks=[seen := Batches()])
    assert [tuple(it.shape) for it in seen.seen[-1][1:]] == [(3, 3, 32, 32), (3, 1, 32, 32)]


def test_large_images_of_many_bands_are_seen_in_parts(tmp_path):
    rng, folder = np.random.default_rng(0), tmp_path / "photos"
    folder.mkdir()
    np.save(folder / "scene.npy", rng.random((40, 2100, 5), np.float32))
    pairs = [(image, image.argmax(0)) for image in torch.rand(4, 5, 24, 24)]
    dataset = fx.SegmentationData({"train": pairs[:3], "val": pairs[3:]}, list("abcde"))
    data = fx.segmentation_bunch(dataset, bs=2, tiles=True, num_workers=0, path=tmp_path)
    widths, model = set(), nn.Conv2d(5, 5, 1)
    model.register_forward_pre_hook(lambda _, inputs: widths.add(inputs[0].shape[-1]))
    fx.fit_and_log(Learner(data, model), "valid_loss", epochs=2, unlabelled=folder)
    assert max(widths) == 700


def test_a_run_teaches_another_and_knows_what_each_has_seen(tmp_path, mixed, scenes, cli):
    small = ["model.backbone=test_resnet", "model.pretrained=false", "model.width=8", "--epochs=2"]
    common = ["train", "--data", scenes, "--unlabelled", mixed, *small]
    large = tmp_path / "large"
    assert "has 3 unlabelled image(s)" in cli(*common, "--out", large)
    card = fx.Predictor.load(large / "predictor.safetensors").card
    assert (len(card.trained_on.digests), len(card.unlabelled.digests)) == (11, 3)

    # In this set the teacher's training images are val, and would flatter its student.
    other = shutil.copytree(scenes, tmp_path / "other")
    for kind in ("images", "masks"):
        (other / kind / "train" / "scene_001.png").rename(other / kind / "val" / "scene_001.png")
    common[2] = other
    assert "1 val image(s) are left out" in cli(
        *common, "--teacher", large, "--out", tmp_path / "s"
    )
    lone = cli("train", "--data", scenes, "--teacher", large, "--out", tmp_path / "t", status=2)
    assert "Set unlabelled" in lone
