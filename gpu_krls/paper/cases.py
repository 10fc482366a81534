"""The paper's five cases: their data, grids and splits, and the figures that it reports."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import KFold

from gpu_krls import datasets
from gpu_krls.engines.interface import Floats
from gpu_krls.models.estimators import KRLS, Forecaster
from gpu_krls.selection.splits import MonteCarloSplit
from gpu_krls.selection.sweep import SweepCV

MAX_DICTIONARY = 5000  # The paper has no limit, and no model of its grids reaches this one.


class Reported(NamedTuple):
    """From Table II and section V."""

    best: dict[str, Any]
    validation_size: int
    validation_mse: float
    dictionary_size: int
    log_rmse: float | None
    log_condition_k: float
    log_condition_p: float
    throughput_gain: float
    memory_saving: float


class TrainAndTest(NamedTuple):
    X: Floats
    y: Floats
    test_X: Floats
    test_y: Floats


@dataclass(frozen=True)
class Case:
    title: str
    read: Callable[[Any, int], Any]  # from a path and a length: a series, or X and y
    grid: dict[str, list[Any]]  # Table I
    paper: Reported
    n_train: int
    n_test: int
    n_sweep: int
    min_train: int = 0  # these two are for the Monte Carlo splits
    n_validation: int = 0
    steps_ahead: int = 1

    @property
    def is_regression(self) -> bool:
        return "lags" not in self.grid

    def load(self, path: str | Path | None = None) -> Any:
        return self.read(path, self.n_train + self.n_test)

    def sweep_arguments(self, data: Any) -> tuple[Any, Any]:
        if self.is_regression:
            return data[0][: self.n_sweep], data[1][: self.n_sweep]
        return data[: self.n_sweep], None

    def search(self, seed: int = 0, n_splits: int | None = None) -> SweepCV:
        """Table I's sweep of the paper's own model: no scaling and no ridge."""
        model: dict[str, Any] = {"scale": False, "ridge": 0, "max_dictionary": MAX_DICTIONARY}
        if self.is_regression:
            return SweepCV(
                KRLS(**model), self.grid, cv=KFold(n_splits or 10), scoring="neg_mean_squared_error"
            )
        return SweepCV(
            Forecaster(horizon=self.steps_ahead, **model),
            self.grid,
            cv=MonteCarloSplit(n_splits or 20, self.min_train, self.n_validation, seed),
            scored_outputs=[self.steps_ahead - 1],
        )

    def rows(self, data: Any, lags: int | None = None) -> TrainAndTest:
        """The regression is tested against its targets without their noise, as in the paper."""
        if self.is_regression:
            X, y = data
            test_X = X[self.n_train :]
            return TrainAndTest(
                X[: self.n_train], y[: self.n_train], test_X, datasets.nonlinear_function(test_X)
            )
        lags = lags or self.paper.best["lags"]
        windows = np.lib.stride_tricks.sliding_window_view(data, lags + self.steps_ahead)
        X, y = np.ascontiguousarray(windows[:, lags - 1 :: -1]), windows[:, -1].copy()
        return TrainAndTest(
            X[: -self.n_test], y[: -self.n_test], X[-self.n_test :], y[-self.n_test :]
        )


def _years(read: Callable[[Any], Any], first: int, last: int) -> Callable[[Any, int], Floats]:
    def within(path: Any, length: int) -> Floats:
        values = read(path)[str(first) : str(last)].to_numpy()
        if len(values) < 12 * (last - first + 1) or np.isnan(values).any():
            raise ValueError(
                f"the paper needs every month from {first} to {last}, and the file lacks some"
            )
        return values[:length]

    return within


def _setting(width: float, threshold: float, lags: int | None = None) -> dict[str, Any]:
    return {"width": width, "threshold": threshold} | ({"lags": lags} if lags else {})


CASES = {
    "nonlinear": Case(
        "3-D nonlinear regression",
        lambda _, length: datasets.nonlinear_regression(length),
        {"width": [3, 4, 5, 6], "threshold": [1e-5, 1e-4, 1e-3, 1e-2]},
        Reported(_setting(4, 1e-4), 740, 1.05e-3, 775, None, 8.2, 4.1, 1.32, 0.2495),
        n_train=100_000,
        n_test=1000,
        n_sweep=10_000,
    ),
    "lorenz": Case(
        "Lorenz",
        lambda _, length: datasets.lorenz(length),
        {"width": [1, 2, 3, 4], "threshold": [1e-4, 1e-3, 1e-2, 1e-1], "lags": [3, 4, 5, 6]},
        Reported(_setting(3, 1e-3, 5), 242, 0.17, 242, None, 8.8, 5.6, 1.15, 0.2474),
        n_train=10_000,
        n_test=1000,
        n_sweep=10_000,
        min_train=1000,
        n_validation=1000,
        steps_ahead=5,
    ),
    "mackey-glass": Case(
        "Mackey-Glass",
        lambda _, length: datasets.mackey_glass(length),
        {
            "width": [8**-0.5, 0.5, 2**-0.5, 1],
            "threshold": [1e-4, 1e-3, 1e-2, 1e-1],
            "lags": [5, 6, 7, 8],
        },
        Reported(_setting(0.5, 1e-4, 7), 753, 2.63e-5, 804, None, 8.2, 3.7, 1.29, 0.2489),
        n_train=100_000,
        n_test=1000,
        n_sweep=10_000,
        min_train=1000,
        n_validation=1000,
    ),
    "sunspots": Case(
        "Sunspots",
        _years(datasets.sunspots, 1750, 2017),
        {"width": [80, 90, 100, 110], "threshold": [1e-5, 1e-4, 1e-3, 1e-2], "lags": [4, 5, 6, 7]},
        Reported(_setting(90, 1e-4, 6), 129, 3.09, 140, 0.13, 8.4, 3.7, 1.09, 0.2448),
        n_train=2880,
        n_test=336,
        n_sweep=2880,
        min_train=1440,
        n_validation=288,
    ),
    "nino": Case(
        "Niño 3.4",
        _years(datasets.nino, 1870, 2019),
        {"width": [4, 6, 8, 10], "threshold": [1e-7, 1e-5, 1e-3, 1e-1], "lags": [7, 8, 9, 10]},
        Reported(_setting(10, 1e-5, 9), 131, 0.11, 136, -0.56, 9.6, 3.4, 1.08, 0.2420),
        n_train=1440,
        n_test=360,
        n_sweep=1440,
        min_train=720,
        n_validation=240,
    ),
}
