"""What a Forecaster chooses for itself, recursion, and its intervals."""

import numpy as np
import pandas as pd
import pytest

from gpu_krls import (
    KRLS,
    AutoForecaster,
    DataWarning,
    Forecaster,
    KRLSBatch,
    SweepCV,
    datasets,
    load,
)
from tests.auto.examples import coverage, growing, weekly_sales
from tests.support import assert_close, lagged, rmse, shared_file

NOISE = np.random.default_rng(0).normal(size=2000)


def test_lags_fit_the_season_and_each_series_length():
    table = growing(3, 100)
    table.iloc[:70, 1], table.iloc[:97, 2] = np.nan, np.nan
    with pytest.warns(DataWarning, match="too short to learn from"):
        model = Forecaster(horizon=6).fit(table)
    assert model.lags_ == [24, 8, 1]
    assert np.isfinite(model.forecast_arrays()["forecast"]).all()


def test_the_penalty_follows_the_noise():
    wave = np.sin(np.arange(400) / 3)
    clean, noisy = (
        Forecaster().fit(wave + size * NOISE[:400]).specs_.penalty[0] for size in (0, 1)
    )
    assert clean < 1e-4 < 0.05 < noisy


@pytest.mark.parametrize("given", [{"threshold": 1e-2}, {"ridge": 1e-5}, {"scale": False}])
def test_a_plain_model_adapts_nothing(given):
    y = np.sin(np.arange(500) / 2) + NOISE[:500]
    model = Forecaster(**given).fit(y)
    assert (model.lags_, model.difference_, model.specs_.penalty[0]) == (12, (), 0)
    assert_close(model.specs_.center[0, 0], y[:200].mean() * given.get("scale", 1), 1e-12)


def test_a_shift_of_level_does_not_mislead():
    y = np.r_[np.full(500, 100), np.full(5, 160)] + 2 * NOISE[:505]
    assert_close(Forecaster(horizon=5).fit(y).predict(), [160] * 5, 6)


@pytest.mark.parametrize("size", [1, 40, 1000])
def test_a_quiet_start_does_not_mislead(size, tmp_path):
    loud = 10 * np.sin(np.arange(600) / 5) + 0.5 * NOISE[:600]
    y, model = np.r_[0.02 * NOISE[-250:], loud], Forecaster()
    model.update(y[:240]).save(tmp_path / "model")
    model = load(tmp_path / "model")
    for start in range(240, len(y), size):
        model.update(y[start : start + size])
    past, usual = model.past_forecasts(), Forecaster().fit(loud).past_forecasts()
    assert rmse(past["y"], past["forecast"]) < 1.15 * rmse(usual["y"], usual["forecast"])


@pytest.mark.parametrize("difference", [0, 1, (1, 3)])
def test_recursion_is_a_one_step_model_fed_its_own_forecasts(device, difference):
    y = list(np.sin(np.arange(70) / 2) + 0.1 * NOISE[:70])
    settings = {"width": 2, "threshold": 1e-3, "scale": False, "device": device}
    model = Forecaster(3, 4, difference, recursive=True, **settings).fit(y[:60])
    at_the_time = model.update(y[60:66]).predict()[-1]
    assert_close(model.update(y[66:]).past_forecasts()["forecast"].iloc[-1], at_the_time, 1e-9)

    def changes(values):
        for step in np.ravel(difference) if difference else ():
            values = np.subtract(values[step:], values[:-step])
        return np.array(values)

    batch = KRLSBatch(2, 1e-3)
    batch.update(*lagged(changes(y), 3))
    for _ in range(4):
        y.append(batch.predict(changes(y)[None, :-4:-1])[0, 0] - changes([*y, 0])[-1])
    assert_close(model.predict(), y[-4:], 1e-3)


def test_recursion_forecasts_the_santa_fe_laser():
    y = np.loadtxt(shared_file("data/series/santafe.dat"))
    forecast = Forecaster(40, 100, recursive=True).fit(y[:1000]).predict()
    assert rmse(forecast, y[1000:1100]) ** 2 < 0.1 * y[1000:1100].var()


def test_what_recursion_cannot_do_is_refused():
    model = Forecaster(3, 2, recursive=True)
    with pytest.raises(ValueError, match="no other inputs"):
        model.fit(NOISE[:50], NOISE[50:100])
    with pytest.raises(ValueError, match="cannot feed forecasts back"):
        SweepCV(model, {"width": [1, 2]}).fit(NOISE[:50])


def test_a_sweep_scores_the_model_that_adapts():
    y, cut = weekly_sales(160), [(np.arange(120), np.arange(120, 121))]
    search = SweepCV(Forecaster(), {"width": [4, 8], "lags": [7, 14]}, cv=cut).fit(y)
    for params, error in zip(*(search.cv_results_[n] for n in ("params", "rmse")), strict=True):
        assert_close(
            error, abs(Forecaster(**params).fit(y[:120]).predict().item() - y.iloc[120]), 1e-4
        )


@pytest.mark.parametrize("horizon", [1, 12])
def test_intervals_hold_on_growing_series(horizon):
    table = growing(500)
    bounds = Forecaster(horizon=horizon).fit(table[:-horizon]).predict_interval(0.9)
    assert 0.86 <= coverage(bounds, table[-horizon:].to_numpy().T.ravel()) <= 0.95


def test_short_series_share_their_errors():
    walks = np.random.default_rng(0).normal(size=(17, 500)).cumsum(axis=0)
    assert 0.86 <= coverage(Forecaster().fit(walks[:-1]).predict_interval(), walks[-1]) <= 0.95


