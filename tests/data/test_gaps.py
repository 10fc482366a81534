"""Gaps are filled where they are inputs, from the past alone, and are never targets."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_krls import DataWarning, Forecaster
from gpu_krls.data.gaps import filled
from tests.support import assert_close, rmse

pytestmark = pytest.mark.filterwarnings("ignore:Times are missing")

WEEK = np.array([200, 180, 190, 200, 240, 290, 120])


def weekly(n, noise=3):
    values = WEEK[np.arange(n) % 7] + np.random.default_rng(0).normal(0, noise, n)
    return pd.Series(values, pd.date_range("2023-01-02", periods=n), name="v")


@pytest.mark.parametrize("season", [7, None])
def test_a_cycle_is_filled_with_its_own_shape(season):
    truth = weekly(120, 0).to_numpy() + 0.5 * np.arange(120)
    holed = np.where(np.isin(np.arange(120), [61, 89, 90, 91, 118]), np.nan, truth)
    assert_close(filled(holed[:, None], season)[:, 0], truth, 1e-9)


def test_a_random_walk_is_filled_about_as_well_as_by_a_line():
    walk = np.random.default_rng(0).normal(size=9000).cumsum()
    holes = np.arange(50, 8990, 23)
    holed = np.where(np.isin(np.arange(9000), holes), np.nan, walk)
    by_line = rmse((walk[holes - 1] + walk[holes + 1]) / 2, walk[holes])
    assert rmse(filled(holed[:, None], 5)[holes, 0], walk[holes]) < 1.1 * by_line


@given(origin=st.integers(30, 98), seed=st.integers(0, 99), season=st.sampled_from([7, None]))
def test_nothing_after_an_origin_changes_its_inputs(origin, seed, season):
    random = np.random.default_rng(seed)
    values = np.c_[weekly(100), random.normal(size=100)]
    values[random.random(values.shape) < 0.2] = np.nan
    values[origin, 0] = 1
    np.testing.assert_array_equal(
        filled(values, season)[: origin + 1], filled(values[: origin + 1], season)
    )


@pytest.mark.parametrize("back", [2, 4, 7])
def test_a_missing_day_near_the_end_costs_little(device, back):
    series, settings = weekly(307), {"lags": 7, "horizon": 7, "difference": 0, "device": device}
    holed = Forecaster(**settings).fit(series[:300].drop(series.index[300 - back])).predict()
    whole = Forecaster(**settings).fit(series[:300]).predict()
    assert rmse(holed, series[300:]) < 1.2 * rmse(whole, series[300:])


def test_a_filled_value_is_no_target_and_gives_no_error():
    series = weekly(300).mask(np.isin(np.arange(300), [250, 251]))
    model = Forecaster(7, 1, 0).fit(series)
    assert model.samples_seen_ == (300 - 7) - 3
    assert model.past_forecasts()["y"].isna().sum() == 2


def test_a_long_gap_is_named_and_still_gives_a_forecast():
    series = weekly(301)
    with pytest.warns(DataWarning, match=r"long gap.*\(20 steps, from 2023-10-07 to 2023-10-26\)"):
        model = Forecaster(7, 1, 0).fit(series[:300].drop(series.index[278:298]))
    assert model.problems_ == {"v": "gap"}
    with pytest.warns(DataWarning, match="long gap"):
        assert_close(model.predict(), series[300:], 15)


def test_a_missing_input_at_the_origin_leaves_a_forecast():
    series = weekly(201)
    model = Forecaster(7, 1, 0).fit(series[:200], np.r_[np.ones(190), np.full(10, np.nan)])
    with pytest.warns(DataWarning, match="long gap"):
        assert_close(model.predict(), series[200:], 15)


def test_gaps_that_leave_no_whole_window_still_give_a_forecast(run):
    series = weekly(314)
    series[:300].drop(series.index[5:295:10]).to_csv("a.csv")
    found = pd.read_csv(io.StringIO(run("forecast a.csv --horizon 14").out))["forecast"]
    assert rmse(found, series[300:]) < 5
    result = run("forecast a.csv --horizon 14 --lags auto --save model")
    assert "not tuned" in result.err
    assert "no window could be learned" in result.err
    assert rmse(pd.read_csv(io.StringIO(result.out))["forecast"], series[300:]) < 8
    assert run("predict model").out == result.out


def test_empty_rows_at_the_end_do_not_hide_as_many_missing_dates():
    series = pd.Series(np.r_[np.arange(30.0), np.nan, np.nan], pd.date_range("2024", periods=32))
    (grid,) = Forecaster().read(series.drop(series.index[[9, 10]])).grids
    np.testing.assert_array_equal(grid[:, 0], series[:30].mask(series.between(9, 10)))
