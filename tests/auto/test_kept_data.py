"""What is rare or large, but real, stays in an AutoForecaster's forecasts."""

import numpy as np
import pandas as pd
import pytest

from gpu_krls import AutoForecaster, Forecaster, backtest, datasets, load
from tests.auto.examples import coverage, hidden, weekly_sales
from tests.support import assert_close, rmse

pytestmark = pytest.mark.filterwarnings("ignore::gpu_krls.OutlierWarning")

# Each with its mean.
SKEWED = {
    "bulk orders": (lambda r, s: r.poisson(3, s) + (r.random(s) < 0.04) * r.poisson(100, s), 7),
    "log-normal": (lambda r, s: r.lognormal(0, 1, s), np.exp(0.5)),
    "long tail": (lambda r, s: r.lognormal(0, 1.5, s), np.exp(1.125)),
    "negative binomial": (lambda r, s: r.negative_binomial(2, 0.1, s), 18),
    "slow item": (lambda r, s: (r.random(s) < 0.2) * r.exponential(5, s), 1),
    "with refunds": (lambda r, s: r.exponential(10, s) - 2, 8),
    "outages": (lambda r, s: r.normal(100, 3, s) * (r.random(s) > 0.08), 92),
}


def daily(values):
    return pd.DataFrame(values + 0.0, pd.date_range("2023-01-02", periods=len(values)))


@pytest.mark.parametrize("kind", SKEWED)
@pytest.mark.parametrize(("n", "horizon"), [(120, 1), (372, 28), (900, 7)])
def test_forecasts_add_up_to_the_expected_total(kind, n, horizon):
    draw, mean = SKEWED[kind]
    table = daily(draw(np.random.default_rng(n), (n, 200)))
    found = AutoForecaster(horizon).fit(table).predict()["forecast"]
    assert found.mean() == pytest.approx(mean, rel=0.1)


@pytest.mark.parametrize("kind", ["log-normal", "negative binomial"])
@pytest.mark.parametrize("level", [np.exp(np.arange(400) / -200), np.repeat([5, 1], [300, 100])])
def test_the_mean_follows_the_level(kind, level):
    draw, mean = SKEWED[kind]
    table = daily(draw(np.random.default_rng(0), (400, 100)) * level[:, None])
    found = AutoForecaster(1).fit(table).predict()["forecast"]
    assert found.mean() == pytest.approx(mean * level[-1], rel=0.15)


def test_noise_that_comes_near_zero_is_not_multiplied_away():
    table = daily(np.random.default_rng(40).exponential(3, (40, 2000)))
    assert (table.max().values > AutoForecaster(6).fit(table).forecast_arrays()["forecast"].T).all()


def test_medians_lie_below_and_have_the_same_bounds(tmp_path):
    table = daily(np.random.default_rng(0).lognormal(0, 1, (300, 30)))
    model = AutoForecaster(1, point="median").fit(table)
    model.save(tmp_path / "model")
    median = load(tmp_path / "model").predict_interval()
    mean = model.set_params(point="mean").predict_interval()
    assert median["forecast"].mean() == pytest.approx(1, abs=0.15)
    assert mean["forecast"].mean() == pytest.approx(np.exp(0.5), abs=0.15)
    assert_close(mean[["lower", "upper"]], median[["lower", "upper"]], 0)
    with pytest.raises(ValueError, match="point is one of 'mean', 'median'"):
        AutoForecaster(point="mode").fit(table)


def test_spikes_that_recur_are_not_called_mistakes_and_a_typo_among_them_is():
    table = daily(SKEWED["bulk orders"][0](np.random.default_rng(0), (400, 10)))
    clean = AutoForecaster(7).fit(table)
    assert clean.outliers_.empty
    table.iloc[200] = 10_000
    model = AutoForecaster(7).fit(table)
    assert model.outliers_["y"].tolist() == [10_000] * 10
    assert model.predict()["forecast"].sum() < 1.1 * clean.predict()["forecast"].sum()


@pytest.mark.parametrize(("n", "freq"), [(20, "MS"), (60, "MS"), (90, "W"), (100, "D"), (520, "D")])
@pytest.mark.parametrize("place", [0.5, 0.9, 1])
def test_a_value_typed_a_hundred_times_too_large_does_no_harm(n, freq, place):
    values = np.random.default_rng(n).normal(100, 5, (n + 12, 20))
    table = pd.DataFrame(values[:n].copy(), pd.date_range("2020", periods=n, freq=freq))
    clean = AutoForecaster(12).fit(table).predict()["forecast"]
    table.iloc[int(place * (n - 1))] *= 100
    found, truth = AutoForecaster(12).fit(table).predict()["forecast"], values[n:].T.ravel()
    assert rmse(found, truth) < 1.1 * rmse(clean, truth)


