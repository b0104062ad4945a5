import numpy as np
import torch

from fastai_ext.report.pictures import Example, panels


def test_only_wrong_labelled_pixels_are_marked():
    truth, prediction = np.array([[0, 1, 255]]), np.array([[0, 0, 0]])
    example = Example("", torch.zeros(3, 1, 3), truth, prediction)
    _, painted, _, errors = panels(example, [(1, 1, 1), (2, 2, 2)], longest=3)
    assert (painted[0, :, 0].tolist(), errors[0, :, 0].tolist()) == ([1, 2, 0], [0, 255, 0])
