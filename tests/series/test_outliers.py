"""A few huge values do not set a Forecaster's hyperparameters, and it still learns them."""

import numpy as np
import pandas as pd
import pytest

from gpu_krls import Forecaster, SweepCV
from gpu_krls.data.ragged import RaggedArray
from gpu_krls.models.series.clipping import clip_outliers
from tests.auto.examples import weekly_sales
from tests.support import assert_close, rmse


def generate_walks(length, series_count, seed=0):
    return 300 + np.random.default_rng(seed).normal(0, 2, (length, series_count)).cumsum(axis=0)


def compute_online_rmse(model, future):
    """Return the RMSE of one-step forecasts while `model` learns the rows of `future`."""
    forecasts = []
    for row in range(len(future)):
        forecasts.append(model.forecast_arrays()["forecast"][:, 0])
        model.update(future[row : row + 1])
    return rmse(np.array(forecasts), future.to_numpy())


@pytest.mark.parametrize("series_count", [4, 24])  # Tuned separately, and as a pool.
@pytest.mark.parametrize("factor", [5, 20])
def test_a_typo_does_not_spoil_the_forecasts_of_a_random_walk(series_count, factor):
    table = pd.DataFrame(generate_walks(280, series_count))
    table.iloc[100] *= factor
    model = Forecaster().fit(table[:250])
    last_value_rmse = rmse(table.diff()[250:].to_numpy(), 0)
    assert compute_online_rmse(model, table[250:]) < 1.1 * last_value_rmse


def test_a_typo_is_handled_on_each_engine(device):
    y = generate_walks(60, 1)[:, 0]
    y[25] *= 10
    assert_close(Forecaster(4, 3, device=device).fit(y).predict(), np.full(3, y[-1]), 3)


@pytest.mark.parametrize("options", [{}, {"penalty": 0.5}, {"difference": 0}, {"recursive": True}])
def test_a_typo_does_not_set_the_scaling(options):
    y = weekly_sales(300).to_numpy(copy=True)
    expected = Forecaster(**options).fit(y)
    y[150] *= 10
    model = Forecaster(**options).fit(y)
    assert model.lags_ == expected.lags_ == 14
    assert model.samples_seen_ == expected.samples_seen_
    assert_close(
        np.log(model.specs_.inverse_spread / expected.specs_.inverse_spread).mean(), 0, 0.4
    )
    assert model.specs_.penalty[0] == options.get("penalty", model.specs_.penalty[0])


def test_a_sweep_scores_the_model_that_a_fit_gives():
    y = weekly_sales(160)
    y.iloc[60] *= 10
    splits = [(np.arange(120), np.arange(120, 121))]
    search = SweepCV(Forecaster(), {"lags": [7]}, cv=splits).fit(y)
    expected = abs(Forecaster(7).fit(y[:120]).predict().item() - y.iloc[120])
    assert_close(search.cv_results_["rmse"][0], expected, 1e-3)


@pytest.mark.parametrize("kind", ["periodic", "after a dip"])
def test_predictable_spikes_are_forecast_at_their_real_size(kind):
    random = np.random.default_rng(0)
    y = random.normal(100, 3, 460)
    times = np.arange(10, 460, 40)
    if kind == "after a dip":
        times += random.integers(0, 10, len(times))
        y[times - 1] -= 40
    y[times] += 800
    model = Forecaster().fit(y[: times[-1]])
    assert model.predict().item() == pytest.approx(900, rel=0.15)


def test_only_series_with_dominant_outliers_are_clipped():
    normal, spiked, shifted, mild = generate_walks(200, 4).T[:, :, None]
    spiked[50] += 500
    shifted[120:] += 500
    mild[120:] += 20
    sparse = np.eye(200)[:, 7:8]
    parts = [normal, spiked[:150], normal[:0], normal[:1], shifted, mild, sparse]
    series = RaggedArray.from_list(parts)
    original_rows = series.rows.copy()
    indices, clipped = clip_outliers(series, clip_changes=True)
    assert indices.tolist() == [1, 4]
    assert_close(series.rows, original_rows, 0)
    for actual, index in zip(clipped.to_list(), indices, strict=True):
        changes = np.diff(parts[index][:, 0])
        is_inlier = np.abs(changes) < 100
        assert_close(np.diff(actual[:, 0])[is_inlier], changes[is_inlier], 1e-9)
        assert np.abs(np.diff(actual[:, 0])).max() < 15
