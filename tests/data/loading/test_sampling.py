import pytest
import torch

import fastai_ext as fx
from fastai_ext.data.loading.sampling import EpochSampler


def test_a_draw_weighs_one_over_its_count():
    sampler, draws = fx.BalancingSampler(4), []
    for _ in range(2000):
        sampler.count[:] = 1, 1, 4, 1
        draws.append(sampler.sample(torch.tensor([1, 2])))
    assert draws.count(1) / 2000 == pytest.approx(0.8, abs=0.03)
    assert (type(draws[-1]), sampler.count.sum()) == (int, 8)
    with pytest.raises(fx.InputError, match="from 0 to 3"):
        sampler.sample([4])


class Draws(torch.utils.data.Dataset):
    def __init__(self, seed):
        self.sampler = fx.BalancingSampler(100, seed=seed)

    def __getitem__(self, index):
        return [self.sampler.sample(range(100)) for _ in range(5)]


def test_a_seed_repeats_after_reset():
    draws = Draws(seed=1)
    first = draws[0]
    draws.sampler.reset()
    assert draws.sampler.count.tolist() == [1] * 100
    assert draws[0] == first != Draws(seed=2)[0]


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.usefixtures("start_method")
def test_workers_draw_differently(seed):
    one, other = torch.utils.data.DataLoader(Draws(seed), None, sampler=[0, 1], num_workers=2)
    assert one != other


@pytest.mark.parametrize("portrait", [None, [True, False, False, True, False]])
def test_a_small_set_is_repeated_evenly_with_a_seed_for_each_draw(portrait):
    sampler = EpochSampler(5, 0, portrait, bs=3, min_batches=4)
    draws = list(sampler)
    assert len(draws) == len(sampler) == len({draw.seed for draw in draws}) == 12
    assert sorted(map(draws.count, range(5))) == [2, 2, 2, 3, 3]


def test_a_set_that_fills_its_batches_is_not_repeated():
    assert list(EpochSampler(9, 0, bs=2, min_batches=4)) == list(EpochSampler(9, 0, bs=2))
