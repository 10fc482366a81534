"""The direct solver's launches, operations, transfers and memory, and where "auto" takes it."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from gpu_krls import KRLS, KRLSBatch, NotEnoughMemoryError, SweepCV
from gpu_krls.engines.choice import create_engine
from gpu_krls.engines.direct.choice import Tasks, choose_direct
from gpu_krls.training.settings import specs_of
from tests.emulator import emulated_gpu
from tests.support import assert_close, smooth_problem

H200 = {"multiprocessors": 132, "memory": 2**36}


def create_model(max_dictionary, **settings):
    return KRLS(0.9, 1e-7, 1e-6, penalty=0.01, max_dictionary=max_dictionary, **settings)


def test_one_model_on_20000_rows_takes_at_most_300_launches():
    """CuPy's own operations count too."""
    X, y = smooth_problem(20_000, 8)
    with emulated_gpu(**H200) as cupy:
        model = create_model(1000, device="cuda").fit(X, y)
    assert model.dictionary_size_ == 1000
    assert cupy.launches.total() + cupy.operations.total() <= 300


def test_a_row_beyond_the_dictionary_takes_at_most_2_3_m_squared_operations():
    """The first two chunks have 1,536 rows and fill the dictionary. The third is counted."""
    with emulated_gpu(counted=True, **H200) as cupy:
        create_model(1000, device="cuda").fit(*smooth_problem(1536 + 64, 8))
    work = pd.DataFrame(cupy.work)
    third_chunk = work[(work["kernel"] == "gather_chunk").cumsum() == 3]
    third_chunk = third_chunk[(third_chunk["kernel"] == "unpack_factor").cumsum() == 0]
    multiplications = third_chunk[["float64", "float32"]].sum().sum() / 64
    assert 2 < 2 * multiplications / 1000**2 <= 2.3


@pytest.mark.parametrize(("cv", "output_count"), [("loo", 1), (2, 200)], ids=["loo", "targets"])
def test_nothing_of_rows_by_entries_is_downloaded(emulator, cv, output_count):
    X, Y = smooth_problem(900, outputs=output_count)
    model = KRLS(0.5, 1e-3, max_dictionary=100)
    grid = {"penalty": np.logspace(-3, 1, 5)}
    search = SweepCV(model, grid, cv=cv, refit=False, device="cuda").fit(X, Y)
    assert emulator.operations["eigh"]
    assert search.cv_results_["dictionary_size"].min() == 100
    assert sum(emulator.downloads) < 8 * 900 * 100 / 4


def test_long_deviations_and_many_outputs_take_few_launches(emulator):
    X, Y = smooth_problem(3000, outputs=70)
    batches = [KRLSBatch([1, 3], 0.1, penalty=0.1, device=name) for name in ("cuda", "cpu")]
    for batch in batches:
        batch.update(X[:200], Y[:200])
    emulator.launches.clear()
    actual, expected = (batch.predict(X, return_std=True) for batch in batches)
    assert_close(actual, expected, 1e-5)
    assert emulator.launches["predict"] == 0
    assert emulator.launches["multiply_outputs"] == emulator.launches["variance"] == 4


@pytest.mark.parametrize("cv", [3, "loo"])
def test_a_sweep_stays_within_the_memory_limit_of_a_gpu(cv):
    X, y = smooth_problem(1500)
    grid = {"width": [0.5, 1, 4], "penalty": [0.01, 1]}
    results = []
    peaks = []
    for limit in None, 2**21:
        model = KRLS(threshold=1e-2, max_dictionary=100, solver="direct", memory_limit=limit)
        with emulated_gpu() as cupy:
            search = SweepCV(model, grid, cv=cv, device="cuda").fit(X, y)
        results.append(search.cv_results_["rmse"])
        peaks.append(cupy.pool.peak)
    assert peaks[1] <= 2**21 < peaks[0] / 2
    assert_close(*results, 1e-10)


def test_a_fit_stays_within_the_memory_limit_of_the_cpu():
    X, y = smooth_problem(6000, 8)
    model = create_model(300, solver="direct", memory_limit=2**23, device="cpu").fit(X, y)
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2**22 < peak < 2**23


def test_too_little_memory_is_named_unless_the_recursion_may_serve(device):
    X, y = smooth_problem(1100, 8)
    model = create_model(200, memory_limit=2**21, device=device)
    assert model.fit(X, y).dictionary_size_ == 200
    with pytest.raises(NotEnoughMemoryError, match=r"direct solver needs .* MiB for a dictionary"):
        model.set_params(solver="direct").fit(X, y)


def choose_solvers(device, widths, row_count):
    X, y = smooth_problem(row_count, 8)
    engine = create_engine(
        specs_of({"width": widths, "max_dictionary": 600}, len(widths), 8, 1), device
    )
    start = np.zeros(len(widths), np.int64)
    tasks = Tasks(np.arange(len(widths)), start, start + row_count, is_kept=True)
    return choose_direct(engine, engine.load(X, y[:, None]), tasks, "auto").tolist()


def test_auto_goes_by_each_models_own_cost():
    assert choose_solvers("cpu", [1, 100], 20_000) == [True, False]
    assert choose_solvers("cpu", [1], 1200) == [False]
    with emulated_gpu(**H200):
        assert choose_solvers("cuda", [1], 20_000) == [True]
        assert choose_solvers("cuda", [1], 500) == [False]
    with emulated_gpu(float64_slowdown=64, **H200):
        assert choose_solvers("cuda", [1], 20_000) == [False]
