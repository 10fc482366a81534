"""The default model on tables with a few extreme targets, and the coverage of its intervals."""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression

from bench.harness import Row, Run
from bench.tables import FRAMES, frame_splits
from bench.workloads import compute_rmse
from gpu_krls import KRLS, SweepCV
from gpu_krls.engines.interface import Floats

_TEST_ROWS = 1000
_SHAPES: list[tuple[int, float, Callable[[Floats], Floats]]] = [  # features, noise and function
    (4, 1, lambda X: 50 + 10 * np.sin(X[:, 0]) + 5 * X[:, 1] + 2 * X[:, 2] ** 2),
    (8, 5, lambda X: 100 + X @ np.linspace(-8, 8, 8)),
    (2, 0.2, lambda X: 10 + 3 * np.sin(2 * X[:, 0]) * np.cos(X[:, 1])),
    (5, 10, lambda X: 200 * np.exp(0.3 * X[:, 0]) + 30 * X[:, 1] * X[:, 2]),
    (3, 0.5, lambda X: 20 + 4 * np.abs(X[:, 0]) + 6 * (X[:, 1] > 0)),
]


def generate_smooth_table(seed: int, row_count: int) -> tuple[Floats, Floats]:
    feature_count, noise, function = _SHAPES[seed % len(_SHAPES)]
    random = np.random.default_rng(seed)
    X = random.normal(size=(row_count, feature_count))
    return X, function(X) + random.normal(0, noise, row_count)


def generate_claims(seed: int, row_count: int) -> tuple[Floats, Floats]:
    """1% are about 50 times the usual size, and no feature says which."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(row_count, 5))
    is_large = random.random(row_count) < 0.01
    sizes = np.where(is_large, random.normal(34, 5, row_count), random.gamma(4, 1 / 6, row_count))
    return X, 400 * np.exp(0.5 * X[:, 0]) * sizes


def generate_prices(seed: int, row_count: int) -> tuple[Floats, Floats]:
    """The noise is lognormal, and in proportion to the price."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(row_count, 4))
    logs = (0.4 + 0.1 * (seed % 4)) * X[:, 0] + 0.3 * np.sin(2 * X[:, 1]) + 0.2 * X[:, 2]
    return X, 1000 * np.exp(logs + random.normal(0, 0.1 + 0.1 * (seed % 3), row_count))


def _compute_best_fixed_error(
    settings: dict[str, Any], X: Floats, y: Floats, row_count: int, device: str
) -> float:
    """The lowest test RMSE of any penalty, with the other `settings` as they are."""
    split = np.arange(row_count), np.arange(row_count, len(X))
    grid = {"penalty": np.logspace(-6, 6, 25)}
    search = SweepCV(KRLS(**settings), grid, cv=[split], refit=False, device=device)
    return float(search.fit(X, y).cv_results_["rmse"].min())


def mistyped_targets(run: Run) -> Iterator[Row]:
    """One or two targets are multiplied by 5 to 20."""
    warnings.simplefilter("ignore")
    for row_count in (100,) if run.quick else (100, 300, 1000, 3000):
        ratios = []
        for seed in range(row_count, row_count + (1 if run.quick else 25)):
            X, y = generate_smooth_table(seed, row_count + _TEST_ROWS)
            train, test = slice(row_count), slice(row_count, None)
            clean_settings = KRLS(device=run.device).fit(X[train], y[train]).settings_
            y[: 1 + seed % 2] *= np.random.default_rng(seed).uniform(5, 20, 1 + seed % 2)
            y_pred = KRLS(device=run.device).fit(X[train], y[train]).predict(X[test])
            mean_error = compute_rmse(y[train].mean(), y[test])
            fixed_error = _compute_best_fixed_error(clean_settings, X, y, row_count, run.device)
            ratios.append(compute_rmse(y_pred, y[test]) / np.array([mean_error, fixed_error]))
        to_mean, to_fixed = np.transpose(ratios)
        yield {
            "rows": row_count,
            "median × the mean's RMSE": np.median(to_mean),
            "worst": to_mean.max(),
            "median × the best fixed penalty's": np.median(to_fixed),
        }


def claims(run: Run) -> Iterator[Row]:
    """Totals are of the predictions over those of the training targets."""
    warnings.simplefilter("ignore")
    for row_count in (100,) if run.quick else (300, 1000, 3000):
        results = []
        for seed in range(1 if run.quick else 20):
            X, y = generate_claims(seed, row_count + 2 * _TEST_ROWS)
            train, test = slice(row_count), slice(row_count, None)
            models = KRLS(device=run.device), LinearRegression()
            y_pred, linear = (model.fit(X[train], y[train]).predict(X) for model in models)
            ratio = compute_rmse(y_pred[test], y[test]) / compute_rmse(linear[test], y[test])
            results.append((ratio, y_pred[train].sum() / y[train].sum()))
        ratios, totals = np.transpose(results)
        yield {
            "rows": row_count,
            "median × linear's RMSE": np.median(ratios),
            "worst": ratios.max(),
            "lowest total": totals.min(),
            "highest total": totals.max(),
        }


def _measure_coverage(label: str, splits: list[Any], device: str) -> Row:
    """A fifth is taken within each split's predictions."""
    is_covered = []
    fifths = []
    for X, y, test_X, test_y in splits:
        model = KRLS(device=device).fit(X, y)
        lower, upper = model.predict_interval(test_X, 0.9)
        is_covered.append((lower <= test_y) & (test_y <= upper))
        fifths.append(model.predict(test_X).argsort().argsort() * 5 // len(test_y))
    covered = pd.Series(np.concatenate(is_covered))
    by_fifth = covered.groupby(np.concatenate(fifths)).mean()
    return {"table": label, "all": covered.mean(), "worst fifth": by_fifth.min()}


def _split_tables(generate: Callable[..., Any], row_count: int, table_count: int) -> list[Any]:
    tables = (generate(seed, row_count + _TEST_ROWS) for seed in range(table_count))
    return [(X[:row_count], y[:row_count], X[row_count:], y[row_count:]) for X, y in tables]


def coverage(run: Run) -> Iterator[Row]:
    """Of 90% intervals."""
    warnings.simplefilter("ignore")
    for row_count in (10,) if run.quick else (10, 15, 20, 30, 60):
        splits = _split_tables(generate_smooth_table, row_count, 1 if run.quick else 50)
        yield _measure_coverage(f"{row_count} rows", splits, run.device)
    for row_count in () if run.quick else (200, 1000):
        splits = _split_tables(generate_prices, row_count, 12)
        yield _measure_coverage(f"prices, {row_count:,} rows", splits, run.device)
    for name in () if run.quick else FRAMES:
        if (path := Path(run.data or "", "frames", f"{name}.csv")).is_file():
            yield _measure_coverage(name, frame_splits(path), run.device)
