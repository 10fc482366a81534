"""The paper's experiments on one case. Each returns plain values, ready for JSON."""

import copy
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from sklearn.model_selection import ParameterGrid
from threadpoolctl import threadpool_limits

from gpu_krls import datasets
from gpu_krls.diagnostics import diagnose
from gpu_krls.engines.interface import Floats
from gpu_krls.errors import ModelFailedWarning
from gpu_krls.models.batch import KRLSBatch
from gpu_krls.paper.cases import MAX_DICTIONARY, Case, TrainAndTest
from gpu_krls.reference import Kernel, PrintedKRLS, ReferenceKRLS
from gpu_krls.selection.sweep import SweepCV

Result = dict[str, Any]

_MOST_LAGS = 16
_RESIDUALS_KEPT = 1000
_STABILITY_ROWS = 1500
_TIMED_ROWS = 1000


def shortened(case: Case) -> Case:
    """Small enough for a test. Its figures say nothing of the paper's."""
    best = case.paper.best
    grid = {name: sorted({best[name], values[-1]}) for name, values in case.grid.items()}
    grid["width"] = [best["width"]]
    n_train = min(case.n_train, 1000) if case.n_train >= 10_000 else case.n_train
    return replace(case, grid=grid, n_train=n_train, n_sweep=500, min_train=300, n_validation=100)


def _log_rmse(predictions: Floats, truth: Floats) -> float:
    with np.errstate(all="ignore"):
        return float(np.log10(np.mean((np.ravel(predictions) - truth) ** 2)) / 2)


def _engine(case: Case, precision: str, device: str) -> KRLSBatch:
    width, threshold = case.paper.best["width"], case.paper.best["threshold"]
    return KRLSBatch(
        width, threshold, 0, max_dictionary=MAX_DICTIONARY, precision=precision, device=device
    )


def _printed(case: Case, precision: str) -> PrintedKRLS:
    return PrintedKRLS(case.paper.best["width"], case.paper.best["threshold"], precision)


def _noise_free_score(model: Any, X: Floats, y: Floats) -> float:
    return -float(np.mean((model.predict(X) - datasets.nonlinear_function(X)) ** 2))


def _sweep(case: Case, data: Any, device: str, **changes: Any) -> SweepCV:
    search = case.search().set_params(refit=False, device=device, **changes)
    search.set_params(estimator__solver="recursive")  # The paper's claims are about the recursion.
    if case.is_regression:
        search.set_params(scoring=_noise_free_score)
    return search.fit(*case.sweep_arguments(data))


def cross_validation(case: Case, data: Any, device: str, tick: Callable[[], None]) -> Result:
    """Table I's sweep in both precisions, beside Table II."""
    result: Result = {}
    for precision in "double", "mixed":
        search = _sweep(case, data, device, estimator__precision=precision)
        table, row = search.cv_results_, search.cv_results_["params"].index(case.paper.best)
        result[precision] = {
            "best": search.best_params_,
            "best_mse": -search.best_score_,
            "papers_best_rank": int(table["rank_test_score"][row]),
            "papers_best_mse": float(-table["mean_test_score"][row]),
            "papers_best_size": int(table["dictionary_size"][row]),
            "settings": len(table["params"]),
            "failed": int(np.sum(table["status"] == "failed")),
            "promoted": int(np.sum(table["status"] == "promoted")),
            "device": search.device_,
        }
        tick()
    if not case.is_regression:
        result["lags"] = _choose_lags(case, data, device, search)
    return result


def _choose_lags(case: Case, data: Any, device: str, search: SweepCV) -> Result:
    """The paper adds lags until one more gives a higher error, and takes the number before."""
    errors: dict[int, float] = {}
    for params, score in zip(
        search.cv_results_["params"], search.cv_results_["mean_test_score"], strict=True
    ):
        errors[params["lags"]] = float(np.fmin(errors.get(params["lags"], np.nan), -score))
    lags = min(errors)
    while lags < _MOST_LAGS:
        if lags + 1 not in errors:
            errors[lags + 1] = -_sweep(
                case, data, device, param_grid=case.grid | {"lags": [lags + 1]}
            ).best_score_
        if errors[lags + 1] > errors[lags]:
            break
        lags += 1
    return {"chosen": lags, "best_mse_by_lags": dict(sorted(errors.items()))}


def _curve(model: Any, rows: TrainAndTest, points: Sequence[int]) -> list[float]:
    errors: list[float] = []
    for start, stop in zip([0, *points], points, strict=False):
        if not errors or np.isfinite(errors[-1]):  # A model that has diverged stays so.
            model.update(rows.X[start:stop], rows.y[start:stop])
        with np.errstate(all="ignore"):
            errors.append(_log_rmse(model.predict(rows.test_X), rows.test_y))
    return errors