@pytest.mark.parametrize(("n", "freq"), [(16, "MS"), (20, "MS"), (23, "MS"), (80, "W")])
@pytest.mark.parametrize("factor", [0.2, 4, 12])
def test_a_peak_stays_until_its_season_has_come_round_again(n, freq, factor):
    season = 12 if freq == "MS" else 52
    y = np.random.default_rng(0).normal(100, 2, 2 * season)
    y[season - 1 :: season] *= factor
    series = pd.Series(y, pd.date_range("2022", periods=len(y), freq=freq))
    model = AutoForecaster(len(y) - n).fit(series[:n])
    assert model.outliers_.empty
    assert model.predict().iloc[-1] == pytest.approx(100 * factor, rel=0.15)


@pytest.mark.parametrize(
    ("freq", "season", "length"),
    [
        ("MS", 12, 13),
        ("MS", 12, 15),
        ("QS", 4, 5),
        ("QS", 4, 7),
        ("W", 52, 53),
        ("W", 52, 60),
        ("D", 7, 8),
        ("D", 7, 10),
        ("h", 24, 25),
    ],
)
def test_a_peak_seen_once_is_forecast_after_just_over_one_cycle(freq, season, length):
    # Each series has its peak in another of the phases that have been observed once.
    phases = np.arange(length - season, season)
    expected = 80 + 240 * (np.arange(length + season)[:, None] % season == phases)
    values = expected[:length] + np.random.default_rng(0).normal(0, 3, (length, len(phases)))
    table = pd.DataFrame(values, pd.date_range("2022-05", periods=length, freq=freq))
    model = AutoForecaster(season).fit(table)
    assert model.outliers_.empty
    forecasts = model.forecast_arrays()["forecast"].T
    assert forecasts == pytest.approx(expected[length:], rel=0.2)


def test_a_spike_is_a_mistake_if_the_next_cycle_lacks_it():
    y = np.random.default_rng(0).normal(80, 3, 15)
    y[1] *= 4
    model = AutoForecaster(12).fit(pd.Series(y, pd.date_range("2022", periods=15, freq="MS")))
    assert model.outliers_["y"].tolist() == [y[1]]
    assert_close(model.predict(), np.full(12, 80), 10)


def test_a_peak_seen_once_changes_only_the_forecast_for_its_own_day():
    table = daily(300 + np.random.default_rng(0).normal(0, 2, (600, 6)).cumsum(axis=0))
    expected = AutoForecaster(30).fit(table).forecast_arrays()["forecast"]
    table.iloc[255] *= 8
    model = AutoForecaster(30).fit(table)
    ratios = model.forecast_arrays()["forecast"] / expected
    assert model.outliers_.empty
    assert_close(ratios[:, 20], np.full(6, 8), 1.5)
    assert_close(np.delete(ratios, 20, axis=1), np.ones((6, 29)), 0.005)


@pytest.mark.parametrize("past", [[40], [40, 190], [40, 120, 190, 260, 330]])
@pytest.mark.parametrize("seed", range(2))
def test_a_campaign_has_the_effect_of_the_earlier_ones(past, seed):
    random = np.random.default_rng(seed)
    spend = random.uniform(10, 30, 414)
    spend[[*past, 405]] = random.uniform(900, 1100, len(past) + 1)
    y = 100 + 0.5 * spend + random.normal(0, 5, 414)
    table = pd.DataFrame({"ds": pd.date_range("2023", periods=414), "y": y, "spend": spend})
    model = AutoForecaster(14).fit(hidden(table, 14))
    assert model.outliers_.empty
    assert not model.problems_
    ratios = model.predict()["forecast"] / (100 + 0.5 * spend[400:])
    assert_close(ratios, np.ones(14), 0.1 if len(past) > 2 else 0.2)


