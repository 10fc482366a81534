"""What bears on the CUDA engine's speed and needs no GPU. No figure here is a GPU's time."""

import collections
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from bench.batches import STREAM_SETTING, stream_data
from bench.checkout import Checkout
from bench.harness import Row, Run, setting
from bench.workloads import generate_table
from gpu_krls import KRLS, Forecaster, KRLSBatch, SweepCV, datasets
from gpu_krls.paper.cases import CASES
from tests.emulator import emulated_gpu
from tests.emulator.arrays import DeviceArray

_CALLS = 200


def _moved_to_the_gpu(batch: KRLSBatch, settings: tuple, X: Any, y: Any) -> KRLSBatch:
    """The emulator is too slow for the training that comes before what is measured."""
    moved = KRLSBatch(*settings, n_models=batch.n_models, device="cuda")
    moved.update(X, y)
    moved._engine.restore(batch._engine.states())
    return moved


def _block_work(run: Run) -> Row:
    rows, settings = run.rows("mackey-glass", 100_000), setting(CASES["mackey-glass"])
    n = 64 * (4 if run.quick else 63)  # whole blocks of 63 or of 64
    batch = KRLSBatch(*settings, device="cpu")
    batch.update(rows.X[:-n], rows.y[:-n])
    with emulated_gpu(counted=True, multiprocessors=0) as cupy:
        batch = _moved_to_the_gpu(batch, settings, rows.X[:1], rows.y[:1])
        cupy.work.clear()
        batch.update(rows.X[-n:], rows.y[-n:])
        m = batch.dictionary_size[0]
    return {
        f"{kind} multiplications a sample, m = {m}": sum(getattr(w, kind) for w in cupy.work) / n
        for kind in ("float64", "float32")
    }


def _sweep_work(run: Run) -> Row:
    case = CASES["mackey-glass"]
    search = case.search(n_splits=2 if run.quick else None).set_params(device="cuda", refit=False)
    # The largest dictionaries set the number of blocks.
    search.param_grid = {
        "width": case.grid["width"][-1 if run.quick else 0 :][:2],
        "threshold": case.grid["threshold"][-1 if run.quick else 0 :][:1],
        "lags": case.grid["lags"][-1:],
    }
    with emulated_gpu() as cupy:
        search.fit(*case.sweep_arguments(run.case_data("mackey-glass")))
    return {
        "blocks in the sweep of two settings": cupy.launches["gather"],
        "its launches": cupy.launches.total() + cupy.operations.total(),
    }


def _first_sweep(run: Run) -> Row:
    """The README's."""
    grid = {"lags": [4, 8], "width": [2, 4, 8], "threshold": [1e-2, 1e-3]}
    search = SweepCV(Forecaster(horizon=6), {"lags": [4]} if run.quick else grid, device="cuda")
    with emulated_gpu(multiprocessors=132) as cupy:
        search.fit(datasets.mackey_glass(200 if run.quick else 1000))
    return {"launches of the first sweep": cupy.launches.total(), "its waits": cupy.waits}


def _count_direct_work(run: Run) -> Row:
    """Launches include CuPy's own. Operations are for the rows after the dictionary is full."""
    size = 100 if run.quick else 1000
    X, y, _, _ = generate_table(replace(run, quick=False), 2000 if run.quick else 20_000)
    model = KRLS(0.9, 1e-7, 1e-6, penalty=0.01, max_dictionary=size, device="cuda")
    options = {"multiprocessors": 132, "memory": 2**36}
    with emulated_gpu(**options) as cupy:
        model.fit(X, y)
    multiplications = []
    for row_count in 1600, 1856:
        with emulated_gpu(counted=True, **options) as counter:
            model.fit(X[:row_count], y[:row_count])
        multiplications.append(sum(work.float64 + work.float32 for work in counter.work))
    return {
        f"launches for {len(X):,} rows, m = {size}": cupy.launches.total()
        + cupy.operations.total(),
        "operations for a further row, over m²": 2 * np.diff(multiplications)[0] / 256 / size**2,
    }


def _host_time(run: Run) -> Row:
    """One real call is replayed with no kernels, and the time inside CuPy's calls is taken off."""
    X, y = stream_data(20 if run.quick else 10_000, 42)
    batch = KRLSBatch(*STREAM_SETTING, device="cpu")
    batch.update(X[:, :40], y[:, :40])
    # A row that was seen before joins no dictionary, so no model moves.
    arguments = X[:, 39:40].copy(), y[:, 39:40].copy()
    spent: collections.Counter[str] = collections.Counter()

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **options)
            spent["cupy"] += time.perf_counter() - start
            return result

        return wrapper

    with emulated_gpu(memory=2**36) as cupy, ExitStack() as patches:
        batch = _moved_to_the_gpu(batch, STREAM_SETTING, *arguments)
        download, answers = cupy.asnumpy, []

        def recording(array: Any) -> Any:
            answers.append(download(array))
            return answers[-1].copy()

        batch.update(*arguments)
        waits = cupy.waits
        with mock.patch.object(cupy, "asnumpy", recording):
            batch.update(*arguments)
        waits = cupy.waits - waits
        replay, blank = itertools.cycle(answers), cupy.empty(len(X), np.float64)
        first_full = functools.cache(cupy.full)
        stand_ins = {
            "_launch": lambda *_: None,
            "asnumpy": lambda _: next(replay).copy(),
            "asarray": lambda values, *_, **__: (np.array(values), blank)[1],
            "empty": lambda *_: blank,
            "full": first_full,
        }
        for name, stand_in in stand_ins.items():
            patches.enter_context(mock.patch.object(cupy, name, timed(stand_in)))
        for owner, name in (DeviceArray, "_view"), (cupy.cuda.runtime, "memGetInfo"):
            patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        python, copies = [], []
        for _ in range(_CALLS):
            spent.clear()
            start = time.perf_counter()
            batch.update(*arguments)
            python.append(time.perf_counter() - start - spent["cupy"])
            copies.append(spent["cupy"])
    return {
        f"ms of Python for a call on {len(X):,} streams": 1e3 * statistics.median(python),
        "waits in that call": waits,
        "ms in the stand-in for CuPy, mostly copying": 1e3 * statistics.median(copies),
    }


def emulated(run: Run) -> Iterator[Row]:
    with ExitStack() as stack:
        folders = {"here": Path(__file__).parents[1], "the other checkout": run.against}
        checkouts = {k: stack.enter_context(Checkout(f)) for k, f in folders.items() if f}
        for measure in _block_work, _sweep_work, _first_sweep, _count_direct_work, _host_time:
            found = {name: one.submit(measure, run).result() for name, one in checkouts.items()}
            for label in found["here"]:
                yield {"work": label} | {name: row.get(label) for name, row in found.items()}
