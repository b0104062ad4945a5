"""Try rising learning rates for a few steps, and suggest one."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fastai_ext.callbacks.rate_search import RateSearch, sweep_rates
from fastai_ext.errors import InputError
from fastai_ext.experiment.continuing import open_own_data, read_request
from fastai_ext.experiment.folder import RunFolder
from fastai_ext.experiment.learner import build_learner, fit_options

__all__ = ["search_rates"]

_FEWEST_STEPS, _MOST_STEPS = 20, 100_000


def search_rates(
    file: Path | None, overrides: Sequence[str], out: Path, steps: int = 100, *, trust: bool = False
) -> RateSearch:
    """Train the model that `train` would start with, at a rate that rises with each step.

    The layer groups keep their relative rates. Nothing in `out` is changed.
    """
    if not _FEWEST_STEPS <= steps <= _MOST_STEPS:
        raise InputError(f"--steps must be from {_FEWEST_STEPS} to {_MOST_STEPS:,}, not {steps}.")
    if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        raise InputError(
            f"find-lr runs in one process. Start it without torchrun, and for the same batch make "
            f"optimizer.accumulate {ranks} times as large."
        )
    folder = RunFolder(out, trust=trust)
    config = read_request(folder, file, overrides).config
    with tempfile.TemporaryDirectory() as scratch:  # for the files of the user's callbacks
        learn = build_learner(config, scratch, dataset=open_own_data(folder, config), trust=trust)
        options = fit_options(config, learn)
        return sweep_rates(
            learn,
            steps,
            lr=options["lr"],
            seed=config.seed,
            accumulate=config.optimizer.accumulate,
            clip=config.optimizer.clip,
            precision=config.precision,
            channels_last=options["channels_last"],
        )
