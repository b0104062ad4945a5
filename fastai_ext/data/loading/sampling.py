"""Choose which samples come next."""

import random
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Sampler, get_worker_info

from fastai_ext.base.rng import derive_seed, draw_seed
from fastai_ext.errors import InputError

__all__ = ["BalancingSampler", "Draw", "EpochSampler"]


class BalancingSampler:
    """Draw one of `n` classes, favouring those that were drawn least.

    Each DataLoader worker draws its own sequence, and keeps its own counts.

    Args:
        n: The number of classes.
        seed: Fixes the sequence. Without it, the draws follow torch's generator.
    """

    def __init__(self, n: int, *, seed: int | None = None) -> None:
        self.n, self.seed = n, seed
        self.reset()

    def reset(self) -> None:
        """Set every count back to one, and start a seeded sequence again."""
        self.count = np.ones(self.n, np.int64)
        self._draws = 0

    def sample(self, candidates: Sequence[int] | np.ndarray | Tensor) -> int:
        """Draw one of `candidates` with weight `1 / count`, and count it.

        Args:
            candidates: The classes to choose among, such as those in one image.

        Raises:
            InputError: There is no candidate, or one is not from 0 to `n - 1`.
        """
        choices = [int(candidate) for candidate in candidates]
        if not choices or not all(0 <= choice < self.n for choice in choices):
            raise InputError(f"sample needs candidates from 0 to {self.n - 1}, not {choices}.")
        worker, self._draws = get_worker_info(), self._draws + 1
        if self.seed is None:
            seed = draw_seed()
        else:
            seed = derive_seed(self.seed, self._draws, torch.initial_seed() if worker else 0)
        [choice] = random.Random(seed).choices(choices, 1 / self.count[choices])  # type: ignore[arg-type]
        self.count[choice] += 1
        return choice


class Draw(int):
    """An index that carries its sample's seed, and its batch's orientation, to the worker."""

    seed: int
    portrait: bool

    def __new__(cls, index: int, seed: int = 0, portrait: bool = False) -> Self:
        draw = super().__new__(cls, index)
        draw.seed, draw.portrait = seed, portrait
        return draw


class EpochSampler(Sampler[int]):
    """Shuffle `n` indices anew at each pass. Order and seeds follow from `seed` and the epoch.

    Without a seed, each pass draws one from torch's generator.
    With `portrait` flags, each run of `bs` indices has one orientation.
    A pass that is shorter than `min_batches` is filled up with further shuffles.
    """

    min_batches = 0  # for a sampler that an earlier release pickled

    def __init__(
        self,
        n: int,
        seed: int | None,
        portrait: Sequence[bool] | None = None,
        bs: int = 1,
        min_batches: int = 0,
    ) -> None:
        self.n, self.seed, self.portrait, self.bs, self.epoch = n, seed, portrait, bs, 0
        self.min_batches = min_batches

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass. Otherwise, each pass follows the one before."""
        self.epoch = epoch

    def __len__(self) -> int:
        return max(self.n, self.min_batches * self.bs)

    def __iter__(self) -> Iterator[int]:
        seed = draw_seed() if self.seed is None else derive_seed(self.seed, self.epoch)
        self.epoch += 1
        rng, n, length = np.random.default_rng(seed), self.n, len(self)
        # A repeat of index i is numbered i + n, i + 2n and so on, which gives it a seed of its own.
        shuffles = [first + rng.permutation(n) for first in range(0, length, n or 1)]
        order = [int(number) for shuffle in shuffles for number in shuffle][:length]
        flags = self.portrait or [False] * n
        order.sort(key=lambda number: flags[number % n])
        runs = [order[start : start + self.bs] for start in range(0, length, self.bs)]
        if self.portrait:
            whole = length // self.bs
            runs[:whole] = [runs[place] for place in rng.permutation(whole)]
        for run in runs:
            # One batch may mix both orientations, and takes that of its first image.
            portrait = flags[run[0] % n]
            yield from (Draw(number % n, derive_seed(seed, number), portrait) for number in run)