@pytest.mark.parametrize("factor", [0, 2, 5])
@pytest.mark.parametrize(("days", "ago"), [(3, 1), (4, 2), (5, 1), (10, 2), (30, 1), (5, 4)])
def test_a_shift_that_has_ended_is_not_the_level(factor, days, ago):
    week = np.array([100, 100, 105, 105, 120, 140, 110])[np.arange(414) % 7, None]
    values = week + np.random.default_rng(days).normal(0, 5, (414, 8))
    values[400 - ago - days : 400 - ago] *= factor
    found, truth = AutoForecaster(14).fit(daily(values[:400])).predict_interval(), values[400:].T
    assert found["forecast"].sum() == pytest.approx(truth.sum(), rel=0.06)
    assert coverage(found, truth.ravel()) > 0.75


@pytest.mark.parametrize("n", [400, 1200])
def test_a_stock_out_that_has_ended_hides_no_season(n):
    clean = 100 + 20 * np.sin(np.arange(n + 7) * 2 * np.pi / 7)
    values = clean[:n, None] + np.random.default_rng(0).normal(0, 4, (n, 10))
    values[-12:-2] = 0
    found = AutoForecaster(7).fit(daily(values)).forecast_arrays()["forecast"]
    assert_close(found.mean(axis=1), np.full(10, 100), 10)


def test_a_holiday_does_not_bend_the_weeks_after_it():
    week = np.array([100, 100, 105, 105, 120, 140, 110])[np.arange(214) % 7]
    values = week[:, None] + np.random.default_rng(0).normal(0, 5, (214, 60))
    values[190] *= 0.75
    found = AutoForecaster(14).fit(daily(values[:200])).forecast_arrays()["forecast"]
    assert np.sqrt(np.mean((found - week[200:]) ** 2)) < 2.9


@pytest.mark.parametrize("weeks", [3, 6])
def test_sundays_that_were_closed_do_not_bend_the_week(weeks):
    t = np.arange(140 + 7 * weeks)
    values = np.random.default_rng(0).normal(100, 4, (len(t), 10)) - 50 * (t % 7 == 6)[:, None]
    table = daily(values)[(t % 7 < 6) | (t >= 140)]
    found = AutoForecaster(7).fit(table).forecast_arrays()["forecast"]
    assert np.abs(found - [*[100] * 6, 50]).mean() < 2


@pytest.mark.parametrize(("freq", "day"), [("min", 1440), ("2min", 720), ("30s", 2880)])
def test_a_short_step_has_its_daily_season(freq, day):
    clean = 60 - 50 * np.cos(2 * np.pi * np.arange(4 * day + 60) / day)[day // 4 :]
    times = pd.date_range("2024-03-01 06:00", periods=len(clean), freq=freq)
    y = pd.Series(np.random.default_rng(0).poisson(clean), times)
    model = AutoForecaster(day // 4).fit(y[: -day // 4])
    assert model.seasons_ == (day,)
    assert rmse(model.predict(), clean[-day // 4 :]) < 4


@pytest.mark.parametrize("noise", [0, 1e-9, 1e-4])
@pytest.mark.parametrize("n_even", [8, 9, 12])
def test_the_linear_baseline_stays_near_a_series_whose_first_changes_were_alike(noise, n_even):
    random = np.random.default_rng(n_even)
    changes = np.r_[random.normal(0.1, noise, n_even), random.normal(0.2, 0.3, 8)]
    rows = backtest(Forecaster(horizon=2), 40 + changes.cumsum(), n_windows=8, step=1)
    assert (rows["linear"] - rows["y"]).abs().max() < 4


def rule_and_noise(n):
    return 100 + 10 * np.sin(np.arange(n) / 1.75) + np.random.default_rng(0).normal(0, 3, n)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (AutoForecaster(2), rule_and_noise(60)),
        (AutoForecaster(2), weekly_sales(200)),
        (AutoForecaster(5), datasets.mackey_glass(600)),
        (Forecaster(horizon=1), rule_and_noise(40)),
        (Forecaster(horizon=3), weekly_sales(200)),
        (Forecaster(6, 2), rule_and_noise(1500)),
        (Forecaster(6, 3, recursive=True), rule_and_noise(250)),
        (Forecaster(4, 2, threshold=0.01), rule_and_noise(210)),
    ],
)
def test_past_forecasts_depend_on_no_later_value(model, y):
    n_later = min(len(y) // 3, 50)
    other = y * np.r_[np.ones(len(y) - n_later), np.random.default_rng(1).uniform(0.5, 2, n_later)]
    first, second = (model.fit(one).past_forecasts()[:-n_later] for one in (y, other))
    assert first["forecast"].notna().all()
    assert rmse(first["forecast"], first["y"]) < 1.1 * np.std(y)
    pd.testing.assert_frame_equal(first, second, rtol=1e-4)
