"""What is particular to the CUDA engine: where data lives, and how much the host does."""

import collections
import contextlib
import os
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from gpu_krls import DeviceError, Forecaster, KRLSBatch, SweepCV
from gpu_krls.datasets import mackey_glass
from gpu_krls.engines.cuda import runtime
from gpu_krls.engines.cuda.blocks import Blocks
from gpu_krls.engines.cuda.engine import CudaEngine
from gpu_krls.engines.cuda.programs import STREAM_CAPACITY, TUNING_CANDIDATES
from gpu_krls.engines.table import MODEL
from tests.emulator import emulated_gpu, replaced_cupy
from tests.emulator.memory import ForeignArray
from tests.support import ROOT, TOLERANCE, assert_close, smooth_problem


def test_device_arrays_give_device_arrays(cupy):
    X, y = smooth_problem(100)
    mask = np.random.default_rng(0).random((2, 100)) < 0.8
    batch, on_host = KRLSBatch([1, 2]), KRLSBatch([1, 2], device="cuda")
    strided = cupy.asarray(np.repeat(X, 2, axis=1))[:, ::2]
    online = batch.update(strided, cupy.asarray(y), cupy.asarray(mask))
    predicted = batch.predict(cupy.asarray(X))
    assert isinstance(online, cupy.ndarray)
    assert batch.device == "cuda:0"
    assert_close(cupy.asnumpy(online)[mask], on_host.update(X, y, mask)[mask], 0)
    assert_close(cupy.asnumpy(predicted), on_host.predict(X), 0)


def test_an_automatic_batch_follows_its_data_to_the_gpu(cupy):
    X, y = smooth_problem(100)
    batch, on_host = KRLSBatch([1, 2]), KRLSBatch([1, 2], device="cpu")
    batch.update(X[:60], y[:60])
    assert batch.device == "cpu"
    online = batch.update(cupy.asarray(X[60:]), cupy.asarray(y[60:]))
    assert batch.device == "cuda:0"
    assert_close(cupy.asnumpy(online), on_host.update(X, y)[:, 60:], TOLERANCE["mixed"])


def test_bad_device_arrays_are_refused(cupy):
    X, y = smooth_problem(30)
    with pytest.raises(ValueError, match="data is on cuda:0, but the batch is on cpu"):
        KRLSBatch(device="cpu").update(cupy.asarray(X), y)
    X[17, 1] = np.nan
    with pytest.raises(ValueError, match="X has NaN or infinity in row 17"):
        KRLSBatch().update(cupy.asarray(X), y)


def test_only_flags_and_records_leave_the_device(emulator):
    X, y = map(emulator.asarray, smooth_problem(600))
    batch = KRLSBatch([2, 3], 1e-2)
    batch.update(X, y)
    batch.predict(X)
    assert max(emulator.downloads) == 600  # a byte a row: whether it is finite


@pytest.mark.parametrize("geometry", TUNING_CANDIDATES, ids=str)
def test_every_tuning_candidate_gives_the_same_model(cupy, monkeypatch, geometry):
    is_real = isinstance(cupy, ModuleType)
    if geometry.float64_mma and is_real and not runtime.open_gpu("cuda").card.has_tensor_cores:
        pytest.skip("tensor cores need sm_90")
    X, y = smooth_problem(400)
    monkeypatch.setattr(CudaEngine, "geometry", geometry)
    on_gpu, on_cpu = (KRLSBatch([1, 3], 1e-2, device=device) for device in ("cuda", "cpu"))
    assert_close(on_gpu.update(X, y), on_cpu.update(X, y), TOLERANCE["mixed"])


def test_launches_do_not_grow_with_the_models(emulator):
    X, y = smooth_problem(640)
    counts = []
    for n_models in 1, 12:
        batch = KRLSBatch(2.0, 1e-2, n_models=n_models, device="cuda")
        emulator.launches.clear()
        batch.update(X, y)
        counts.append(emulator.launches.total())
    assert counts[0] == counts[1]
    assert emulator.launches["gather"] == 11  # 63 samples each


