"""Mends for pandas 3."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import pandas as pd

from fastai_ext.compat.mend import Patch, raises, replace_everywhere

__all__ = ["MENDS"]

_DATE_PARTS = [
    *("Year", "Month", "Week", "Day", "Dayofweek", "Dayofyear"),
    *(f"Is_{span}_{edge}" for span in ("month", "quarter", "year") for edge in ("end", "start")),
]
_TIME_PARTS = ["Hour", "Minute", "Second"]


def _fails_on(column: list[str], step: Callable[[pd.DataFrame], Any]) -> bool:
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


def _mend_categorify(transform: Any) -> None:
    transform.Categorify.apply_train = _learn_categories
    transform.Categorify.apply_test = _reuse_categories


def _make_date(df: pd.DataFrame, date_field: str) -> None:
    """Parse the column `date_field` as dates, unless it holds dates already."""
    if not pd.api.types.is_datetime64_any_dtype(df[date_field]):
        df[date_field] = pd.to_datetime(df[date_field])


def _add_datepart(
    df: pd.DataFrame,
    field_name: str,
    prefix: str | None = None,
    drop: bool = True,
    time: bool = False,
) -> pd.DataFrame:
    """Add a column for each part of the dates in `field_name`, and their Unix time."""
    _make_date(df, field_name)
    dates = df[field_name].dt
    if prefix is None:
        prefix = re.sub("[Dd]ate$", "", field_name)
    for part in _DATE_PARTS + (_TIME_PARTS if time else []):
        if part == "Week":
            df[prefix + part] = dates.isocalendar().week.astype(
                float if dates.year.hasnans else int
            )
        else:
            df[prefix + part] = getattr(dates, part.lower())
    # pandas no longer stores every date in nanoseconds.
    df[prefix + "Elapsed"] = dates.as_unit("ns").array.asi8 // 10**9
    if drop:
        del df[field_name]
    return df


def _mend_dates(transform: Any) -> None:
    replace_everywhere(transform, "make_date", _make_date)
    replace_everywhere(transform, "add_datepart", _add_datepart)


MENDS = [
    Patch(
        "categorify",
        "Categorify fails, because `df.loc[:, name] = ...` no longer changes a column's type.",
        module="fastai.tabular.transform",
        needed=lambda transform: _fails_on(["x"], transform.Categorify(["a"], [])),
        apply=_mend_categorify,
    ),
    Patch(
        "dates",
        "add_datepart and make_date use what pandas has removed.",
        module="fastai.tabular.transform",
        needed=lambda it: _fails_on(["2020-01-01"], lambda df: it.add_datepart(df, "a")),
        apply=_mend_dates,
    ),
]
