"""What local models gain and cost, whether their blend jumps, and how they grow with the rows."""

import time
from collections.abc import Iterator

import numpy as np

from bench.growth import in_fresh_process, watch
from bench.harness import Row, Run
from bench.workloads import Table, compute_rmse, generate_table, load_table
from gpu_krls import KRLS
from gpu_krls.engines.interface import Floats

_TABLES = "parkinsons", "pumadyn32nm", "pol", "kin40k", "protein"
_LINE_COUNT = 10
_LINE_STEPS = 1000


def _generate_noisy_table(run: Run, row_count: int, feature_count: int) -> Table:
    """It is smooth, so one dictionary is enough."""
    X, _, test_X, _ = generate_table(run, row_count, feature_count)
    noise = np.random.default_rng(1).normal(0, 0.5, len(X))
    y, test_y = (np.sin(3 * rows[:, 0]) + rows[:, 1] * rows[:, 2] for rows in (X, test_X))
    return Table(X, y + noise, test_X, test_y)


def measure_largest_step(model: KRLS, X: Floats) -> float:
    """Return the largest change of the prediction in one step, along lines between two rows."""
    pairs = X[np.random.default_rng(0).choice(len(X), (_LINE_COUNT, 2))]
    lines = np.linspace(pairs[:, 0], pairs[:, 1], _LINE_STEPS, axis=1)
    predictions = model.predict(lines.reshape(-1, X.shape[1])).reshape(_LINE_COUNT, -1)
    return float(np.abs(np.diff(predictions)).max())


def local_models(run: Run) -> Iterator[Row]:
    tables = {name: load_table(run, name) for name in _TABLES if run.data}
    for shape in (5000, 3), (20_000, 10), (8000, 100):
        tables["smooth, {:,} × {}".format(*shape)] = _generate_noisy_table(run, *shape)
    KRLS(local_models=1, device=run.device).fit(*generate_table(run, 100)[:2])  # to compile
    for name, (X, y, test_X, test_y) in tables.items():
        row: Row = {"table": name}
        for label, count in ("without", 0), ("default", "auto"):
            start = time.perf_counter()
            model = KRLS(local_models=count, device=run.device).fit(X, y)
            fitted = time.perf_counter()
            row[f"{label}: RMSE"] = compute_rmse(model.predict(test_X), test_y)
            row[f"{label}: µs a prediction"] = 1e6 * (time.perf_counter() - fitted) / len(test_X)
            row[f"{label}: seconds"] = fitted - start
            row[f"{label}: largest step"] = measure_largest_step(model, X)
        yield row | {"partitions": model.local_models_}


def _fit_large_table(run: Run, row_count: int) -> Row:
    X, y, test_X, test_y = generate_table(run, row_count)
    KRLS(local_models=1, device=run.device).fit(X[:100], y[:100])
    model, row = watch(lambda: KRLS(local_models=1, device=run.device).fit(X, y))
    return {"rows": len(X), **row, "RMSE": compute_rmse(model.predict(test_X), test_y)}


def local_growth(run: Run) -> Iterator[Row]:
    for row_count in 200_000, 2_000_000:
        yield in_fresh_process(_fit_large_table, run, row_count)
