import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fastai_ext as fx
from fastai_ext.base.ops import best_labels, histogram

INTEGERS = [
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.uint16,
    torch.int32,
    torch.int64,
    torch.bool,
]
lengths = st.integers(1, 40)


@pytest.mark.parametrize("size", [(12, 20), (4, 5)])
@pytest.mark.parametrize("kind", ["image", "mask"])
def test_resize_matches_the_reference(reference, kind, size):
    expected = reference[f"resize_{kind}_{size[0]}x{size[1]}"]
    source = reference[f"resize_{kind}_in"]
    torch.testing.assert_close(fx.resize(source, size), expected)
    torch.testing.assert_close(fx.resize(source[0], size), expected[0])


@given(st.sampled_from(INTEGERS), lengths, lengths, lengths, lengths)
def test_every_integer_dtype_takes_the_nearest_label(dtype, h, w, new_h, new_w):
    mask = (torch.randint(2, (h, w)) * 100).to(dtype)
    expected = F.interpolate(mask.float()[None, None], (new_h, new_w))[0, 0]
    resized = fx.resize(mask, (new_h, new_w))
    assert resized.dtype == dtype
    assert torch.equal(resized.float(), expected)


def test_resize_keeps_huge_ids_and_returns_what_fits():
    mask = torch.tensor([[2**53 + 1, -3]])
    assert fx.resize(mask, (1, 4)).tolist() == [[2**53 + 1] * 2 + [-3] * 2]
    assert fx.resize(mask, (1, 2)) is mask
    with pytest.raises(fx.InputError, match="2 to 4 dimensions"):
        fx.resize(torch.zeros(3), 4)


def test_rounding_goes_up():
    assert [fx.round2nearest_multiple(x, 32) for x in (0, 1, 32, 33)] == [0, 32, 32, 64]


def test_one_hot2d_and_binary_score_match_the_reference(reference):
    assert torch.equal(fx.one_hot2d(reference["one_hot2d_in"], 4, 5), reference["one_hot2d_4x5"])
    score = fx.binary_score(reference["binary_score_in"], 2)
    torch.testing.assert_close(score, reference["binary_score_class_2"])
    extreme = torch.tensor([[40000, 0], [-torch.inf, 1]]).half().view(2, 2, 1, 1)
    assert fx.binary_score(extreme, -2).flatten().tolist() == [40000, -torch.inf]


@pytest.mark.parametrize("pair", [[0, 5], [4, 0], [1, -1]])
def test_one_hot2d_refuses_a_position_outside(pair):
    with pytest.raises(fx.InputError, match="outside a 4x5 map"):
        fx.one_hot2d(torch.tensor(pair), 4, 5)


@pytest.mark.parametrize("shape", [(2, 5, 70, 90), (1, 300, 9, 7), (6, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_best_labels_is_argmax_with_ties_and_nans(shape, dtype):
    scores = torch.randint(-2, 3, shape).to(dtype)
    assert torch.equal(best_labels(scores), scores.argmax(1))
    scores.view(-1)[::11], scores.view(-1)[::7] = torch.nan, -torch.inf
    assert torch.equal(best_labels(scores), scores.argmax(1))


@given(st.integers(1, 20), st.integers(1, 3000))
def test_counts_and_sums_are_numpys(n_slots, n_values):
    slots, amounts = torch.randint(n_slots, (3, n_values)), torch.rand(3, n_values)
    for weights in (None, amounts, amounts > 0.5):
        flat = None if weights is None else weights.flatten()
        wanted = np.bincount(slots.flatten(), flat, minlength=n_slots)
        np.testing.assert_allclose(histogram(slots, n_slots, weights), wanted, rtol=1e-12)
