import warnings

import numpy as np
import pandas as pd
import pytest

from gpu_krls import DataWarning, Forecaster, load
from gpu_krls.data.alignment import read_panel
from gpu_krls.data.schema import Reading
from gpu_krls.data.season import find_season
from tests.data.reading import as_series, read_text


def series_on(times):
    return pd.Series(np.sin(np.arange(len(times))), times)


def panel_on(times, **reading):
    """Without the frequency that an index may have."""
    return read_panel(series_on(pd.Index(list(times))), reading=Reading(**reading))


def open_only(times, keep):
    return times[keep(times)]


HOURS = pd.date_range("2024-02-19", periods=24 * 50, freq="h")
DAYS = pd.date_range("2024-01-01", periods=140)


@pytest.mark.parametrize(
    ("times", "season"),
    [
        (pd.date_range("2021-03-20", periods=400, freq="h", tz="Europe/Berlin"), 24),
        (pd.date_range("2021-03-01 09:00", periods=400, freq="D", tz="Europe/Berlin"), 7),
        (pd.date_range("2021-01-04", periods=60, freq="B"), 5),
        (pd.date_range("2021-01-03", periods=60, freq="W"), 52),
        (pd.date_range("2021-01-03", periods=60, freq="28D"), None),
        (pd.date_range("1750-01-01", periods=60, freq="MS"), 12),
        (pd.date_range("2020-01-31", periods=60, freq="ME"), 12),
        (pd.date_range("2020-01-15", periods=60, freq=pd.DateOffset(months=1)), 12),
        (pd.date_range("2020-03-31", periods=60, freq="QE"), 4),
        (pd.date_range("1950-01-01", periods=60, freq="YS"), None),
        (pd.date_range("2021-01-01", periods=60, freq="250ms"), None),
        (pd.date_range("2020-01-01", periods=60, freq="BME"), 12),
        (pd.date_range("2020-01-01", periods=60, freq="BMS"), 12),
        (pd.date_range("2020-01-01", periods=60, freq="BQE"), 4),
        (pd.date_range("1960-01-01", periods=60, freq="BYE"), None),
        (pd.date_range("2020-01-01", periods=90, freq="SMS"), 24),
        (pd.date_range("2020-01-01", periods=90, freq="SME"), 24),
        (pd.date_range("2020-01-01", periods=60, freq="WOM-1FRI"), 12),
        (pd.date_range("2020-01-01", periods=60, freq="14D"), 26),
        (pd.date_range("2020-01-01", periods=60, freq="3D"), None),
        (pd.date_range("2020-01-01 00:07", periods=600, freq="15min"), 96),
        (pd.date_range("2021-03-20", periods=400, freq="6h").tz_localize("Europe/Rome"), 4),
        (open_only(DAYS, lambda t: t.day_of_week != 6), 6),
        (open_only(DAYS, lambda t: ~t.day_of_week.isin([4, 5])), 5),
        (open_only(DAYS, lambda t: t.day_of_week.isin([0, 2, 4])), 3),
        (open_only(HOURS, lambda t: (t.hour >= 8) & (t.hour < 20)), 12),
        (open_only(HOURS, lambda t: t.day_of_week < 5), 24),
        (
            open_only(
                HOURS,
                lambda t: (t.hour >= 9) & (t.hour < np.array([17] * 5 + [12, 0])[t.day_of_week]),
            ),
            8,
        ),
        (pd.date_range("2024-02-19", periods=400, freq="bh").tz_localize("America/New_York"), 8),
        (
            open_only(
                pd.date_range("2010-01-01", periods=120, freq="MS"), lambda t: ~t.month.isin([7, 8])
            ),
            10,
        ),
        (pd.period_range("2020Q1", periods=60, freq="Q"), 4),
        (pd.Index(range(1900, 2200, 5)), None),
    ],
)
def test_gaps_are_counted_and_the_times_continued(times, season):
    kept = np.delete(np.arange(len(times) - 10), [3, 20, 21])
    panel = panel_on(times[kept])
    assert (panel.ticks - panel.ticks[0]).tolist() == kept.tolist()
    assert panel.calendar.times(panel.ticks[0] + np.arange(len(times))).tolist() == times.tolist()
    assert panel.calendar.season == season


@pytest.mark.parametrize(
    "freq",
    [
        pd.offsets.CustomBusinessDay(holidays=["2024-01-15", "2024-03-27"]),
        pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue"),
        pd.offsets.BusinessHour(start="09:30", end="16:30"),
        pd.DateOffset(months=2),
        *("B", "2B", "D", "W-WED", "QE-NOV", "SME", "90s"),
    ],
    ids=str,
)
def test_a_frequency_is_believed_and_saved(freq, tmp_path):
    times = pd.date_range(
        "2024-01-01 09:30" if "Hour" in str(freq) else "2024-01-01", periods=70, freq=freq
    )
    series = series_on(times)
    given = Forecaster(3, 6, freq=freq).fit(series[:60].sample(frac=1, random_state=0))
    for model in given, Forecaster(3, 6).fit(series[:60][::-1]):
        assert model.predict().index.tolist() == times[60:66].tolist()
        model.save(tmp_path / "model")
        later = load(tmp_path / "model").update(series[60:64])
        assert later.predict().index.tolist() == times[64:].tolist()


def test_a_given_frequency_opens_what_looks_closed():
    weekdays = open_only(DAYS, lambda t: t.day_of_week < 5)
    assert panel_on(weekdays, freq="D").lengths.tolist() == [138]


def test_a_stray_row_does_not_open_a_closed_day():
    weekdays = open_only(DAYS, lambda t: t.day_of_week < 5)
    with pytest.warns(DataWarning, match=r"closed times are left out: '2024-02-03'.*freq='D'"):
        panel = panel_on(weekdays.union(pd.to_datetime(["2024-02-03"])))
    assert as_series(panel).index.tolist() == weekdays.tolist()


