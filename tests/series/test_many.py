"""Many series in one Forecaster."""

import numpy as np
import pandas as pd
import pytest

from gpu_krls import DataWarning, Forecaster
from tests.support import assert_close, long_table, waves


@pytest.mark.parametrize("horizon", [1, 3])
def test_each_series_is_forecast_as_if_alone(device, horizon):
    series, own = waves([90, 75, 80]), {"s1": {"lags": 2, "difference": 4, "method": "tracker"}}
    settings = {"lags": 5, "horizon": horizon, "calibration": 30, "device": device}
    model = Forecaster(**settings, series_settings=own).fit(
        long_table(series).sample(frac=1, random_state=0)
    )
    table = model.predict_interval()
    for name, values in series.items():
        alone = Forecaster(**settings | own.get(name, {})).fit(values).predict_interval()
        rows = table[table["unique_id"] == name].set_index("ds").drop(columns="unique_id")
        assert rows.index.tolist() == alone.index.tolist()
        assert_close(rows, alone, 1e-9)


def test_a_wide_table_gives_what_a_long_one_does():
    series = waves([90, 40, 70])
    wide, long = (
        Forecaster(4, 2).fit(y).predict() for y in (pd.DataFrame(series), long_table(series))
    )
    pd.testing.assert_frame_equal(wide, long)


def test_short_constant_and_empty_series_are_named_and_the_rest_go_on():
    series = waves([80, 5, 80, 80])
    series["s2"][:], series["s3"][:] = 7.5, np.nan
    with pytest.warns(DataWarning) as caught:
        model = Forecaster(12, 2).fit(long_table(series))
    assert model.problems_ == {"s1": "too short", "s2": "constant", "s3": "empty"}
    assert sorted(str(warning.message)[:11] for warning in caught) == [
        f"Series 's{n}'" for n in "123"
    ]
    forecast = model.predict().set_index("unique_id")["forecast"]
    assert np.isfinite(forecast["s0"]).all()
    assert forecast["s2"].tolist() == [7.5, 7.5]
    assert forecast[["s1", "s3"]].isna().all()


def test_series_can_join_catch_up_and_rest(device):
    series = waves([60, 60, 60])
    table, settings = (
        long_table(series),
        {"lags": 3, "horizon": 2, "calibration": 20, "device": device},
    )
    day = (table["ds"] - table["ds"].min()).dt.days
    model = Forecaster(**settings).update(table[(day < 30) & (table["unique_id"] == "s0")])
    model.update(table[(day < 2) & (table["unique_id"] == "s1")])
    for last in 45, 46, 60:
        model.update(table[day < last])
    expected = Forecaster(**settings).fit(table).predict_interval()
    pd.testing.assert_frame_equal(model.predict_interval(), expected, atol=1e-4)


def test_further_columns_of_a_long_table_are_inputs():
    table = long_table(waves([300, 300]))
    table["driver"] = np.random.default_rng(0).normal(size=600)
    table["y"] = table["driver"].shift(1, fill_value=0)
    forecast = Forecaster(1, threshold=1e-4).fit(table).predict()["forecast"]
    assert_close(forecast, table["driver"][[299, 599]], 0.05)


def test_series_are_taken_in_groups_with_the_same_result(monkeypatch):
    table = long_table(waves([60] * 7))
    together = Forecaster(3, 2).fit(table).predict_interval()
    monkeypatch.setattr("gpu_krls.models.series.streams._NUMBERS_AT_ONCE", 1000)
    pd.testing.assert_frame_equal(
        Forecaster(3, 2).fit(table).predict_interval(), together, check_exact=True
    )
