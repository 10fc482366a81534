"""The penalty, its ladder, sample weights and the variance, against closed forms."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import solve_triangular
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import DotProduct, Matern
from sklearn.kernel_ridge import KernelRidge

from gpu_krls import KRLSBatch
from gpu_krls.engines.choice import create_engine
from gpu_krls.engines.interface import Rows
from gpu_krls.reference import reference_for
from gpu_krls.training.settings import specs_of
from tests.support import assert_close, smooth_problem

WIDTH, LINEAR = 2.0, 3.0
KERNEL = Matern(WIDTH, nu=1.5) + LINEAR / WIDTH**2 * DotProduct(0, "fixed")


def specs_for(penalty, n_outputs=2, **settings):
    settings = {"threshold": 3e-3, "kernel": "matern32", "linear": LINEAR} | settings
    return specs_of(dict(width=WIDTH, penalty=penalty, **settings), np.size(penalty), 3, n_outputs)


def closed_form(X, Y, weights, dictionary, ridge, penalty, new):
    """Weighted ridge regression on each row's projection onto the entries that came before it."""
    entries = np.array([np.flatnonzero((x == X).all(axis=1))[0] for x in dictionary])
    L = np.linalg.cholesky(KERNEL(dictionary) + ridge * np.eye(len(dictionary)))
    Z = solve_triangular(L, KERNEL(dictionary, X), lower=True).T
    Z *= entries < np.arange(len(X))[:, None]
    Z[entries] = L
    weighted = Z.T * weights
    solution = np.linalg.solve(weighted @ Z + penalty * np.eye(len(L)), weighted @ Y)
    return solve_triangular(L, KERNEL(dictionary, new), lower=True).T @ solution


def answers(engine, X, compute="predict"):
    results = engine.new_results(len(engine.specs) * len(X))
    rows = Rows(0, len(X), 0, len(X) * np.arange(len(engine.specs)))
    getattr(engine, compute)(engine.load(X), rows, results)
    return engine.to_host(results).reshape(len(engine.specs), len(X), -1)


@pytest.mark.parametrize(("n", "chunk"), [(700, 700), (150, 3)])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_penalised_model_is_its_closed_form_and_the_references(device, n, chunk, weighted):
    X, Y = smooth_problem(n + 30, outputs=2)
    X, Y, new = X[:n], Y[:n], X[n:]
    weights = np.random.default_rng(0).choice([0, 0.3, 1, 4], n) if weighted else np.ones(n)
    specs = specs_for([0, 1e-4, 1e-2, 1], max_dictionary=[500, 500, 40, 500])
    engine = create_engine(specs, device)
    samples, online = engine.load(X, Y, None, weights), engine.new_results(4 * n)
    for start in range(0, n, chunk):
        engine.train(samples, Rows(start, start + chunk, 0, n * np.arange(4)), online)
    online, found = engine.to_host(online).reshape(4, n, 2), answers(engine, new)
    assert engine.status.tolist() == ["ok"] * 4
    for model, penalty in enumerate(specs.penalty):
        state, reference = engine.export(model), reference_for(specs, model)
        expected = closed_form(X, Y, weights, state.dictionary, specs.ridge[model], penalty, new)
        assert_close(found[model], expected, 1e-5)
        assert_close(online[model], reference.update(X, Y, weights), 1e-5)
        assert_close(reference.predict(new), expected, 1e-9)
        assert state.total_weight == pytest.approx(weights.sum())


def test_it_tends_to_kernel_ridge_as_the_threshold_falls(device):
    X, y = smooth_problem(430, d=2)
    expected = KernelRidge(1e-2, kernel="rbf", gamma=0.5).fit(X[:400], y[:400]).predict(X[400:])
    batch = KRLSBatch(1.0, [1e-1, 1e-3, 1e-5, 1e-7], penalty=1e-2, device=device)
    batch.update(X[:400], y[:400])
    distances = np.abs(batch.predict(X[400:]) - expected).max(axis=1)
    assert (np.diff(distances) < 0).all()
    assert distances[-1] < 1e-4
    assert batch.dictionary_size[-1] < 200


