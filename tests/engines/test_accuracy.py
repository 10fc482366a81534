"""Every engine against independent results."""

import functools
import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge

from gpu_krls import KRLSBatch
from gpu_krls.engines.kinds import KERNELS
from gpu_krls.paper.cases import CASES
from gpu_krls.reference import Kernel, ReferenceKRLS
from gpu_krls.training.settings import default_ridge
from tests.support import (
    TOLERANCE,
    assert_close,
    kafbox_drift,
    lagged,
    paper_nino,
    paper_sunspots,
    rmse,
    shared_file,
    smooth_problem,
)


@pytest.mark.parametrize("precision", ["mixed", "double"])
@pytest.mark.parametrize("chunk", [300, 3])
def test_every_kernel_matches_the_reference(device, precision, chunk):
    X, Y = smooth_problem(320 if chunk > 8 else 110, outputs=5)
    n, width = len(X) - 20, [[2.0, 3.0, 4.0]]
    batch = KRLSBatch(width, 1e-2, kernel=[*KERNELS], degree=2, precision=precision, device=device)
    online = np.hstack(
        [batch.update(X[i : i + chunk], Y[i : i + chunk]) for i in range(0, n, chunk)]
    )
    for model, name in enumerate(KERNELS):
        reference = ReferenceKRLS(Kernel(np.array(width[0]), name, 2), 1e-2, 1e-5)
        assert_close(online[model], reference.update(X[:n], Y[:n]), TOLERANCE[precision])
        assert_close(batch.predict(X[n:])[model], reference.predict(X[n:]), TOLERANCE[precision])
        assert_close(batch.predict(X[-1:])[model], reference.predict(X[-1:]), TOLERANCE[precision])
        assert_close(batch.state(model).dictionary, reference.dictionary, 0)
        assert_close(batch.state(model).covariance, reference.P, TOLERANCE[precision])


@pytest.mark.parametrize("n_outputs", [2, 6, 7, 16, 17, 70])
def test_any_number_of_outputs_matches_the_reference(device, n_outputs):
    """Rθ is found in different ways for few outputs and for many."""
    X, Y = smooth_problem(800, outputs=n_outputs)
    batch, reference = KRLSBatch(1.3, 1e-3, device=device), ReferenceKRLS(Kernel(1.3), 1e-3, 1e-6)
    online = np.hstack([batch.update(X[part], Y[part]) for part in (slice(788), slice(788, 800))])
    assert_close(online[0], reference.update(X, Y), 2e-5)
    assert_close(batch.predict(X[:50])[0], reference.predict(X[:50]), 2e-5)


def test_a_prediction_does_not_depend_on_its_own_target_or_a_later_one(device):
    X, y = smooth_problem(700)
    online = KRLSBatch(0.6, 1e-3, device=device).update(X, y)
    for row in 30, 31, 600, 601, 602:
        changed = np.where(np.arange(700) < row, y, 1e12)
        found = KRLSBatch(0.6, 1e-3, device=device).update(X[: row + 99], changed[: row + 99])
        assert_close(found[0, : row + 1], online[0, : row + 1], 0)


@functools.cache
def paper_case_on_the_reference(name):
    case = CASES[name]
    is_measured = name in ("sunspots", "nino")
    rows = case.rows(
        case.load(shared_file("data/nino34.long.data").parent if is_measured else None)
    )
    X, y = rows.X[:3000], rows.y[:3000]
    width, threshold = case.paper.best["width"], case.paper.best["threshold"]
    reference = ReferenceKRLS(Kernel(width), threshold, default_ridge(threshold))
    return rows._replace(X=X, y=y), reference, reference.update(X, y)


@pytest.mark.parametrize("name", CASES)
def test_the_papers_cases_are_predicted_as_in_double_precision(device, name):
    rows, reference, online = paper_case_on_the_reference(name)
    X, y = rows.X, rows.y
    batch = KRLSBatch(reference.kernel.width, reference.threshold, device=device)
    assert_close(batch.update(X, y)[0], online, 2e-6 * y.std())
    assert_close(batch.state(0).dictionary, reference.dictionary, 0)
    assert_close(batch.predict(rows.test_X)[0], reference.predict(rows.test_X), 2e-6 * y.std())


def test_matches_kafbox(device):
    X, y, expected = kafbox_drift()
    batch = KRLSBatch(2, 1e-3, ridge=0, max_dictionary=[2000, 50], device=device)
    assert_close(batch.update(X, y), [expected["ald"], expected["ald_max50"]], 1e-4)
    assert batch.dictionary_size.tolist() == [92, 50]


def test_with_every_sample_admitted_it_is_kernel_ridge(device):
    X, y = smooth_problem(470)
    batch = KRLSBatch(0.8, 1e-9, ridge=0.1, device=device)
    batch.update(X[:450], y[:450])
    oracle = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5 / 0.8**2).fit(X[:450], y[:450])
    assert batch.dictionary_size == 450
    assert_close(batch.predict(X[450:])[0], oracle.predict(X[450:]), 1e-9)


