"""Patches for `fastai.tabular` on pandas 3.

A column of dates may mix forms and have gaps, and is read with one order of day and month:

- `2019-03-04` and `4 March 2019` are read as written, with or without a time.
- `03/04/2019` is day first, with a warning, if the column also has a date such as `13/04/2019`.
  Otherwise it follows the program's last table with a column of that name, or else is month first.
  A table that shows an earlier guess to be wrong is refused. Another program can't know the order,
  so parse day-first dates yourself there.
- `13/04/2019` beside `04/13/2019` is an `InputError`, and so are `2019-13-04`, `99/03/04` and
  `190304`. Parse those with `pd.to_datetime(..., format=...)`.
- A gap is NaN in the numeric features, `Elapsed` included, and False in the `Is_` flags.

`add_elapsed_times` returns one row for each row given, even where a date is repeated.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import pandas as pd

from fastai_ext.compat.dates import DATE_FUNCTIONS
from fastai_ext.compat.patch import patch, raises, replace_everywhere, wrap

_MODULE = "fastai.tabular.transform"


def _fails(step: Callable[..., Any], *args: Any) -> bool:
    """Return whether `step` fails on a table whose column "a" holds a date as text."""
    table = pd.DataFrame({"a": ["2020-01-01"]})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas 2 announces the removals that are probed here
        return raises((TypeError, AttributeError), lambda: step(table, *args))


def _learn_categories(self: Any, df: pd.DataFrame) -> None:
    """Make the `cat_names` columns ordered categories, and remember them."""
    for name in self.cat_names:
        df[name] = df[name].astype("category").cat.as_ordered()
    self.categories = {name: df[name].cat.categories for name in self.cat_names}


def _reuse_categories(self: Any, df: pd.DataFrame) -> None:
    """Give the `cat_names` columns the training set's categories. Other values become NaN."""
    for name in self.cat_names:
        column = df[name].astype("category")
        df[name] = column.cat.set_categories(self.categories[name], ordered=True)


@patch(_MODULE, needed=lambda transform: _fails(transform.Categorify(["a"], [])))
def categorify(transform: Any) -> None:
    """Categorify fails, because `df.loc[:, name] = ...` no longer changes a column's type."""
    transform.Categorify.apply_train = _learn_categories
    transform.Categorify.apply_test = _reuse_categories


@patch(_MODULE, needed=lambda transform: _fails(transform.add_datepart, "a"))
def dates(transform: Any) -> None:
    """make_date, add_datepart, add_cyclic_datepart and add_elapsed_times use what pandas has
    removed."""
    for name, function in DATE_FUNCTIONS.items():
        replace_everywhere(transform, name, function)

    @wrap(transform, "cyclic_dt_features")
    def features(original: Any, d: Any, time: bool = True, add_linear: bool = False) -> list[float]:
        if d is pd.NaT:
            return [math.nan] * len(transform.cyclic_dt_feat_names(time, add_linear))
        return original(d, time, add_linear)
