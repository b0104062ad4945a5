"""The rerouted kernels against torch's own. They are forced on, whichever CPU this is."""

import pytest
import torch
import torch.nn.functional as F

from fastai_ext.models import kernels, winograd

CASES = {
    "1x1": (lambda x, w: F.conv2d(x, w, None, 1, 0, 1, 1), (2, 6, 5, 7), (4, 6, 1, 1)),
    "strided 1x1": (lambda x, w: F.conv2d(x, w, None, 2, 1, 1, 2), (2, 6, 5, 7), (4, 3, 1, 1)),
    "linear": (lambda x, w: F.linear(x, w, w[:, 0]), (2, 5, 6), (4, 6)),
}


@pytest.fixture(autouse=True)
def _forced(monkeypatch):
    monkeypatch.setattr(kernels, "_HAS_AVX512", True)
    monkeypatch.setattr(kernels, "_SMALLEST_PRODUCT", 0)


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_torchs(case):
    function, *shapes = CASES[case]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = function(*inputs)
    with kernels.faster_kernels(inputs[0], training=True):
        found = function(*inputs)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(y.square().sum(), inputs) for y in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 2.0}])
def test_attention_in_bf16_is_torchs(options):
    inputs = torch.randn(3, 2, 2, 9, 8).bfloat16()
    with kernels.faster_kernels(inputs, training=True):
        found = F.scaled_dot_product_attention(*inputs, **options)
    expected = F.scaled_dot_product_attention(*inputs.float(), **options)
    torch.testing.assert_close(found.float(), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(2, 64, 45, 38), (7, 64, 8, 12), (1, 64, 1, 130), (1, 64, 4, 4)])
def test_winograds_convolution_is_the_direct_one(monkeypatch, shape, layout):
    monkeypatch.setattr(kernels, "_HAS_AVX512", False)
    monkeypatch.setattr(winograd, "IS_FASTER", True)
    inputs = torch.randn(shape).to(memory_format=layout), torch.randn(70, 64, 3, 3), torch.randn(70)
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    with kernels.faster_kernels(inputs[0], training=True):
        found = F.conv2d(*(tensor.requires_grad_() for tensor in inputs), 1, 1, 1, 1)
    assert ("_Convolution" in found.grad_fn.name()) == (shape[3] > 4)  # one tile isn't worth it
    expected, direction = F.conv2d(*exact, padding=1), torch.randn_like(found)
    ours = found.mul_(1), *torch.autograd.grad(found, inputs, direction)
    theirs = expected, *torch.autograd.grad(expected, exact, direction.double())
    for one, other in zip(ours, theirs, strict=True):
        assert (one - other).abs().max() < 3e-5 * other.abs().max()
