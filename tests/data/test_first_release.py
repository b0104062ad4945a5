import numpy as np
import pytest
import tifffile
from PIL import Image

import fastai_ext as fx
from fastai_ext.experiment.datasets import open_data


@pytest.mark.parametrize("is_old", [False, True])
def test_a_run_of_the_first_release_keeps_the_pixels_that_pillow_gave_it(tmp_path, is_old):
    pixels, mask = np.array([[9, 65535, 700]], np.uint16), np.array([[True, False, False]])
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    (tmp_path / "classes.txt").write_text("paper\nink")
    tifffile.imwrite(tmp_path / "images/a.tif", pixels, extratags=[(42113, "s", 0, "65535", True)])
    tifffile.imwrite(tmp_path / "masks/a.tif", mask)
    settings = [f"data.path={tmp_path}", f"model.in_channels={'rgb' if is_old else 'auto'}"]
    data = open_data(fx.load_config(None, settings), run_classes=["paper", "ink"], val_share=0)
    image, labels = data["train"][0]
    shown = np.array(Image.open(tmp_path / "masks/a.tif"))
    assert (shown != mask).all()
    np.testing.assert_array_equal(labels, shown if is_old else mask)
    np.testing.assert_allclose(image[0, 0] * 65535, [9, 65535 if is_old else np.nan, 700], 1e-6)