def test_a_day_that_has_lately_opened_is_open():
    days = pd.date_range("2022-01-03", periods=700)
    assert panel_on(days[(days.day_of_week < 6) | (np.arange(700) > 640)]).calendar.season == 7


@pytest.mark.parametrize(
    ("freq", "length"), [("D", 30), ("D", 200), ("h", 100), ("h", 700), ("MS", 50)]
)
def test_random_gaps_close_nothing(freq, length):
    times, random = pd.date_range("2020-01-01", periods=length, freq=freq), np.random.default_rng(0)
    panels = [panel_on(times[random.random(length) > 0.15]) for _ in range(20)]
    assert [panel.calendar.cycle for panel in panels] == [1] * 20


@pytest.mark.parametrize(
    ("freq", "jitter"), [("20min", 2), ("1min", 3), ("1h", 200), ("D", 3600), ("1s", 0.05)]
)
def test_jitter_snaps_to_its_step(freq, jitter):
    times = pd.date_range("2024-01-01", periods=200, freq=freq, unit="ns").delete([7, 50])
    noise = np.random.default_rng(0).uniform(-jitter / 2, jitter, len(times))
    assert as_series(panel_on(times + pd.to_timedelta(noise, "s"))).index.tolist() == times.tolist()


def test_readings_at_any_time_of_day_are_daily():
    clock = pd.to_timedelta(np.random.default_rng(0).integers(6 * 60, 23 * 60, 140), "min")
    assert as_series(panel_on(DAYS + clock)).index.tolist() == DAYS.tolist()


@pytest.mark.parametrize("start", ["2023-03-20", "2023-10-23"])
@pytest.mark.parametrize("freq", ["D", "h"])
def test_both_clock_changes_work_with_offsets(tmp_path, start, freq):
    times = pd.date_range(start, periods=200, freq=freq, tz="Europe/Rome")
    panel, notes = read_text(tmp_path, series_on(times).to_csv())
    assert (np.diff(panel.ticks) == 1).all()
    expected = times.tz_localize(None) if freq == "D" else times
    assert (as_series(panel).index.tolist(), notes) == (expected.tolist(), "")


def test_a_winter_model_goes_on_in_summer():
    times = pd.date_range("2023-01-01", periods=120, tz="Europe/Rome")
    series = series_on(times.astype(str))
    model = Forecaster(3).fit(series[:60]).update(series[60:])
    assert model.predict().index.tolist() == [pd.Timestamp("2023-05-01")]


def test_a_local_clock_with_no_offsets_has_its_double_hour_averaged():
    times = pd.date_range("2023-10-27", periods=100, freq="h", tz="Europe/Rome").tz_localize(None)
    with pytest.warns(DataWarning, match="clocks went back at 2023-10-29 02:00"):
        found = as_series(panel_on(times))
    pd.testing.assert_series_equal(
        found, series_on(times).groupby(level=0).mean(), check_index_type=False, check_freq=False
    )


@pytest.mark.parametrize("way", ["sum", "mean", "last"])
@pytest.mark.parametrize(
    ("freq", "rule"), [("D", "D"), ("W", "W-MON"), ("M", "MS"), ("ME", "ME"), ("6h", "6h")]
)
def test_rows_of_one_step_are_combined_as_pandas_would(way, freq, rule):
    minutes = np.random.default_rng(0).choice(200 * 1440, 9000, replace=False)
    series = series_on(pd.Timestamp("2024-01-03") + pd.to_timedelta(minutes, "min"))
    edges = {"closed": "left", "label": "left"} if freq == "W" else {}
    expected = series.sort_index().resample(rule, **edges).agg(way)
    with warnings.catch_warnings(record=True, action="always") as notes:
        found = as_series(read_panel(series, reading=Reading(freq=freq, repeats=way)))
    if way == "sum" and freq in ("W", "M", "ME"):  # The last step has only some of its days.
        assert "cover only part" in str(notes[0].message)
        expected.iloc[[0, -1] if freq == "W" else -1] = np.nan
    assert found.index.tolist() == expected.index.tolist()
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_identical_rows_count_once_and_others_get_advice():
    series = series_on(DAYS)
    with pytest.warns(DataWarning, match="count once"):
        assert as_series(read_panel(pd.concat([series, series[5:9]]))).tolist() == series.tolist()
    with pytest.raises(ValueError, match=r"2024-01-06 is repeated.*repeats='sum'"):
        read_panel(pd.concat([series, series[5:9] + 1]))
    long = pd.concat(
        {(a, b): series * len(a + b) for a in ("n", "sss") for b in ("x", "yy")},
        names=["shop", "item", "date"],
    )
    with pytest.raises(ValueError, match=r"add id_col=\['shop', 'item'\]"):
        read_panel(long.reset_index(name="y"))


@pytest.mark.parametrize(
    ("freq", "stray"), [("D", "2020-01-05 07:00"), ("MS", "2020-03-15"), ("W", "2020-01-14")]
)
def test_a_time_out_of_step_is_named(freq, stray):
    times = pd.date_range("2020-01-01", periods=30, freq=freq).union(pd.to_datetime([stray]))
    with pytest.raises(ValueError, match=f"not evenly spaced: {stray}.*freq="):
        panel_on(times)


def test_a_season_is_found_only_where_there_is_one():
    t, noise = np.arange(500), np.random.default_rng(0).normal(size=500)
    assert find_season(t % 7 + 0.1 * t + 0.3 * noise) == 7
    assert find_season(np.cumsum(noise)) is None
    assert find_season(20 * np.sin(t * np.pi / 16) + noise) == 32
