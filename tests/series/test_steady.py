"""A few more values take a shorter way than many do, and must give the same model."""

import copy
import warnings

import numpy as np
import pandas as pd
import pytest

from gpu_krls import DataWarning, Forecaster, load
from gpu_krls.data.timeline import Timeline
from gpu_krls.models.series import store
from gpu_krls.models.series.steady import OnlineSeries
from tests.support import assert_close, long_table, waves

NOISE = np.random.default_rng(0).normal(size=700)
VALUES = 20 + 3 * np.sin(np.arange(700) / 2) + NOISE / 3


@pytest.fixture
def both_ways(monkeypatch):
    """Runs the work as usual and by the long way alone. Also counts the rows of the short way."""
    monkeypatch.setattr(store, "_MOST_ROOM", 16)

    def run(work):
        counts, add_rows = [], OnlineSeries.append
        with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            patch.setattr(
                OnlineSeries,
                "append",
                lambda *given: counts.append(given[2][..., 0].size) or add_rows(*given),
            )
            short, n_said = work(), len(said)
            patch.setattr(OnlineSeries, "find_steady", lambda *_: [])
            patch.setattr(Timeline, "next_values", lambda *_: None)
            long = work()
        texts = [str(warning.message) for warning in said]
        assert texts[:n_said] == texts[n_said:]
        return short, long, sum(counts)

    return run


def assert_same(one, other):
    (header, arrays), (other_header, other_arrays) = one.contents(), other.contents()
    assert header == other_header
    for name, values in arrays.items():
        np.testing.assert_array_equal(values, other_arrays[name], name)
    pd.testing.assert_frame_equal(
        one.predict_interval(), other.predict_interval(), check_exact=True
    )


def fed(model, data, start, step=1):
    model.fit(data[:start])
    for first in range(start, len(data), step):
        model.update(data[first : first + step])
    return model


@pytest.mark.parametrize(
    ("settings", "step"),
    [
        ({}, 1),
        ({"horizon": 5}, 3),
        ({"horizon": 7, "difference": 3}, 1),
        ({"horizon": 4, "difference": (1, 3), "lags": 2}, 2),
        ({"horizon": 3, "recursive": True, "difference": 1}, 2),
        ({"lags": 3, "difference": 0, "method": "tracker", "max_dictionary": 15}, 1),
    ],
)
def test_the_short_way_gives_the_same_bits(both_ways, settings, step):
    short, long, n_short = both_ways(lambda: fed(Forecaster(**settings), VALUES[:330], 240, step))
    assert_same(short, long)
    assert 70 < n_short < 90


def test_the_short_way_runs_on_every_engine(device, both_ways):
    table = pd.DataFrame({"a": VALUES[:70], "b": VALUES[100:170]}).set_axis(
        pd.date_range("2020-01-01", periods=70)
    )
    short, long, n_short = both_ways(
        lambda: fed(Forecaster(3, 2, calibration=30, device=device), table, 60)
    )
    assert_same(short, long)
    assert n_short == 20


def test_series_with_gaps_late_rows_and_their_own_settings_go_beside_steady_ones(both_ways):
    series = {name: values + NOISE[:300] / 9 for name, values in waves([300] * 6).items()}
    series["s1"].iloc[[250, 270, 271]], series["s2"][:] = np.nan, 4.0
    series["s3"][262:] *= 30
    table = long_table(series)
    table["price"] = np.cos(np.arange(len(table)))
    days = [rows for _, rows in table.groupby("ds")]
    own = {"s4": {"difference": 4, "lags": 2}}

    def work():
        model = Forecaster(4, 3, series_settings=own).fit(pd.concat(days[:240]))
        for day, rows in enumerate(days[240:]):
            rows = rows[::-1] if day % 2 else rows[:-1] if day == 10 else rows
            if day == 12:
                rows = pd.concat([rows, days[250][-1:], rows[:1].assign(unique_id="new")])
            model.update(rows)
        return model

    short, long, n_short = both_ways(work)
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        assert_same(short, long)
    assert 180 < n_short < 300


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020-01-01", periods=300, unit="s"),
        pd.bdate_range("2020-01-01", periods=300),
        pd.date_range("1990-01-31", periods=300, freq="ME"),
        pd.date_range("2021-10-20", periods=300, freq="h", tz="Europe/Paris"),
        pd.period_range("1950Q1", periods=300, freq="Q"),
    ],
)
def test_dated_values_are_taken_only_at_their_own_times(both_ways, index):
    series = pd.Series(VALUES[:300], index)
    # One is skipped and comes late, one comes twice, and one is corrected.
    order = [*range(240, 260), 261, 262, 260, 262, *range(263, 300)]

    def work():
        model = Forecaster(4, 2).fit(series[:240])
        for row in order:
            model.update(series.iloc[[row]])
        return model.update(series.iloc[[299]] + 1)

    short, long, n_short = both_ways(work)
    assert_same(short, long)
    assert n_short > 40


def test_a_code_is_refused_or_missing_however_few_the_values():
    model = Forecaster(4).fit(VALUES[:240])
    with pytest.raises(ValueError, match="-999 occurs 1 time"):
        model.update(-999)
    with pytest.raises(ValueError, match=r"1e\+30 occurs"):
        model.update(10**30)
    with pytest.raises(ValueError, match="infinity"):
        model.update([20, np.inf])
    before = model.set_params(missing=21.5).samples_seen_
    assert (model.update(21.5).learned_until_, model.samples_seen_) == (240, before)


def test_values_that_came_one_by_one_are_known_again_and_saved(tmp_path):
    model = fed(Forecaster(4, 2), VALUES[:600], 240)
    model.save(tmp_path / "model")
    twins = [load(tmp_path / "model"), copy.deepcopy(model), model]
    for twin in twins:
        with pytest.warns(DataWarning, match="already learned"):
            twin.update(VALUES[100:601])
        assert twin.update(VALUES[601]).learned_until_ == 601
        assert_same(twin, twins[0])


def test_an_interval_is_a_rank_among_errors_in_units_of_those_before():
    model = Forecaster(4, 1).fit(VALUES[:210]).update(VALUES[210:420])
    past, last = model.past_forecasts(), model.predict_interval(0.8).iloc[0]
    relative = (past["y"] - past["forecast"]).abs().to_numpy() / past["forecast"].to_numpy() ** 0.5

    def usual(count):
        roots, weights = relative[:count] ** 0.5, 0.9 ** np.arange(count)[::-1]
        return ((weights @ roots + roots.mean()) / (weights.sum() + 1)) ** 2

    scores = sorted(relative[t] / usual(t) for t in range(2, len(past)))
    rank = int(np.ceil((len(scores) + 1) * 0.8))
    expected = scores[rank - 1] * usual(len(past)) * last["forecast"] ** 0.5
    assert_close(last["upper"] - last["forecast"], expected, 1e-10)
