"""Patches for the features that `fastai.tabular` derives from dates."""

import math
import re
from functools import wraps
from typing import Any

import pandas as pd

from fastai_ext.compat.date_parsing import parse_dates
from fastai_ext.compat.patch import Patch, replace_everywhere
from fastai_ext.compat.tabular import fails_on

__all__ = ["PATCHES"]

_DATE_PARTS = [
    *("Year", "Month", "Week", "Day", "Dayofweek", "Dayofyear"),
    *(f"Is_{span}_{edge}" for span in ("month", "quarter", "year") for edge in ("end", "start")),
]
_TIME_PARTS = ["Hour", "Minute", "Second"]
_WINDOW_ROWS = 7


def _make_date(df: pd.DataFrame, date_field: str) -> None:
    """Parse the column `date_field` as dates, unless it holds dates already."""
    if not pd.api.types.is_datetime64_any_dtype(df[date_field]):
        df[date_field] = parse_dates(df[date_field])


def _add_datepart(
    df: pd.DataFrame,
    field_name: str,
    prefix: str | None = None,
    drop: bool = True,
    time: bool = False,
) -> pd.DataFrame:
    """Add a column for each part of the dates in `field_name`, and their Unix time."""
    _make_date(df, field_name)
    dates, missing = df[field_name].dt, df[field_name].isna()
    if prefix is None:
        prefix = re.sub("[Dd]ate$", "", field_name)
    for part in _DATE_PARTS + (_TIME_PARTS if time else []):
        if part == "Week":
            df[prefix + part] = dates.isocalendar().week.astype(float if missing.any() else int)
        else:
            df[prefix + part] = getattr(dates, part.lower())
    # pandas no longer stores every date in nanoseconds.
    df[prefix + "Elapsed"] = pd.Series(dates.as_unit("s").array.asi8, df.index).mask(missing)
    if drop:
        del df[field_name]
    return df


def _add_elapsed_times(
    df: pd.DataFrame, field_names: Any, date_field: str, base_field: str
) -> pd.DataFrame:
    """Return `df` with four more columns for each event in `field_names`, within each `base_field`.

    `After…` counts the days since the last event, and `Before…` those until the next, negated.
    Both are 0 where there is none. `…_bw` and `…_fw` count the events in the seven rows that end,
    and that start, at this one.
    """
    events = [field_names] if isinstance(field_names, str) else list(field_names)
    df[events] = df[events].astype(bool)
    _make_date(df, date_field)
    table = df.reset_index(drop=True)
    rows = table[[*events, date_field, base_field]].dropna().sort_values(date_field, kind="stable")
    forwards, backwards = rows, rows.iloc[::-1]
    for prefix, ordered in (("After", forwards), ("Before", backwards)):
        for event in events:
            dates = ordered[date_field]
            nearest = dates.where(ordered[event]).groupby(ordered[base_field]).ffill()
            days = (dates - nearest).dt.days.reindex(table.index)
            table[prefix + event] = days.fillna(0).astype(int)
    for suffix, ordered in (("_bw", forwards), ("_fw", backwards)):
        for event in events:
            windows = ordered.groupby(base_field)[event].rolling(_WINDOW_ROWS, min_periods=1)
            table[event + suffix] = windows.sum().droplevel(0)
    return table


def _patch_dates(transform: Any) -> None:
    of_date = transform.cyclic_dt_features

    @wraps(of_date)
    def cyclic_dt_features(d: Any, time: bool = True, add_linear: bool = False) -> list[float]:
        if d is pd.NaT:
            return [math.nan] * len(transform.cyclic_dt_feat_names(time, add_linear))
        return of_date(d, time, add_linear)

    replace_everywhere(transform, "cyclic_dt_features", cyclic_dt_features)
    replace_everywhere(transform, "make_date", _make_date)
    replace_everywhere(transform, "add_datepart", _add_datepart)
    replace_everywhere(transform, "add_elapsed_times", _add_elapsed_times)


PATCHES = [
    Patch(
        "dates",
        "make_date, add_datepart, add_cyclic_datepart and add_elapsed_times use what pandas has "
        "removed.",
        module="fastai.tabular.transform",
        needed=lambda transform: fails_on(
            ["2020-01-01"], lambda df: transform.add_datepart(df, "a")
        ),
        apply=_patch_dates,
    ),
]
