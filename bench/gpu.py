"""What only a GPU can measure: its peers there, the best tile sizes, and each kernel's share."""

import collections
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest import mock

import numpy as np
from sklearn.model_selection import ParameterGrid

from bench.batches import trained_large_models
from bench.harness import Row, Run, checked_search, race, require_close
from bench.matmul_peer import MatmulBatch
from bench.sweep_peers import himalaya
from bench.sweeps import beside_peers
from gpu_krls import SweepCV
from gpu_krls.engines.cuda.engine import CudaEngine
from gpu_krls.engines.cuda.programs import TUNING_CANDIDATES
from gpu_krls.engines.cuda.runtime import Gpu
from gpu_krls.engines.interface import Floats


def matmul_sweep(xp: Any, search: SweepCV, series: Floats) -> Floats:
    """Each setting's RMSE. All start at the first full window of the most lags."""
    grid = list(ParameterGrid(search.param_grid))
    lags = max(one["lags"] for one in grid)
    windows = np.lib.stride_tricks.sliding_window_view(series, lags + 1)
    X, y = xp.asarray(windows[:, -2::-1].copy()), xp.asarray(windows[:, -1].copy())
    scale = np.array([(np.arange(lags) < one["lags"]) / one["width"] for one in grid])
    batch = MatmulBatch(xp, scale, [one["threshold"] for one in grid], [0.0] * len(grid))
    reached, errors = 0, []
    for train, test in search.cv.split(series):
        batch.update(X[reached : len(train) - lags], y[reached : len(train) - lags])
        reached, rows = len(train) - lags, slice(test[0] - lags, test[-1] + 1 - lags)
        errors.append(((batch.predict(X[rows]) - y[rows]) ** 2).mean(axis=1))
    return np.sqrt((sum(errors) / len(errors)).tolist())


def gpu_sweep(run: Run) -> Iterator[Row]:
    search, arguments = checked_search(run, "mackey-glass")
    timing = race({"": partial(search.fit, *arguments)}, run.repeats)[""]
    yield {"work": "mackey-glass sweep", "seconds": timing.seconds, "spread": timing.spread}


def gpu_peers(run: Run) -> Iterator[Row]:
    import cupy

    try:
        cupy.linalg.cholesky(cupy.eye(2) @ cupy.eye(2))
    except (ImportError, OSError, RuntimeError) as error:
        raise SystemExit(
            f"The cupy.matmul peer needs cuBLAS and cuSOLVER: install CuPy's ctk extra. ({error})"
        ) from error
    search, (series, _) = checked_search(run, "mackey-glass")
    on_cpu, _ = checked_search(replace(run, device="cpu"), "mackey-glass")
    most_lags = search.cv_results_["param_lags"] == max(search.param_grid["lags"])
    found = matmul_sweep(cupy, search, series)
    require_close("cupy.matmul", found[most_lags], search.cv_results_["rmse"][most_lags], 1e-2)
    contenders = {
        "cupy.matmul": partial(matmul_sweep, cupy, search, series),
        "our CPU engine": partial(on_cpu.fit, series),
    }
    ours = race({"": partial(search.fit, series)}, run.repeats)[""]
    yield {
        "work": "mackey-glass sweep",
        "seconds": ours.seconds,
        **{
            f"× {label}": timing.seconds / ours.seconds
            for label, timing in race(contenders, 1).items()
        },
        "spread": ours.spread,
    }


def gpu_himalaya(run: Run) -> Iterator[Row]:
    """On all of each sweep's rows, with CuPy. The small cases come first."""
    if find_spec("himalaya") is None:
        yield {"case": "none: himalaya is not installed"}
        return
    for name in "nino", "sunspots", "nonlinear":
        if run.case_data(name) is not None:
            yield from beside_peers(run, name, {"himalaya": partial(himalaya, backend="cupy")})


def tuning(run: Run) -> Iterator[Row]:
    batch, X, y = trained_large_models(run, 2 if run.quick else 256)
    for geometry in TUNING_CANDIDATES:
        if geometry.float64_mma and not batch._engine.gpu.card.has_tensor_cores:
            continue
        with mock.patch.object(CudaEngine, "geometry", geometry):
            batch.update(X, y)  # compiles
            timing = race({"": partial(batch.update, X, y)}, run.repeats)[""]
        yield {
            "work": str(geometry),
            "samples/s": batch.n_models * len(X) / timing.seconds,
            "spread": timing.spread,
        }


def profile(run: Run) -> Iterator[Row]:
    """Waits after every launch, so small kernels look dearer than they are."""
    batch, X, y = trained_large_models(run, 2 if run.quick else 256)
    seconds: collections.Counter[str] = collections.Counter()
    launch = Gpu.launch

    def timed(gpu: Gpu, program: Any, name: str, *rest: Any) -> None:
        gpu.wait()
        start = time.perf_counter()
        launch(gpu, program, name, *rest)
        gpu.wait()
        seconds[name] += time.perf_counter() - start

    with mock.patch.object(Gpu, "launch", timed):
        batch.update(X, y)
    for name, spent in seconds.most_common():
        yield {"work": name, "seconds": spent, "share": spent / seconds.total()}
