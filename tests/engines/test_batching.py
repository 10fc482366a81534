"""Models of one batch are independent, whatever their data, on every engine."""

import copy
import pickle

import numpy as np
import pytest

from gpu_krls import KRLSBatch, ModelFailedWarning
from gpu_krls.reference import Kernel, ReferenceKRLS
from tests.support import TOLERANCE, assert_close, smooth_problem


@pytest.mark.parametrize(("precision", "tolerance"), [("mixed", 1e-4), ("double", 1e-9)])
def test_chunking_changes_only_rounding(device, precision, tolerance):
    X, y = smooth_problem(1000, 2)
    outcomes = []
    for chunk in 1000, 7, 1:
        batch = KRLSBatch(1.0, 1e-3, precision=precision, device=device)
        online = [batch.update(X[i : i + chunk], y[i : i + chunk]) for i in range(0, 1000, chunk)]
        outcomes.append((np.hstack(online), batch.predict(X[:50]), batch.state(0).dictionary))
    for outcome in outcomes[1:]:
        for actual, expected in zip(outcome, outcomes[0], strict=True):
            assert_close(actual, expected, tolerance)


def test_a_model_has_the_same_bits_alone_and_among_others(device):
    X, y = smooth_problem(400)
    widths, lags, caps = [0.6, 1.0, 3.0, 2.0], [3, 2, 3, 1], [2000, 2000, 12, 2000]
    mask = np.random.default_rng(0).random((4, 400)) < [[1], [0.5], [0.9], [0.01]]
    batch = KRLSBatch(widths, 1e-3, max_dictionary=caps, n_inputs=lags, device=device)
    together = batch.update(X, y, mask)
    for model, rows in enumerate(mask):
        alone = KRLSBatch(widths[model], 1e-3, max_dictionary=caps[model], device=device)
        columns = X[:, : lags[model]]
        assert_close(together[model, rows], alone.update(columns[rows], y[rows])[0], 0)
        assert_close(batch.predict(X[:9])[model], alone.predict(columns[:9])[0], 0)
    assert np.isnan(together[~mask]).all()
    assert batch.samples_seen.tolist() == mask.sum(axis=1).tolist()


def test_a_young_model_has_the_same_bits_beside_an_old_one(device):
    X, y = smooth_problem(900)
    mask = np.arange(600) < np.array([[600], [400]])
    batch, alone = KRLSBatch(1.5, 1e-2, device=device), KRLSBatch(1.5, 1e-2, device=device)
    batch.update(X[:600], y[:600], mask), alone.update(X[:400], y[:400])
    assert_close(batch.update(X[600:], y[600:])[1], alone.update(X[600:], y[600:])[0], 0)


def test_each_model_can_have_its_own_data_with_anything_in_masked_rows(device):
    X, Y = map(np.stack, zip(*(smooth_problem(90, 2, 2, seed) for seed in range(3)), strict=True))
    mask = np.arange(90) < np.array([[90], [40], [0]])
    X[~mask], Y[~mask] = np.nan, np.inf
    batch = KRLSBatch(1.0, 1e-2, device=device)
    online = batch.update(X, Y, mask)
    for model, n in enumerate([90, 40]):
        expected = ReferenceKRLS(Kernel(1.0), 1e-2, 1e-5).update(X[model, :n], Y[model, :n])
        assert_close(online[model, :n], expected, TOLERANCE["mixed"])
    assert_close(batch.predict(X[0])[2], np.zeros((90, 2)), 0)
    assert np.isnan(batch.predict(X, mask)[1, 40:]).all()


@pytest.mark.parametrize("chunk", [400, 2])
def test_a_model_whose_coefficients_grow_is_promoted(device, chunk):
    x = np.linspace(0, 8, 400)[:, None]
    y = np.sin(x[:, 0])
    batch = KRLSBatch(1.0, 1e-5, ridge=[0, "auto"], max_dictionary=[6, 2000], device=device)
    online = np.hstack(
        [batch.update(x[i : i + chunk], y[i : i + chunk]) for i in range(0, 400, chunk)]
    )
    assert batch.status.tolist() == ["promoted", "ok"]
    assert [batch.state(model).covariance.dtype for model in (0, 1)] == [np.float64, np.float32]
    assert batch.state(0).largest_norm > 1e5 > 1e3 >= batch.state(1).largest_norm
    assert_close(online[0], ReferenceKRLS(Kernel(1.0), 1e-5, 0, 6).update(x, y), 1e-3)