@pytest.mark.parametrize("method", ["ald", "tracker"])
def test_one_sample_for_many_streams_leaves_the_table_on_the_device(emulator, method):
    X, y = smooth_problem(23)
    batch = KRLSBatch(2.0, max_dictionary=15, method=method, n_models=40, device="cuda")
    batch.update(X[:20], y[:20])
    for counts in emulator.launches, emulator.uploads, emulator.downloads:
        counts.clear()
    for row in range(20, 23):
        batch.update(X[row : row + 1], y[row : row + 1])
    kernel = "stream" if method == "ald" else "filter"
    assert emulator.launches == {"inspect": 3, "assign": 3, kernel: 3}
    assert emulator.downloads == [8 * 40 + 4 * 42] * 3  # the predictions, and a flag per model
    batch.predict(X[:1])
    assert max(emulator.uploads + emulator.downloads) < 40 * MODEL.itemsize / 4
    assert batch.samples_seen.tolist() == [23] * 40


@pytest.mark.parametrize("is_on_gpu", [False, True])
def test_a_call_on_streams_waits_once_and_asks_nothing_of_the_memory(emulator, is_on_gpu):
    X, y = (np.stack([part] * 50) for part in smooth_problem(24))
    batch = KRLSBatch(2.0, max_dictionary=15, device="cuda")
    batch.update(X[:, :20], y[:, :20])
    put = emulator.asarray if is_on_gpu else np.asarray
    calls = [(put(X[:, [row]]), put(y[:, [row]])) for row in range(20, 24)]
    emulator.waits = emulator.memory_queries = 0
    for call in calls:
        batch.update(*call)
    assert (emulator.waits, emulator.memory_queries) == (len(calls), 0)


def test_streams_that_fill_up_at_different_times_grow_together(emulator):
    """Each admits every row. Alone, one of them would have to grow in every call."""
    X = np.random.default_rng(0).normal(size=(16, 48, 3))
    batch, on_cpu = (KRLSBatch(0.01, device=device) for device in ("cuda", "cpu"))
    for one in batch, on_cpu:
        one.update(X[:, :16], X[:, :16, 0], np.tri(16, dtype=bool))
    waits = []
    for row in range(16, 48):
        emulator.waits, call = 0, (X[:, [row]], X[:, [row], 0])
        assert_close(batch.update(*call), on_cpu.update(*call), 1e-6)
        waits.append(emulator.waits)
    assert waits.count(1) >= 28
    assert batch.dictionary_size.tolist() == list(range(33, 49))
    assert_close(batch.predict(X[:, 40:]), on_cpu.predict(X[:, 40:]), 1e-6)


@pytest.mark.parametrize("name", ["X", "y"])
def test_a_short_call_with_a_bad_row_changes_no_model(cupy, name):
    data = dict(zip("Xy", (np.stack([part] * 3) for part in smooth_problem(22)), strict=True))
    batch, mask = KRLSBatch(2.0, device="cuda"), np.array([[1, 1], [1, 1], [1, 0]], bool)
    batch.update(*(part[:, :20] for part in data.values()))
    data[name][2, 21] = np.inf
    rows = [cupy.asarray(part[:, 20:]) for part in data.values()]
    with pytest.raises(ValueError, match=f"{name} has NaN or infinity in row 1 of model 2"):
        batch.update(*rows)
    assert batch.samples_seen.tolist() == [20] * 3
    batch.update(*rows, mask)
    assert batch.samples_seen.tolist() == [22, 22, 21]


def test_the_first_sweep_of_the_readme_makes_few_launches_and_waits():
    grid = {"lags": [4, 8], "width": [2, 4, 8], "threshold": [1e-2, 1e-3]}
    search = SweepCV(Forecaster(horizon=6), grid, device="cuda")
    with emulated_gpu(multiprocessors=132) as cupy:
        winner = search.fit(mackey_glass(1000)).best_params_
        assert cupy.launches.total() <= 700
        assert cupy.waits <= 60
        cupy.launches.clear()
        search.best_estimator_.update([1.0])
        assert search.best_estimator_.dictionary_size_ > STREAM_CAPACITY
        assert not cupy.launches["stream"]
    assert winner == search.set_params(device="cpu").fit(mackey_glass(1000)).best_params_


