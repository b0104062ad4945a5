"""`fastai-ext find-lr`: try rising rates on the model that `train` would start with."""

import os
import tempfile
from argparse import Namespace
from pathlib import Path

from fastai_ext.base.files import Signature, atomic_write, claim
from fastai_ext.callbacks.rate_search import RateSearch, sweep_rates
from fastai_ext.commands.flags import (
    file_and_overrides,
)
from fastai_ext.commands.output import show, stdout_kept_for_json
from fastai_ext.errors import InputError
from fastai_ext.runs.learner import build_learner, fit_options
from fastai_ext.runs.resume import read_request

__all__ = ["run"]

_FEWEST_STEPS, _MOST_STEPS = 20, 100_000
_SIGNATURE = "fastai-ext find-lr"


def run(args: Namespace) -> None:
    claim({(path := args.out / "find_lr.png"): Signature(_SIGNATURE.encode())})
    if not _FEWEST_STEPS <= args.steps <= _MOST_STEPS:
        raise InputError(
            f"--steps must be from {_FEWEST_STEPS} to {_MOST_STEPS:,}, not {args.steps}."
        )
    if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        raise InputError(
            f"find-lr runs in one process. Start it without torchrun, and for the same batch make "
            f"optimizer.accumulate {ranks} times as large."
        )
    with stdout_kept_for_json(args):
        search = _search(args)
    with atomic_write(path) as file:
        search.plot().savefig(file, format="png", metadata={"Comment": _SIGNATURE})
    values = {"suggested": search.suggestion(), "curve": str(path), **vars(search)}
    show(args, values, _summary(search, path))


def _search(args: Namespace) -> RateSearch:
    request = read_request(args.out, *file_and_overrides(args), args.trust)
    with tempfile.TemporaryDirectory() as scratch:  # for the files of the user's callbacks
        learn = build_learner(
            request.config, scratch, dataset=request.open_data(), trust=args.trust
        )
        options = fit_options(request.config, learn)
        shared = ("lr", "seed", "accumulate", "clip", "precision", "channels_last")
        return sweep_rates(learn, args.steps, **{name: options[name] for name in shared})


def _summary(search: RateSearch, curve: Path) -> str:
    rates, rate = search.rates, search.suggestion()
    tried = f"Tried {len(rates)} rates from {rates[0]:.2g} to {rates[-1]:.2g}: {curve}"
    if rate is None:
        return f"{tried}\nThe loss never fell clearly, so no rate is suggested. Try more --steps."
    return f"{tried}\nSuggested: optimizer.lr={rate:g} (the config has {search.configured:g})"