@pytest.mark.parametrize("chunk", [200, 1])
@pytest.mark.parametrize("cause", ["kernel", "targets"])
def test_a_failed_model_is_marked_and_named_and_spoils_no_other(device, chunk, cause):
    X, y = (np.stack([part] * 3) for part in smooth_problem(200, 2))
    if cause == "kernel":
        X[1, 100] = 1e200
    else:
        y[1, 100::2], y[1, 101::2] = 1.7e308, -1.7e308
    batch = KRLSBatch(2.0, 1e-2, kernel="polynomial", device=device)
    with pytest.warns(ModelFailedWarning, match="model 1 broke down") as caught:
        online = np.hstack(
            [batch.update(X[:, i : i + chunk], y[:, i : i + chunk]) for i in range(0, 200, chunk)]
        )
    assert len(caught) == 1
    assert batch.status.tolist() == ["ok", "failed", "ok"]
    assert np.isnan(online[1, 128:]).all()
    assert np.isnan(batch.predict(X[0])[1]).all()
    expected = ReferenceKRLS(Kernel(2.0, "polynomial"), 1e-2, 1e-5).update(X[0], y[0])
    assert_close(online[[0, 2]], [expected, expected], TOLERANCE["mixed"])


def test_single_precision_runs_in_float32_and_is_far_less_accurate(device):
    X, y = smooth_problem(300, 2)
    expected = ReferenceKRLS(Kernel(1.0), 1e-2, 1e-5).update(X, y)
    single, mixed = (KRLSBatch(1.0, 1e-2, precision=p, device=device) for p in ("single", "mixed"))
    errors = [np.abs(batch.update(X, y)[0] - expected).max() for batch in (single, mixed)]
    assert single.state(0).factor.dtype == np.float32
    assert 5 * errors[1] < errors[0] < 0.05


def test_a_sample_that_a_linear_kernel_cannot_see_leaves_the_model_empty(device):
    batch = KRLSBatch(kernel="linear", device=device)
    for n in 1, 20:
        assert_close(batch.update(np.zeros((n, 2)), np.ones(n)), np.zeros((1, n)), 0)
    assert (batch.dictionary_size[0], batch.status[0]) == (0, "ok")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
def test_a_copy_goes_on_exactly_as_the_original_and_apart_from_it(device, duplicate):
    X, y = smooth_problem(300)
    methods = ["ald", "ald", "sliding_window", "tracker"]
    batch = KRLSBatch([1, 2, 1, 1], max_dictionary=[500, 9, 20, 20], method=methods, device=device)
    batch.update(X[:150], y[:150])
    twin = duplicate(batch)
    assert_close(twin.update(X[150:], y[150:]), batch.update(X[150:], y[150:]), 0)
    assert twin.device == batch.device


def test_a_job_past_the_memory_limit_is_refused_and_loses_nothing(device):
    X, y = smooth_problem(900)
    batch = KRLSBatch([0.1, 3.0], 1e-2, device=device, memory_limit=2**21)
    batch.update(X[:60], y[:60])
    before = batch.predict(X[:20])
    with pytest.raises(MemoryError, match=r"need up to [\d.]+ MiB more .* Nothing was learned"):
        batch.update(X[60:], y[60:])
    assert batch.samples_seen.tolist() == [60, 60]
    assert_close(batch.predict(X[:20]), before, 0)


def test_a_job_whose_worst_case_is_past_the_limit_runs_if_it_fits(device):
    X, y = smooth_problem(900)
    limited, free = (KRLSBatch(3.0, 1e-2, device=device, memory_limit=m) for m in (2**21, None))
    for part in slice(100), slice(100, None):
        assert_close(limited.update(X[part], y[part]), free.update(X[part], y[part]), 0)
