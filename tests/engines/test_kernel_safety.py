"""Every kernel runs with each memory access checked, and in three orders of threads."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from gpu_krls import KRLSBatch, ModelFailedWarning
from gpu_krls.engines.choice import create_engine
from gpu_krls.engines.cuda.engine import CudaEngine
from gpu_krls.engines.cuda.programs import FILES, TENSOR_GEOMETRY, Geometry, program
from gpu_krls.engines.direct.fit import fit_models
from gpu_krls.engines.interface import QUESTION, Rows
from gpu_krls.engines.kinds import METHODS
from gpu_krls.training.settings import specs_of
from tests.emulator import emulated_gpu
from tests.emulator.build import kernel_names
from tests.emulator.device import ORDERS
from tests.support import smooth_problem


def exercise_direct_solver():
    """Two chunks that both admit, unlike sizes, weights, many outputs and long predictions."""
    X, Y = smooth_problem(600, outputs=9)
    X[:512] *= 0.3
    columns = {"width": [1, 3], "threshold": 0.05, "penalty": [1e-3, 1e7], "max_dictionary": 70}
    engine = create_engine(specs_of(columns, 2, 3, 9), "cuda")
    samples = engine.load(2 * X, Y, None, np.arange(600) % 4)
    fit_models(engine, samples, Rows(0, np.array([600, 20])), "direct")
    assert engine.status.tolist() == ["ok", "promoted"]
    assert engine.dictionary_size[0] == 70
    rows = Rows(0, np.array([230, 5]), 0, np.array([0, 230]))
    return [*engine.answers(samples, rows, (235, 9), True), engine.error_sums(samples, rows)]


def exercise_tensor_cores():
    X, y = smooth_problem(150)
    return [*exercise_direct_solver(), KRLSBatch(0.7, device="cuda").update(X, y)]


def exercise_every_path():
    """Growth, promotion, failure, masks, short blocks, outputs, streams, budgets, scores,
    weights, questions, ladders, variances and the direct solver."""
    X, Y = (np.stack([part] * 4) for part in smooth_problem(215, outputs=5))
    X[1] = np.linspace(0, 5, 215)[:, None]
    X[2, 70] = 1e200
    mask = np.ones((4, 215), bool)
    mask[3, ::3] = False
    batch = KRLSBatch(
        width=[0.5, 1, 2, 1],
        threshold=[1e-2, 1e-5, 1e-2, 1e-2],
        ridge=["auto", 0, "auto", 0.1],
        kernel=["gaussian", "gaussian", "polynomial", "matern52"],
        max_dictionary=[300, 5, 300, 16],
        device="cuda",
    )
    with pytest.warns(ModelFailedWarning):
        results = [batch.update(X[:, :210], Y[:, :210], mask[:, :210])]
    results += [batch.update(X[:, 210:], Y[:, 210:]), batch.predict(X[0, :20])]
    assert batch.status.tolist() == ["ok", "promoted", "failed", "ok"]
    assert batch.dictionary_size[0] > 128

    results.append(KRLSBatch(0.5, 0.3, device="cuda").update(X[0, :70], np.tile(Y[0, :70], 4)))

    # One model is past its first samples, which take another kernel, while the other is not.
    mixed_ages, rows = KRLSBatch(1.0, 0.3, n_models=2, device="cuda"), np.arange(600) % 215
    mixed_ages.update(X[0, rows], Y[0, rows], np.arange(600) < np.array([[600], [9]]))
    results.append(mixed_ages.update(1.5 * X[0, :30], Y[0, :30]))

    specs = specs_of(
        {"width": 0.7, "penalty": [1e-3, 0.1], "linear": 2, "max_dictionary": 70}, 2, 3, 5
    )
    engine, starts = create_engine(specs, "cuda"), np.array([0, 70])
    samples, std = engine.load(X[0], Y[0], None, np.arange(215) % 4 - 1), engine.new_results(140)
    for rows in Rows(0, 30), Rows(30, 38), Rows(38, 140), Rows(140, 144):
        engine.train(samples, rows)
    engine.raise_penalties(np.array([1e6, 0.1]))
    engine.predict_std(engine.load(X[0]), Rows(0, 70, 0, starts), std)
    assert engine.status.tolist() == ["promoted", "ok"]
    results.append(engine.to_host(std))

    specs = specs_of({"width": 1, "threshold": -0.05, "ridge": 0.1, "kernel": "manhattan"}, 1, 3, 5)
    engine = create_engine(replace(specs, squash=np.ones((1, 3))), "cuda")
    results.append(engine.evidence(engine.load(X[0], Y[0]), Rows(0, 131)))

    results += exercise_direct_solver()

    every = KRLSBatch(max_dictionary=15, method=[*METHODS], device="cuda")
    results += every.update(X[0, :30], Y[0, :30], return_novelty=True)
    for some in every.select([3, 6]), KRLSBatch(penalty=0.1, device="cuda"):
        for rows in slice(30, 50), slice(50, 53):
            results += some.update(X[0, rows], Y[0, rows], return_std=True)
    # Their dictionaries outgrow their first memory, and a thread block's threads.
    growing = KRLSBatch(0.3, method=["knlms", "quantized"], max_dictionary=131, device="cuda")
    results += [growing.update(X[0, :145], Y[0, :145]), growing.predict(X[0, :3])]
    specs = specs_of({"width": 0.5, "method": "tracker", "max_dictionary": 131}, 1, 3, 5)
    engine = create_engine(specs, "cuda")
    weights = np.where(np.arange(215) % 70, 1, QUESTION)
    samples, std = engine.load(X[0], Y[0], None, weights), engine.new_results(3)
    engine.train(samples, Rows(0, 137))
    engine.predict_std(samples, Rows(0, 3), std)
    return [*results, engine.to_host(std), engine.error_sums(samples, Rows(0, 135)) / 135]


def test_no_race_or_overrun():
    with emulated_gpu(checked=True) as cupy:
        exercise_every_path()
    sources = (program(name, "mixed", False, Geometry()).source for name in FILES)
    assert set(cupy.launches) - {"probe"} == set(kernel_names("".join(sources)))


@pytest.mark.parametrize("multiprocessors", [0, 132], ids=["square tiles", "thin tiles"])
def test_tensor_cores_have_no_race_or_overrun_and_give_the_scalar_results(multiprocessors):
    options = {"checked": True, "tensor_cores": True, "multiprocessors": multiprocessors}
    with (
        emulated_gpu(**options) as cupy,
        mock.patch.object(CudaEngine, "geometry", TENSOR_GEOMETRY),
    ):
        actual = exercise_tensor_cores()
    assert cupy.launches["check_real"] == cupy.launches["check_gain"] > 0
    with emulated_gpu():
        for result, expected in zip(actual, exercise_tensor_cores(), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)


def test_the_order_of_threads_changes_no_bit():
    outcomes = []
    for order in ORDERS:
        with emulated_gpu(order=order):
            outcomes.append([result.tobytes() for result in exercise_every_path()])
    assert outcomes[0] == outcomes[1] == outcomes[2]


@pytest.mark.gpu
def test_a_gpu_repeats_its_results_to_the_bit():
    first, second = ([result.tobytes() for result in exercise_every_path()] for _ in range(2))
    assert first == second
