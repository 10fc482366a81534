"""The CPU engine's threads, scratch memory and compiled code."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from gpu_krls import KRLS, KRLSBatch, SweepCV
from gpu_krls.engines.cpu import store, team
from gpu_krls.engines.cpu.threads import using_threads
from tests.support import ROOT, assert_close, smooth_problem


@pytest.mark.parametrize(
    ("settings", "n_outputs"),
    [({}, 1), ({"penalty": 1e-2}, 3), ({"precision": "double"}, 1), ({}, 20)],
)
def test_threads_that_share_a_model_give_the_same_bits(monkeypatch, settings, n_outputs):
    X, Y = smooth_problem(1500, 3, n_outputs)
    boards, board = [], team.Board
    monkeypatch.setattr(team, "Board", lambda count: boards.append(count) or board(count))

    def trained(n_threads):
        batch = KRLSBatch(0.45, 1e-2, device="cpu", **settings)
        with using_threads(n_threads):
            return batch.update(X, Y), *vars(batch.state()).values()

    alone = trained(1)
    assert not boards
    for n_threads in 2, 3:
        for found, expected in zip(trained(n_threads), alone, strict=True):
            np.testing.assert_array_equal(found, expected)
    assert max(boards) == 3


@pytest.mark.parametrize("grid", [{"width": [0.4, 0.8, 1.6]}, {"penalty": [1e-3, 1e-2, 1]}])
def test_a_sweep_gives_the_same_bits_on_any_number_of_threads(grid):
    model, data = KRLS(0.4, 1e-2, max_dictionary=300, device="cpu"), smooth_problem(900)
    one, three = (SweepCV(model, grid, cv=2, refit=False, n_jobs=n).fit(*data) for n in (1, 3))
    assert_close(one.cv_results_["rmse"], three.cv_results_["rmse"], 0)


def test_what_an_earlier_call_left_in_scratch_memory_changes_nothing(monkeypatch):
    X, y = smooth_problem(700)

    def results():
        methods, penalties = ["ald", "tracker"], [1e-3, 0]
        batch = KRLSBatch(0.8, method=methods, penalty=penalties, device="cpu")
        online = [batch.update(X[:690], y[:690]), batch.update(X[690:693], y[690:693])]
        return np.hstack([*online, *batch.predict(X, return_std=True)])

    def poisoned(engine, n_threads=1):
        memory = scratch(engine, n_threads)
        memory[:] = 0xFF
        return memory

    expected, scratch = results(), store.CpuStore._scratch
    monkeypatch.setattr(store.CpuStore, "_scratch", poisoned)
    assert np.isfinite(expected).all()
    assert_close(results(), expected, 0)


def test_a_read_only_installation_compiles_once(tmp_path):
    package = shutil.copytree(
        ROOT / "gpu_krls", tmp_path / "gpu_krls", ignore=shutil.ignore_patterns("__pycache__")
    )
    (package / "engines/cpu/__pycache__").touch()  # Permissions would not stop root.
    code = """
import numpy as np
from gpu_krls.engines.cpu.loops import assign
from gpu_krls.engines.table import MODEL
assign(table := np.zeros(1, MODEL), np.arange(1), np.array([[0, 7, 0, 0]]), False)
print(table["stop"][0], len(assign.stats.cache_hits))
"""

    def run(home):
        environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
        options = {"cwd": tmp_path, "env": environment | {"HOME": str(home)}, "text": True}
        return subprocess.run([sys.executable, "-c", code], capture_output=True, **options)

    assert [run(tmp_path / "home").stdout for _ in range(2)] == ["7 0\n", "7 1\n"]
    assert run("/dev/null/home").stderr.count("Set NUMBA_CACHE_DIR") == 1


CAPPED = """
import resource, numpy as np, psutil, pytest
from gpu_krls import KRLSBatch, NotEnoughMemoryError
X = np.random.default_rng(0).normal(size=(600, 3))
KRLSBatch(0.01, n_models=4).update(X, X[:, 0])
limit = psutil.Process().memory_info().vms + 2**27
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
with pytest.raises(NotEnoughMemoryError, match="Nothing was learned"):
    KRLSBatch(0.01, n_models=500).update(X, X[:, 0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce this limit")
def test_a_limit_on_the_address_space_is_named():
    subprocess.run([sys.executable, "-c", CAPPED], check=True)
