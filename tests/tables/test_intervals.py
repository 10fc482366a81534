"""Standard deviations and intervals hold where they are used."""

import copy

import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

from bench.robustness import generate_prices, generate_smooth_table
from gpu_krls import KRLS, SweepCV, load
from gpu_krls.engines.interface import all_rows
from gpu_krls.engines.leverage import compute_left_out_errors
from tests.support import assert_close, smooth_problem

pytestmark = pytest.mark.filterwarnings(
    "ignore::gpu_krls.DataWarning", "ignore::gpu_krls.OutlierWarning"
)


def find_covered(model, X, y, level=0.9):
    lower, upper = model.predict_interval(X, level)
    return (lower <= y) & (y <= upper)


def average_by_fifth(values, y_pred):
    return values[np.argsort(y_pred)].reshape(5, -1).mean(axis=1)


def test_left_out_errors_are_those_of_refits_and_leave_the_model_unchanged(device):
    X, y = smooth_problem(30)
    weights = np.random.default_rng(0).uniform(0.5, 2, 30)
    settings = {"width": 1.0, "threshold": 1e-9, "penalty": 0.05, "scale": False}
    model = KRLS(precision="double", device=device, **settings).fit(X, y, weights)
    before = model.predict(X, return_std=True)
    arguments = X, y[:, None], weights, np.zeros(30, np.int64)
    y_pred, scores = compute_left_out_errors(model._engines[0], *arguments)
    assert_close(model.predict(X, return_std=True), before, 0)
    signal_variance = model.state().energy[0] / 30 / 0.05
    for row in range(0, 30, 7):
        others = np.arange(30) != row
        process = GaussianProcessRegressor(RBF(1.0), alpha=0.05 / weights[others], optimizer=None)
        mean, std = process.fit(X[others], y[others]).predict(X[[row]], return_std=True)
        assert_close(y_pred[row], mean, 1e-5)
        total_std = np.sqrt(signal_variance * (std**2 + 0.05 / weights[row]))
        assert_close(scores[row], (y[row] - mean) / total_std, 1e-4)


@pytest.mark.parametrize("way", ["fit", "partial_fit", "ids", "targets"])
def test_bounds_hold_in_every_fifth_of_the_prices(way):
    X, y = generate_prices(1, 3500)
    X = np.c_[np.arange(3500) % 2, X]
    model = KRLS(id_col=0 if way == "ids" else None)
    Y = np.c_[y, X[:, 1]] if way == "targets" else y
    (model.partial_fit if way == "partial_fit" else model.fit)(X[:1000], Y[:1000])
    mean, std, is_covered, lower = (
        values.reshape(2500, -1)[:, 0]
        for values in (
            *model.predict(X[1000:], return_std=True),
            find_covered(model, X[1000:], Y[1000:]),
            model.predict_interval(X[1000:])[0],
        )
    )
    assert 0.85 < is_covered.mean() < 0.95
    assert average_by_fifth(is_covered, mean).min() > 0.8
    assert average_by_fifth(np.abs(y[1000:] - mean) < 1.645 * std, mean).min() > 0.8
    assert (lower > 0).mean() > 0.99


def test_skewed_noise_gets_skewed_bounds_at_any_level():
    random = np.random.default_rng(0)
    X = random.uniform(-2, 2, (4000, 2))
    y = np.sin(X[:, 0]) + X[:, 1] + random.exponential(0.5, 4000)
    model = KRLS().fit(X[:1000], y[:1000])
    for level in 0.5, 0.8, 0.95:
        lower, upper = model.predict_interval(X[1000:], level)
        for is_beyond in y[1000:] < lower, y[1000:] > upper:
            assert is_beyond.mean() == pytest.approx((1 - level) / 2, abs=0.03)
    mean = model.predict(X[1000:])
    assert (upper - mean > 2 * (mean - lower)).all()


@pytest.mark.parametrize("group_count", [1, 2, 4, None])
def test_a_model_that_cannot_tell_rows_apart_keeps_the_size_of_its_noise(group_count):
    for seed in range(10):
        random = np.random.default_rng(seed)
        X = (
            random.integers(0, group_count or 1, (1300, 1))
            if group_count
            else random.random((1300, 3))
        )
        y = 3 * X[:, 0] * bool(group_count) + random.normal(size=1300)
        model = KRLS().fit(X[:300], y[:300])
        assert 0.8 < find_covered(model, X[300:], y[300:]).mean() < 0.97
        assert np.median(model.predict(X, return_std=True)[1]) == pytest.approx(1, abs=0.2)


def test_a_sweep_gives_its_winners_bounds():
    X, y = smooth_problem(60)
    search = SweepCV(KRLS(penalty=0.1), {"width": [1, 2]}).fit(X, y)
    assert_close(
        search.predict_interval(X, 0.8), search.best_estimator_.predict_interval(X, 0.8), 0
    )


