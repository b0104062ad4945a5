import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage.segmentation import find_boundaries

import fastai_ext as fx
from fastai_ext.metrics import boundary


def boundary_scores(preds, targets, n_classes, tolerance):
    """Return precision, recall and F1, from scipy's distance transforms of one class at a time."""

    def near(mask):
        return ndimage.distance_transform_edt(~mask) <= tolerance if mask.any() else mask

    matched, counted = np.zeros((2, 2, n_classes))
    for pred, target in zip(np.asarray(preds), np.asarray(targets), strict=True):
        known = target != 255
        unsure = near(ndimage.binary_dilation(~known))
        for label in range(n_classes):
            outlines = [
                known & (mask == label) & ndimage.binary_dilation(known & (mask != label))
                for mask in (pred, target)
            ]
            for side in (0, 1):
                hit = near(outlines[1 - side])
                matched[side, label] += (outlines[side] & hit).sum()
                counted[side, label] += (outlines[side] & (hit | ~unsure)).sum()
    with np.errstate(invalid="ignore"):
        precision, recall = matched / counted
        f1 = np.nan_to_num(2 * precision * recall / (precision + recall))
    return precision, recall, np.where(counted.sum(0) > 0, f1, np.nan)


def blobs(seed, n_classes, shape=(3, 37, 45)):
    noise = np.random.default_rng(seed).normal(size=(n_classes, *shape))
    return ndimage.gaussian_filter(noise, (0, 0, 3, 3)).argmax(0)


@pytest.mark.parametrize("tile", [512, 10])
@pytest.mark.parametrize("tolerance", [0, 1.5, 2, 5])
def test_scores_match_scipy_however_the_images_are_tiled(monkeypatch, tile, tolerance):
    monkeypatch.setattr(boundary, "_CPU_TILE", tile)
    pred, target = blobs(0, 4), blobs(1, 3).astype(np.uint8)  # 3 is never true, and 4 is absent
    target[blobs(2, 12) == 0] = 255
    metric = fx.BoundaryF1(5, tolerance=tolerance, ignore_index=255)
    metric.update(pred[0], target[0])
    metric.update(torch.from_numpy(pred[1:]), target[1:, None])

    expected = boundary_scores(pred, target, 5, tolerance)
    np.testing.assert_allclose([metric.precision, metric.recall, metric.f1], expected)
    assert metric.mean_f1 == pytest.approx(expected[2][:4].mean())


def test_with_no_tolerance_it_is_the_dice_of_scikit_images_inner_boundaries():
    pred, target = (blobs(seed, 2)[0] for seed in (0, 1))
    one, other = (find_boundaries(mask, mode="inner") for mask in (pred, target))
    metric = fx.BoundaryF1(2, tolerance=0)
    metric.update(pred, target)
    assert metric.f1[1] == pytest.approx(2 * (one & other).sum() / (one.sum() + other.sum()))


@pytest.mark.parametrize(("shift", "f1"), [(2, 1), (3, 0)])
def test_a_shifted_edge_is_right_within_the_tolerance_even_where_it_is_hidden(shift, f1):
    target = (np.arange(20) >= 8).astype(int) * np.ones((20, 1), int)
    pred, metric = np.roll(target, shift, 1), fx.BoundaryF1(2, ignore_index=255)
    pred[:, :shift], target[10:, 4:8] = 0, 255
    metric.update(pred, target)
    assert metric.f1.tolist() == [f1, f1]


def test_borders_and_ignored_pixels_are_no_boundary():
    pred, target = np.zeros((2, 1, 9), int)
    pred[0, 3:5], target[0, 3:5] = 77, 255
    metric = fx.BoundaryF1(2, ignore_index=255)
    metric.update(pred, target)
    assert np.isnan([*metric.f1, metric.mean_f1]).all()


@pytest.mark.parametrize("stray", [-1, 2, 65536])
def test_mistakes_are_named(stray):
    metric = fx.BoundaryF1(2)
    metric.update(np.array([[0, 1]]), np.array([[0, stray]]))
    with pytest.raises(fx.InputError, match="A target has a label outside 0 to 1"):
        _ = metric.f1
    with pytest.raises(fx.InputError, match="masks"):
        metric.update(np.array([0, 1]), np.array([0, 1]))
    with pytest.raises(fx.InputError, match="from 0 to 50"):
        fx.BoundaryF1(2, tolerance=stray * 100)
