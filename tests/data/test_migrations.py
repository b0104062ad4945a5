import numpy as np
import pytest
import tifffile
from PIL import Image

from fastai_ext.data.dataset import open_manifest
from fastai_ext.data.manifest import DataOptions
from fastai_ext.data.migrations import open_early_run


@pytest.mark.parametrize("is_old", [False, True])
def test_a_run_of_the_first_release_keeps_the_pixels_that_pillow_gave_it(tmp_path, is_old):
    pixels, mask = np.array([[9, 65535, 700]], np.uint16), np.array([[True, False, False]])
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    (tmp_path / "classes.txt").write_text("paper\nink")
    tifffile.imwrite(tmp_path / "images/a.tif", pixels, extratags=[(42113, "s", 0, "65535", True)])
    tifffile.imwrite(tmp_path / "masks/a.tif", mask)
    options, decoder = DataOptions(val_share=0), "pillow_rgb" if is_old else "auto"
    data = open_early_run(tmp_path, options, classes=["paper", "ink"], labels=None, decoder=decoder)
    image, labels = open_manifest(data.manifest, tmp_path)["train"][0]
    shown = np.array(Image.open(tmp_path / "masks/a.tif"))
    assert (shown != mask).all()
    np.testing.assert_array_equal(labels, shown if is_old else mask)
    np.testing.assert_allclose(image[0, 0] * 65535, [9, 65535 if is_old else np.nan, 700], 1e-6)
