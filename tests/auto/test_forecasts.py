"""AutoForecaster on the shapes that series have."""

from statistics import NormalDist

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_krls import AutoForecaster, DataWarning, OutlierWarning, datasets
from gpu_krls.engines.cpu.engine import CpuEngine
from gpu_krls.models.auto import smoothing
from tests.auto.examples import coverage, growing, weekly_sales
from tests.support import assert_close, long_table, rmse, shared_file


def forecasts(model, table):
    return model.fit(table).predict()["forecast"].to_numpy().reshape(-1, model.horizon)


def test_every_engine_agrees_with_the_reference(device):
    table = growing(3, 60)
    model = AutoForecaster(3, device=device).fit(table)
    assert model.device_.startswith(device)
    assert model.verify().digits > 5
    assert_close(forecasts(model, table), forecasts(AutoForecaster(3, device="cpu"), table), 1e-2)


def test_the_check_can_fail(monkeypatch):
    model = AutoForecaster(3).fit(weekly_sales(90))
    monkeypatch.setattr(CpuEngine, "to_host", lambda _, results: results + 0.1)
    assert not model.verify().agrees


def test_the_damped_trend_is_holts_recursion():
    z = np.r_[0, np.random.default_rng(0).normal(size=30).cumsum()]
    level, slope, expected = 0, 0, []
    for value in z:
        error = value - level - 0.97 * slope
        level, slope = level + 0.97 * slope + 0.5 * error, 0.97 * slope + 0.04 * error
        expected.append((level, slope))
    assert_close(np.transpose(smoothing._damped_trend(z, 0.5, 0.04)), expected, 1e-12)


@pytest.mark.parametrize("n", [4, 10, 100])
def test_a_straight_line_goes_on(n):
    assert_close(
        AutoForecaster(3).fit(10.0 + 2 * np.arange(n)).predict(), 10 + 2 * np.arange(n, n + 3), 0.2
    )


def test_a_trend_that_began_lately_is_followed():
    y = np.r_[np.zeros(500), np.arange(1, 71)] + 100 + np.random.default_rng(0).normal(0, 0.3, 570)
    assert_close(AutoForecaster(10).fit(y[:560]).predict(), y[560:], 2.5)


@pytest.mark.parametrize("dated", [True, False])
def test_a_season_that_grows_with_the_level(dated):
    y = growing(1)[0]
    model = AutoForecaster(12).fit(y[:132] if dated else y[:132].to_numpy())
    assert model.seasons_ == (12,)
    assert np.mean(np.abs(model.predict() / y[132:].to_numpy() - 1)) < 0.05


@pytest.mark.parametrize("dated", [True, False])
def test_hourly_data_has_a_day_and_a_week(dated):
    times = pd.date_range("2024-01-01", periods=168 * 6, freq="h")
    clean = (100 + 30 * np.sin(times.hour.to_numpy() / 3.82)) * np.where(
        times.day_of_week > 4, 0.7, 1
    )
    y = pd.Series(clean + np.random.default_rng(0).normal(0, 2, len(times)), times)
    model = AutoForecaster(48).fit(y[:-48] if dated else y[:-48].to_numpy())
    assert model.seasons_ == (24, 168)
    assert rmse(model.predict(), clean[-48:]) < 2


def test_days_of_the_month_and_of_the_year_come_from_the_dates():
    y = weekly_sales(1096)
    y += 90 * (y.index.day == 1) - 150 * (y.index.strftime("%m%d") == "1225")
    assert_close(AutoForecaster(10).fit(y[:-10]).predict(), y[-10:], 28)


def test_a_random_walk_gets_little_more_than_its_last_value():
    steps = np.random.default_rng(0).normal(size=(807, 40))
    table = pd.DataFrame(steps.cumsum(axis=0), pd.date_range("2020", periods=807))
    truth, last = table[800:].to_numpy().T, table[799:800].to_numpy().T
    assert rmse(forecasts(AutoForecaster(7), table[:800]), truth) < 1.1 * rmse(last, truth)


def test_a_series_that_follows_a_rule_has_its_forecasts_fed_back():
    y = datasets.mackey_glass(1020)
    model = AutoForecaster(20).fit(y[:1000])
    assert rmse(model.predict(), y[1000:]) < 0.15 * y.std()
    assert np.ptp(model.predict_interval().iloc[0]) < 0.3 * y.std()


def test_the_santa_fe_laser():
    y = np.loadtxt(shared_file("data/series/santafe.dat"))
    assert (
        rmse(AutoForecaster(100).fit(y[:1000]).predict(), y[1000:1100]) ** 2
        < 0.1 * y[1000:1100].var()
    )


@pytest.mark.parametrize("seed", range(3))
def test_five_values_after_a_shift_the_forecast_is_at_the_new_level(seed):
    y = weekly_sales(407, seed, noise=4)
    y[395:] += 80
    assert_close(AutoForecaster(7).fit(y[:400]).predict(), y[400:], 16)


