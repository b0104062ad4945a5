"""Parse a column of dates that come in several forms, with one order of day and month."""

import re
import warnings
from collections.abc import Hashable

import pandas as pd

from fastai_ext.errors import InputError

__all__ = ["parse_dates"]

# The lookarounds keep these off times, and off the tail of a longer number.
_YEAR_LAST = re.compile(r"(?<![\d:./-])(\d\d?)([-/. ]+)(\d\d?)([-/., ]+(?:\d{4}|\d\d))(?![\d:])")
_YEAR_FIRST = re.compile(r"(?<![\d:])\d{4}[-/. ]+(\d\d?)[-/. ]+\d\d?(?![\d:])")
_SIX_DIGITS = re.compile(r"\s*\d{6}(?!\d)")
# By column: the date that showed the day to be first (None for the month), and a guessed date.
_day_first_since: dict[Hashable, str | None] = {}
_guessed: dict[Hashable, str] = {}


def parse_dates(column: pd.Series) -> pd.Series:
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