def test_a_ladder_gives_what_each_penalty_gives_alone(device):
    X, Y = smooth_problem(630, outputs=2)
    penalties = np.array([0, 1e-5, 1e-3, 1e-2, 0.1, 1, 1e3])
    alone, ladder = (
        create_engine(specs_for(penalties), device),
        create_engine(specs_for([0, 0]), device),
    )
    for engine in alone, ladder:
        engine.train(engine.load(X, Y), Rows(0, 600))
    untouched, before = ladder.copy(), answers(ladder, X[600:])
    expected = answers(alone, X[600:])
    for rung, penalty in enumerate(penalties[1:], 1):
        ladder.raise_penalties(np.array([penalty, 0]))
        assert_close(answers(ladder, X[600:])[0], expected[rung], 1e-5)
        assert_close(ladder.export(0).energy / alone.export(rung).energy, np.ones(2), 1e-4)
        assert ladder.status[0] == alone.status[rung]
    assert ladder.status.tolist() == ["promoted", "ok"]
    assert ladder.samples_seen.tolist() == [600, 600]
    assert_close(answers(ladder, X[600:])[1], before[1], 0)
    assert_close(answers(untouched, X[600:]), before, 0)


@pytest.mark.parametrize("chunk", [120, 2])
def test_the_deviation_is_a_gaussian_processes(device, chunk):
    X, y = smooth_problem(200)
    new, X, y = 1.5 * X[120:], X[:120], y[:120]
    settings = {"kernel": "matern32", "penalty": [0.05, 0], "linear": LINEAR, "device": device}
    batch = KRLSBatch(WIDTH, [1e-6, "auto"], method=["ald", "tracker"], **settings)
    for start in range(0, 120, chunk):
        batch.update(X[start : start + chunk], y[start : start + chunk])
    mean, deviation = batch.predict(new, return_std=True)

    process = GaussianProcessRegressor(KERNEL, alpha=0.05, optimizer=None).fit(X, y)
    expected, latent = process.predict(new, return_std=True)
    power = y @ process.alpha_ / len(y)  # the most likely scale of the kernel
    assert_close(mean[0], expected, 1e-5)
    assert_close(deviation[0] / np.sqrt(power * (latent**2 + 0.05)), np.ones(80), 1e-4)
    assert (deviation[1] > 0).all()


def test_bounds_hold_with_a_small_dictionary_and_with_weights_that_sum_to_one(device):
    X, y = smooth_problem(1600, outputs=1)
    specs = specs_for([1e-4], 1, max_dictionary=40)
    for unit in 1, 1e-3:
        engine = create_engine(replace(specs, penalty=specs.penalty * unit), device)
        engine.train(engine.load(X, y, None, np.full(1600, unit)), Rows(0, 1000))
        mean, deviation = (answers(engine, X[1000:], how)[0] for how in ("predict", "predict_std"))
        assert 0.85 < np.mean(np.abs(mean - y[1000:]) < 1.645 * deviation) < 0.95


@pytest.mark.parametrize("chunk", [300, 3])
def test_weights_far_apart_promote_and_weights_alike_do_not(device, chunk):
    X, Y = smooth_problem(300, outputs=2)
    specs = specs_for([0], threshold=0.05)
    for weights, status in (np.logspace(-8, 0, 300), "promoted"), (np.full(300, 1e7), "ok"):
        engine = create_engine(specs, device)
        samples = engine.load(X, Y, None, weights)
        for start in range(0, 300, chunk):
            engine.train(samples, Rows(start, start + chunk))
        expected = closed_form(X, Y, weights, engine.export(0).dictionary, specs.ridge[0], 0, X)
        assert engine.status[0] == status
        assert_close(answers(engine, X)[0], expected, 1e-3)


@pytest.mark.parametrize("name", ["penalty", "linear"])
@pytest.mark.parametrize("value", [-1, np.nan, np.inf, "high", None, True])
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name} must be a finite number, 0 or more"):
        KRLSBatch(**{name: value})


def test_a_method_with_no_penalty_refuses_one_and_a_model_with_none_has_no_variance():
    with pytest.raises(ValueError, match=r"penalty is a setting of method 'ald'.*'tracker'"):
        KRLSBatch(penalty=0.1, method="tracker")
    batch = KRLSBatch(penalty=[0, 0.1])
    batch.update(*smooth_problem(9))
    with pytest.raises(ValueError, match="return_std needs a penalty"):
        batch.predict(np.zeros((1, 3)), return_std=True)
