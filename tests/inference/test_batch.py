import numpy as np
import pytest
import torch
from PIL import Image

import fastai_ext as fx
from fastai_ext.inference.batch import plan_outputs, predict_files


@pytest.mark.parametrize(("mode", "names"), [("L", ["a"]), ("RGB", ["a_0000", "a_0001", "a_0002"])])
def test_grey_channel_files_are_one_image_and_colour_frames_are_not(tmp_path, mode, names):
    (tmp_path / "in").mkdir()
    for channel in range(3):
        pixels = np.uint8(255 * (np.arange(3) == channel))[None]
        pixels = pixels if mode == "L" else np.dstack([pixels, 0 * pixels, pixels])
        Image.fromarray(pixels).save(tmp_path / "in" / f"a_{channel:04d}.png")
    plan = plan_outputs([tmp_path / "in"], tmp_path / "out", 3)
    assert list(predict_files(fx.Predictor(torch.nn.Identity(), ["r", "g", "b"]), plan)) == []
    assert sorted(path.stem for path in (tmp_path / "out").iterdir()) == names
    if mode == "L":  # the brightest band is the class
        assert np.array(Image.open(tmp_path / "out" / "a.png")).tolist() == [[0, 1, 2]]
