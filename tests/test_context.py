"""A runner uploads each array once, reuses its engines, and accepts tables that are on a GPU."""

import weakref
from dataclasses import replace

import numpy as np
import pytest

from gpu_krls import KRLS
from gpu_krls.engines.cost import Workload
from gpu_krls.engines.interface import Rows
from gpu_krls.engines.store import ModelStore
from gpu_krls.training.context import MAX_CACHED_ARRAYS
from gpu_krls.training.jobs import Data, Jobs, Wanted
from gpu_krls.training.passes import Passes
from gpu_krls.training.runner import ReferenceRunner, Runner
from gpu_krls.training.settings import specs_of
from tests.emulator import emulated_gpu
from tests.support import assert_close, smooth_problem

ROW_COUNT = 301  # No other array has the size of such a table.


def create_data(seed=0, input_count=3):
    X, y = smooth_problem(ROW_COUNT, input_count, seed=seed)
    return Data(X, y[:, None].copy(), np.arange(ROW_COUNT)[::-1].copy(), np.empty(0))


def create_jobs(data, widths=(1, 2), test_count=9, is_online=False):
    columns = {"width": list(widths), "penalty": 0.1, "threshold": 0.01}
    specs = specs_of(columns, len(widths), data.X.shape[1], 1)
    start = np.zeros(len(widths), int)
    return Jobs.staged(data, specs, start, 40, 30, 30 + test_count, is_online)


def create_engine(runner):
    return runner.engine(specs_of({"width": 1}, 1, 3, 1), "mixed", lambda: Workload(0, 0))


def move_to_gpu(cupy, jobs):
    data = jobs.data._replace(X=cupy.asarray(jobs.data.X), Y=cupy.asarray(jobs.data.Y))
    return replace(jobs, data=data)


@pytest.fixture
def created_engines(monkeypatch):
    engines = []
    initialize = ModelStore.__init__

    def record_engine(engine, *arguments):
        engines.append(engine)
        initialize(engine, *arguments)

    monkeypatch.setattr(ModelStore, "__init__", record_engine)
    return engines


def test_batches_and_a_kept_engine_share_one_upload_of_each_array(emulator):
    data = create_data()
    runner = Runner("cuda")
    runner.run(create_jobs(data))
    runner.run(create_jobs(data._replace(Y=-data.Y), (3, 4, 5)))
    engine = create_engine(runner)
    samples = runner.load(engine, data.X, data.Y, data.rows)
    assert emulator.uploads.count(data.X.nbytes) == 1
    assert emulator.uploads.count(data.Y.nbytes) == 3  # Y, −Y and the index
    engine.train(samples, Rows(0, 20))
    assert_close(engine.export(0).dictionary[0], data.X[-1], 0)


def test_each_of_two_gpus_gets_one_upload():
    data = create_data()
    with emulated_gpu(devices=2) as cupy:
        runner = Runner("cuda:0,cuda:1")
        results = [runner.run(create_jobs(data)).predictions for _ in range(3)]
        assert cupy.uploads.count(data.X.nbytes) == len(runner.used) == 2
        results.append(runner.run(move_to_gpu(cupy, create_jobs(data))).predictions)
    for predictions in results:
        assert_close(predictions, ReferenceRunner().run(create_jobs(data)).predictions, 1e-5)


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_cache_keeps_neither_a_dead_array_nor_its_copy(device, order):
    runner = Runner(device)
    X = np.ones((50, 3), order=order)
    references = [weakref.ref(X), weakref.ref(runner.load(create_engine(runner), X, None).X)]
    del X
    assert [reference() for reference in references] == [None, None]


def test_the_cache_is_bounded_and_is_freed_with_its_runner(emulator):
    runner = Runner("cuda")
    engine = create_engine(runner)
    tables = [np.full((64, 4), float(index)) for index in range(3 * MAX_CACHED_ARRAYS)]
    initial_bytes = emulator.pool.used
    for X in tables:
        assert_close(engine.to_host(runner.load(engine, X, None).X), X, 0)
    assert emulator.pool.used - initial_bytes == MAX_CACHED_ARRAYS * X.nbytes
    del runner
    assert emulator.pool.used == initial_bytes


def test_cached_arrays_are_evicted_when_an_upload_runs_out_of_memory(emulator):
    runner = Runner("cuda")
    engine = create_engine(runner)
    tables = np.zeros((1000, 3)), np.ones((1000, 3))
    emulator.pool.limit = emulator.pool.used + 30_000
    for X in tables:
        assert_close(engine.to_host(runner.load(engine, X, None).X), X, 0)


