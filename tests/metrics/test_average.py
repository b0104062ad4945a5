import numpy as np
import torch

import fastai_ext as fx


def test_the_running_average_is_weighted():
    average = fx.RunningAverage()
    assert np.isnan(average.value)
    average.update(1.0, 3)
    average.update(torch.tensor(5.0, requires_grad=True))
    assert average.value == 2