def test_even_noise_keeps_the_std_of_the_gaussian_process():
    for seed in range(3):
        X, y = generate_smooth_table(5 * seed, 600)
        model = KRLS(4.0, penalty=0.01).fit(X[:400], y[:400])
        engine = model._engines[0]
        std = engine.new_results(200)
        engine.predict_std(engine.load(X[400:]), all_rows(1, 200), std)
        ratios = model.predict(X[400:], return_std=True)[1] / std[:, 0]
        assert np.ptp(ratios) < 1e-12
        assert 1 < ratios[0] < 1.03  # for the number of rows


@pytest.mark.parametrize("row_count", [10, 20, 30])
def test_bounds_hold_with_few_rows(row_count):
    coverages = []
    for seed in range(200, 220):
        X, y = generate_smooth_table(seed, row_count + 200)
        model = KRLS().fit(X[:row_count], y[:row_count])
        coverages.append(find_covered(model, X[row_count:], y[row_count:]).mean())
    assert 0.82 < np.mean(coverages) < 0.97


@pytest.mark.parametrize("id_col", [None, "id"])
@pytest.mark.parametrize("level_count", [4, 12, 100])
def test_a_new_level_and_a_first_missing_value_widen_only_their_own_rows(id_col, level_count):
    coverages = []
    for seed in range(6):
        random = np.random.default_rng(seed)
        sites = np.r_[np.arange(300) % level_count, level_count + np.arange(300)]
        X = pd.DataFrame({"load": random.normal(size=600), "site": sites.astype(str), "id": 1})
        X["site"] = "site " + X["site"]
        y = 2 * X["load"] + random.normal(0, 1.5, 400)[sites] + random.normal(0, 0.1, 600)
        model = KRLS(kernel="gaussian", linear=0.3, id_col=id_col).fit(X[:300], y[:300])
        missing = X[:300].assign(load=np.nan)
        is_covered = find_covered(model, pd.concat([X[300:], missing]), np.r_[y[300:], y[:300]])
        coverages.append(is_covered.reshape(2, -1).mean(axis=1))
    assert all(0.82 < coverage < 0.98 for coverage in np.mean(coverages, axis=0))
    std = model.predict(pd.concat([X[:5], missing[:5], X[300:305]]), return_std=True)[1]
    assert_close(std[:5], model.predict(X[:5], return_std=True)[1], 1e-5)
    assert std[5:].min() > std[:5].max()


@pytest.mark.parametrize("value", [0.0, 500.0])
def test_equal_targets_leave_doubt_far_from_the_data(device, value):
    X = np.linspace(0, 1, 20)[:, None]
    model = KRLS(device=device).fit(X, np.full(20, value))
    mean, (near, far) = model.predict([[0.5], [50]], return_std=True)
    assert_close(mean, [value, value], 0)
    assert far > 0.5 * max(value, 1) > 5 * near


@pytest.mark.parametrize("id_col", [None, 0])
def test_asking_for_bounds_or_saving_does_not_change_later_bounds(id_col, tmp_path):
    X, y = generate_prices(0, 400)
    X = np.c_[np.arange(400) % 2, X]
    model = KRLS(id_col=id_col).fit(X[:300], y[:300])
    model.save(tmp_path / "model")
    others = [copy.deepcopy(model), load(tmp_path / "model")]
    model.predict_interval(X)
    expected = model.partial_fit(X[300:350], y[300:350]).predict_interval(X)
    model.save(tmp_path / "model")
    for other in others:
        assert_close(other.partial_fit(X[300:350], y[300:350]).predict_interval(X), expected, 1e-9)
    assert_close(load(tmp_path / "model").predict_interval(X), expected, 1e-9)


def test_bounds_on_a_gpu_are_those_of_the_cpu(cupy):
    X, y = generate_prices(1, 300)
    settings = {"width": 3, "penalty": 0.05, "max_dictionary": 40}
    expected = KRLS(device="cpu", **settings).fit(X, y)
    model = KRLS(**settings).fit(cupy.asarray(X), y)
    X[0, 0] = np.nan
    for rows in X, X[1:]:
        bounds = [*map(cupy.asnumpy, model.predict_interval(cupy.asarray(rows)))]
        np.testing.assert_allclose(bounds, expected.predict_interval(rows), 1e-3, 1)


@pytest.mark.parametrize("level", [0, 1, 90, "0.9", np.nan])
def test_a_level_that_is_no_probability_is_refused(level):
    X, y = smooth_problem(30)
    with pytest.raises(ValueError, match="level must be between 0 and 1"):
        KRLS(1.0, penalty=0.1).fit(X, y).predict_interval(X, level)
