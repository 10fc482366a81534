"""However a series is ordered, held or spelled, it gets the same forecast."""

import datetime
import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_krls import Forecaster
from tests.data.reading import as_series, read_text
from tests.support import assert_close

pl = pytest.importorskip("polars")

GERMAN = "Jan Feb Mär Apr Mai Jun Jul Aug Sep Okt Nov Dez"


def spelled(pattern, name="when"):
    return lambda times: {name: times.strftime(pattern)}


def numbered(pattern, name="when"):
    return lambda times: {name: times.strftime(pattern).astype(int)}


SPELLINGS = {
    "D": [
        *map(spelled, ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%y-%m-%d", "%Y/%m/%d")),
        *map(spelled, ("%a, %d %b %Y", "%A %B %d, %Y", "%d%b%Y", "%Y-%j", "%G-W%V-%u", "%Y.%m.%d")),
        *map(spelled, ("%m/%d/%Y %I:%M:%S %p", "%a %b %d %H:%M:%S %Y", "%Y年%m月%d日")),
        numbered("%Y%m%d", "MESS"),
        numbered("%Y%j", "date"),
        lambda t: {"Tag": [f"{d.day}. {GERMAN.split()[d.month - 1]} {d.year}" for d in t]},
        lambda t: {"Date": (t - pd.Timestamp("1899-12-30")).days},
        lambda t: {"Day": t.day, "Month": t.strftime("%B"), "Year": t.year},
        lambda t: {"YEAR": t.year, "DOY": t.day_of_year},
        lambda t: {"exported": "2030-01-01", "sold_on": t.strftime("%d-%b-%y")},
    ],
    "h": [
        *map(spelled, ("%Y-%m-%dT%H:%M:%S", "%d.%m.%Y %H:%M", "%m/%d/%Y %I %p", "%Y-%m-%d %H")),
        numbered("%Y%m%d%H"),
        lambda t: {"dteday": t.strftime("%Y-%m-%d"), "yr": 0, "hr": t.hour},
        lambda t: {"Date": t.strftime("%d/%b/%Y"), "Time": t.strftime("%H.%M.%S")},
        lambda t: {"date": t.strftime("%Y%m%d").astype(int), "time": 100 * t.hour},
        lambda t: {"year": t.year, "month": t.month, "day": t.day, "hour": t.hour},
        lambda t: {
            "date": (t - pd.Timedelta("1h")).strftime("%Y-%m-%d"),
            "hour": (t.hour - 1) % 24 + 1,
        },
    ],
    "W-MON": [
        *map(spelled, ("%G-W%V", "%GW%V", "W%V %G", "%G-%V")),
        numbered("%G%V", "ds"),
        lambda t: {"year": t.isocalendar().year.to_numpy(), "week": t.strftime("%V").astype(int)},
    ],
    "MS": [
        *map(spelled, ("%Y-%m", "%b-%y", "%B %Y", "%m/%Y", "%YM%m", "%Y %b", "%d/%m/%Y")),
        numbered("%Y%m", "period"),
        lambda t: {"Year": t.year, "Month": t.strftime("%b")},
        lambda t: {"year": t.year, "period": t.strftime("M%m")},
    ],
    "QS": [
        lambda t: {"when": t.to_period("Q").astype(str)},
        lambda t: {"when": [f"Q{d.quarter} {d.year}" for d in t]},
        lambda t: {"year": t.year, "quarter": t.quarter},
        lambda t: {"year": t.year, "q": [f"Q{d.quarter}" for d in t]},
    ],
}
CASES = [(freq, spell) for freq, spellings in SPELLINGS.items() for spell in spellings]


def as_index(frame):
    return frame.set_index([name for name in frame if name != "y"])["y"]


HOLDERS = {
    "pandas": lambda frame: frame,
    "index": as_index,
    "Polars": pl.from_pandas,
    "lazy Polars": lambda frame: pl.from_pandas(frame).lazy(),
    "Arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "pandas on Arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "read back": lambda frame: pd.read_csv(io.StringIO(frame.to_csv(index=False))),
}


def series_of(freq, start="1995-12-20", seed=0):
    times = pd.date_range(start, periods=90, freq=freq).delete([20, 85])
    noise = np.random.default_rng(seed).normal(size=len(times))
    return pd.Series((50 + 9 * np.sin(np.arange(len(times))) + noise).round(2), times)


@pytest.mark.parametrize(("freq", "spell"), CASES)
def test_each_spelling_is_found_and_read(tmp_path, freq, spell):
    series = series_of(freq)
    frame = pd.DataFrame(spell(series.index) | {"v": series.to_numpy()})
    found = as_series(read_text(tmp_path, frame[::-1].to_csv(index=False), "--target", "v")[0])
    assert found.index.tolist() == series.index.tolist()
    assert_close(found, series, 0)


@settings(max_examples=120)
@given(
    case=st.sampled_from(CASES),
    holder=st.sampled_from(["file", "typed", *HOLDERS]),
    order=st.sampled_from(["rising", "falling", "shuffled"]),
    start=st.dates(datetime.date(1975, 1, 1), datetime.date(2010, 1, 1)),
    seed=st.integers(0, 99),
)
@pytest.mark.filterwarnings("ignore::gpu_krls.DataWarning")
def test_the_forecast_depends_on_neither_order_nor_frame_nor_spelling(
    case, holder, order, start, seed
):
    freq, spell = case
    series = series_of(freq, start, seed)
    columns = {"ds": series.index} if holder == "typed" else spell(series.index)
    frame = pd.DataFrame(columns | {"y": series.to_numpy()})
    frame = frame.drop(columns=["exported", "yr"], errors="ignore")
    orders = {"falling": frame[::-1], "shuffled": frame.sample(frac=1, random_state=seed)}
    frame = orders.get(order, frame)
    if holder == "file":
        with tempfile.TemporaryDirectory() as folder:
            data = read_text(Path(folder), frame.to_csv(index=False))[0]
    else:
        data = HOLDERS.get(holder, pl.from_pandas)(frame)
    found = Forecaster(6, 2).fit(data).predict_interval()
    found = found.set_index("ds").drop(columns="unique_id") if "ds" in found else found
    expected = Forecaster(6, 2).fit(series).predict_interval()
    assert found.index.tolist() == expected.index.tolist()
    assert_close(found, expected, 1e-9)


def test_years_of_two_digits_run_across_a_century(tmp_path):
    for start in "1960", "1985":
        months = pd.date_range(start, periods=300, freq="MS")
        text = pd.DataFrame({"Month": months.strftime("%b-%y"), "v": 1.5}).to_csv(index=False)
        assert as_series(read_text(tmp_path, text)[0]).index.tolist() == months.tolist()


@pytest.mark.parametrize(
    ("name", "cells", "times"),
    [
        ("Jahr", range(2020, 2000, -1), range(2001, 2021)),
        ("", range(2020, 2000, -1), range(2001, 2021)),
        ("week", [f"Week {n}" for n in range(20, 0, -1)], range(1, 21)),
        ("t", range(40, 0, -2), range(2, 41, 2)),
    ],
)
def test_a_count_is_a_time(tmp_path, name, cells, times):
    text = pd.DataFrame({name: cells, "v": np.arange(20.5, 1, -1)}).to_csv(index=False)
    found = as_series(read_text(tmp_path, text)[0])
    assert (found.index.tolist(), found.iloc[0]) == (list(times), 1.5)


def test_durations_are_not_times(tmp_path):
    values = np.random.default_rng(0).uniform(1, 9, (2, 50)).round(3)
    text = pd.DataFrame({"time": values[0], "v": values[1]}).to_csv(index=False)
    assert_close(as_series(read_text(tmp_path, text, "--target", "v")[0]), values[1], 0)


def test_what_looks_like_time_is_refused_with_the_option_that_reads_it(tmp_path):
    series = series_of("h")
    pattern = "%H:%M on %d_%m_%Y"
    text = series[::-1].rename_axis("date").rename("v").to_csv(date_format=pattern)
    with pytest.raises(ValueError, match=r"is not a date.*--date-format") as refusal:
        read_text(tmp_path, text)
    assert "none" not in str(refusal.value)
    assert_close(as_series(read_text(tmp_path, text, "--date-format", pattern)[0]), series, 0)


def test_rows_are_never_taken_against_their_dates(tmp_path):
    series = series_of("MS")
    panel, _ = read_text(tmp_path, series[::-1].to_csv(), "--time", "none")
    assert panel.ticks is None
    assert_close(panel.values[:, 0], series, 0)
    months = pd.DataFrame({"month": series.index.strftime("%b"), "v": series.to_numpy()})
    assert "does not tell the whole date" in read_text(tmp_path, months.to_csv(index=False))[1]
    with pytest.raises(ValueError, match="'month' runs backwards"):
        read_text(tmp_path, months[::-1].to_csv(index=False))


def test_a_mistyped_year_in_the_last_place_is_refused():
    series = series_of("D").rename({pd.Timestamp("1996-02-01"): pd.Timestamp("1999-02-01")})
    with pytest.raises(ValueError, match=r"1999-02-01 lies far ahead.*max_gap=1049"):
        Forecaster().fit(series)


@pytest.mark.parametrize(
    ("freq", "name", "pattern"),
    [
        ("MS", "Monat", "%m.%Y"),
        ("MS", "when", "%Y.%m"),
        ("MS", "Date", "%m%Y"),
        ("MS", "Год,Месяц", "%Y,%m"),
        ("W-MON", "Woche", "%V.%G"),
        ("W-MON", "KW", "KW %V/%G"),
        ("D", "x", "%y%m%d"),
        ("D", "Date", "%d%m%Y"),
        ("D", "Date", "%m%d%Y"),
        ("D", "Date", "%Y. %m. %d."),
        ("h", "MTU", "%d.%m.%Y %H:00 - %d.%m.%Y %H:59"),
    ],
)
def test_spellings_that_look_like_numbers_or_labels(tmp_path, freq, name, pattern):
    times = pd.date_range("2015-03-01", periods=400, freq=freq)
    rows = [f"{time:{pattern}},{n}.5" for n, time in enumerate(times)]
    found = as_series(read_text(tmp_path, "\n".join([f"{name},v", *rows[::-1]]))[0])
    assert (found.index.tolist(), found.tolist()) == (times.tolist(), [*np.arange(400) + 0.5])


def test_financial_years_and_numbered_half_hours(tmp_path):
    rows = [f"{year}/{(year + 1) % 100:02},{year}.5" for year in range(2000, 2012)]
    found = as_series(read_text(tmp_path, "\n".join(["Year,v", *rows]))[0])
    assert found.index.tolist() == pd.date_range("2000", "2011", freq="YS").tolist()
    rows = [f"2024-01-0{day},{n},1.5" for day in (1, 2) for n in range(1, 49)]
    found = as_series(read_text(tmp_path, "\n".join(["d,p,v", *rows]), "--time", "d,p")[0])
    assert found.index.tolist() == pd.date_range("2024", periods=96, freq="30min").tolist()


@pytest.mark.parametrize("name", ["Period", "when"])
def test_labels_that_count_down_give_the_order(tmp_path, name):
    rows = [f"FY{20 + n // 12} P{n % 12 + 1},{n}" for n in range(40)]
    found = as_series(read_text(tmp_path, "\n".join([f"{name},v", *rows[::-1]]))[0])
    assert found.tolist() == list(range(40))


@pytest.mark.parametrize("pattern", ["%d-%b", "%b %d", "%d/%m"])
def test_a_day_with_no_year_is_not_a_month_of_some_year(tmp_path, pattern):
    rows = [f"{day:{pattern}},{n}" for n, day in enumerate(pd.date_range("2024", periods=90))]
    panel, notes = read_text(tmp_path, "\n".join(["Date,v", *rows]))
    assert (panel.values[:, 0].tolist(), panel.ticks) == (list(range(90)), None)
    assert "does not tell the whole date" in notes
    with pytest.raises(ValueError, match="runs backwards"):
        read_text(tmp_path, "\n".join(["Date,v", *rows[::-1]]))


def test_a_year_to_a_row_is_one_series(tmp_path):
    months = pd.date_range("2010", periods=36, freq="MS")
    grid = pd.DataFrame(
        np.arange(36).reshape(3, 12), [2010, 2011, 2012], months[:12].strftime("%b")
    )
    text = grid.assign(Annual=grid.mean(axis=1)).rename_axis("Year").to_csv()
    found = as_series(read_text(tmp_path, text)[0])
    assert (found.index.tolist(), found.tolist()) == (months.tolist(), list(range(36)))
