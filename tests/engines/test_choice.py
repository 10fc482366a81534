"""device="auto" goes by estimated work, and says why it leaves a GPU idle."""

import logging
import sys

import numpy as np
import pytest

from gpu_krls import KRLS, DeviceWarning, Forecaster, KRLSBatch, MonteCarloSplit, SweepCV, load
from gpu_krls.datasets import mackey_glass, nonlinear_regression
from gpu_krls.engines.choice import choose_device
from gpu_krls.engines.cost import Workload, expected_sizes, streaming_cost, training_cost
from gpu_krls.engines.cuda import runtime
from gpu_krls.training.passes import Passes
from gpu_krls.training.runner import Runner
from gpu_krls.training.settings import specs_of
from tests.emulator import emulated_gpu, replaced_cupy
from tests.support import lagged, smooth_problem

FAST_CARD = {"multiprocessors": 132, "float64_slowdown": 2}
X, _ = nonlinear_regression(10_000)


@pytest.fixture(autouse=True)
def _four_cores_and_a_warm_cache(monkeypatch, caplog):
    runtime._compiled_mark().touch()
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    caplog.set_level(logging.INFO, "gpu_krls")


def choice(n_models, width=4.0, n_rows=10_000):
    specs = specs_of({"width": width}, n_models, 3, 1)
    return choose_device("auto", lambda: training_cost(specs, n_rows, lambda _: X))


@pytest.mark.parametrize(
    ("inputs", "width", "threshold"),
    [
        (X, 4, 1e-4),
        (X, 20, 1e-2),
        (lagged(mackey_glass(10_000), 7)[0], 0.5, 1e-4),
        (np.linspace(0, 50, 5000)[:, None], 1, 1e-4),
        (smooth_problem(1500, 8)[0], 1, 1e-4),
    ],
)
def test_the_expected_dictionary_is_near_the_real_one(inputs, width, threshold):
    batch = KRLSBatch(width, threshold, device="cpu")
    batch.update(inputs, np.zeros(len(inputs)))
    specs = specs_of({"width": width, "threshold": threshold}, 1, inputs.shape[1], 1)
    expected = expected_sizes(specs, np.array([len(inputs)]), lambda _: inputs)
    assert 0.35 < expected[0] / batch.dictionary_size[0] < 1.6


def test_the_size_of_the_dictionaries_counts():
    with emulated_gpu(**FAST_CARD):
        assert (choice(64, width=40.0), choice(64)) == ("cpu", "cuda:0")


def test_the_cores_count(monkeypatch):
    with emulated_gpu(**FAST_CARD):
        monkeypatch.setenv("OMP_NUM_THREADS", "64")
        assert choice(64) == "cpu"


def test_start_up_counts_until_it_is_paid(caplog):
    with emulated_gpu(**FAST_CARD) as cupy:
        assert choice(4) == "cpu"
        assert "on a GPU that has yet to start" in caplog.text
        assert not cupy.contexts
        choose_device("cuda")
        assert choice(4) == "cuda:0"


def test_slow_float64_counts(caplog, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "32")
    with emulated_gpu(multiprocessors=16, float64_slowdown=2, memory=2**34):
        assert choice(512) == "cuda:0"
    with emulated_gpu(multiprocessors=16, float64_slowdown=64):
        assert choice(512) == "cpu"
    assert "emulated GPU, whose float64 is 64 times slower" in caplog.text


def test_compiling_counts_until_the_kernels_are_cached():
    runtime._compiled_mark().unlink()
    with emulated_gpu(**FAST_CARD):
        choose_device("cuda")
        assert choice(4) == "cpu"
        KRLSBatch(device="cuda").update(*smooth_problem(20))
        assert choice(4) == "cuda:0"