@pytest.mark.parametrize("row", [200, -3, -1])
@pytest.mark.parametrize("factor", [10, 0.1])
def test_a_wild_value_is_named_and_does_no_harm(row, factor):
    y, truth = (series := weekly_sales(414))[:400].copy(), series[400:]
    clean = rmse(AutoForecaster(14).fit(y).predict(), truth)
    y.iloc[row] *= factor
    with pytest.warns(OutlierWarning, match=str(y.index[row].date())):
        model = AutoForecaster(14).fit(y)
    assert rmse(model.predict(), truth) < 1.1 * clean
    assert model.outliers_[["ds", "y"]].to_numpy().tolist() == [[y.index[row], y.iloc[row]]]
    assert AutoForecaster(drop_outliers=False).fit(y).outliers_.empty


def test_a_peak_that_comes_every_year_is_not_wild():
    y = pd.Series(
        np.random.default_rng(0).normal(100, 2, 60), pd.date_range("2015", periods=60, freq="MS")
    )
    y[11::12] *= 6
    assert_close(AutoForecaster(12).fit(y).predict()[-2:], [100, 600], 25)


def test_ordinary_series_have_no_wild_values():
    noise = np.random.default_rng(0).normal(size=(200, 100))
    for table in noise, noise.cumsum(axis=0), np.exp(noise / 2), growing(100):
        assert AutoForecaster().fit(table).outliers_.empty


def test_counts_get_no_negative_forecast_or_bound_and_keep_their_mean():
    random = np.random.default_rng(0)
    counts = random.poisson(3, (200, 40)) * (random.random((200, 40)) < 0.2)
    found = AutoForecaster(7).fit(counts).predict_interval()
    assert found[["forecast", "lower"]].min(axis=None) >= 0
    assert 0.5 < found["forecast"].mean() < 0.7


@pytest.mark.parametrize("horizon", [1, 12])
def test_intervals_hold_on_growing_series(horizon):
    table = growing(300, 100)
    bounds = AutoForecaster(horizon).fit(table[:-horizon]).predict_interval(0.9)
    assert 0.86 <= coverage(bounds, table[-horizon:].to_numpy().T.ravel()) <= 0.95


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_the_interval_of_noise_is_the_normal_one(level):
    noise = np.random.default_rng(0).normal(size=(300, 200))
    bounds = AutoForecaster(2).fit(noise).predict_interval(level)
    half = np.mean(bounds["upper"] - bounds["lower"]) / 2
    assert half == pytest.approx(NormalDist().inv_cdf((1 + level) / 2), rel=0.1)


def test_series_learn_from_each_other():
    """They share a rule that is too subtle to learn from eleven values."""
    random = np.random.default_rng(0)
    shocks = random.normal(size=(14, 600))
    table = (shocks[2:] - 0.9 * shocks[1:-1] + 0.5 * shocks[:-2]).cumsum(axis=0)
    together = forecasts(AutoForecaster(season=None), table[:-1])[:60, 0]
    alone = [AutoForecaster(season=None).fit(y).predict()[0] for y in table[:-1, :60].T]
    best = (table - shocks[2:])[-1, :60]
    assert rmse(together, best) < 0.85 * rmse(alone, best)


def test_bad_series_do_not_spoil_the_others():
    table, random = growing(30, 72), np.random.default_rng(0)
    bad = {
        "huge": 1e300 * random.normal(size=60),
        "tiny": 1e-300 * random.random(60),
        "explosive": 10.0 ** np.arange(60),
        "spiky": random.standard_cauchy(60) ** 3,
        "flat": np.r_[np.zeros(59), 1e9],
    }
    truth = table[60:].to_numpy().T
    with pytest.warns(OutlierWarning, match="'spiky'"):
        found = forecasts(AutoForecaster(12), table[:60].assign(**bad))
    assert np.isfinite(found).all()
    assert rmse(found[:30], truth) < 1.05 * rmse(forecasts(AutoForecaster(12), table[:60]), truth)


def test_every_series_with_a_value_is_forecast_and_odd_ones_are_named():
    y = weekly_sales(80)
    series = {"usual": y, "one": y[:1], "two": y[:2], "flat": 0 * y + 7, "none": y * np.nan}
    with pytest.warns(DataWarning) as caught:
        model = AutoForecaster(2).fit(long_table(series | {"holed": y.drop(y.index[65:77])}))
    assert model.problems_ == {
        "one": "one value",
        "flat": "constant",
        "none": "empty",
        "holed": "gap",
    }
    assert "Series 'one' has only one value" in " ".join(str(w.message) for w in caught)
    with pytest.warns(DataWarning):
        found = model.predict().set_index("unique_id")["forecast"]
    assert_close(found[["one", "flat"]], [y.iloc[0]] * 2 + [7] * 2, 1e-9)
    assert found.isna().tolist() == (found.index == "none").tolist()


