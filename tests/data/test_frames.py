"""Frames of pandas, Polars and Arrow."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from gpu_krls import DataWarning, Forecaster, SweepCV
from tests.support import assert_close, long_table, waves

pl = pytest.importorskip("polars")

SERIES = waves([60, 50])
LONG = long_table(SERIES)
OWN_NAMES = {"id_col": "shop", "time_col": "day", "target_col": "sold"}
RENAMED = LONG.set_axis(list(OWN_NAMES.values()), axis=1)


def forecast(data, **arguments):
    return Forecaster(4, 2, **arguments).fit(data).predict()


@pytest.mark.parametrize(
    ("data", "arguments"),
    [
        (pl.from_pandas(LONG).with_columns(pl.col("ds").cast(pl.Date)), {}),
        (pa.Table.from_pandas(LONG), {}),
        (LONG.set_index(["unique_id", "ds"]), {}),
        (LONG.set_index("ds"), {}),
        (LONG.set_index("unique_id"), {}),
        (RENAMED.set_index(["day", "shop"]).sort_index(), {}),
        (pd.concat(SERIES), {}),
        (LONG.astype({"unique_id": "category"}), {}),
        (LONG.assign(ds=[day.date() for day in LONG["ds"]]), {}),
        (RENAMED, OWN_NAMES),
        (RENAMED, {"id_col": "shop"}),
        (pl.from_pandas(RENAMED), OWN_NAMES),
        (pd.DataFrame(SERIES).reset_index(names="Date"), {}),
        (pl.from_pandas(pd.DataFrame(SERIES).reset_index(names="when")), {}),
        (pd.DataFrame(SERIES).T, {}),
    ],
)
def test_every_frame_gives_the_long_tables_forecast(data, arguments):
    found, expected = forecast(data, **arguments), forecast(LONG)
    assert (
        found[["unique_id", "ds"]].to_numpy().tolist()
        == expected[["unique_id", "ds"]].to_numpy().tolist()
    )
    assert_close(found["forecast"], expected["forecast"], 1e-9)


def test_a_date_or_an_id_is_never_a_series():
    y = SERIES["s0"].to_numpy()
    assert forecast(pd.DataFrame({"ds": range(1960, 2020), "y": y}))["ds"].tolist() == [2020, 2021]
    days = SERIES["s0"].index
    frame = pd.DataFrame({"date": days, "month": days.month, "shop_id": 7, "a": y, "b": -y})
    with pytest.warns(DataWarning, match="'month', 'shop_id' numbers rows, series or times"):
        assert forecast(frame)["unique_id"].unique().tolist() == ["a", "b"]
    numbered = pl.DataFrame(
        {"unique_id": np.repeat([1, 2], 30), "ds": np.tile(range(30), 2), "y": y}
    )
    assert forecast(numbered)["unique_id"].tolist() == [1, 1, 2, 2]


def test_an_unnamed_id_is_offered():
    with pytest.raises(ValueError, match="add id_col='shop'"):
        forecast(RENAMED)


def test_other_libraries_series_and_inputs_are_taken():
    y, x = SERIES["s0"].to_numpy(), np.cos(np.arange(60))
    expected = Forecaster(3).fit(y, x).predict()
    assert_close(Forecaster(3).fit(pl.Series(y), pl.DataFrame({"x": x})).predict(), expected, 0)
    assert_close(Forecaster(3).fit(pa.chunked_array([y]), pl.Series(x)).predict(), expected, 0)


def test_an_update_may_come_in_another_frame():
    series, tomorrow = SERIES["s0"], datetime.date(2021, 3, 1)
    expected = Forecaster(4, 2).fit(series).predict()
    row = pl.DataFrame({"ds": [tomorrow], "y": [series.iloc[-1]]})
    assert_close(Forecaster(4, 2).fit(series[:-1]).update(row).predict(), expected, 1e-9)
    plain = Forecaster(4, 2).fit(series[:-1].rename_axis("ds").reset_index(name="y"))
    assert_close(plain.update(series[-1:]).predict()["forecast"], expected, 1e-9)


def test_a_sweep_reads_as_its_forecaster_does():
    grid = {"lags": [2, 4]}
    search = SweepCV(Forecaster(**OWN_NAMES), grid).fit(pl.from_pandas(RENAMED))
    assert search.best_score_ == SweepCV(Forecaster(), grid).fit(LONG).best_score_
    assert search.best_estimator_.update(RENAMED).names_ == ["s0", "s1"]
