import cv2
import numpy as np
import pytest
import torch

import fastai_ext as fx
from fastai_ext.data import widths
from fastai_ext.data.dataset import checked_split


def widths_of(mask, side=None):
    pair = torch.zeros(3, *mask.shape, dtype=torch.uint8), torch.from_numpy(mask).long()
    data = fx.SegmentationData({"train": [pair], "val": [pair]}, ["field", "ring", "absent"])
    return widths.class_widths(checked_split(data, "train"), 3, side)


def ring(width):
    distance = np.hypot(*(np.mgrid[:300, :400] - 150.3))
    return np.uint8((distance >= 100) & (distance < 100 + width))


@pytest.mark.parametrize("width", [2, 5, 30])
def test_a_ring_has_its_width_at_any_scale(monkeypatch, width):
    monkeypatch.setattr(widths, "_ROWS_AT_ONCE", 7)
    found = widths_of(ring(width))
    assert found[1] == pytest.approx(width, rel=0.03)
    assert np.isnan(found[2])
    assert widths_of(ring(width), side=150)[1] == pytest.approx(width / 2, rel=0.03)


def test_an_unlabelled_rim_still_bounds_a_structure():
    mask = ring(6)
    rim = cv2.dilate(mask, np.ones((5, 5), np.uint8)) > mask
    assert widths_of(np.where(rim, np.uint8(255), mask))[1] == widths_of(mask)[1]
