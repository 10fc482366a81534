"""Peak memory, and how time and memory grow. Each job runs in a fresh process, on Linux."""

import multiprocessing
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness import Row, Run
from gpu_krls import KRLS, Forecaster, KRLSBatch, SweepCV, datasets
from gpu_krls.diagnostics import diagnose


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def watch(work: Callable[[], Any]) -> tuple[Any, Row]:
    warm = np.arange(900.0)
    for precision in "mixed", "double":
        Forecaster(2, 2, 0, width=0.01, max_dictionary=400, precision=precision).fit(warm)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = _status("VmRSS"), time.perf_counter()
    model = work()
    seconds = time.perf_counter() - start
    return model, {
        "seconds": seconds,
        "peak MiB": (_status("VmHWM") - before) / 2**20,
        "process MiB": _status("VmHWM") / 2**20,
    }


def in_fresh_process(job: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def _beside(row: Row, model_bytes: int, data_bytes: int) -> Row:
    models, data = model_bytes / 2**20, data_bytes / 2**20
    return row | {
        "models MiB": models,
        "data MiB": data,
        "ratio": row["peak MiB"] / (models + data),
    }


def _batch_job(n_models: int, n: int, copies: int, precision: str, threshold: float) -> Row:
    X, y = datasets.nonlinear_regression(n)
    X = np.tile(X, copies) / np.sqrt(copies)  # More inputs at the same distances, so the same m.

    def work() -> KRLSBatch:
        batch = KRLSBatch(4.0, threshold, n_models=n_models, precision=precision, device="cpu")
        for start in range(0, n, 5000):
            batch.update(X[start : start + 5000], y[start : start + 5000])
        return batch

    batch, row = watch(work)
    row = _beside(row, batch._learned._held_bytes, X.nbytes + y.nbytes)
    state = n_models * diagnose(batch).state_bytes / 2**20
    return {"m": int(batch.dictionary_size[0]), **row, "state MiB": state}


def _series_job(n_series: int, horizon: int) -> Row:
    random = np.random.default_rng(0)
    wide = np.sin(np.arange(500)[:, None] / random.uniform(1, 9, n_series))
    wide += 0.2 * random.normal(size=wide.shape)
    settings = {"threshold": 0.01, "max_dictionary": 50, "device": "cpu"}
    model, row = watch(lambda: Forecaster(12, horizon, **settings).fit(wide))
    kept = model._streams.series
    held = model._learned._held_bytes + kept.values.rows.nbytes + kept.extra.rows.nbytes
    state = sum(diagnose(model, name).state_bytes for name in range(10)) * n_series / 10 / 2**20
    row = _beside(row, held, wide.nbytes)
    return {"m": int(model.dictionary_size_.mean()), **row, "state MiB": state}


def _search_job(n: int) -> Row:
    random = np.random.default_rng(0)
    X = random.normal(size=(n, 8))
    y = np.sin(X).sum(axis=1) + X[:, 0] * X[:, 1] + 0.1 * random.normal(size=n)
    SweepCV(KRLS(device="cpu")).fit(X[:50], y[:50])
    search, row = watch(lambda: SweepCV(KRLS(device="cpu")).fit(X, y))
    model = search.best_estimator_
    row = _beside(row, model._engines[0]._held_bytes, X.nbytes + y.nbytes)
    return {"m": model.dictionary_size_, **row}


def growth(run: Run) -> Iterator[Row]:
    n, many = (1000, 20) if run.quick else (10_000, 1000)
    jobs = {
        f"4 models, {n:,} samples": (_batch_job, 4, n, 1, "mixed", 1e-4),
        "in double precision": (_batch_job, 4, n, 1, "double", 1e-4),
        "ten times the samples": (_batch_job, 4, 10 * n, 1, "mixed", 1e-4),
        "ten times the models": (_batch_job, 40, n, 1, "mixed", 1e-4),
        "ten times the inputs": (_batch_job, 4, n, 10, "mixed", 1e-4),
        f"{many:,} small models": (_batch_job, many, 1000, 1, "mixed", 1e-1),
        f"{many:,} series of 500": (_series_job, many, 1),
        f"{10 * many:,} series of 500": (_series_job, 10 * many, 1),
        f"{10 * many:,} series, 12 steps ahead": (_series_job, 10 * many, 12),
        "the default search, 2,000 rows × 8": (_search_job, 2000),
        "the default search, 200,000 rows × 8": (_search_job, 200_000),
    }
    for label, job in list(jobs.items())[: 2 if run.quick else None]:
        yield {"work": label} | in_fresh_process(*job)
