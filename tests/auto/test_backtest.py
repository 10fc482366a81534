import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_krls import AutoForecaster, DataWarning, Forecaster, backtest, backtest_scores
from gpu_krls.models.auto.fit import Fit
from tests.auto.examples import growing, hidden, promoted, weekly_sales
from tests.support import assert_close, long_table, shared_file

SALES = weekly_sales(120)


@pytest.mark.parametrize("model", [AutoForecaster(3), Forecaster(horizon=3)])
def test_each_window_is_a_fit_up_to_its_origin(model):
    table = backtest(model, SALES, n_windows=4, step=5, level=0.8)
    assert table["origin"].unique().tolist() == SALES.index[-19:-3:5].tolist()
    assert table["step"].tolist() == [1, 2, 3] * 4
    assert table["y"].tolist() == SALES[table["ds"]].tolist()
    first, past = table[:3], SALES[:-18]
    assert not hasattr(model, "schema_")
    assert_close(first[["forecast", "lower", "upper"]], model.fit(past).predict_interval(0.8), 0)
    assert first["last value"].tolist() == [past.iloc[-1]] * 3
    assert first["seasonal naive (7)"].tolist() == past[-7:-4].tolist()
    assert_close(first["scale"], [past.diff(7).abs().mean()] * 3, 1e-9)


@pytest.mark.filterwarnings("ignore::gpu_krls.DataWarning")
@settings(max_examples=8)
@given(seed=st.integers(0, 99), dated=st.booleans())
def test_values_after_an_origin_change_nothing_that_was_forecast_at_it(seed, dated):
    random, table = np.random.default_rng(seed), growing(6, 70, seed)
    table = table.mask(random.random(table.shape) < 0.05)
    table.iloc[-random.integers(1, 9) :, 0] = np.nan
    table = table if dated else table.reset_index(drop=True)
    before = backtest(AutoForecaster(4), table, n_windows=3)
    origin = before["origin"].min()
    table[table.index > origin] *= random.uniform(0.1, 10, table.shape[1])
    after = backtest(AutoForecaster(4), table, n_windows=3)
    same = [one[one["origin"] == origin].drop(columns="y") for one in (before, after)]
    pd.testing.assert_frame_equal(*same, check_exact=True)
    assert not before["forecast"].equals(after["forecast"])


@pytest.mark.parametrize(("n_series", "step", "n_afresh"), [(1, 1, 1), (12, 4, 1), (210, 30, 3)])
def test_origins_reuse_the_forecasts_before_them(monkeypatch, n_series, step, n_afresh):
    table, calls, earlier = growing(n_series, 110), [], Fit.earlier
    monkeypatch.setattr(Fit, "earlier", lambda *given: calls.append(1) or earlier(*given))
    rows = backtest(AutoForecaster(4), table, n_windows=3, step=step)
    assert len(calls) == n_afresh
    last = rows[rows["origin"] == rows["origin"].max()]
    alone = AutoForecaster(4).fit(table[:-4]).predict_interval()
    assert_close(last["forecast"], alone["forecast"], 0)
    ratio = (last["upper"] - last["lower"]).sum() / (alone["upper"] - alone["lower"]).sum()
    assert 0.85 < ratio < 1.15


@pytest.mark.parametrize("model", [AutoForecaster(3), Forecaster(horizon=3)])
def test_origins_give_the_same_in_any_batches(monkeypatch, model):
    together = backtest(model, table := growing(5, 120), n_windows=4)
    monkeypatch.setattr("gpu_krls.selection.backtest._SERIES_AT_ONCE", 3)
    pd.testing.assert_frame_equal(backtest(model, table, n_windows=4), together)


def test_short_series_get_the_bounds_of_a_fresh_fit():
    table = growing(100, 24)
    rows = backtest(AutoForecaster(3), table)
    assert rows["origin"].nunique() == 4
    for origin, own in rows.groupby("origin"):
        alone = AutoForecaster(3).fit(table[:origin]).predict_interval()
        assert_close(own[["lower", "upper"]], alone[["lower", "upper"]], 1e-9)


def test_known_inputs_are_given_for_the_horizon():
    table = promoted(150)
    found = backtest(AutoForecaster(5), hidden(table, 5), n_windows=1, level=None)
    expected = AutoForecaster(5).fit(hidden(table[:-5], 5)).predict()
    assert_close(found["forecast"], expected["forecast"], 0)


def test_the_scores_by_hand():
    table = pd.DataFrame(
        {
            "unique_id": ["a", "a", "b"],
            "origin": 0,
            "ds": [1, 2, 1],
            "step": [1, 2, 1],
            "y": [10, 10, 100],
            "forecast": [11, 13, 60],
            "lower": [9, 11, 50],
            "upper": [12, 14, 110],
            "last value": [10, 10, 90],
            "scale": [1, 1, 10],
        }
    )
    scores = backtest_scores(table)
    assert_close(scores.loc["forecast"], [3, np.sqrt(1610 / 3), 2 / 3], 1e-12)
    assert scores.loc["last value", "MASE"] == 0.5
    assert backtest_scores(table, "step").loc[(1, "forecast")].tolist()[::2] == [2.5, 1]
    assert backtest_scores(table, "unique_id").loc[("a", "forecast"), "MASE"] == 2


def test_a_series_that_ended_early_is_named_and_too_many_windows_are_refused():
    with pytest.warns(DataWarning, match="No value to test on in series 'old'"):
        backtest(AutoForecaster(), long_table({"old": SALES[:50], "new": SALES}), level=None)
    with pytest.raises(ValueError, match="120 steps leave room for 2 windows of 50"):
        backtest(AutoForecaster(50), SALES, n_windows=3)


def test_the_linear_baseline_is_no_straw_man():
    walks = pd.DataFrame(np.random.default_rng(0).normal(size=(70, 60)).cumsum(axis=0))
    walks.index = pd.date_range("2000", periods=70, freq="MS")
    scores = backtest_scores(backtest(AutoForecaster(6), walks, n_windows=2, level=None))["RMSE"]
    assert scores["linear"] < 1.15 * scores["last value"]
    scores = backtest_scores(backtest(AutoForecaster(7), SALES, level=None))["RMSE"]
    assert scores["linear"] < 0.5 * scores["last value"]


def test_bikes_with_known_weather():
    table = pd.read_csv(shared_file("data/series/bike_daily.csv"))
    found = backtest(AutoForecaster(7), table, n_windows=51, level=None)
    assert (found["forecast"] - found["y"]).abs().mean() < 720