def test_a_large_dictionary_matches_the_reference(device):
    X, y = smooth_problem(1500)
    batch, reference = KRLSBatch(0.8, 1e-3, device=device), ReferenceKRLS(Kernel(0.8), 1e-3, 1e-6)
    assert_close(batch.update(X, y)[0], reference.update(X, y), TOLERANCE["mixed"])
    assert 420 < batch.dictionary_size[0] == reference.dictionary_size < 1000


@pytest.mark.parametrize(
    ("series", "months", "lags", "width", "threshold", "size", "log_rmse"),
    [
        (paper_sunspots, 2880, 6, 90, 1e-4, 136, 0.1363),
        (paper_nino, 1440, 9, 10, 1e-5, 128, -0.5552),
    ],
)
def test_the_papers_series(device, series, months, lags, width, threshold, size, log_rmse):
    X, y = lagged(series(), lags)
    n = months - lags
    batch, reference = (
        KRLSBatch(width, threshold, 0, device=device),
        ReferenceKRLS(Kernel(width), threshold),
    )
    batch.update(X[:n], y[:n])
    reference.update(X[:n], y[:n])
    measured = np.log10(rmse(batch.predict(X[n:])[0], y[n:]))
    assert (batch.dictionary_size[0], batch.status[0]) == (size, "ok")
    assert_close(measured, log_rmse, 5e-5)
    assert_close(measured, np.log10(rmse(reference.predict(X[n:]), y[n:])), 1e-5)


@pytest.mark.parametrize(
    ("series", "months", "grid"),
    [
        (paper_sunspots, 2880, ([80, 90, 100, 110], [1e-5, 1e-4, 1e-3, 1e-2], [4, 5, 6, 7])),
        (paper_nino, 1440, ([4, 6, 8, 10], [1e-7, 1e-5, 1e-3, 1e-1], [7, 8, 9, 10])),
    ],
)
def test_no_model_of_the_papers_grids_fails(request, device, series, months, grid):
    stride = 11 if "emulated" in request.node.name else 1
    width, threshold, lags = zip(*list(itertools.product(*grid))[::stride], strict=True)
    X, y = lagged(series()[:months], max(lags))
    batch = KRLSBatch(width, threshold, n_inputs=lags, device=device)
    assert np.isfinite(batch.update(X, y)).all()
    assert "failed" not in batch.status


def hard_input(name):
    """X, y and a width."""
    if name == "sorted":
        x = np.linspace(0, 20, 3000)[:, None]
        return x, np.sin(x[:, 0]), 1
    if name == "raster":
        X = np.stack(np.meshgrid(*[np.linspace(0, 5, 40)] * 2), axis=-1).reshape(-1, 2)
        return X, np.sin(X[:, 0]) * np.cos(X[:, 1]), 1
    if name == "slow sine":
        return *lagged(np.sin(np.arange(2500) / 200), 5), 1
    if name == "identical":
        return np.full((800, 3), 0.3), np.full(800, 0.7), 1
    seconds = np.arange(2000) * 60.0
    return 1.7e9 + seconds[:, None], np.sin(seconds / 6000), 6000


@pytest.mark.parametrize("name", ["sorted", "raster", "slow sine", "identical", "timestamps"])
def test_inputs_that_break_the_printed_recursion(device, name):
    X, y, width = hard_input(name)
    thresholds = 10.0 ** -np.arange(1, 8)
    batch = KRLSBatch(width, thresholds, device=device)
    assert np.isfinite(batch.update(X, y)).all()
    for threshold, fitted in zip(thresholds, batch.predict(X), strict=True):
        reference = ReferenceKRLS(Kernel(width), threshold, default_ridge(threshold))
        reference.update(X, y)
        assert rmse(fitted, reference.predict(X)) < 2e-4
        assert rmse(fitted, y) < max(3 * threshold**0.5, 0.02)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    n=st.integers(1, 150),
    d=st.integers(1, 9),
    width=st.floats(0.3, 6),
    threshold=st.sampled_from([0.5, 1e-2, 1e-4]),
    ridge=st.sampled_from([1e-3, 0.3]),
    max_dictionary=st.integers(1, 100),
    cuts=st.lists(st.integers(1, 150), max_size=4),
)
def test_any_small_problem_matches_the_reference(
    device, n, d, width, threshold, ridge, max_dictionary, cuts
):
    X, y = smooth_problem(n, d, seed=n)
    batch = KRLSBatch(width, threshold, ridge, "gaussian", max_dictionary, None, "double", device)
    parts = np.split(np.arange(n), sorted({cut for cut in cuts if cut < n}))
    online = np.hstack([batch.update(X[part], y[part])[0] for part in parts])
    reference = ReferenceKRLS(Kernel(width), threshold, ridge, max_dictionary)
    assert_close(online, reference.update(X, y), TOLERANCE["double"])
    assert_close(batch.predict(X)[0], reference.predict(X), TOLERANCE["double"])