@pytest.mark.filterwarnings("ignore::gpu_krls.DataWarning")
@given(
    values=st.lists(st.sampled_from([0.0, 1.0, 2.5, 1e6, np.nan]), max_size=40),
    horizon=st.integers(1, 9),
    season=st.sampled_from(["auto", 2, 7, (2, 6)]),
    sign=st.sampled_from([1, -1]),
)
def test_any_series_gets_finite_forecasts_within_bounds_in_its_own_units(
    values, horizon, season, sign
):
    y = sign * np.r_[3, values, 1, 2]
    found, larger = (
        AutoForecaster(horizon, season).fit(u * y).predict_interval() for u in (1, 1024)
    )
    assert ((found["lower"] <= found["forecast"]) & (found["forecast"] <= found["upper"])).all()
    assert np.isfinite(found).all(axis=None)
    assert sign < 0 or found.min(axis=None) >= 0
    np.testing.assert_allclose(larger, 1024 * found, rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"horizon": 0}, "horizon"), ({"season": "weekly"}, "season"), ({"season": 7.5}, "season")],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        AutoForecaster(**settings).fit(weekly_sales(30))


@pytest.mark.parametrize("factor", [0.1, 0.5, 3])
def test_a_shift_may_scale_the_season_too(factor):
    t, noise = np.arange(307), np.random.default_rng(0).normal(1, 0.04, 307)
    y = (
        100
        * np.array([0.9, 0.8, 0.9, 1, 1.2, 1.5, 0.7])[t % 7]
        * noise
        * np.where(t < 295, 1, factor)
    )
    model = AutoForecaster(7, 7).fit(y[:300])
    assert model.outliers_.empty
    assert_close(model.predict() / (y / noise)[300:], np.ones(7), 0.1)


@pytest.mark.parametrize(("n", "row"), [(20, -1), (21, -2), (33, -2), (26, -5)])
def test_a_wild_value_in_a_short_seasonal_series(n, row):
    t = np.arange(n + 4)
    y = (100 + 3 * t) * np.array([0.8, 1, 0.9, 1.4])[t % 4] + np.random.default_rng(0).normal(
        0, 3, n + 4
    )
    y[n + row] *= 10
    with pytest.warns(OutlierWarning):
        assert rmse(AutoForecaster(4, 4).fit(y[:n]).predict(), y[n:]) < 12


@pytest.mark.parametrize(("freq", "days"), [("h", 12), ("5min", 19)])
def test_a_weekend_is_no_shift_of_level(freq, days):
    times = pd.date_range(
        "2021-01-04", pd.Timestamp("2021-01-05") + pd.Timedelta(days=days), freq=freq
    )[:-1]
    noise = np.random.default_rng(0).normal(1, 0.02, len(times))
    y = pd.Series(
        np.where(times.day_of_week > 4, 375, 500) * (1 + 0.3 * np.sin(times.hour / 3.82)) * noise,
        times,
    )
    horizon = len(times) // (days + 1)
    assert rmse(AutoForecaster(horizon).fit(y[:-horizon]).predict(), y[-horizon:]) < 25


def test_a_season_shows_before_its_second_cycle_has_ended():
    y = growing(1, 32)[0]
    assert rmse(AutoForecaster(12).fit(y[:20]).predict(), y[20:]) < 0.5 * rmse(y.iloc[19], y[20:])


def test_zeros_before_a_launch_do_not_count():
    y = weekly_sales(200)
    launched, alone = y * (y.index >= y.index[-25]), y[-25:]
    assert_close(*(AutoForecaster(7).fit(one).predict() for one in (launched, alone)), 3)


def test_a_trend_that_has_stopped_does_not_go_on():
    y = 100 + 5 * np.minimum(np.arange(230), 150) + np.random.default_rng(0).normal(0, 4, 230)
    assert_close(AutoForecaster(30).fit(y[:200]).predict(), np.full(30, 850), 25)


def test_series_that_have_ended_do_not_narrow_the_others_intervals():
    table = pd.concat([weekly_sales(207, seed) for seed in range(200)], axis=1, ignore_index=True)
    table.iloc[100:, 60:] = 0
    bounds = AutoForecaster(7).fit(table[:200]).predict_interval()[: 60 * 7]
    assert coverage(bounds, table.iloc[200:, :60].to_numpy().T.ravel()) > 0.82


def test_a_short_series_alone_has_bounds_that_hold():
    walks = 100 + np.random.default_rng(0).normal(size=(120, 15)).cumsum(axis=1)
    found = [coverage(AutoForecaster(3).fit(y[:12]).predict_interval(), y[12:]) for y in walks]
    assert 0.86 < np.mean(found) < 0.96


def test_a_first_sale_is_no_mistake():
    assert AutoForecaster().fit(np.r_[np.zeros(40), 5, 0, 0, 0]).outliers_.empty


def test_models_that_break_down_leave_the_first_guess_and_are_named(monkeypatch):
    y = weekly_sales(107)
    monkeypatch.setattr(CpuEngine, "to_host", lambda _, results: results * np.nan)
    with pytest.warns(DataWarning, match="smoothing alone"):
        assert rmse(AutoForecaster(7).fit(y[:100]).predict(), y[100:]) < 12


def test_a_horizon_of_a_quarter_of_a_long_series():
    y = np.sin(np.arange(4000) / 1.7) + np.sin(np.arange(4000) / 4.1)
    assert rmse(AutoForecaster(800).fit(y[:3200]).predict(), y[3200:]) < 0.5
