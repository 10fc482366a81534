"""An adaptive KRLS that is fed in parts."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_krls import KRLS, load
from gpu_krls.engines.cpu.engine import CpuEngine
from gpu_krls.models.engine_arrays import engine_arrays
from gpu_krls.models.tables.defaults import table_settings
from gpu_krls.models.tables.stream import plan_update
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.training.scaling import SAMPLE_ROWS
from tests.support import assert_close, bumpy_problem, rmse, smooth_problem

pytestmark = pytest.mark.filterwarnings("ignore::gpu_krls.DataWarning")


def fed(model, X, y, chunk):
    for start in range(0, len(X), chunk):
        model.partial_fit(X[start : start + chunk], y[start : start + chunk])
    return model


def idle_start(n_idle, size, n_active=1000):
    X, _ = bumpy_problem(n_idle + n_active)
    X[:n_idle] *= size
    noise = np.random.default_rng(1).normal(0, 0.1, len(X)) * (np.arange(len(X)) >= n_idle)
    return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2 + noise


@pytest.mark.parametrize(("n_idle", "size"), [(300, 0), (200, 0.02), (7000, 1e-9), (7000, 0.1)])
def test_a_stream_recovers_from_an_idle_start(n_idle, size):
    (X, y), test = idle_start(n_idle, size), bumpy_problem(500, seed=2)
    stream = fed(KRLS(), X, y, 450)
    assert stream.score(*test) > max(KRLS().fit(X, y).score(*test) - 0.05, 0.9)
    assert stream.samples_seen_ == len(X)
    assert len(stream.outliers_) < 5


def test_sorted_inputs_are_all_learned():
    x = np.linspace(0, 40, 9000)[:, None]
    assert fed(KRLS(), x, np.sin(x[:, 0]), 1000).score(x, np.sin(x[:, 0])) > 0.99


def test_a_new_region_inside_the_range_still_gets_entries():
    X, y = bumpy_problem(9000)
    is_early = np.abs(X[:, 0]) > 0.7
    model = KRLS().fit(X[is_early], y[is_early])
    before = model.dictionary_size_
    assert model.partial_fit(X[~is_early], y[~is_early]).dictionary_size_ > before


@pytest.mark.parametrize("code", [1, 5000, 5e9])
@pytest.mark.parametrize("settings", [{}, {"max_dictionary": 200}])
def test_a_rare_category_that_comes_late_is_learned(code, settings):
    X, y = bumpy_problem(5200)
    is_rare = np.isin(np.arange(5200), np.arange(4500, 5200, 20))
    X, y = np.c_[X, code * is_rare], y + 30 * is_rare
    model = fed(KRLS(**settings), X, y, 400)
    assert not len(model.outliers_)
    assert_close(model.predict([[0, 0, 0, code], [0, 0, 0, 0]]), [30, 0], 0.5)


@pytest.mark.parametrize(
    ("n_far", "shift", "size"),
    [(5, 1e3, 1), (200, 9, 1), (200, 40, 1), (3000, 40, 1), (200, 0, 30)],
)
def test_far_rows_cost_a_long_stream_nothing_that_it_has_learned(n_far, shift, size):
    def function(X):
        return np.sin(2 * X[:, 0]) * np.cos(X[:, 1])

    random = np.random.default_rng(0)
    X, test = random.normal(size=(20_000 + n_far, 2)), random.normal(size=(1000, 2))
    X[20_000:] = X[20_000:] * size + [shift, 0]
    y = function(X) + random.normal(0, 1, len(X))
    model = KRLS().partial_fit(X[:20_000], y[:20_000])
    before = rmse(model.predict(test), function(test))
    with warnings.catch_warnings(action="error"):
        model.partial_fit(X[20_000:], y[20_000:])
    assert rmse(model.predict(test), function(test)) < 1.1 * before


@pytest.mark.parametrize("distance", [10, 40])
def test_far_rows_that_leave_a_trend_do_not_tilt_it(distance):
    random = np.random.default_rng(0)
    X = random.normal(size=(6200, 3))
    y, X[6000:, 0] = X @ [2, 1, -1] + random.normal(0, 0.1, 6200), X[6000:, 0] + distance
    model = KRLS().fit(X[:6000], y[:6000])
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.partial_fit(X[6000:], y[6000:])
    assert distance > 10 or any("afresh from a sample of 4," in str(w.message) for w in caught)
    assert rmse(model.predict(X), y) < 0.15
    assert model.samples_seen_ == 6200


def test_a_fixed_calibration_stays_but_a_new_level_is_learned():
    X, y = bumpy_problem(1500)
    y[300:] += 100
    model = KRLS(calibration=200).partial_fit(X[:200], y[:200])
    settings = model.settings_
    assert model.partial_fit(X[200:], y[200:]).settings_ == settings
    assert 70 < model.predict(X).mean() < 90
    assert not len(model.outliers_)


@pytest.mark.parametrize("settings", [{}, {"threshold": 1e-2}])
def test_a_models_file_does_not_grow_with_its_stream(settings, tmp_path):
    X, model, sizes = np.random.default_rng(0).random((150_000, 2)), KRLS(**settings), []
    for part in X[:50_000], X[50_000:]:
        model.set_params(max_dictionary=20).partial_fit(part, part.sum(axis=1)).save(tmp_path / "m")
        sizes.append((tmp_path / "m").stat().st_size)
    assert sizes[1] < 1.05 * sizes[0]
    assert model.count_seen(X, X.sum(axis=1)) == len(X)
    assert model.count_seen(X[-30:], X[-30:].sum(axis=1)) == 30


def test_calls_and_saves_change_only_rounding(tmp_path):
    X, y = idle_start(230, 0.01, 200)
    y[400] = 1e6
    at_once, model = KRLS().partial_fit(X, y), KRLS()
    for start in range(0, len(X), 43):
        fed(model, X[start : start + 43], y[start : start + 43], 43 if start < 200 else 1)
        model.save(tmp_path / "model")
        model = load(tmp_path / "model")
    assert_close(model.predict(X, return_std=True), at_once.predict(X, return_std=True), 1e-4)
    assert model.outliers_.tolist() == at_once.outliers_.tolist() == [400]


@settings(max_examples=6)
@given(st.lists(st.integers(1, 14_999), max_size=4, unique=True))
def test_the_rows_that_are_kept_are_few_and_the_same_for_any_calls(cuts):
    x = np.arange(15_000.0)
    X, y = x * (1 + (x > 9000)), np.sin(x) + 99 * (x % 701 == 5)
    data = Dataset(X[:, None], y[:, None], np.ones(len(x)))
    params = table_settings(KRLS().get_params())
    whole, stream = plan_update(None, data, params), None
    for part in np.split(np.arange(15_000), sorted(cuts)):
        lesson = plan_update(stream, data.take(part), params)
        stream = lesson.stream
        if lesson.start:
            last = lesson.start[0]
    assert_close(last.X, whole.start[0].X, 0)
    assert stream.outliers.tolist() == whole.stream.outliers.tolist()
    assert len(stream.held) < 2 * SAMPLE_ROWS


def test_an_interrupted_stream_knows_how_far_it_got(monkeypatch):
    X, y = bumpy_problem(780)
    model, train = KRLS().partial_fit(X[:400], y[:400]), CpuEngine.train

    def stopping(engine, samples, rows):
        train(engine, samples, type(rows)(0, 100))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(CpuEngine, "train", stopping)
        with pytest.raises(KeyboardInterrupt):
            model.partial_fit(X[400:], y[400:])
    assert model.samples_seen_ == 500
    assert_close(
        model.partial_fit(X[500:], y[500:]).predict(X), KRLS().partial_fit(X, y).predict(X), 1e-4
    )


@pytest.mark.parametrize("settings", [{}, {"threshold": 1e-2}])
def test_rows_that_come_one_by_one_are_noted_as_if_they_came_together(settings):
    X, y = smooth_problem(900)
    y[700] = 1e4
    together, single = (KRLS(**settings, max_dictionary=60).fit(X[:300], y[:300]) for _ in range(2))
    with warnings.catch_warnings(action="ignore"):
        together.partial_fit(X[300:], y[300:])
        for row in range(300, 900):
            single.partial_fit(X[row : row + 1], y[row : row + 1])
            assert single.samples_seen_ == row + 1
    (header, arrays), (expected_header, expected) = single.contents(), together.contents()
    assert header == expected_header
    # The engine's own arrays differ by rounding.
    for name in arrays.keys() - engine_arrays(single._engines[0]).keys():
        np.testing.assert_array_equal(arrays[name], expected[name], name)
    assert_close(single.predict(X[:50]), together.predict(X[:50]), 1e-3)


@pytest.mark.parametrize("size", [1e30, 1e200])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_huge_rows_cannot_break_the_model(size, count):
    X, y = smooth_problem(310)
    model = KRLS(max_dictionary=60).fit(X[:300], y[:300])
    model.partial_fit(size * X[:count], y[:count]).partial_fit(X[300:], y[300:])
    assert model.status_ != "failed"
    assert count > 2 or model.score(X, y) > 0.9


def test_a_stream_is_fitted_again_once_a_new_range_has_enough_rows():
    random = np.random.default_rng(0)
    X = random.uniform(-2, 2, (3400, 2))
    y = np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] + random.normal(0, 0.1, len(X))
    X[2500:, 0] += 30
    with warnings.catch_warnings(action="ignore"):
        model = KRLS().partial_fit(X[:3100], y[:3100])
    assert rmse(model.predict(X[3100:]), y[3100:]) < 0.12