def test_full_dictionaries_are_not_extended_and_keep_their_lists_of_tasks(emulator, monkeypatch):
    X, y = smooth_problem(400)
    batch, on_cpu = (KRLSBatch([1, 2], max_dictionary=16, device=d) for d in ("cuda", "cpu"))
    batch.update(X[:200], y[:200])
    emulator.launches.clear()
    monkeypatch.setattr(Blocks, "_lists", None)
    assert_close(batch.update(X[200:], y[200:]), on_cpu.update(X, y)[:, 200:], TOLERANCE["mixed"])
    assert emulator.launches["gather"]
    assert not {"extend", "append"} & emulator.launches.keys()


def test_a_short_call_takes_every_kind_of_model_at_once(cupy):
    """Streamed, promoted on the way, too large to stream, growing, and with a budget."""
    X, y = smooth_problem(430, 1)
    X[400:] = np.linspace(2, 9, 30)[:, None]
    settings = {
        "width": [1, 2.5, 1e-4, 0.05, 1],
        "threshold": [1e-4, 1e-9, 1e-4, 1e-4, "auto"],
        "ridge": [1e-6, 0, 1e-3, 1e-3, 1e-2],
        "max_dictionary": [50, 4, 2000, 2000, 20],
        "method": ["ald"] * 4 + ["sliding_window"],
    }
    outcomes = []
    for device in "cuda", "cpu":
        batch = KRLSBatch(**settings, device=device)
        batch.update(X[:400] / 4, y[:400])
        assert "promoted" not in batch.status
        online = [batch.update(X[i : i + 3], y[i : i + 3]) for i in range(400, 430, 3)]
        outcomes.append((np.hstack(online), batch.dictionary_size, batch.status.tolist()))
    assert_close(outcomes[0][0], outcomes[1][0], 1e-3 * np.abs(outcomes[1][0]).max())
    assert_close(outcomes[0][1], outcomes[1][1], 0)
    assert outcomes[0][1][2] > STREAM_CAPACITY
    assert outcomes[0][2] == outcomes[1][2] == ["ok", "promoted", "ok", "ok", "ok"]


@pytest.mark.parametrize("precision", ["mixed", "double"])
def test_slices_change_no_bit(precision):
    X, Y = smooth_problem(330, outputs=2)
    outcomes, thread_blocks = [], []
    for multiprocessors in 0, 1000:
        with emulated_gpu(multiprocessors=multiprocessors) as cupy:
            launched = collections.Counter()
            cupy.before_launch = lambda name, blocks, _, c=launched: c.update({name: blocks})
            outcomes.append(KRLSBatch(0.7, 1e-3, precision=precision, device="cuda").update(X, Y))
        thread_blocks.append(launched["gain"])
    assert thread_blocks[1] > 3 * thread_blocks[0]
    assert_close(*outcomes, 0)


def test_every_launch_is_inside_an_nvtx_range(emulator, monkeypatch):
    gpu, open_ranges, seen = runtime.open_gpu("cuda"), [], {}

    @contextlib.contextmanager
    def annotate(name, domain):
        open_ranges.append(name)
        yield
        open_ranges.pop()

    def record(kernel, *_):
        seen[kernel] = list(open_ranges)

    monkeypatch.setattr(gpu._nvtx, "annotate", annotate)
    emulator.before_launch = record
    X, y = smooth_problem(30)
    batch = KRLSBatch(method=["ald", "tracker"], device="cuda")
    batch.update(X, y)
    batch.update(X[:1], y[:1])
    batch.predict(X)
    assert len(seen) == 23
    assert all(kernel in ranges for kernel, ranges in seen.items())


