"""The forecasters take all series in one array operation, with the result of one at a time."""

import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import gpu_krls
from gpu_krls import AutoForecaster, DataWarning, Forecaster
from gpu_krls.data import gaps
from gpu_krls.data.ragged import RaggedArray
from gpu_krls.data.season import find_season, find_seasons
from gpu_krls.models.series.windows import Windows
from gpu_krls.training.runner import Runner

PACKAGE = Path(gpu_krls.__file__).parent
COUNTED_DIRECTORIES = str(PACKAGE / "models"), str(PACKAGE / "data")


def generate_frame(series_count, has_dates=True, has_inputs=False):
    """Return a long frame whose series have 60 to 75 rows, and one missing value each."""
    random = np.random.default_rng(0)
    parts = []
    for series in range(series_count):
        times = np.arange(series % 16, 75)
        y = 20 + 3 * np.sin(times * 2 * np.pi / 7 + series) + random.normal(0, 0.3, len(times))
        y[20 + series % 7] = np.nan
        ds = pd.Timestamp("2024") + pd.to_timedelta(times, "D") if has_dates else times
        parts.append(pd.DataFrame({"unique_id": f"s{series}", "ds": ds, "y": y}))
    frame = pd.concat(parts, ignore_index=True)
    return frame.assign(price=random.normal(size=len(frame))) if has_inputs else frame


def count_calls(function):
    """Return the number of calls of each Python function in COUNTED_DIRECTORIES."""
    counts = Counter()

    def record_call(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(COUNTED_DIRECTORIES):
            counts[frame.f_code.co_qualname] += 1

    previous_profiler = sys.getprofile()
    sys.setprofile(record_call)
    try:
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            function()
    finally:
        sys.setprofile(previous_profiler)
    return counts


def generate_parts(series_count, max_length, column_count=2):
    random = np.random.default_rng(series_count + max_length)
    lengths = [0, *random.integers(0, max_length, series_count - 1)]
    parts = [random.normal(size=(length, column_count)) for length in lengths]
    for part in parts:
        part[random.random(part.shape) < 0.3] = np.nan
    return parts


def assert_series_equal(ragged, expected):
    for actual, part in zip(ragged.to_list(), expected, strict=True):
        assert_array_equal(actual, part, strict=True)


@pytest.mark.parametrize("model_class", [Forecaster, AutoForecaster])
@pytest.mark.parametrize("options", [{}, {"has_dates": False}, {"has_inputs": True}], ids=str)
def test_no_function_is_called_once_per_series(model_class, options):
    frame = generate_frame(400, **options)

    def fit_and_forecast():
        model = model_class(horizon=3, device="cpu").fit(frame)
        model.forecast_arrays(level=0.9)
        if model_class is Forecaster:
            model.predict(return_std=True)

    name, call_count = count_calls(fit_and_forecast).most_common(1)[0]
    assert call_count < 400, name


@pytest.mark.parametrize("model_class", [Forecaster, AutoForecaster])
def test_a_fit_has_one_runner(monkeypatch, model_class):
    runners = []
    initialize = Runner.__post_init__
    monkeypatch.setattr(
        Runner, "__post_init__", lambda runner: runners.append(runner) or initialize(runner)
    )
    model_class(horizon=3).fit(generate_frame(20, has_inputs=True))
    assert len(runners) == 1


def test_the_rounds_of_an_input_effect_share_their_rows(monkeypatch):
    arrays = []
    run = Runner.run

    def record_rows(runner, jobs, *arguments):
        arrays.append(jobs.data.X)
        return run(runner, jobs, *arguments)

    monkeypatch.setattr(Runner, "run", record_rows)
    AutoForecaster(3).fit(generate_frame(3, has_inputs=True))
    _, first_round, second_round, _ = arrays
    assert first_round is second_round


# Few or long series are copied by slices, and many short ones by indices.
@pytest.mark.parametrize(("series_count", "max_length"), [(3, 20), (40, 20), (40, 300)])
def test_ragged_operations_match_those_on_a_list(series_count, max_length):
    parts = generate_parts(series_count, max_length)
    ragged = RaggedArray.from_list(parts)
    reverse = ragged.take(np.arange(series_count)[::-1])

    assert ragged.is_packed()
    assert not reverse.is_packed()
    assert_series_equal(reverse.pack(2), parts[::-1])
    assert_series_equal(ragged.take_last(5), [part[-5:] for part in parts])
    assert_series_equal(ragged.drop_first(4), [part[4:] for part in parts])
    assert_series_equal(
        ragged.append_rows(reverse), map(np.vstack, zip(parts, parts[::-1], strict=True))
    )
    replaced = ragged.replace_series(np.array([1, 0]), ragged.take(np.array([0, 2])))
    assert_series_equal(replaced, [parts[2], parts[0], *parts[2:]])
    for row, part in zip(ragged.align_right(), parts, strict=True):
        padding = np.full((len(row) - len(part), 2), np.nan)
        assert_array_equal(row, np.vstack([padding, part]))
    assert ragged.count_observed().tolist() == [pd.Series(part[:, 0]).count() for part in parts]


def test_a_series_varies_if_any_two_values_differ():
    series = [[], [1], [1, np.nan, 1], [1, 2], [2] + [1] * 30, [1] * 30]
    ragged = RaggedArray.from_list([np.array(y, float)[:, None] for y in series])
    assert ragged.is_varying().tolist() == [False, False, False, True, True, False]


@pytest.mark.parametrize("season", [None, 4])
@pytest.mark.parametrize("max_gap", [2, np.inf])
def test_gaps_are_filled_from_their_own_series_only(season, max_gap):
    parts = generate_parts(30, 60)
    filled = gaps.fill_series(RaggedArray.from_list(parts), season, max_gap)
    assert_series_equal(filled, [gaps.filled(part, season, max_gap) for part in parts])


def test_each_series_has_the_season_that_it_has_alone():
    random = np.random.default_rng(0)
    cycles = [(5, 40), (12, 300), (7, 5), (30, 200), (24, 50)]
    series = [
        np.arange(length) % season + random.normal(0, 0.1, length) for season, length in cycles
    ]
    series += [np.ones(80), np.full(80, np.nan)]
    seasons = find_seasons(RaggedArray.from_list([y[:, None] for y in series]))
    assert seasons.tolist() == [5, 12, 0, 30, 0, 0, 0]
    assert seasons.tolist() == [find_season(y) or 0 for y in series]


@pytest.mark.parametrize("difference", [(), (1,), (1, 4)])
def test_many_windows_equal_those_gathered_a_few_at_a_time(difference):
    values = np.random.default_rng(0).normal(size=(300, 2))
    windows = Windows(values, values, 3, difference)
    origins = np.arange(-2, 302)
    parts = [windows.at(part, 6) for part in np.array_split(origins, 10)]
    for actual, expected in zip(windows.at(origins, 6), zip(*parts, strict=True), strict=True):
        assert_array_equal(actual, np.vstack(expected), strict=True)
