import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern
from sklearn.kernel_ridge import KernelRidge

from gpu_krls.reference import (
    FixedBudget,
    Kernel,
    PrintedKRLS,
    ReferenceKRLS,
    SlidingWindow,
    Tracker,
)
from tests.support import assert_close, kafbox_drift, lagged, paper_sunspots, rmse, smooth_problem

WIDTHS = np.array([0.7, 1.5, 3.0])


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("gaussian", RBF(WIDTHS)),
        ("laplace", Matern(WIDTHS, nu=0.5)),
        ("matern32", Matern(WIDTHS, nu=1.5)),
        ("matern52", Matern(WIDTHS, nu=2.5)),
        ("polynomial", lambda a, b: (DotProduct(1) ** 3)(a / WIDTHS, b / WIDTHS)),
        ("linear", lambda a, b: DotProduct(0)(a / WIDTHS, b / WIDTHS)),
    ],
)
def test_kernels_equal_scikit_learns(name, oracle):
    X, _ = smooth_problem(20)
    assert_close(Kernel(WIDTHS, name)(X, X[3]), oracle(X, X[3:4])[:, 0], 1e-11)


@pytest.mark.parametrize(
    ("column", "model"),
    [
        ("ald", ReferenceKRLS(Kernel(2), 1e-3)),
        ("ald", PrintedKRLS(2, 1e-3, "double")),
        ("ald", PrintedKRLS(2, 1e-3, "mixed")),
        ("ald_max50", ReferenceKRLS(Kernel(2), 1e-3, max_dictionary=50)),
        ("sliding_window", SlidingWindow(Kernel(2), 1e-2, 50)),
        ("fixed_budget", FixedBudget(Kernel(2), 1e-2, 50)),
        ("tracker", Tracker(Kernel(2), 1e-2, 50, 0.99)),
    ],
)
def test_matches_kafbox(column, model):
    X, y, expected = kafbox_drift()
    assert_close(model.update(X, y), expected[column], 2e-5)


def test_with_every_sample_admitted_it_is_kernel_ridge():
    X, y = smooth_problem(120)
    model = ReferenceKRLS(Kernel(0.8), 1e-12, ridge=0.1)
    model.update(X[:100], y[:100])
    oracle = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5 / 0.8**2).fit(X[:100], y[:100])
    assert_close(model.predict(X[100:]), oracle.predict(X[100:]), 1e-10)


def test_a_tracker_that_forgets_and_drops_nothing_is_a_gaussian_process():
    X, y = smooth_problem(60)
    model = Tracker(Kernel(1.0), 0.05, 100, 1.0)
    model.update(X[:50], y[:50])
    oracle = GaussianProcessRegressor(RBF(1.0), alpha=0.05, optimizer=None).fit(X[:50], y[:50])
    mean, std = oracle.predict(X[50:], return_std=True)
    power = y[:50] @ oracle.alpha_ / 50
    assert_close(model.predict(X[50:]), mean, 1e-4)
    assert_close(model.predict_std(X[50:])[:, 0], np.sqrt(power * (std**2 + 0.05)), 1e-4)


def test_the_printed_recursion_holds_in_mixed_precision_and_fails_in_single():
    X, y = lagged(paper_sunspots(), 6)
    models = {name: PrintedKRLS(90, 1e-4, name) for name in ("double", "mixed", "single")}
    errors = {}
    for name, model in models.items():
        model.update(X[:2874], y[:2874])
        errors[name] = np.log10(rmse(model.predict(X[2874:]), y[2874:]))
    assert_close(errors["mixed"], errors["double"], 1e-4)
    assert min(models["mixed"].residuals) > 0
    assert np.nanmin(models["single"].residuals) < -1e-4
    assert models["mixed"].P.dtype == models["single"].K_inverse.dtype == np.float32
