"""The methods that follow drift, on every engine."""

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from gpu_krls import KRLSBatch
from gpu_krls.reference import FixedBudget, Kernel, SlidingWindow, Tracker
from tests.support import assert_close, kafbox_drift, lagged, rmse, smooth_problem

METHODS = ["sliding_window", "fixed_budget", "tracker"]


def all_three(width, budget, forgetting, device, **settings):
    forgetting = ["auto", "auto", forgetting]
    return KRLSBatch(
        width,
        max_dictionary=budget,
        method=METHODS,
        forgetting=forgetting,
        device=device,
        **settings,
    )


def test_matches_kafbox(device):
    X, y, expected = kafbox_drift()
    online = all_three(2, 50, 0.99, device, ridge=1e-2).update(X, y)
    assert_close(online, [expected[name] for name in METHODS], 1e-6)


def test_the_trackers_variance_matches_kafbox(device):
    X, y, expected = kafbox_drift()
    batch = KRLSBatch(2, max_dictionary=50, method="tracker", forgetting=0.99, device=device)
    for start, row in (0, 1), (1, 30), (30, 310), (310, 599):
        batch.update(X[start:row], y[start:row])
        _, std = batch.predict(X[row : row + 1], return_std=True)
        assert_close(std[0, 0] ** 2, expected["tracker_variance"][row], 1e-7)


@pytest.mark.parametrize(
    ("budget", "kernel"), [(1, "gaussian"), (16, "matern32"), (140, "gaussian")]
)
def test_matches_the_reference(device, budget, kernel):
    X, Y = smooth_problem(budget + 60, 4, outputs=2)
    batch = all_three(1.5, budget, 0.98, device, kernel=kernel)
    online = np.hstack([batch.update(X[part], Y[part]) for part in (slice(1), slice(1, -10))])
    function = Kernel(1.5, kernel)
    references = (
        SlidingWindow(function, 1e-2, budget),
        FixedBudget(function, 1e-2, budget),
        Tracker(function, 1e-2, budget, 0.98),
    )
    for model, reference in enumerate(references):
        assert_close(online[model], reference.update(X[:-10], Y[:-10]), 1e-8)
        assert_close(batch.predict(X[-10:])[model], reference.predict(X[-10:]), 1e-8)
        assert_close(batch.state(model).dictionary, reference.dictionary, 0)


def test_the_trackers_deviation_matches_the_reference_for_each_output(device):
    X, Y = smooth_problem(80, outputs=2)
    batch = KRLSBatch(1.0, max_dictionary=30, method="tracker", forgetting=0.95, device=device)
    reference = Tracker(Kernel(1.0), 1e-2, 30, 0.95)
    for model in batch, reference:
        model.update(X[:70], Y[:70] * [1, 100])
    assert_close(batch.predict(X[70:], return_std=True)[1][0], reference.predict_std(X[70:]), 1e-7)


def test_a_long_sliding_window_builds_up_no_error(device):
    X, y = smooth_problem(100_000 if device == "cpu" else 3000, 2)
    batch = KRLSBatch(1.0, ridge=1e-4, max_dictionary=30, method="sliding_window", device=device)
    batch.update(X, y)
    oracle = KernelRidge(alpha=1e-4, kernel="rbf", gamma=0.5).fit(X[-30:], y[-30:])
    assert_close(batch.predict(X[:50])[0], oracle.predict(X[:50]), 1e-8)


@pytest.mark.parametrize("start", ["zeros", "repeated rows", "sorted"])
def test_recovers_from_a_degenerate_start(device, start):
    n = 20_000 if device == "cpu" else 600
    X, y = lagged(np.sin(np.arange(1000) / 5), 4)
    ramp = np.linspace(-3, 3, n)
    first_X, first_y = {
        "zeros": (np.zeros((n, 4)), np.zeros(n)),
        "repeated rows": (np.full((n, 4), 0.5), np.full(n, -2.0)),
        "sorted": (np.repeat(ramp[:, None], 4, axis=1), np.sin(ramp)),
    }[start]
    online = all_three(1.0, 30, 0.998, device).update(np.vstack([first_X, X]), np.r_[first_y, y])
    assert np.isfinite(online).all()
    for method, predictions in zip(METHODS, online, strict=True):
        assert rmse(predictions[-100:], y[-100:]) < 0.1, method
