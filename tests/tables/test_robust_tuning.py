"""A few extreme targets do not set a model's settings, and are learned all the same."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from bench.robustness import generate_claims, generate_smooth_table
from gpu_krls import KRLS, OutlierWarning, SweepCV
from gpu_krls.training.runner import Runner
from tests.support import assert_close, rmse

pytestmark = pytest.mark.filterwarnings("ignore::gpu_krls.OutlierWarning")


def create_mistyped_table(seed, row_count):
    """Return X, y, the test rows and their targets."""
    X, y = generate_smooth_table(seed, row_count + 500)
    y[: 1 + seed % 2] *= np.random.default_rng(seed).uniform(5, 20, 1 + seed % 2)
    return X[:row_count], y[:row_count], X[row_count:], y[row_count:]


def compute_error_ratio(y_pred, y, test_y):
    return rmse(y_pred, test_y) / rmse(np.full(len(test_y), y.mean()), test_y)


def test_mistyped_targets_never_give_a_model_that_is_worse_than_the_mean():
    ratios = []
    # The last four have a mistake with no neighbours, or two that are neighbours.
    for seed in *range(16), 126, 198, 209, 238:
        X, y, test_X, test_y = create_mistyped_table(seed, 100)
        ratios.append(compute_error_ratio(KRLS().fit(X, y).predict(test_X), y, test_y))
    assert max(ratios) < 1.001
    assert np.median(ratios) < 0.7


@pytest.mark.parametrize("way", ["stream", "ids", "targets", "search", "large"])
def test_every_way_to_fit_is_robust(way):
    for seed in 0, 5:
        X, y, test_X, test_y = create_mistyped_table(seed, 200)
        if way == "stream":
            y_pred = KRLS().partial_fit(X, y).predict(test_X)
        elif way == "ids":
            other_X, other_y = generate_smooth_table(seed + 10, 200)
            rows = np.c_[np.arange(400) // 200, np.r_[X, other_X]]
            model = KRLS(id_col=0).fit(rows, np.r_[y, other_y])
            y_pred = model.predict(np.c_[np.zeros(500), test_X])
        elif way == "targets":
            y_pred = KRLS().fit(X, np.c_[X[:, 0], y]).predict(test_X)[:, 1]
        elif way == "search":
            y_pred = SweepCV(KRLS()).fit(X, y).predict(test_X)
        else:
            y_pred = KRLS(max_dictionary=40).fit(X, y).predict(test_X)
        assert compute_error_ratio(y_pred, y, test_y) < 1


def test_both_engines_choose_alike(device):
    X, y, test_X, _ = create_mistyped_table(0, 60)
    expected = KRLS(kernel="gaussian", device="cpu").fit(X, y).predict(test_X)
    assert_close(KRLS(kernel="gaussian", device=device).fit(X, y).predict(test_X), expected, 1e-2)


def test_both_tunings_are_one_batch(monkeypatch):
    kinds = []
    run = Runner.run

    def record_batch(runner, jobs, request):
        kinds.append(request.kind)
        return run(runner, jobs, request)

    monkeypatch.setattr(Runner, "run", record_batch)
    X, y = generate_smooth_table(0, 300)
    y[0] = 300
    KRLS().fit(X, y)
    assert kinds.count("evidence") <= 8 + 15  # the steps of one tuning
    assert kinds.count("predictions") == 1


@pytest.mark.parametrize("is_mostly_zero", [False, True])
def test_large_claims_count_in_the_total_and_are_not_interpolated(is_mostly_zero):
    for seed in range(6):
        X, y = generate_claims(seed, 2500)
        y *= y > 5000 if is_mostly_zero else 1
        y_pred = KRLS().fit(X[:500], y[:500]).predict(X)
        linear = LinearRegression().fit(X[:500], y[:500]).predict(X[500:])
        assert rmse(y_pred[500:], y[500:]) < 1.2 * rmse(linear, y[500:])
        assert y_pred[:500].sum() == pytest.approx(y[:500].sum(), rel=0.1)


def test_a_peak_that_the_features_explain_is_learned_with_no_warning():
    random = np.random.default_rng(0)
    X = random.uniform(-1, 1, (1000, 1))
    y = X[:, 0] + 40 * np.exp(-((X[:, 0] / 0.02) ** 2)) + random.normal(0, 0.1, 1000)
    with warnings.catch_warnings(action="error"):
        model = KRLS().fit(X[:600], y[:600])
    assert rmse(model.predict(X[600:]), y[600:]) < 0.05 * y.std()


@pytest.mark.parametrize("count", [3, 6])
@pytest.mark.parametrize("way", ["fit", "partial_fit", "ids", "search", "many targets"])
def test_targets_that_dominate_are_named(count, way):
    X, y = generate_smooth_table(0, 160)
    rows = 2 * np.arange(5, 5 + count)
    y[rows] = 9999
    model = SweepCV(KRLS()) if way == "search" else KRLS(id_col="id" if way == "ids" else None)
    X = pd.DataFrame(X).add_prefix("x").assign(id=np.arange(160) % 2)
    Y = np.outer(y, np.arange(1, 18)) if way == "many targets" else y
    with pytest.warns(OutlierWarning, match=f"dominate the fit: rows {', '.join(map(str, rows))},"):
        (model.partial_fit if way == "partial_fit" else model.fit)(X, Y)
    assert not len(getattr(model, "best_estimator_", model).outliers_)


def test_the_pooled_model_leaves_out_what_the_ids_do():
    X, y = generate_smooth_table(0, 900)
    y[:3] = 9999
    model = KRLS(id_col=0).fit(np.c_[np.arange(600) % 10, X[:600]], y[:600])
    assert model.outliers_.tolist() == [0, 1, 2]
    with pytest.warns(UserWarning, match="pooled model answers"):
        assert rmse(model.predict(np.c_[np.full(300, 99), X[600:]]), y[600:]) < 1.3
