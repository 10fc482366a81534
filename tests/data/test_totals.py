"""Rows that are combined into steps."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpu_krls import DataWarning, Forecaster, load
from gpu_krls.data.alignment import read_panel
from gpu_krls.data.schema import Reading
from tests.data.reading import as_series

DAYS = pd.Series(np.arange(1.0, 178), pd.date_range("2024-01-01", periods=177, name="date"))


def kept(model):
    return model.past_forecasts()["y"]


@pytest.mark.parametrize("way", [1, -1])
def test_the_last_row_of_a_day_is_the_latest_whichever_way_the_file_runs(way):
    rows = pd.concat([DAYS + 500, DAYS]).sort_index(kind="stable")[::way]
    assert as_series(read_panel(rows, reading=Reading(repeats="last"))).tolist() == DAYS.tolist()


def test_a_week_is_summed_only_once_it_is_whole():
    model = Forecaster(2, freq="W", repeats="sum")
    with pytest.warns(DataWarning, match="only part of the step at 2024-06-10"):
        model.fit(DAYS[:163])
    assert model.predict().index.tolist() == [pd.Timestamp("2024-06-10")]
    with pytest.warns(DataWarning, match="only part of the step at 2024-06-10"):
        model.update(DAYS[163:168])
    assert kept(model.update(DAYS[161:175]))[-2:].tolist() == [1155, 1204]


def test_the_rest_of_a_days_rows_do_not_replace_its_sum():
    model = Forecaster(2, repeats="sum").fit(pd.concat([DAYS, DAYS]))
    with pytest.raises(ValueError, match="another sum"):
        model.update(3 * DAYS[-1:])
    with pytest.warns(DataWarning, match="'2024-06-25'. They replace the old"):
        model.update(pd.concat([DAYS[-2:], DAYS[-2:], -DAYS[-1:] / 2]))
    assert kept(model)[-2:].tolist() == [352, 265.5]


def test_a_day_with_no_sale_is_asked_about_and_can_be_zero(run):
    sales = DAYS.rename("sold").drop(DAYS.index[[5, 150, 173, 174]])
    sales[:"2024-06-21"].to_csv("a.csv")
    sales["2024-06-22":].to_csv("b.csv")
    command = "forecast a.csv --repeats sum --lags 2 --width 4 --threshold 0.1 --save model"
    assert "no row follows for 2024-01-06" in run(command, 1).err
    run(f"{command} --absent zero")
    run("update model b.csv")
    expected = sales.reindex(DAYS.index, fill_value=0)
    assert kept(load(Path("model")))[-50:].tolist() == expected[-50:].tolist()


def test_zeros_run_to_the_end_of_the_table():
    frame = pd.concat({"a": DAYS, "b": DAYS[3:100]}, names=["unique_id", "ds"]).rename("y")
    a, b = read_panel(frame, reading=Reading(absent="zero")).grids
    assert (a[:, 0].tolist(), b[:, 0].tolist()) == (DAYS.tolist(), [*DAYS[3:100], *[0] * 77])


@pytest.mark.parametrize("rate", [0.3, 5])
@pytest.mark.parametrize("prices", [[1], [2.5, 4]])
def test_equal_rows_of_a_till_are_asked_about(rate, prices):
    counts = np.random.default_rng(0).poisson(rate, len(DAYS)) + 1
    tills = {price: pd.Series(float(price), DAYS.index.repeat(counts)) for price in prices}
    frame = pd.concat(tills, names=["unique_id", "ds"]).rename("y")
    with pytest.raises(ValueError, match=r"repeated.* with the same value.*repeats='sum'"):
        read_panel(frame)
    assert read_panel(frame, reading=Reading(repeats="sum")).values.sum() == frame.sum()


@pytest.mark.parametrize("mean", [0.3, 4, 100])
def test_two_exports_that_overlap_are_not(mean):
    y = 0 * DAYS + np.random.default_rng(0).poisson(mean, len(DAYS))
    with pytest.warns(DataWarning, match="count once"):
        assert as_series(read_panel(pd.concat([y[:120], y[90:]]))).tolist() == y.tolist()


@pytest.mark.parametrize("share", [0.4, 0.8])
@pytest.mark.parametrize(
    "sizes", [[1], [1, 2, 3, 4, 5], [6, 12], [19.99, 39.98], [4.99, 12.5, 9.98, 30, 57]]
)
def test_days_that_may_have_had_no_sale_are_asked_about(share, sizes):
    random = np.random.default_rng(0)
    y = 0 * DAYS + random.choice(sizes, len(DAYS)) * (random.random(len(DAYS)) < share)
    with pytest.raises(ValueError, match=r"no row follows.*absent='zero'.*absent='missing'"):
        read_panel(y[y > 0])
    assert read_panel(y[y > 0], reading=Reading(absent="missing")).has_gaps


def test_absent_readings_are_gaps_if_zeros_are_written_or_far_away():
    random = np.random.default_rng(0)
    is_read, noise = random.random(len(DAYS)) < 0.7, random.normal(size=len(DAYS))
    for values in random.poisson(2, len(DAYS)), 20 + 3 * noise, noise, 1.05 ** DAYS.to_numpy():
        assert read_panel((0 * DAYS + values)[is_read]).has_gaps
