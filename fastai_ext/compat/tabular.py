"""Patches for categorical columns on pandas 3."""

import warnings
from collections.abc import Callable
from typing import Any

import pandas as pd

from fastai_ext.compat.patch import Patch, raises

__all__ = ["PATCHES", "fails_on"]


def fails_on(column: list[str], step: Callable[[pd.DataFrame], Any]) -> bool:
    """Return whether `step` fails on a table that holds `column` under the name "a"."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas 2 announces the removals that are probed here
        return raises((TypeError, AttributeError), lambda: step(pd.DataFrame({"a": column})))


def _learn_categories(self: Any, df: pd.DataFrame) -> None:
    """Make the `cat_names` columns ordered categories, and remember them."""
    for name in self.cat_names:
        df[name] = df[name].astype("category").cat.as_ordered()
    self.categories = {name: df[name].cat.categories for name in self.cat_names}


def _reuse_categories(self: Any, df: pd.DataFrame) -> None:
    """Give the `cat_names` columns the training set's categories. Other values become NaN."""
    for name in self.cat_names:
        df[name] = (
            df[name].astype("category").cat.set_categories(self.categories[name], ordered=True)
        )


def _patch_categorify(transform: Any) -> None:
    transform.Categorify.apply_train = _learn_categories
    transform.Categorify.apply_test = _reuse_categories


PATCHES = [
    Patch(
        "categorify",
        "Categorify fails, because `df.loc[:, name] = ...` no longer changes a column's type.",
        module="fastai.tabular.transform",
        needed=lambda transform: fails_on(["x"], transform.Categorify(["a"], [])),
        apply=_patch_categorify,
    ),
]
