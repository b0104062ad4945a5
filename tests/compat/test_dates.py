from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from fastai.tabular import add_cyclic_datepart, add_datepart, add_elapsed_times, make_date

from fastai_ext.compat import dates
from fastai_ext.errors import InputError


@pytest.fixture(autouse=True)
def _new_program(monkeypatch):
    monkeypatch.setattr(dates, "_day_first_since", {})
    monkeypatch.setattr(dates, "_guessed", {})


def parsed(*values, dtype=None):
    table = pd.DataFrame({"day": pd.Series(values, dtype=dtype)})
    make_date(table, "day")
    return [None if day is pd.NaT else day.to_pydatetime() for day in table["day"]]


@pytest.mark.parametrize("dtype", [object, "category"])
def test_a_column_may_mix_forms_and_have_gaps(dtype):
    forms = ["2019-03-04", "03/04/2019", "3.4.19", "4 March 2019", "20190304", date(2019, 3, 4)]
    assert parsed(None, *forms, "", "2019-03-04 06:00:00.5", dtype=dtype) == [
        *(None, *[datetime(2019, 3, 4)] * 6, None, datetime(2019, 3, 4, 6, 0, 0, 500_000))
    ]


@pytest.mark.filterwarnings("ignore:.* is read day first")
def test_a_test_table_is_read_in_the_order_of_the_training_table():
    assert parsed("03/04/2019", "13/04/2019")[0] == parsed("03/04/2019")[0] == datetime(2019, 4, 3)
    assert parsed("03/04/2019", "03/14/2019")[0] == parsed("03/04/2019")[0] == datetime(2019, 3, 4)


def test_a_guess_that_a_later_table_disproves_is_refused():
    assert parsed("03/04/2019") == [datetime(2019, 3, 4)]
    with pytest.raises(InputError, match="an earlier table's '03/04/2019' was read month first"):
        parsed("13/04/2019")


def test_one_row_with_the_day_first_decides_for_all_that_do_not_start_with_the_year():
    with pytest.warns(UserWarning, match="read day first, because it has held '13/03/19'"):
        days = parsed("04/03/2019", "13/03/19", "2019-03-05", "06:30 6.3.2019", "Mar 7 2019", None)
    assert [day and (day.month, day.day) for day in days] == [
        *((3, 4), (3, 13), (3, 5), (3, 6), (3, 7), None)
    ]


@pytest.mark.parametrize("other", ["03/13/2019", "2019-13-03", "99/03/04", "190304"])
def test_rows_that_would_need_another_order_are_refused(other):
    with pytest.raises(InputError, match=f"'day' holds .*'{other}'"):
        parsed("13/03/2019", other)


def test_a_gap_gives_gaps_in_the_features():
    table = pd.DataFrame({"Date": ["9999-12-31", None]}, index=[5, 5])
    parts = add_datepart(table.copy(), "Date")
    assert parts["Elapsed"].iloc[0] == datetime(9999, 12, 31, tzinfo=UTC).timestamp()
    assert parts[["Year", "Week", "Elapsed"]].iloc[1].isna().all()
    cycles = add_cyclic_datepart(table.reset_index(drop=True), "Date", time=True)
    assert cycles.isna().sum(axis=1).tolist() == [0, 16]


def test_elapsed_times_match_a_count_by_hand_in_any_row_order():
    rng, start = np.random.default_rng(0), datetime(2019, 1, 1)
    rows = [
        (shop, start + timedelta(int(day)), rng.random() < 0.3)
        for shop in "ab"
        for day in rng.permutation(30)[:12]
    ]
    expected = []
    for shop, day, _ in rows:
        own = sorted((other, sale) for place, other, sale in rows if place == shop)
        past, coming = [row for row in own if row[0] <= day], [row for row in own if row[0] >= day]
        after = [(day - other).days for other, sale in past if sale]
        before = [(day - other).days for other, sale in coming if sale]
        near = [sum(sale for _, sale in window) for window in (past[-7:], coming[:7])]
        expected.append([min(after, default=0), max(before, default=0), *near])

    table = pd.DataFrame([*rows, ("a", None, True)], [0] * 25, ["shop", "day", "sale"])
    result = add_elapsed_times(table, "sale", "day", "shop")
    assert list(result)[3:] == ["Aftersale", "Beforesale", "sale_bw", "sale_fw"]
    np.testing.assert_array_equal(result.iloc[:, 3:], [*expected, [0, 0, np.nan, np.nan]])