def test_past_bounds_come_from_earlier_errors_so_that_every_spike_stands_out():
    y, spikes = NOISE[:400].copy(), np.arange(310, 400, 6)
    y[spikes] += np.linspace(8, 60, len(spikes))
    past = Forecaster(1, 1, 0, calibration=50).fit(y).past_forecasts()
    assert (past["y"] > past["upper"])[spikes].all()
    changed = y.copy()
    changed[380:] *= 5
    later = Forecaster(1, 1, 0, calibration=50).fit(changed).past_forecasts()
    assert_close(later.loc[250:380, "upper"], past.loc[250:380, "upper"], 0)


def test_a_trackers_deviation_recovers_after_idling():
    X = NOISE.reshape(-1, 1)[::-1]
    y = np.sin(X[:, 0]) + 0.1 * np.random.default_rng(1).normal(size=2000)
    model = KRLS(method="tracker", max_dictionary=20).fit(X[:500], y[:500])
    model.partial_fit(X[:1].repeat(20_000, axis=0), y[:1].repeat(20_000)).partial_fit(X, y)
    mean, std = model.predict(X, return_std=True)
    assert 0.86 <= np.mean(np.abs(mean - y) < 1.645 * std) <= 0.95


@pytest.mark.parametrize("recursive", [False, True])
def test_a_shift_in_a_seasonal_series_is_counted_once(recursive):
    y = weekly_sales(314, noise=2)
    y[295:] -= 100
    found = Forecaster(horizon=14, recursive=recursive).fit(y[:300]).predict()
    assert abs(found.mean() - y[300:].mean()) < 45


@pytest.mark.parametrize("kind", [Forecaster, AutoForecaster])
@pytest.mark.parametrize("per_day", [24, 96])
@pytest.mark.parametrize("days_at_once", [1, 2, 7])
def test_a_day_that_really_repeats_is_learned(kind, per_day, days_at_once):
    day = np.random.default_rng(0).normal(20, 5, per_day).round(1)
    days = ([day] * 5 + [np.full(per_day, 12.0)] * 2) * 2
    model = kind().fit(np.concatenate(days * 2))
    for start in range(0, 14, days_at_once):
        model.update(np.concatenate(days[start : start + days_at_once]))
    assert model.learned_until_ + 1 == 42 * per_day


@pytest.mark.parametrize("noise", [0, 1])
def test_a_models_file_does_not_grow_with_its_series(noise, tmp_path):
    model, sizes = Forecaster(max_dictionary=10), []
    for part in np.split(np.random.default_rng(0).normal(7, noise, 30_000), 3):
        model.update(part).save(tmp_path / "model")
        sizes.append((tmp_path / "model").stat().st_size)
    assert sizes[2] < 1.01 * sizes[1] < 50_000


@pytest.mark.parametrize("n_far", [6, 150])
def test_a_burst_of_far_values_does_not_make_it_forget(n_far):
    random = np.random.default_rng(0)
    y = np.sin(np.arange(4100) / 2) + random.normal(0, 0.05, 4100)
    model, twin = (Forecaster(8).fit(y[:3800]) for _ in range(2))
    for value in random.normal(0, 50, n_far):
        model.update(value)
    assert model.samples_seen_ > 3790
    found, twins = (one.update(y[3800:]).past_forecasts() for one in (model, twin))
    assert rmse(found["forecast"], found["y"]) < 2.2 * rmse(twins["forecast"], twins["y"])


def test_changes_that_stay_large_start_a_long_series_afresh():
    y = np.sin(np.arange(5000) / 2) + np.random.default_rng(0).normal(0, 0.05, 5000)
    y[:4000] /= 100
    model = Forecaster(8).fit(y[:3700])
    for part in np.split(y[3700:], 26):
        model.update(part)
    assert rmse(*model.past_forecasts()[["forecast", "y"]].to_numpy().T) < 0.09


@pytest.mark.parametrize("kind", [Forecaster, AutoForecaster])
@pytest.mark.parametrize("rate", [0.1, 0.3, 5])
def test_the_whole_history_of_counts_is_known_again(kind, rate):
    y = np.random.default_rng(0).poisson(rate, 1002)
    with pytest.warns(DataWarning, match="already learned"):
        assert kind().fit(y[:1000]).update(y).learned_until_ == 1001


@pytest.mark.parametrize(("n_series", "most"), [(1, 0.1), (40, 0.3)])
def test_a_rule_that_a_series_follows_is_learned(n_series, most):
    series = pd.DataFrame(datasets.mackey_glass(1100 * n_series).reshape(n_series, -1).T)
    model, errors = Forecaster().fit(series[:1000]), []
    for time in range(1000, 1100):
        errors.append(model.predict()["forecast"] - series.loc[time].to_numpy())
        model.update(series[time : time + 1])
    assert rmse(errors, 0) < most * series.diff().std().mean()
    assert np.ptp(np.log(model.specs_.inverse_width[0])) > 1


def test_many_series_keep_their_own_penalties():
    noise = np.random.default_rng(0).normal(size=(300, 40)) * np.tile([0.01, 1], 20)
    penalty = (
        Forecaster(8).fit(pd.DataFrame(np.sin(np.arange(300) / 3)[:, None] + noise)).specs_.penalty
    )
    assert 10 * penalty[::2].max() < penalty[1::2].min()


def test_the_default_grid_has_the_default_model_and_penalties():
    y = weekly_sales(200)
    grid = SweepCV(Forecaster(), cv=2, refit=False).fit(y).cv_results_["params"]
    assert set(grid[-1].values()) == {"auto"}
    assert any(one.get("penalty") for one in grid)
