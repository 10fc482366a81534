import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_krls import DataWarning, Forecaster, KRLSBatch, NotEnoughMemoryError
from gpu_krls.datasets import mackey_glass
from tests.support import assert_close, lagged, paper_nino, paper_sunspots, rmse


def noisy_wave(n, seed=0):
    return np.sin(np.arange(n) / 2) + 0.1 * np.random.default_rng(seed).normal(size=n)


def rolling(model, values):
    """The forecast and bounds before each value is learned, as (values, horizon, 3)."""
    rows = []
    for value in values:
        rows.append(model.predict_interval().to_numpy())
        model.update(value)
    return np.array(rows)


def test_unscaled_it_is_the_batch_on_a_lag_matrix(device):
    series = mackey_glass(400)
    model = Forecaster(5, width=0.5, threshold=1e-3, scale=False, device=device).fit(series)
    batch = KRLSBatch(0.5, 1e-3, device=device)
    batch.update(*lagged(series, 5))
    assert_close(model.predict(), batch.predict(series[None, :-6:-1])[0], 1e-9)


@pytest.mark.parametrize(("read", "months"), [(paper_sunspots, 2880), (paper_nino, 1440)])
def test_the_defaults_beat_the_last_value_with_honest_intervals(read, months):
    series = read().to_numpy()
    forecast, lower, upper = rolling(Forecaster().fit(series[:months]), series[months:])[:, 0].T
    truth = series[months:]
    assert rmse(forecast, truth) < 0.8 * rmse(series[months - 1 : -1], truth)
    assert 0.85 <= np.mean((lower <= truth) & (truth <= upper)) <= 0.95


def test_intervals_hold_at_every_step_ahead():
    series = paper_nino().to_numpy()
    rows = rolling(Forecaster(horizon=6).fit(series[:1440]), series[1440:-5])
    truth = np.lib.stride_tricks.sliding_window_view(series[1440:], 6)
    coverage = np.mean((rows[..., 1] <= truth) & (truth <= rows[..., 2]), axis=0)
    assert ((coverage >= 0.85) & (coverage <= 0.95)).all(), coverage


@pytest.mark.parametrize("horizon", [1, 4])
def test_past_forecasts_are_those_that_were_made_at_the_time(device, horizon):
    series, settings = noisy_wave(130), {"horizon": horizon, "calibration": 30, "device": device}
    past = Forecaster(4, **settings).fit(series).past_forecasts()
    for time in 100, 129:
        at_the_time = Forecaster(4, **settings).fit(series[: time - horizon + 1]).predict()[-1]
        assert_close(past["forecast"][time], at_the_time, 1e-5)
        assert past["y"][time] == series[time]


def test_a_sawtooth_is_forecast_in_phase():
    assert_close(
        Forecaster(horizon=12).fit(np.arange(200) % 7).predict(), np.arange(200, 212) % 7, 1e-2
    )


def test_a_huge_offset_does_no_harm():
    wave = 1e6 + np.sin(np.arange(506))
    assert_close(Forecaster(horizon=6).fit(wave[:500]).predict(), wave[500:], 1e-2)


@pytest.mark.parametrize("difference", ["auto", 1, 12, (1, 12), (1, 1)])
def test_a_trend_is_followed(difference):
    t = np.arange(330)
    series = 0.5 * t + 3 * np.sin(2 * np.pi * t / 12)
    assert_close(Forecaster(12, 30, difference).fit(series[:300]).predict(), series[300:], 0.1)


def test_intervals_are_in_the_series_units():
    small, large = (Forecaster(horizon=3).fit(unit * noisy_wave(300)) for unit in (1, 100))
    assert_close(large.predict_interval(), 100 * small.predict_interval(), 1e-3)
    narrow, wide = small.predict_interval(0.5), small.predict_interval(0.999)
    assert (wide["upper"] > narrow["upper"]).all()


def test_fitting_again_forgets():
    model = Forecaster(horizon=2).fit(1000 + noisy_wave(300, 1)).fit(noisy_wave(250))
    assert_close(
        model.predict_interval(), Forecaster(horizon=2).fit(noisy_wave(250)).predict_interval(), 0
    )


@given(
    cuts=st.lists(st.integers(1, 119), max_size=5, unique=True),
    horizon=st.integers(1, 3),
    difference=st.sampled_from(["auto", 0, (1, 5)]),
    flat=st.sampled_from([0, 50]),
    gap=st.integers(1, 100),
)
def test_how_values_arrive_changes_only_rounding(cuts, horizon, difference, flat, gap):
    series = np.r_[np.zeros(flat), noisy_wave(120 - flat)]
    series[gap] = np.nan
    whole, parts = (
        Forecaster(3, horizon, difference, calibration=40, precision="double") for _ in "ab"
    )
    for part in np.split(series, sorted(cuts)):
        parts.update(part)
    assert_close(parts.predict_interval(), whole.fit(series).predict_interval(), 1e-7)
    assert parts.state().samples_seen == whole.state().samples_seen


