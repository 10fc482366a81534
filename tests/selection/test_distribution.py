"""Sweeps that span devices and workers, and that survive faults."""

import errno
import os
import pickle
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from bench.many import machines, noisy_targets
from gpu_krls import KRLS, Forecaster, MonteCarloSplit, SweepCV
from gpu_krls.datasets import mackey_glass
from gpu_krls.training import runner, workers
from gpu_krls.training.runner import deal
from tests.emulator import emulated_gpu
from tests.support import ROOT, assert_close, long_table, smooth_problem, waves

GRID = {"width": [1, 2, 3, 4], "threshold": [1e-1, 1e-2, 1e-3], "lags": [3, 4, 5, 6]}


def sweep(n=600, grid=GRID, **options):
    search = SweepCV(Forecaster(), grid, cv=MonteCarloSplit(4), refit=False, **options)
    return search.fit(mackey_glass(n))


def assert_same(search, expected):
    for key in "split0_test_score", "mean_test_score", "dictionary_size":
        assert_close(search.cv_results_[key], expected.cv_results_[key], 0)


@pytest.fixture
def passes_run(monkeypatch):
    counts, run_passes = [], runner.run_passes

    def counting(data, passes, *rest, **options):
        counts.append(len(passes))
        return run_passes(data, passes, *rest, **options)

    monkeypatch.setattr(runner, "run_passes", counting)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    return counts


def test_shards_have_about_equal_cost():
    costs = np.random.default_rng(0).lognormal(size=200)
    shards = deal(costs, 7)
    assert sorted(np.concatenate(shards)) == list(range(200))
    assert np.ptp([costs[shard].sum() for shard in shards]) < 0.02 * costs.sum() / 7


def test_two_gpus_of_one_host_share_a_sweep():
    X, y = smooth_problem(150)
    with emulated_gpu(devices=2) as cupy:
        one, two = (
            SweepCV(KRLS(), {"width": [1, 2, 3]}, cv=2, device=d).fit(X, y)
            for d in ("cuda:0", "cuda:0,cuda:1")
        )
    assert_same(two, one)
    assert two.device_ == "cuda:0, cuda:1"
    assert cupy.launches_by_device[1] > 20


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("dask.distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    sweep(300)  # Fills the compiler's cache for the workers.
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_a_dask_cluster_gives_the_same_results(client):
    search = sweep(client=client)
    assert_same(search, sweep())
    assert search.device_.startswith("dask")
    table = long_table(waves([80, 90, 100]))
    local, spread = (
        SweepCV(Forecaster(), GRID, per_series=True, client=c).fit(table) for c in (None, client)
    )
    assert spread.series_params_ == local.series_params_


@pytest.mark.parametrize(("device", "n_shards"), [("cuda:0", 2), ("cpu", 12)])
def test_a_gpu_worker_gets_its_share_of_a_small_sweep_as_one_batch(
    client, monkeypatch, device, n_shards
):
    submit, shards = client.submit, []

    def answering(function, *arguments, **options):
        if function is workers.workers_device:
            return submit(str, device)
        if function is workers._run_on_worker:
            shards.append(len(arguments[2]))
        return submit(function, *arguments, **options)

    monkeypatch.setattr(client, "submit", answering)
    sweep(client=client)
    assert (len(shards), sum(shards)) == (n_shards, 48)


def test_a_worker_takes_its_gpu_for_any_shard(emulator):
    assert workers.workers_device("auto") == "cuda:0"


def test_a_worker_killed_partway_changes_nothing(client):
    victims = list(client.run(os.getpid).values())[:1]

    def kill_once(share):
        if share > 0 and victims:
            assert share < 0.9
            os.kill(victims.pop(), signal.SIGKILL)

    assert_same(sweep(3000, client=client, progress=kill_once), sweep(3000))
    assert not victims


def test_a_second_run_does_only_the_rest(tmp_path, passes_run):
    def interrupt(share):
        if share > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(checkpoint=tmp_path, progress=interrupt)
    finished = sum(passes_run[:-1])
    passes_run.clear()
    resumed = sweep(checkpoint=tmp_path)
    assert 0 < sum(passes_run) == 48 - finished < 48
    assert_same(resumed, sweep())


def test_a_checkpoint_from_other_data_or_settings_is_refused(tmp_path):
    sweep(checkpoint=tmp_path)
    for other in {"n": 601}, {"grid": GRID | {"width": [1, 2, 3, 5]}}:
        with pytest.raises(ValueError, match="other data, splits or settings"):
            sweep(checkpoint=tmp_path, **other)


def test_a_half_written_shard_is_done_again(tmp_path, passes_run):
    expected = sweep(checkpoint=tmp_path)
    damaged = min(tmp_path.iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-200])
    passes_run.clear()
    with pytest.warns(UserWarning, match="damaged"):
        assert_same(sweep(checkpoint=tmp_path), expected)
    assert len(passes_run) == 1


