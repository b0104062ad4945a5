"""Parse a column of dates that come in several forms, and derive fastai's features from it."""

import re
import warnings
from collections.abc import Hashable
from typing import Any

import pandas as pd

from fastai_ext.errors import InputError

__all__ = ["DATE_FUNCTIONS"]

_DATE_PARTS = [
    *("Year", "Month", "Week", "Day", "Dayofweek", "Dayofyear"),
    *(f"Is_{span}_{edge}" for span in ("month", "quarter", "year") for edge in ("end", "start")),
]
_TIME_PARTS = ["Hour", "Minute", "Second"]
_WINDOW_ROWS = 7
# The lookarounds keep these off times, and off the tail of a longer number.
_YEAR_LAST = re.compile(r"(?<![\d:./-])(\d\d?)([-/. ]+)(\d\d?)([-/., ]+(?:\d{4}|\d\d))(?![\d:])")
_YEAR_FIRST = re.compile(r"(?<![\d:])\d{4}[-/. ]+(\d\d?)[-/. ]+\d\d?(?![\d:])")
_SIX_DIGITS = re.compile(r"\s*\d{6}(?!\d)")
# By column: the date that showed the day to be first (None for the month), and a guessed date.
_day_first_since: dict[Hashable, str | None] = {}
_guessed: dict[Hashable, str] = {}


def _parse_dates(column: pd.Series) -> pd.Series:
    """Return `column` as dates, with NaT for its gaps.

    A date such as 03/04/2019 is read month first, unless another row can only be day first.
    Then all such rows are read day first, with a warning. A table with no row to tell by follows
    the last one that had a column of this name, as a test table must follow the training table.

    Raises:
        InputError: No one order fits all rows, or the order guessed for an earlier table was wrong.
    """
    if pd.api.types.is_numeric_dtype(column):
        return pd.to_datetime(column)
    values = column.astype(object)
    texts = [value for value in values.unique() if isinstance(value, str)]
    remedy = f"Parse it first: df[{column.name!r}] = pd.to_datetime(df[{column.name!r}], format=…)"
    if unclear := next(filter(_has_unclear_order, texts), None):
        raise InputError(
            f"Column {column.name!r} holds {unclear!r}, in which the order of year, month and day "
            f"is unclear. {remedy}"
        )
    year_last = [
        match
        for text in texts
        if not _YEAR_FIRST.search(text)
        if (match := _YEAR_LAST.search(text))
    ]
    day_first = next((match.string for match in year_last if int(match[1]) > 12), None)
    month_first = next((match.string for match in year_last if int(match[3]) > 12), None)
    if day_first and month_first:
        raise InputError(
            f"Column {column.name!r} holds {day_first!r}, with the day first, and "
            f"{month_first!r}, with the month first. Write all its dates in one order."
        )
    if day_first and column.name in _guessed:
        raise InputError(
            f"Column {column.name!r} holds {day_first!r}, with the day first, but an earlier "
            f"table's {_guessed.pop(column.name)!r} was read month first. Read that again. {remedy}"
        )
    if day_first or month_first:
        _day_first_since[column.name] = day_first
        _guessed.pop(column.name, None)
    elif year_last and column.name not in _day_first_since:
        _guessed[column.name] = year_last[0].string
    if year_last and (day_first := _day_first_since.get(column.name)):
        warnings.warn(
            f"Column {column.name!r} is read day first, because it has held {day_first!r}. In "
            f"another program, a table without such a date is read month first. {remedy}",
            stacklevel=3,
        )
        # pandas' dayfirst would also swap them in dates that start with their year.
        swapped = {m.string: _YEAR_LAST.sub(r"\3\2\1\4", m.string, count=1) for m in year_last}
        values = values.map(lambda value: swapped.get(value, value))
    return pd.to_datetime(values, format="mixed")


def _has_unclear_order(text: str) -> bool:
    """Return whether pandas would pick an order for this row alone."""
    if match := _YEAR_FIRST.search(text):
        return int(match[1]) > 12
    if match := _YEAR_LAST.search(text):
        return not all(1 <= int(number) <= 31 for number in match.group(1, 3))
    return _SIX_DIGITS.match(text) is not None


def _make_date(df: pd.DataFrame, date_field: str) -> None:
    """Parse the column `date_field` as dates, unless it holds dates already."""
    if not pd.api.types.is_datetime64_any_dtype(df[date_field]):
        df[date_field] = _parse_dates(df[date_field])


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


# By the name of the function in fastai that each replaces.
DATE_FUNCTIONS = {
    "make_date": _make_date,
    "add_datepart": _add_datepart,
    "add_elapsed_times": _add_elapsed_times,
}