def test_a_gap_is_neither_a_target_nor_an_origin():
    series = pd.Series(noisy_wave(300), pd.date_range("2020-01-01", periods=300))
    holed = series.mask(series.index == "2020-05-01")
    model = Forecaster(5, 2, 0).fit(holed)
    assert model.state().samples_seen == (300 - 6) - 3
    with pytest.warns(DataWarning, match="Times are missing from 'y'"):
        assert_close(Forecaster(5, 2, 0).fit(holed.dropna()).predict(), model.predict(), 0)


def test_a_gap_at_the_end_is_named_or_dated():
    series = noisy_wave(100)
    with pytest.warns(DataWarning, match="last 2 values are missing"):
        Forecaster(5).fit(np.r_[series, np.nan, np.nan]).predict()
    dated = pd.Series(np.r_[series, np.nan], pd.period_range("2000-01", periods=101, freq="M"))
    assert Forecaster(5).fit(dated).predict().index[0] == dated.index[-1]


def test_other_inputs_count_only_up_to_the_origin():
    driver = np.random.default_rng(0).normal(size=502)
    follower = np.r_[0, driver[:-1]]
    model = Forecaster(2, 2, 0, threshold=1e-4).fit(follower[:400], driver[:400])
    rows = model.update(follower[400:500], driver[400:500]).predict_interval().to_numpy()
    assert_close(rows[0, 0], follower[500], 0.05)
    first, second = rows[:, 2] - rows[:, 1]
    assert first < 0.1
    assert second > 2  # Nothing known at the origin tells the second step.
    with pytest.raises(ValueError, match="other inputs are"):
        model.update([0.5])


def test_dates_already_learned_are_passed_over():
    series = pd.Series(noisy_wave(260), pd.date_range("2000-01-31", periods=260, freq="ME"))
    model = Forecaster(horizon=2).fit(series[:240]).update(series[230:250]).update(series[::-1])
    assert model.state().samples_seen == Forecaster(horizon=2).fit(series).state().samples_seen
    assert model.predict().index.tolist() == [
        pd.Timestamp("2021-09-30"),
        pd.Timestamp("2021-10-31"),
    ]
    with pytest.warns(DataWarning, match="other values"):
        model.update(series[-3:] + 1)


def test_a_fresh_pandas_index_continues_the_series_unless_it_repeats_it():
    series = pd.Series(noisy_wave(60))
    for later in series[50:], series[50:].reset_index(drop=True), series:
        assert Forecaster(3).fit(series[:50]).update(later).predict().index.tolist() == [60]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([], "y is empty"),
        ([1.0] * 5, "has no run of values as long as"),
        (np.r_[noisy_wave(30), np.inf], "infinity in row 30"),
        (["a", "b"], "must hold numbers"),
        (np.zeros((2, 2, 2)), "one series or a table"),
        (pd.Series(noisy_wave(30))[::-1], "out of order"),
        (
            pd.Series(range(4), pd.to_datetime(["2020-01-01", "2020-01-02"] * 2)),
            "2020-01-01 is repeated",
        ),
    ],
)
def test_bad_series_are_named_and_change_nothing(y, message):
    model = Forecaster(12).fit(noisy_wave(50))
    before = model.predict()
    with pytest.raises(ValueError, match=message):
        model.fit(y)
    assert_close(model.predict(), before, 0)


def test_an_update_past_the_memory_limit_loses_nothing():
    series = np.random.default_rng(0).normal(size=1500)
    model = Forecaster(3, 2, 0, width=0.05, memory_limit=2**22).fit(series[:210])
    before = model.predict_interval()
    with pytest.raises(NotEnoughMemoryError):
        model.update(series[210:])
    assert_close(model.predict_interval(), before, 0)
    assert model.update(series[210:212]).state().samples_seen == 208


def test_a_tracker_gives_a_deviation_and_recovers_after_a_long_silence():
    wave = 50 * np.sin(np.arange(1003) / 5)
    model = Forecaster(6, 3, method="tracker", forgetting=0.998).fit(
        np.r_[np.zeros(20_000), wave[:1000]]
    )
    forecast, std = model.predict(return_std=True)
    assert_close(forecast, wave[1000:], 0.05 * 50)
    assert ((std > 0) & (std < 5)).all()