def test_a_named_gpu_does_all_the_work():
    X, y = smooth_problem(30)
    with emulated_gpu(devices=2) as cupy:
        KRLSBatch(device="cuda:1").update(X, y)
        assert list(cupy.launches_by_device) == [1]
        assert cupy.contexts == {1}
        with pytest.raises(DeviceError, match="no cuda:2: this machine has cuda:0 to cuda:1"):
            KRLSBatch(device="cuda:2")


def test_a_thread_that_was_using_another_gpu_gets_it_back():
    with emulated_gpu(devices=3) as cupy, cupy.cuda.Device(2):
        KRLSBatch(device="cuda:1").update(*smooth_problem(30))
        assert (cupy.current, cupy.contexts) == (2, {1, 2})


def test_the_arrays_of_other_libraries_are_waited_for(emulator):
    X, y = smooth_problem(50)
    mask = np.arange(50)[None] % 5 > 0
    online = KRLSBatch().update(*(ForeignArray(emulator, values) for values in (X, y, mask)))
    expected = KRLSBatch(device="cuda").update(X, y, mask)
    assert_close(emulator.asnumpy(online)[mask], expected[mask], 0)


@pytest.mark.gpu
def test_a_tensor_that_pytorch_is_still_filling_is_waited_for():
    torch = pytest.importorskip("torch")
    X, y = smooth_problem(50)
    with torch.cuda.stream(torch.cuda.Stream()):
        source, tensor = torch.tensor(X, device="cuda"), torch.zeros(50, 3, device="cuda").double()
        torch.cuda._sleep(10**9)
        online = KRLSBatch().update(tensor.copy_(source), y)
    assert_close(online.get(), KRLSBatch(device="cuda").update(X, y), 0)


@pytest.mark.parametrize("method", ["ald", "tracker"])
def test_calls_may_come_from_different_streams(cupy, method):
    X, y = smooth_problem(120)
    batch, alone = (KRLSBatch(method=method, device="cuda") for _ in range(2))
    batch.update(X[:60], y[:60]), alone.update(X[:60], y[:60])
    with cupy.cuda.Stream(non_blocking=True):
        before = batch.predict(cupy.asarray(X), return_std=method == "tracker")
    batch.update(X[60:], y[60:])
    expected = alone.predict(X, return_std=method == "tracker")
    for found, wanted in zip(before, expected, strict=True):
        assert_close(cupy.asnumpy(found), wanted, 0)


def test_nvtx_is_optional(emulator, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvtx", None)
    X, y = smooth_problem(30)
    assert_close(KRLSBatch(device="cuda").update(X, y), KRLSBatch().update(X, y), 1e-4)


def fail_with(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def test_a_missing_cupy_is_named():
    message = r"cupy package is not installed.*\.\[cuda13\]"
    with replaced_cupy(None), pytest.raises(DeviceError, match=message):
        KRLSBatch(device="cuda")


def test_a_missing_driver_is_named():
    no_driver = SimpleNamespace(
        getDeviceCount=fail_with(RuntimeError("cudaErrorInsufficientDriver"))
    )
    with (
        replaced_cupy(SimpleNamespace(cuda=SimpleNamespace(runtime=no_driver))),
        pytest.raises(DeviceError, match=r"driver.*cudaErrorInsufficientDriver.*nvidia-smi"),
    ):
        KRLSBatch(device="cuda")


def test_a_missing_nvrtc_is_named(emulator):
    emulator.RawModule = fail_with(RuntimeError("failed to load libnvrtc.so.13"))
    with pytest.raises(DeviceError, match=r"NVRTC.*libnvrtc.*pip install"):
        KRLSBatch(device="cuda")


@pytest.mark.parametrize(("device", "status"), [("auto", 0), ("cpu", 0), ("cuda", 7)])
def test_the_cpu_never_imports_cupy(tmp_path, device, status):
    """In a fresh process, where to import CuPy ends it."""
    (tmp_path / "cupy.py").write_text("import os; os._exit(7)")
    code = f"import gpu_krls; gpu_krls.KRLSBatch(device={device!r}).update([[0], [1]], [0, 1])"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == status
