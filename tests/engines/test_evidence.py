"""The step from which widths are learned, and the kernel and the squashing that come with it."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gpu_krls import NotEnoughMemoryError
from gpu_krls.engines.choice import create_engine
from gpu_krls.engines.interface import Rows
from gpu_krls.engines.kinds import KERNELS
from gpu_krls.reference import Kernel
from gpu_krls.training.settings import specs_of
from tests.support import assert_close, smooth_problem

WIDTHS, RIDGE, LINEAR = np.array([1.5, 2.5, 4.0]), 0.03, 0.2


def exact_specs(kernels, n_outputs, ridge=RIDGE):
    columns = {"width": WIDTHS[None], "kernel": kernels, "linear": LINEAR, "ridge": ridge}
    return specs_of(columns | {"threshold": -ridge / 2}, len(kernels), 3, n_outputs)


def terms(name, X, Y, logs):
    ridge, linear, *inverse_widths = np.exp(logs)
    kernel = Kernel(1 / np.array(inverse_widths), name, 3, linear)
    C = np.array([kernel(X, x) for x in X]) + ridge * np.eye(len(X))
    return np.array([np.linalg.slogdet(C)[1], np.sum(Y * np.linalg.solve(C, Y))])


@pytest.mark.parametrize("n_outputs", [1, 3])
def test_the_derivatives_are_those_of_finite_differences(device, n_outputs):
    X, Y = smooth_problem(130, outputs=3)
    X[9], Y = X[3], Y[:, :n_outputs]
    starts, counts = np.arange(7) * 3, np.array([110, 33, 49, 2, 64, 7, 97])
    engine = create_engine(exact_specs([*KERNELS], n_outputs), device)
    found = engine.evidence(engine.load(X, Y), Rows(starts, starts + counts))
    logs = np.log([RIDGE, LINEAR, *1 / WIDTHS])
    for name, own, start, count in zip(KERNELS, found, starts, counts, strict=True):
        rows = name, X[start : start + count], Y[start : start + count]
        steps = 1e-4 * np.eye(5)
        slopes = [(terms(*rows, logs + step) - terms(*rows, logs - step)) / 2e-4 for step in steps]
        np.testing.assert_allclose(own.T, [terms(*rows, logs), *slopes], 1e-5, 1e-5, False)


def test_blocks_of_any_count_and_length_give_the_terms_of_a_dense_solver(device):
    X, Y = smooth_problem(210, outputs=2)
    counts = np.array([1, 16, 63, 64, 65, 128, 129, 200])
    engine = create_engine(exact_specs(["matern52"] * len(counts), 2), device)
    actual = engine.evidence(engine.load(X, Y, np.arange(210)[::-1]), Rows(5, 5 + counts))
    logs = np.log([RIDGE, LINEAR, *1 / WIDTHS])
    expected = [terms("matern52", X[::-1][5:][:n], Y[::-1][5:][:n], logs) for n in counts]
    np.testing.assert_allclose(actual[:, :, 0], expected, 1e-10)


@pytest.mark.parametrize("cause", ["memory_limit", "device"])
def test_models_that_do_not_fit_together_run_in_groups_with_the_same_bits(emulator, cause):
    specs = exact_specs([*KERNELS], 1)
    specs = replace(specs, center=np.arange(21.0).reshape(7, 3) / 20)
    rows = Rows(np.arange(7), 70)
    engine = create_engine(specs, "cuda")
    samples = engine.load(*smooth_problem(70, outputs=1))
    expected = engine.evidence(samples, rows)
    if cause == "device":
        emulator.pool.limit = emulator.pool.used + 300_000
    engine = create_engine(specs, "cuda", memory_limit=None if cause == "device" else 300_000)
    assert_close(engine.evidence(samples, rows), expected, 0)
    assert emulator.launches["evidence"] > 3
    with pytest.raises(NotEnoughMemoryError, match="memory_limit"):
        create_engine(specs, "cuda", memory_limit=1000).evidence(samples, rows)


def test_only_a_model_that_breaks_down_has_no_evidence(device):
    X, Y = smooth_problem(60, outputs=2)
    X[50], X[1:20] = 1e200, X[0]
    engine = create_engine(exact_specs(["gaussian"] * 2, 2, 1e-8), device)
    found = engine.evidence(engine.load(X, Y), Rows(0, np.array([60, 40])))
    assert np.isnan(found[0]).all()
    assert np.isfinite(found[1]).all()


@pytest.mark.parametrize("rows_per_call", [1, 50])
def test_manhattan_on_squashed_inputs_is_kernel_ridge_regression(device, rows_per_call):
    X, Y = smooth_problem(70, outputs=2)
    X[:, 0] = np.exp(2 * X[:, 0])
    columns = {"width": WIDTHS[None], "kernel": "manhattan", "penalty": 0.1, "ridge": 0}
    specs = specs_of(columns | {"threshold": 1e-9}, 1, 3, 2)
    specs = replace(specs, center=np.array([[1.0, 0, 2]]), squash=np.array([[0.5, 0, 0]]))
    engine = create_engine(specs, device, "double")
    samples = engine.load(X, Y)
    for start in range(0, 50, rows_per_call):
        engine.train(samples, Rows(start, start + rows_per_call))
    seen = np.c_[2 * np.arcsinh((X[:, 0] - 1) / 2), X[:, 1:]] / WIDTHS
    K = np.exp(-cdist(seen, seen[:50], "cityblock"))
    expected = K @ np.linalg.solve(K[:50] + 0.1 * np.eye(50), Y[:50])
    assert_close(engine.answers(samples, Rows(0, 70), Y.shape), expected, 1e-9)