def test_slow_float64_is_rated_near_its_peak():
    specs = specs_of({"width": 1, "max_dictionary": 790}, 256, 3, 1)
    work = training_cost(specs, 20_000, lambda _: smooth_problem(300, 3)[0] * 1e3)
    # 128 multiprocessors have 256 units of two operations at 2.5 GHz, and a sample takes m².
    peak = 256 * 2 * 2.5e9 / 790**2
    assert 0.5 < 256 * 20_000 / work.seconds_on(runtime.Card(128, 64)) / peak < 0.9


def test_a_run_of_small_batches_moves_to_the_gpu_once_their_sum_would_gain(caplog):
    runner, specs = Runner(), specs_of({"width": 1}, 1, 3, 1)
    with emulated_gpu(**FAST_CARD):
        devices = [
            runner.engine(specs, "mixed", lambda: Workload(0.9, 0.1)).device for _ in range(4)
        ]
    assert devices == ["cpu", "cpu", "cuda:0", "cuda:0"]
    assert (caplog.text.count("takes the CPU"), caplog.text.count("goes on on cuda:0")) == (1, 1)


def test_many_streams_take_the_gpu_and_few_do_not():
    def streams(count):
        return choose_device("auto", lambda: streaming_cost(specs_of({"width": 1}, count, 3, 1)))

    with emulated_gpu(**FAST_CARD):
        assert (streams(20), streams(2000)) == ("cpu", "cuda:0")


def test_splits_that_share_a_pass_count_once(monkeypatch):
    costs, cost = [], Passes.workload
    monkeypatch.setattr(Passes, "workload", lambda *a: costs.append(cost(*a)) or costs[-1])
    grid = {"width": [0.7, 1], "threshold": [1e-3, 1e-2], "lags": [4, 5, 6, 7]}
    with emulated_gpu(**FAST_CARD) as cupy:
        for n_splits in 2, 20:
            cv = MonteCarloSplit(n_splits, 2500, 100)
            search = SweepCV(Forecaster(scale=False), grid, cv=cv).fit(mackey_glass(3000))
            assert search.device_ == "cpu"
    assert costs[1].cpu_seconds < 1.5 * costs[0].cpu_seconds
    assert not cupy.launches


def test_every_kind_of_model_says_why_it_passes_over_a_gpu(emulator, caplog, tmp_path):
    inputs, y = smooth_problem(3000)
    KRLS(threshold=1e-3).fit(inputs, y).save(tmp_path / "model")
    load(tmp_path / "model")
    KRLSBatch([1, 2]).update(inputs, y, np.random.default_rng(0).random((2, 3000)) < 0.9)
    Forecaster().fit(np.where(np.arange(3000) % 99, y, np.nan))
    assert caplog.text.count("Device auto takes the CPU: the work is estimated") == 4


def test_a_stream_chooses_once(emulator, caplog):
    model, (inputs, y) = KRLS(), smooth_problem(9)
    for row in range(9):
        model.partial_fit(inputs[row : row + 1], y[row : row + 1])
    assert (caplog.text.count("takes the CPU"), model.device_) == (1, "cpu")


def test_a_gpu_that_the_models_would_not_fit_is_passed_over(caplog):
    with emulated_gpu(**FAST_CARD, pool_limit=2**27):
        assert choice(64) == "cpu"
    assert "emulated GPU has 128.0 MiB free" in caplog.text


def test_an_unusable_gpu_is_warned_of_only_if_it_would_be_faster(monkeypatch, caplog):
    monkeypatch.setattr(runtime, "_has_driver", lambda: True)
    with replaced_cupy(None):
        assert choice(1) == "cpu"
        assert "takes the CPU" in caplog.text
        with pytest.warns(DeviceWarning, match="runs on the CPU.*cupy package is not installed"):
            assert choice(256) == "cpu"


@pytest.mark.parametrize(("has_driver", "visible"), [(False, "0"), (True, "")])
def test_nothing_is_said_or_estimated_without_a_gpu(monkeypatch, caplog, has_driver, visible):
    monkeypatch.setattr(runtime, "_has_driver", lambda: has_driver)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    assert choose_device("auto", lambda: pytest.fail("estimated")) == "cpu"
    assert not caplog.text
