import numpy as np
import pytest
import torch
from PIL import Image

from fastai_ext.errors import InputError
from fastai_ext.report.pictures import Example, panels, write_overlay_sheet


def test_only_wrong_labelled_pixels_are_marked():
    truth, prediction = np.array([[0, 1, 255]]), np.array([[0, 0, 0]])
    example = Example("", torch.zeros(3, 1, 3), truth, prediction)
    _, painted, _, errors = panels(example, [(1, 1, 1), (2, 2, 2)], longest=3).values()
    assert (painted[0, :, 0].tolist(), errors[0, :, 0].tolist()) == ([1, 2, 0], [0, 255, 0])


def test_a_sheet_replaces_only_a_sheet(tmp_path):
    pairs = [(torch.zeros(3, 1, 900, dtype=torch.uint8), torch.zeros(1, 900, dtype=torch.long))]
    for _ in range(2):
        write_overlay_sheet(tmp_path / "sheet.png", pairs, [(255, 0, 0)])
    Image.new("RGB", (1280, 320)).save(tmp_path / "photo.png")
    with pytest.raises(InputError, match=r"photo\.png is there already"):
        write_overlay_sheet(tmp_path / "photo.png", pairs, [(255, 0, 0)])