def test_joined_jobs_share_the_arrays_that_their_parts_share():
    data = create_data()
    reordered = data._replace(rows=np.arange(60), weights=np.linspace(1, 2, 60))
    parts = [create_jobs(data), create_jobs(reordered), create_jobs(data, (3,))]
    joined = Jobs.join(parts)
    assert joined.data.X is data.X
    assert joined.data.Y is data.Y
    assert len(joined.data.rows) == ROW_COUNT + 60
    assert Jobs.join(parts[::2]).data is data
    parts.insert(1, create_jobs(create_data(1, 2)))
    joined = Jobs.join(parts)
    assert len(joined.data.X) == 2 * ROW_COUNT
    expected = np.vstack([ReferenceRunner().run(part).predictions for part in parts])
    assert_close(Runner("cpu").run(joined).predictions, expected, 1e-5)


def test_a_shared_table_does_not_count_against_the_size_of_a_batch(created_engines):
    data = create_data(input_count=20)
    parts = [(index, create_jobs(data)) for index in range(6)]
    results = list(Runner("cpu").map(parts, n_bytes=data.X.nbytes))
    assert [key for key, _ in results] == list(range(6))
    assert len(created_engines) == 2  # for the first part, and for all others


@pytest.mark.parametrize(
    ("output_request", "solver", "job_options"),
    [
        (Wanted(), "recursive", {}),
        (Wanted("errors"), "direct", {}),
        (Wanted("errors"), "auto", {"is_online": True}),
        (Wanted("fed back", 3), "auto", {"test_count": 1}),
        (Wanted(leaves_out=True, has_gaps=True), "auto", {}),
    ],
)
def test_a_table_on_the_gpu_gives_the_same_results_and_is_not_downloaded(
    emulator, output_request, solver, job_options
):
    parts = [create_jobs(create_data(seed, 2 + seed), **job_options) for seed in range(2)]
    if output_request.has_gaps:
        parts[0].data.Y[-20] = np.nan
    expected = Runner("cpu", solver=solver).run(Jobs.join(parts), output_request)
    jobs = Jobs.join([parts[0], move_to_gpu(emulator, parts[1])])
    actual = Runner("cuda", solver=solver).run(jobs, output_request)
    assert max(emulator.downloads) < 8 * ROW_COUNT
    np.testing.assert_allclose(actual.squared, expected.squared, 1e-4)
    np.testing.assert_allclose(actual.predictions, expected.predictions, atol=1e-5)


def test_a_cost_estimate_downloads_only_its_pilot_rows(emulator):
    X, y = smooth_problem(3000)
    data = Data(X, y[:, None], np.arange(3000), np.empty(0))
    jobs = replace(create_jobs(data), stop=np.full(2, 3000))
    device_data = move_to_gpu(emulator, jobs).data
    passes = Passes.of(jobs)
    assert passes.workload(device_data, Wanted()) == passes.workload(data, Wanted())
    assert 0 < sum(emulator.downloads) < X.nbytes / 5


@pytest.mark.parametrize("consumer", ["reference", "checkpoint", "cpu"])
def test_work_on_the_host_downloads_a_table_once(emulator, tmp_path, consumer):
    host_jobs = create_jobs(create_data())
    jobs = move_to_gpu(emulator, host_jobs)
    runner = {
        "reference": ReferenceRunner(),
        "checkpoint": Runner("cuda", checkpoint=tmp_path),
        "cpu": Runner("cpu"),
    }[consumer]
    expected = ReferenceRunner().run(host_jobs).predictions
    for _ in range(2):
        assert_close(runner.run(jobs).predictions, expected, 1e-5)
    assert emulator.downloads.count(host_jobs.data.X.nbytes) == 1


def test_waves_of_both_solvers_use_one_engine(created_engines):
    jobs = create_jobs(create_data(), np.linspace(1, 3, 6))
    jobs = replace(jobs, is_online=np.arange(6) < 3)
    outcomes = Runner("cpu", 2**20, solver="direct").run(jobs)
    assert len(created_engines) == 1
    assert_close(outcomes.predictions, ReferenceRunner().run(jobs).predictions, 1e-5)


def test_a_default_fit_takes_few_engines_uploads_and_launches(emulator, created_engines):
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 4))
    y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.1 * random.normal(size=200)
    KRLS(device="cuda").fit(X, y)
    assert emulator.launches["evidence"] > 20
    assert len(created_engines) <= 4
    assert emulator.uploads.count(X.nbytes) == 1
    kernel_count = emulator.launches.total() + emulator.operations.total()
    assert kernel_count + len(emulator.uploads) <= 700
