import torch

import fastai_ext as fx


def test_the_parameter_table():
    layer = torch.nn.Linear(1000, 2)
    layer.bias.requires_grad_(False)
    assert [line.split() for line in fx.parameter_table(layer).splitlines()[1:]] == [
        ["weight", "2x1000", "2,000", "trainable"],
        ["bias", "2", "2", "frozen"],
        ["2,002", "parameters:", "2,000", "trainable,", "2", "frozen"],
    ]
