"""The benchmarks' own logic. Nothing here is timed."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier

from bench import (
    against,
    batches,
    calls,
    classifiers,
    dlib_peer,
    drift,
    files,
    forecasts,
    gpu,
    gpu_check,
    harness,
    interfaces,
    local_models,
    many,
    methods,
    rules,
    sweep_peers,
    tables,
    whole_calls,
)
from bench.checkout import Checkout
from bench.harness import Limits, Run, require_close
from bench.workloads import GPU_ONLY, WORKLOADS
from gpu_krls import AutoForecaster, Forecaster, MonteCarloSplit, SweepCV
from gpu_krls.datasets import mackey_glass
from gpu_krls.paper.cases import CASES, TrainAndTest
from tests.auto.examples import weekly_sales
from tests.support import ROOT, assert_close, shared_file


def test_the_matmul_peer_finds_the_same_errors():
    series, grid = mackey_glass(700), {"width": [0.5, 1], "threshold": [1e-3, 1e-1], "lags": [5]}
    search = SweepCV(Forecaster(scale=False, ridge=0), grid, cv=MonteCarloSplit(3)).fit(series)
    assert_close(gpu.matmul_sweep(np, search, series), search.cv_results_["rmse"], 1e-6)


@pytest.mark.parametrize("wrong", [0.1, np.nan])
def test_a_wrong_result_is_not_timed(wrong):
    with pytest.raises(AssertionError, match="not timed"):
        require_close("it", np.arange(9.0) + wrong, np.arange(9.0))


def test_the_gpu_sections_run(emulator, monkeypatch):
    monkeypatch.setattr(batches, "limits", lambda device: Limits(1, 1, 1))
    monkeypatch.setattr(batches, "setting", lambda case: (9, 1e-1, 0))
    run = Run("cuda", None, quick=True)
    assert next(batches.large_models(run))["m"] > 5
    assert len(list(gpu.tuning(run))) == 4
    assert {"project", "downdate"} < {row["work"] for row in gpu.profile(run)}


def test_every_workload_runs():
    run = Run("cpu", shared_file("data/nino34.long.data").parent, quick=True)
    rows = list(whole_calls.workloads(run))
    assert len(rows) == len(WORKLOADS) - len(GPU_ONLY)
    assert all(0 < row["result"] < np.inf for row in rows)
    (row,) = whole_calls.verified_grid(run)
    assert row["verification"].startswith("agrees")


def test_the_device_choice_is_set_beside_both_devices(emulator, monkeypatch):
    monkeypatch.setattr(whole_calls, "WORKLOADS", {"loo": WORKLOADS["leave-one-out"]})
    (row,) = whole_calls.device_choice(Run("cuda", None, quick=True))
    assert row["auto takes"] == "cpu"
    assert row["GPU's result over CPU's"] == pytest.approx(1)


def test_the_gpu_check_fails_where_there_is_no_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "bench.gpu_check", "--out", tmp_path / "log"]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 1
    versions, reason = (tmp_path / "log").read_text().splitlines()
    assert versions.startswith("Python 3")
    assert f"numpy {np.__version__}," in versions
    assert reason.startswith("No usable GPU")


BARE_MACHINE = """
import sys
sys.modules.update(dict.fromkeys("polars openpyxl pooch dask distributed nvtx filelock".split()))
from tests.emulator import emulated_gpu
(gpu := emulated_gpu()).__enter__()
"""


def test_the_gpu_tests_run_on_a_machine_that_lacks_the_optional_packages(tmp_path):
    (tmp_path / "bare_machine.py").write_text(BARE_MACHINE)
    step = next(step for step in gpu_check.steps(gpu_check._options([])) if step.name == "tests")
    command = [*step.command, "-p", "bare_machine", "-k", "give_device_arrays", "-n", "0"]
    paths = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "GPU_KRLS_REQUIRE_GPU": "1"}
    done = subprocess.run(command, cwd=ROOT, env=os.environ | paths, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "1 passed" in done.stdout


def test_a_missing_cublas_costs_only_the_limit(monkeypatch):
    def missing(*_, **__):
        raise ImportError("libcublas.so.13")

    arrays = {"ones": lambda _: np.ones(9), "copyto": np.copyto}
    cuda = SimpleNamespace(Device=lambda: SimpleNamespace(synchronize=lambda: None))
    arrays |= dict.fromkeys(["full", "empty"], lambda *_: None)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda, matmul=missing, **arrays))
    found = harness.limits.__wrapped__("cuda")
    assert np.isnan(found.seconds_for(1e9))
    assert found.bandwidth > 0


def test_a_step_of_the_gpu_check_that_hangs_is_stopped_and_starves_no_other(tmp_path, capsys):
    steps = [gpu_check.Step("hangs", ["sleep", "600"], 1), gpu_check.Step("ends", ["true"], 599)]
    steps.insert(0, gpu_check.Step("background", ["echo", "its output"], 0))
    with open(tmp_path / "log", "w") as log:
        assert not gpu_check.run_steps(steps, time.monotonic() + 60, log)
    verdicts = [line.split(" (")[0] for line in capsys.readouterr().out.splitlines()]
    assert verdicts == ["hangs: FAILED: out of time", "ends: passed", "background: passed"]
    assert "=== background\nits output\n" in (tmp_path / "log").read_text()


def test_the_gpu_check_takes_the_benchmarks_first_and_passes_on_its_folders(tmp_path):
    options = gpu_check._options(["--data", str(tmp_path), "--against", str(ROOT)])
    steps = {step.name: step for step in gpu_check.steps(options)}
    assert list(steps)[:4] == ["benchmark", "workloads", "against", "tests"]
    assert str(tmp_path) in steps["benchmark"].command
    assert str(ROOT) in steps["against"].command
    assert steps["tests"].environment == {"GPU_KRLS_DATA": str(tmp_path)}
    assert "--report-api-errors no" in " ".join(steps["memcheck"].command)
    assert steps["memcheck"].environment == {"GPU_KRLS_NO_POOL": "1"}


def test_tests_find_their_files_in_a_data_folder(tmp_path, monkeypatch):
    (tmp_path / "kafbox_drift.csv").touch()
    monkeypatch.setenv("GPU_KRLS_DATA", str(tmp_path))
    assert shared_file("expected/kafbox_drift.csv") == tmp_path / "kafbox_drift.csv"


def test_another_checkout_runs_its_own_code(tmp_path):
    (tmp_path / "gpu_krls").mkdir()
    (tmp_path / "gpu_krls/__init__.py").write_text("__version__ = 'other'")
    with Checkout(tmp_path) as other:
        assert other.submit(eval, "__import__('gpu_krls').__version__", {}).result() == "other"
    with pytest.raises(ValueError, match="no checkout"):
        Checkout(tmp_path / "gpu_krls")


def test_the_work_that_is_timed_beside_another_checkout_runs_on_the_kernels(emulator, monkeypatch):
    monkeypatch.setattr(batches, "setting", lambda case: (9, 1e-1, 0))
    monkeypatch.setattr(batches, "STREAM_SETTING", (2, 1e-1, 0))
    works = dict(against._works(Run("cuda", None, quick=True)))
    for label in "256 large models", "10,000 streams":
        results, sizes = works[label]()()
        assert np.isfinite(results).all()
        assert sizes.min() > 0


def test_the_tables_are_scored_against_the_first_contender(monkeypatch):
    own = tables.contenders("cpu")
    monkeypatch.setattr(
        tables, "contenders", lambda device: {"LightGBM": own["linear"], "KRLS()": own["KRLS()"]}
    )
    run = Run("cpu", shared_file("data/nino34.long.data").parent, quick=True)
    linear, kernel = (row["× LightGBM's RMSE"] for row in tables.tables(run))
    assert kernel < 0.8 < linear == 1
    assert next(tables.ladder(run))["× one penalty"] > 0


def test_the_classifiers_are_scored_on_the_same_folds(monkeypatch):
    monkeypatch.setattr(classifiers, "_fit_lightgbm", lambda X, y: DummyClassifier().fit(X, y))
    iris, summary = classifiers.classifiers(Run("cpu", None, quick=True))
    assert min(iris["KRLS accuracy"], summary["SVC accuracy"]) > 0.9
    assert summary["LightGBM log loss"] == pytest.approx(np.log(3), 0.01)


def test_a_jump_shows_as_the_largest_step_along_a_line():
    X = np.random.default_rng(0).normal(size=(50, 2))
    staircase = SimpleNamespace(predict=lambda rows: np.floor(rows[:, 0]))
    plane = SimpleNamespace(predict=lambda rows: rows[:, 0])
    assert local_models.measure_largest_step(staircase, X) == 1
    assert local_models.measure_largest_step(plane, X) < 0.01


def test_every_method_with_a_budget_is_measured():
    run = Run("cpu", None, quick=True)
    names = ["sliding_window", "fixed_budget", "tracker", "extended"]
    assert [row["work"].split()[-1] for row in drift.budgets(run)] == names
    assert {f"{name} in float32" for name in names} <= next(drift.narrow_budgets(run)).keys()


def test_the_methods_are_compared_in_one_batch():
    rows = {row["method"]: row for row in methods.methods(Run("cpu", None, quick=True))}
    assert [row["least m"] for row in rows.values()] == [100] * 7
    assert rows["sliding_window"]["at the end"] < 0.5 * rows["ald"]["at the end"]
    assert len(list(methods.detail(Run("cpu", None, quick=True)))) == 3


def test_ids_targets_and_leave_one_out_are_set_beside_their_peers():
    run = Run("cpu", None, quick=True)
    for section in many.targets, many.leave_one_out:
        assert all(row["RMSE"] < 1 for row in section(run))
    X, y, new, truth = many.machines(2, 2, False, 60)
    assert np.std(many._loop_of_searches(X, y, new) - truth) < 0.6


def test_the_forecasts_are_scored_by_mase():
    y = np.array([1.0, 5, 2, 7, 3, 9])
    one = forecasts.Collection("one", [y], np.array([[4.0, 11, 6]]), 2, "MS")
    assert_close(one.seasonal_naive(), [[3, 9, 3]], 0)
    assert one.mase(one.seasonal_naive()) == 2 / 1.5


@pytest.mark.parametrize("rule", rules.RULES)
def test_every_rule_can_be_switched_off(rule):
    with rules.without(rule):
        found = AutoForecaster(3).fit(weekly_sales(60)).predict_interval()
    assert np.isfinite(found).all(axis=None)


def test_a_rule_that_is_switched_off_shows_in_the_scores():
    y = weekly_sales(107).to_numpy() + 99 * (np.arange(107) > 95)
    sets = [forecasts.Collection("one", [y[:100]], y[None, 100:], 7, "D")]
    with rules.without("level shifts"):
        worse = float(rules.scores(sets, "cpu")["MASE"])
    assert worse > 1.1 * float(rules.scores(sets, "cpu")["MASE"])


def test_the_command_and_python_are_timed_on_the_same_forecast(monkeypatch):
    monkeypatch.setattr(files, "in_fresh_process", lambda *_: 0.0)
    (row,) = files.files(Run("cpu", None, quick=True))
    assert row["work"].startswith("60 series")


def test_every_python_call_that_is_timed_runs():
    for job in calls.jobs(quick=True, rounds=1):
        if not job.label.startswith(("KRLS()", "SweepCV")):  # They take seconds.
            assert np.isfinite(job.make()()).all(), job.label


def test_work_that_differs_from_another_checkouts_is_not_timed():
    secret = partial(eval, "int.from_bytes(__import__('os').urandom(4))", {})
    same, different = (calls.Job("it", partial(partial, work)) for work in (int, secret))
    rows = interfaces._timed(Run("cpu", None, True, str(ROOT)), [same, different])
    assert "× the other checkout" in next(rows)
    with pytest.raises(AssertionError, match="Not equal"):
        next(rows)


def test_the_sweeps_peers_are_given_our_rows_and_find_as_good_a_model():
    grid = {"width": [0.5, 4], "threshold": [1e-3], "lags": [2, 7]}
    case = replace(CASES["mackey-glass"], grid=grid, n_train=900, n_test=100, n_sweep=600)
    case = replace(
        case, min_train=300, n_validation=100, paper=case.paper._replace(dictionary_size=200)
    )
    data, search = case.load(), case.search(n_splits=3)
    rows = sweep_peers.swept_rows(case, data, 7)
    assert (rows.y[-1], rows.test_y[0]) == (data[599], data[900])
    for peer in sweep_peers.ours, sweep_peers.ours_with_a_penalty, sweep_peers.nystroem:
        assert np.std(peer(case, data, search) - rows.test_y) < 0.02


def test_dlib_continues_a_pass_only_where_the_splits_allow(monkeypatch):
    class Counting:
        def __init__(self):
            passes.append([])

        def update(self, X, y):
            passes[-1].extend(y)

        def predict(self, X):
            return X[:, 0] + 2

    passes, y = [], np.arange(9)
    monkeypatch.setattr(dlib_peer, "Dlib", Counting)
    splits = [(y[:3], y[3:5]), (y[:5], y[5:]), (y[2:], y[:2])]
    assert sweep_peers.dlib_error(TrainAndTest(y[:, None], y, None, None), splits) == 4
    assert passes == [[0, 1, 2, 3, 4], [2, 3, 4, 5, 6, 7, 8]]
