"""Closed times at which rows keep coming."""

import io

import numpy as np
import pandas as pd
import pytest

from gpu_krls import AutoForecaster, DataWarning, Forecaster, load
from tests.support import assert_close, long_table

pytestmark = pytest.mark.filterwarnings("ignore::gpu_krls.DataWarning")

DAYS = pd.date_range("2024-01-01", periods=420, name="date")
SALES = pd.Series(np.random.default_rng(0).normal(100, 2, 420), DAYS, name="sales")
SALES -= 40 * (DAYS.day_of_week == 6)
EARLY = SALES[:280][DAYS.day_of_week[:280] < 6]


@pytest.mark.parametrize("days_at_once", [1, 7, 70])
@pytest.mark.parametrize("is_table", [False, True])
def test_sundays_open_and_none_of_their_rows_is_lost(days_at_once, is_table, tmp_path):
    def shaped(y):
        return long_table({"a": y, "b": 2 * y}) if is_table else y

    model = AutoForecaster(7).fit(shaped(EARLY))
    for start in range(280, 350, days_at_once):
        model.update(shaped(SALES[start : start + days_at_once]))
        if start % 7 == 0:
            model.save(tmp_path / "model")
            model = load(tmp_path / "model")
    assert np.all(model.samples_seen_ == len(EARLY) + 70)
    assert_close(model.forecast_arrays()["forecast"][0], [100] * 6 + [60], 5)


def test_a_forecaster_learns_them_too():
    model = Forecaster(horizon=2).fit(EARLY)
    with pytest.warns(DataWarning, match="those are now open"):
        forecast = model.update(SALES[280:-2]).predict()
    assert forecast.index.equals(DAYS[-2:])
    assert_close(forecast, [100, 60], 10)


def test_inputs_for_the_horizon_survive():
    table = pd.DataFrame({"y": SALES, "heat": np.sin(np.arange(420))}).rename_axis("ds")
    model = AutoForecaster(2).fit(table.loc[EARLY.index].reset_index())
    model.update(table[280:317].assign(y=SALES[280:315]).reset_index())
    assert model.predict()["ds"].tolist() == DAYS[315:317].tolist()


@pytest.mark.parametrize(
    ("sundays", "freq"), [([0, 1], None), ([0, 4, 8, 12, 16], None), (range(20), "B")]
)
def test_a_few_strays_or_a_given_step_open_nothing(sundays, freq):
    days = DAYS.day_of_week < (5 if freq else 6)
    model = AutoForecaster(freq=freq).fit(SALES[:280][days[:280]])
    days[286 + 7 * np.array(sundays)] = True
    with pytest.warns(DataWarning, match=r"closed times are left out: '2024-10-13'"):
        model.update(SALES[280:][days[280:]])
    assert model.calendar_.cycle == 7


def test_the_command_opens_sundays_in_a_first_file_and_in_an_update(run):
    EARLY.to_csv("a.csv")
    SALES[280:-1].to_csv("b.csv")
    run("forecast a.csv --no-verify --save model")
    assert "learned 139 new" in run("update model b.csv").err
    pd.concat([EARLY, SALES[280:307]]).to_csv("c.csv")
    for command, day in ("predict model", DAYS[-1]), ("forecast c.csv --no-verify", DAYS[307]):
        done = run(command)
        assert "left out" not in done.err
        assert pd.read_csv(io.StringIO(done.out))["ds"].tolist() == [str(day.date())]