def learning_curves(
    case: Case, rows: TrainAndTest, device: str, tick: Callable[[], None]
) -> Result:
    """At Table II's setting: the test error as training goes on, and the state at its end."""
    n = len(rows.X)
    points = [
        point for power in range(1, 6) for point in (10**power, 3 * 10**power) if point < 0.9 * n
    ] + [n]
    models: dict[str, Any] = {kind: _engine(case, kind, device) for kind in ("double", "mixed")}
    models |= {f"printed {kind}": _printed(case, kind) for kind in ("double", "mixed", "single")}
    curves = {}
    with threadpool_limits(1):
        for label, model in models.items():
            curves[label] = _curve(model, rows, points)
            tick()
        gains = {
            "engine": _throughput_gain(models["double"], models["mixed"], rows),
            "printed": _throughput_gain(models["printed double"], models["printed mixed"], rows),
        }
        theta = _float32_speedup(models["printed double"].dictionary_size)

    mixed, double = diagnose(models["mixed"]), diagnose(models["double"])
    single = np.array(models["printed single"].residuals)
    m, n_inputs = mixed.dictionary_size, rows.X.shape[1]
    return {
        "samples": points,
        "log_rmse": curves,
        "largest_difference": float(np.abs(np.subtract(curves["mixed"], curves["double"])).max()),
        "status": str(models["mixed"].status[0]),
        "diagnostics": asdict(mixed) | {"least_kernel_error": mixed.least_kernel_error},
        "residuals": {
            kind: models[f"printed {kind}"].residuals[:_RESIDUALS_KEPT]
            for kind in ("double", "single")
        },
        # The list of γ starts at the second sample.
        "first_negative_residual": int(np.argmax(single < 0)) + 2 if (single < 0).any() else None,
        "throughput_gain": gains | {"formula": 3 * theta / (theta + 2), "theta": theta},
        "memory_saving": {
            "engine": 1 - mixed.state_bytes / double.state_bytes,
            "printed": 1
            - models["printed mixed"].state_bytes / models["printed double"].state_bytes,
            "formula": 1 - (3 * m + 2 * n_inputs) / (4 * m + 2 * n_inputs),
        },
    }


def _ratio_of_times(slow: Callable[[], object], fast: Callable[[], object], rounds: int) -> float:
    ratios = []
    for _ in range(rounds):
        start = time.perf_counter()
        slow()
        middle = time.perf_counter()
        fast()
        ratios.append((middle - start) / (time.perf_counter() - middle))
    return float(np.median(ratios))


def _throughput_gain(double: Any, mixed: Any, rows: TrainAndTest) -> float:
    """On copies of the trained models, so at the final dictionary size."""
    double, mixed = copy.deepcopy(double), copy.deepcopy(mixed)
    X, y = (part[-min(_TIMED_ROWS, len(part) // 5) :] for part in (rows.X, rows.y))
    return _ratio_of_times(lambda: double.update(X, y), lambda: mixed.update(X, y), 7)


def _float32_speedup(m: int) -> float:
    """The paper's θ, for a product of an m × m matrix with a vector."""
    wide = np.ones((m, m))
    narrow = wide.astype(np.float32)
    return _ratio_of_times(lambda: wide @ wide[0], lambda: narrow @ narrow[0], 301)


def stability(case: Case, data: Any, device: str) -> list[Result]:
    """Over the grid: the printed recursion in float64, our mixed engine, and the reference."""
    cells = []
    for params in ParameterGrid(case.grid):
        rows = case.rows(data, params.get("lags"))
        X, y = (
            rows.X[: min(_STABILITY_ROWS, case.n_sweep)],
            rows.y[: min(_STABILITY_ROWS, case.n_sweep)],
        )
        setting = params["width"], params["threshold"]
        models = {
            "printed": PrintedKRLS(*setting, "double"),
            "ours": KRLSBatch(*setting, 0, device=device),
            "reference": ReferenceKRLS(Kernel(params["width"]), params["threshold"]),
        }
        errors = {}
        with (
            warnings.catch_warnings(action="ignore", category=ModelFailedWarning),
            threadpool_limits(1),
        ):
            for label, model in models.items():
                errors[label] = _curve(model, rows._replace(X=X, y=y), [len(X)])[0]
        cells.append({"params": params, "log_rmse": errors})
    return cells