def test_a_full_disk_is_named_and_loses_nothing(tmp_path, monkeypatch, passes_run):
    def fill_up(descriptor):
        if len(passes_run) > 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        with pytest.raises(OSError, match="cannot be written: No space left"):
            sweep(checkpoint=tmp_path)
    assert [file.suffix for file in tmp_path.iterdir()] == [".shard"] * 2
    assert_same(sweep(checkpoint=tmp_path), sweep())


def test_a_sweep_killed_at_random_moments_resumes_to_the_same_result(tmp_path):
    grid = GRID | {"ridge": ["auto", 1e-4, 1e-5]}
    expected, random = sweep(2500, grid), np.random.default_rng(0)
    script = (
        # A background job inherits an ignored SIGINT.
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"from {__name__} import sweep; sweep(2500, {grid}, checkpoint={str(tmp_path)!r})"
    )
    for stop in signal.SIGKILL, signal.SIGINT, signal.SIGKILL:
        before = len(list(tmp_path.glob("*.shard")))
        environment = os.environ | {"OMP_NUM_THREADS": "2"}
        with subprocess.Popen(
            [sys.executable, "-c", script], cwd=ROOT, env=environment, stderr=subprocess.DEVNULL
        ) as process:
            while len(list(tmp_path.glob("*.shard"))) == before and process.poll() is None:
                time.sleep(0.002)
            time.sleep(random.uniform(0, 0.1))
            process.send_signal(stop)
        assert process.returncode == -stop
    assert_same(sweep(2500, grid, checkpoint=tmp_path), expected)


def test_a_sweep_from_a_cluster_is_pickled_without_its_client(client):
    search = sweep(300, client=client)
    assert_same(again := pickle.loads(pickle.dumps(search)), search)
    assert (again.client, search.client) == (None, client)


def test_an_address_is_no_client_and_a_file_no_checkpoint(tmp_path):
    with pytest.raises(ValueError, match="running Dask Client"):
        sweep(300, client="scheduler")
    (file := tmp_path / "sales.csv").write_text("mine")
    with pytest.raises(ValueError, match="a checkpoint is a folder"):
        sweep(300, checkpoint=file)
    assert file.read_text() == "mine"


@pytest.mark.parametrize("kind", ["ids", "targets", "loo"])
def test_a_cluster_and_a_checkpoint_serve_ids_targets_and_leaving_out(kind, client, tmp_path):
    X, y = machines(6, 2, True, 40)[:2] if kind == "ids" else noisy_targets(60, 2, 40)[:2]
    model = KRLS(id_col="id") if kind == "ids" else KRLS(1.0)
    own = {"ids": {"per_series": True}, "targets": {"per_target": True}, "loo": {"cv": "loo"}}[kind]
    local, *others = (
        SweepCV(model, {"penalty": [1e-3, 0.1]}, **own, **where).fit(X, y)
        for where in ({}, {"client": client}, *[{"checkpoint": tmp_path}] * 2)
    )
    assert others[0].device_.startswith("dask")
    assert others[2].device_ == "the checkpoint"
    for other in others:
        np.testing.assert_allclose(other.cv_results_["rmse"], local.cv_results_["rmse"], 1e-6)
        np.testing.assert_allclose(other.predict(X), local.predict(X), 1e-6)


def test_an_array_that_batches_share_is_sent_to_the_cluster_once(client, monkeypatch):
    submit = client.submit
    sent_arrays = []
    task_names = []

    def record_submit(function, *arguments, **options):
        sent_arrays.extend(value for value in arguments if isinstance(value, np.ndarray))
        task_names.append(function.__name__)
        return submit(function, *arguments, **options)

    monkeypatch.setattr(client, "submit", record_submit)
    X, y = smooth_problem(90)
    SweepCV(KRLS(), {"kernel": ["gaussian"]}, cv=2, client=client, refit=False).fit(X, y)
    assert task_names.count("_run_on_worker") > 10
    assert len(sent_arrays) <= 8  # the fields of Data, for the tuner and for the folds
