"""The direct solver gives the model of the float64 recursion, and that model can go on learning."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import TimeSeriesSplit

from gpu_krls import KRLS, Forecaster, SweepCV
from gpu_krls.engines.choice import create_engine
from gpu_krls.engines.cuda.runtime import open_gpu
from gpu_krls.engines.direct import equations
from gpu_krls.engines.direct.blas import CpuAlgebra
from gpu_krls.engines.direct.cuda import CudaAlgebra
from gpu_krls.engines.direct.fit import fit_models
from gpu_krls.engines.interface import TOTALS, Rows
from gpu_krls.engines.kinds import KERNELS
from gpu_krls.reference import reference_for
from gpu_krls.training.settings import specs_of
from tests.support import assert_close, smooth_problem


@pytest.fixture
def solved_models(monkeypatch):
    """The model indices of each group that the direct solver has run."""
    groups = []
    initialize = equations.NormalEquations.__init__

    def record_group(self, *arguments):
        initialize(self, *arguments)
        groups.append(self.models.tolist())

    monkeypatch.setattr(equations.NormalEquations, "__init__", record_group)
    return groups


def fit_engine(specs, device, precision, solver, X, Y, rows, weights=None):
    engine = create_engine(specs, device, precision)
    fit_models(engine, engine.load(X, Y, None, weights), rows, solver)
    return engine


def predict_with_std(engine, X):
    count = len(engine.specs)
    rows = Rows(0, len(X), 0, np.arange(count) * len(X))
    return engine.answers(engine.load(X), rows, (count, len(X), engine.specs.n_outputs), True)


@pytest.mark.parametrize("seed", range(7))
def test_a_direct_fit_equals_the_float64_recursion(device, seed, solved_models):
    """Three unlike models in one batch, on rows of their own."""
    random = np.random.default_rng(seed)
    input_count = random.integers(1, 5)
    output_count = [1, 3, 11][seed % 3]
    X, Y = smooth_problem(1100, input_count, output_count, seed)
    weights = random.choice([0, 0.5, 1, 3], len(X)) if seed % 2 else None
    columns = {
        "width": random.uniform(0.7, 3, 3),
        "kernel": np.roll([*KERNELS], seed)[:3],
        "linear": random.choice([0, 0.5], 3),
        "threshold": 10 ** random.uniform(-4, -1, 3),
        "penalty": 10 ** random.uniform(-3, 0, 3),
        "max_dictionary": random.permutation([20, 70, 140]),
    }
    specs = specs_of(columns, 3, input_count, output_count)
    specs = replace(specs, offset=random.normal(size=specs.offset.shape))
    rows = Rows(random.integers(0, 100, 3), random.permutation([130, 600, 900]))
    direct = fit_engine(specs, device, "double", "direct", X, Y, rows, weights)
    mixed = fit_engine(specs, device, "mixed", "direct", X, Y, rows, weights)
    assert sum(map(len, solved_models)) == 6
    recursive = fit_engine(specs, "cpu", "double", "recursive", X, Y, rows, weights)

    for actual, expected in zip(direct.states(), recursive.states(), strict=True):
        assert_close(actual.dictionary, expected.dictionary, 0)
        np.testing.assert_allclose(actual.energy, expected.energy, rtol=1e-6)
        assert 0.75 < actual.largest_norm / expected.largest_norm < 1.0001  # from a sample of rows
        for name in set(TOTALS) - {"largest_norm"}:
            assert getattr(actual, name) == pytest.approx(getattr(expected, name), 1e-5, 1e-9), name
    assert {state.covariance.dtype.name for state in mixed.states() if not state.promoted} == {
        "float32"
    }
    assert_close(
        predict_with_std(mixed, X[1000:])[0], predict_with_std(recursive, X[1000:])[0], 1e-6
    )
    for later_rows in Rows(0, 0), Rows(900, 903), Rows(903, 1000):
        for engine in direct, mixed, recursive:
            engine.train(engine.load(X, Y, None, weights), later_rows)
        expected = predict_with_std(recursive, X[1000:])
        assert_close(direct.dictionary_size, recursive.dictionary_size, 0)
        assert_close(predict_with_std(direct, X[1000:]), expected, 1e-6)
        assert_close(predict_with_std(mixed, X[1000:]), expected, 1e-5)


@pytest.mark.parametrize(("ridge", "penalty"), [("auto", 0), (0, 0), (0.1, 0.01)])
def test_a_direct_fit_equals_the_reference(device, ridge, penalty):
    X, Y = smooth_problem(750, outputs=2)
    specs = specs_of({"width": 1.5, "threshold": 1e-2, "ridge": ridge, "penalty": penalty}, 1, 3, 2)
    engine = fit_engine(specs, device, "mixed", "direct", X, Y, Rows(0, 700))
    reference = reference_for(specs, 0)
    reference.update(X[:700], Y[:700])
    assert engine.dictionary_size == reference.dictionary_size
    actual = engine.answers(engine.load(X[700:]), Rows(0, 50), (50, 2))
    assert_close(actual, reference.predict(X[700:]), 1e-9)


def test_the_energy_of_exact_targets_does_not_cancel(device):
    X = np.random.default_rng(0).normal(size=(900, 3))
    Y = X @ [[1.0], [2], [3]]
    columns = {"width": 1, "kernel": "linear", "ridge": 1e-12, "penalty": 1e-10}
    specs = specs_of(columns, 1, 3, 1)
    energy = fit_engine(specs, device, "double", "direct", X, Y, Rows(0, 900)).export(0).energy
    np.testing.assert_allclose(energy, 1e-10 * (1 + 4 + 9), rtol=1e-6)  # λ‖β‖²


@pytest.mark.parametrize(("max_dictionary", "status"), [(8, "promoted"), (100, "ok")])
def test_a_model_is_promoted_where_the_recursion_would_be(device, max_dictionary, status):
    """Sorted rows fill a small dictionary at one end, and later rows then have a large ‖a‖²."""
    X = np.linspace(0, 8, 900)[:, None]
    columns = {"width": 1, "threshold": 1e-5, "penalty": 1e-6}
    specs = specs_of(columns | {"max_dictionary": max_dictionary}, 1, 1, 1)
    direct = fit_engine(specs, device, "mixed", "direct", X, np.sin(X), Rows(0, 900))
    recursive = fit_engine(specs, "cpu", "mixed", "recursive", X, np.sin(X), Rows(0, 900))
    assert direct.status == recursive.status == status
    assert direct.export(0).largest_norm == pytest.approx(recursive.export(0).largest_norm, 1e-2)


def test_a_matrix_that_is_not_positive_definite_spoils_only_its_own_factor(device):
    algebra = CpuAlgebra() if device == "cpu" else CudaAlgebra(open_gpu(device))
    matrices = np.tile(4 * np.eye(64), (3, 1, 1))
    matrices[1, 30, 31] = matrices[1, 31, 30] = 5
    diagonals = algebra.download(algebra.factorize(algebra.upload(matrices))).diagonal(0, 1, 2)
    assert (diagonals > 0).all(axis=1).tolist() == [True, False, True]
    assert_close(diagonals[[0, 2]], np.full((2, 64), 2), 0)


def test_equations_that_cannot_be_solved_leave_the_model_to_the_recursion(device, monkeypatch):
    X, Y = smooth_problem(300, outputs=1)
    X[200] = 1e200
    specs = specs_of({"width": 2, "threshold": 0.1, "kernel": ["polynomial", "gaussian"]}, 2, 3, 1)
    engine = fit_engine(specs, device, "mixed", "direct", X, Y, Rows(0, 300))
    assert engine.status.tolist() == ["failed", "ok"]

    monkeypatch.setattr(equations, "_MIN_PIVOT_RATIO", 2)  # Every system is then rejected.
    search = SweepCV(
        KRLS(threshold=0.1), {"width": [1, 2], "penalty": [0.1, 1]}, cv=2, device=device
    )
    results = {}
    for solver in "direct", "recursive":
        search.set_params(estimator__solver=solver).fit(X[:200], Y[:200])
        results[solver] = np.r_[search.cv_results_["rmse"], search.predict(X[:9])[:, 0]]
    assert_close(results["direct"], results["recursive"], 0)


@pytest.mark.parametrize("scoring", [None, "neg_median_absolute_error"])
@pytest.mark.parametrize("cv", [2, TimeSeriesSplit(3)], ids=["folds", "cuts"])
def test_a_direct_sweep_has_the_scores_of_the_recursion(device, cv, scoring, solved_models):
    X, Y = smooth_problem(801, outputs=2)
    weights = np.random.default_rng(0).choice([0.5, 1, 2], len(X)) if scoring else None
    grid = [
        {"width": [1, 3], "penalty": [0, 0.01, 1]},
        {"width": [0.5], "max_dictionary": [30], "penalty": [0.1]},
        {"method": ["sliding_window"], "threshold": ["auto"], "max_dictionary": [9]},
    ]
    results = {}
    for solver, engine in ("direct", device), ("recursive", "cpu"):
        model = KRLS(threshold=0.03, scale=False, precision="double", solver=solver)
        search = SweepCV(model, grid[: 2 if scoring else 3], cv=cv, scoring=scoring, device=engine)
        results[solver] = search.fit(X, Y, sample_weight=weights).cv_results_
    assert len(solved_models) > 1
    for name in "split0_test_score", "mean_test_score", "rmse", "dictionary_size":
        assert_close(results["direct"][name], results["recursive"][name], 1e-8)


def test_ids_of_unlike_sizes_are_fitted_directly_and_go_on(device, solved_models):
    X, y = smooth_problem(900)
    frame = pd.DataFrame(X).add_prefix("x").assign(id=np.digitize(np.arange(900) % 100, [1, 20]))
    predictions = {}
    for solver, engine in ("direct", device), ("recursive", "cpu"):
        settings = {"penalty": 0.1, "precision": "double", "solver": solver, "device": engine}
        model = KRLS(1, 0.05, id_col="id", **settings).fit(frame[:800], y[:800])
        model.partial_fit(frame[800:850], y[800:850])
        predictions[solver] = model.predict(frame[850:], return_std=True)
    assert sum(map(len, solved_models)) >= 4
    assert_close(predictions["direct"], predictions["recursive"], 1e-8)


@pytest.mark.parametrize(
    ("grid", "options"),
    [
        ({"width": [1]}, {"prequential": True, "cv": TimeSeriesSplit(2)}),
        ({"precision": ["mixed", "double"]}, {}),
        ({"method": ["tracker"], "threshold": ["auto"]}, {}),
    ],
    ids=["prequential", "precision", "tracker"],
)
def test_work_that_is_about_the_recursion_keeps_it(grid, options, solved_models):
    model = KRLS(threshold=0.1, solver="direct")
    search = SweepCV(model, grid, refit=False, **options).fit(*smooth_problem(200))
    assert search.verify().agrees
    assert not solved_models


def test_solver_may_change_while_a_model_learns():
    X, Y = smooth_problem(200, 2, 1, 0)
    predictions = []
    for solver in "direct", "recursive":
        model = KRLS(1, 0.01, penalty=0.1, solver="direct").fit(X[:150], Y[:150])
        model.set_params(solver=solver).partial_fit(X[150:], Y[150:])
        forecaster = Forecaster(3, threshold=0.01, solver="direct").fit(Y[:150, 0])
        forecaster.set_params(solver=solver).update(Y[150:, 0])
        predictions.append(np.r_[model.predict(X).ravel(), forecaster.predict()])
    assert_close(*predictions, 1e-6)
