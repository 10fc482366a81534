"""Whole calls as users make them, from small to large. They run on any device and any checkout."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bench.batches import STREAM_SETTING, stream_data
from bench.harness import Run
from bench.many import machines, noisy_targets
from gpu_krls import KRLS, AutoForecaster, Forecaster, KRLSBatch, SweepCV
from gpu_krls.engines.interface import Floats
from gpu_krls.paper.cases import CASES
from gpu_krls.training.arrays import on_host

GRID_WIDTHS = [1, 1.4, 2, 2.8, 4, 5.6]
GRID_PENALTIES = np.logspace(-5, 0, 6)
GRID_KERNELS = ["gaussian", "matern52"]
TARGET_WIDTH = 4.5
TARGET_PENALTIES = np.logspace(-4, 2, 7)
ONE_MODEL_WIDTH = 0.9
ONE_MODEL_PENALTY = 0.01
_TEST_ROWS = 5000


class Outcome(NamedTuple):
    value: float  # an RMSE where there are test rows. It must not depend on the device.
    device: str


Workload = Callable[[], Outcome]


class Table(NamedTuple):
    X: Floats
    y: Floats
    test_X: Floats
    test_y: Floats


def scale_count(run: Run, count: int, quick_count: int = 60) -> int:
    return min(count, quick_count) if run.quick else count


def compute_rmse(actual: Any, expected: Any) -> float:
    return float(np.sqrt(np.mean((np.asarray(actual) - np.asarray(expected)) ** 2)))


def load_table(run: Run, name: str) -> Table:
    """Fold 0 is the test set. The target is in units of its standard deviation."""
    if run.data is None:
        raise FileNotFoundError(f"{name} needs --data")
    data = np.load(Path(run.data, "uci", f"{name}.npz"))
    X = data["X"].astype(float)
    y = data["y"].astype(float)
    y /= y.std()
    train = np.flatnonzero(data["fold"] != 0)[: scale_count(run, len(X))]
    test = np.flatnonzero(data["fold"] == 0)[: scale_count(run, len(X))]
    return Table(X[train], y[train], X[test], y[test])


def generate_table(run: Run, row_count: int, feature_count: int = 8) -> Table:
    """A sum of 12 cosines. The training targets have noise of 0.1, and the test targets none."""
    random = np.random.default_rng(0)
    test_count = scale_count(run, _TEST_ROWS)
    X = random.uniform(-1, 1, (scale_count(run, row_count) + test_count, feature_count))
    values = np.cos(X @ random.normal(size=(feature_count, 12)) * 1.2).sum(axis=1) / 2.5
    y = values[test_count:] + random.normal(0, 0.1, len(X) - test_count)
    return Table(X[test_count:], y, X[:test_count], values[:test_count])


def generate_panel(series_count: int, length: int) -> pd.DataFrame:
    random = np.random.default_rng(2)
    phases = random.uniform(0, 6, (series_count, 1))
    levels = random.uniform(50, 500, (series_count, 1))
    season = 0.2 * np.sin(np.arange(length) * 2 * np.pi / 7 + phases)
    y = levels * (1 + season + random.normal(0, 0.05, (series_count, length)))
    ids = np.repeat(np.arange(series_count), length)
    dates = np.tile(pd.date_range("2023", periods=length), series_count)
    return pd.DataFrame({"unique_id": ids, "ds": dates, "y": y.ravel()})


def _fit_and_score(model: Any, table: Any) -> Workload:
    X, y, test_X, test_y = table
    return lambda: Outcome(compute_rmse(model.fit(X, y).predict(test_X), test_y), model.device_)


def _create_paper_sweep(name: str, run: Run) -> Workload:
    case = CASES[name]
    search = case.search(n_splits=2 if run.quick else None)
    search.set_params(refit=False, device=run.device)
    if run.quick:
        search.param_grid = {key: values[-1:] for key, values in case.grid.items()}
    arguments = case.sweep_arguments(run.case_data(name))
    return lambda: Outcome(search.fit(*arguments).best_rmse_, search.device_)


def create_grid_search(run: Run) -> SweepCV:
    grid = {"width": GRID_WIDTHS, "penalty": GRID_PENALTIES, "kernel": GRID_KERNELS}
    return SweepCV(KRLS(threshold=1e-3, max_dictionary=1000), grid, cv=5, device=run.device)


def _create_grid(run: Run) -> Workload:
    return _fit_and_score(create_grid_search(run), load_table(run, "kin40k"))


def _create_search(run: Run) -> Workload:
    return _fit_and_score(SweepCV(KRLS(), device=run.device), load_table(run, "kin40k"))


def _create_one_model(size: int, run: Run) -> Workload:
    settings = {"penalty": ONE_MODEL_PENALTY, "scale": False, "device": run.device}
    model = KRLS(ONE_MODEL_WIDTH, 1e-7, 1e-6, max_dictionary=size, **settings)
    return _fit_and_score(model, generate_table(run, 100_000))


def _create_default_fit(name: str, run: Run) -> Workload:
    table = generate_table(run, 500_000) if name == "generated" else load_table(run, name)
    return _fit_and_score(KRLS(device=run.device), table)


def generate_ids(run: Run) -> list[Any]:
    return machines(scale_count(run, 500, 3), 3, False, scale_count(run, 1200))


def _create_ids(run: Run) -> Workload:
    return _fit_and_score(KRLS(id_col="id", device=run.device), generate_ids(run))


def _create_leave_one_out(run: Run) -> Workload:
    grid = {"width": [1.5, 2, 3, 4], "penalty": np.logspace(-8, 0, 9)}
    model = KRLS(threshold=1e-4, max_dictionary=500)
    search = SweepCV(model, grid, cv="loo", device=run.device)
    return _fit_and_score(search, generate_table(run, 10_000))


def generate_targets(run: Run) -> list[Floats]:
    return noisy_targets(scale_count(run, 1000), 20, scale_count(run, 2000))


def _create_targets(run: Run) -> Workload:
    model = KRLS(TARGET_WIDTH, kernel="gaussian")
    search = SweepCV(model, {"penalty": TARGET_PENALTIES}, cv=5, per_target=True, device=run.device)
    return _fit_and_score(search, generate_targets(run))


def _create_forecast(model_class: Any, run: Run) -> Workload:
    panel = generate_panel(scale_count(run, 1000, 3), scale_count(run, 500))

    def forecast() -> Outcome:
        model = model_class(horizon=7, device=run.device).fit(panel)
        return Outcome(float(model.predict()["forecast"].mean()), model.device_)

    return forecast


def _create_prediction(row_count: int, return_std: bool, run: Run) -> Workload:
    """On a GPU the rows lie there, as they would in a service that keeps its data on it."""
    X, y, _, _ = generate_table(run, row_count)
    model = KRLS(2, 1e-4, penalty=0.01, max_dictionary=1000, device=run.device)
    model.fit(X[:5000], y[:5000])
    if run.device == "cuda":
        import cupy

        X = cupy.asarray(X)

    def predict() -> Outcome:
        values = model.predict(X, return_std=True)[1] if return_std else model.predict(X)
        return Outcome(float(on_host(values[:1000]).mean()), model.device_)

    return predict


def _create_stream_calls(run: Run) -> Workload:
    X, y = stream_data(scale_count(run, 20_000, 5), 500)
    batch = KRLSBatch(*STREAM_SETTING, device=run.device)
    batch.update(X[:, :400], y[:, :400])
    calls = [(X[:, t, None].copy(), y[:, t, None].copy()) for t in range(400, 500)]

    def update() -> Outcome:
        for call in calls:
            batch.update(*call)
        return Outcome(float(batch.dictionary_size.mean()), batch._engine.device)

    return update


def _create_bulk_streams(settings: dict[str, Any], run: Run) -> Workload:
    X, y = stream_data(scale_count(run, 10_000, 5), 400)

    def update() -> Outcome:
        batch = KRLSBatch(0.8, device=run.device, **settings)
        return Outcome(compute_rmse(batch.update(X, y)[:, 200:], y[:, 200:]), batch._engine.device)

    return update


def _create_row_calls(run: Run) -> Workload:
    X, y, _, _ = generate_table(run, 3000, 3)
    model = KRLS(1, 1e-3, device=run.device).fit(X[:1000], y[:1000])

    def update() -> Outcome:
        for row in range(scale_count(run, 500)):
            model.partial_fit(X[row, None], y[row, None])
        return Outcome(model.dictionary_size_, model.device_)

    return update


WORKLOADS: dict[str, Callable[[Run], Workload]] = {
    "regression sweep": partial(_create_paper_sweep, "nonlinear"),
    "Mackey-Glass sweep": partial(_create_paper_sweep, "mackey-glass"),
    "Lorenz sweep": partial(_create_paper_sweep, "lorenz"),
    "kin40k grid": _create_grid,
    "kin40k search": _create_search,
    "one model, m = 1,000": partial(_create_one_model, 1000),
    "one model, m = 4,000": partial(_create_one_model, 4000),
    "one model, m = 16,000": partial(_create_one_model, 16_000),
    "KRLS(), airfoil": partial(_create_default_fit, "airfoil"),
    "KRLS(), kin40k": partial(_create_default_fit, "kin40k"),
    "KRLS(), protein": partial(_create_default_fit, "protein"),
    "KRLS(), 500,000 rows": partial(_create_default_fit, "generated"),
    "500 ids": _create_ids,
    "leave-one-out": _create_leave_one_out,
    "2,000 targets": _create_targets,
    "Forecaster": partial(_create_forecast, Forecaster),
    "AutoForecaster": partial(_create_forecast, AutoForecaster),
    "1,000,000 predictions": partial(_create_prediction, 1_000_000, False),
    "100,000 deviations": partial(_create_prediction, 100_000, True),
    "20,000 streams, 100 calls": _create_stream_calls,
    "10,000 streams, 400 rows": partial(_create_bulk_streams, {"threshold": 2e-3}),
    "10,000 knlms streams": partial(_create_bulk_streams, {"method": "knlms"}),
    "one model, 500 calls": _create_row_calls,
}
"""Each function prepares the data, and returns the call that is timed."""
GPU_ONLY = ("one model, m = 16,000",)  # It takes minutes on a CPU.
