"""A model for each id or target, and leave-one-out, beside the usual ways to get them."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from bench.growth import in_fresh_process, watch
from bench.harness import Row, Run, race
from gpu_krls import KRLS, SweepCV
from gpu_krls.engines.interface import Floats

_TEST_ROWS = 50


def _functions(X: Floats, count: int, n_waves: int, random: np.random.Generator) -> Floats:
    """Random smooth ones, each of deviation 1."""
    turns = random.normal(size=(X.shape[1], n_waves)) / X.shape[1] ** 0.5
    values = np.cos(X @ turns + random.uniform(0, 7, n_waves)) @ random.normal(
        size=(n_waves, count)
    )
    return values / values.std(axis=0)


def machines(n_ids: int, n_features: int, is_even: bool, most: int = 1200) -> list[Any]:
    """X, y, new rows and their true values. Each id has its own size, function and noise."""
    random, parts = np.random.default_rng(0), []
    sizes = (np.linspace if is_even else np.geomspace)(15, most, n_ids).astype(int)
    for number, size in enumerate(random.permutation(sizes)):
        X = random.normal(size=(size + _TEST_ROWS, n_features))
        truth = _functions(X * random.uniform(0.5, 1.5), 1, 4, random)[:, 0]
        y = truth + random.normal(size=len(X)) * 10 ** random.uniform(-2, -0.3)
        own = {"id": f"m{number}", "y": y, "truth": truth, "is_new": np.arange(len(X)) >= size}
        parts.append(pd.DataFrame(X).add_prefix("x").assign(**own))
    X = pd.concat(parts, ignore_index=True)
    y, truth, is_new = map(X.pop, ("y", "truth", "is_new"))
    return [X[~is_new], y[~is_new], X[is_new], truth[is_new]]


def _loop_of_searches(X: pd.DataFrame, y: pd.Series, new: pd.DataFrame) -> Floats:
    gammas = np.array([0.03, 0.1, 0.3, 1]) * 3 / (X.shape[1] - 1)
    search = GridSearchCV(KernelRidge(kernel="rbf"), {"gamma": gammas, "alpha": [1e-3, 0.03, 1]})
    found, tested = pd.Series(np.nan, new.index), dict(iter(new.groupby("id")))
    for name, own in X.groupby("id"):
        targets = y[own.index].to_numpy()
        search.fit(own.drop(columns="id").to_numpy(), targets - targets.mean())
        rows = tested[name].drop(columns="id")
        found[rows.index] = search.predict(rows.to_numpy()) + targets.mean()
    return found.to_numpy()


def _beside(
    work: str, each: dict[str, Callable[[], Any]], truth: Any, repeats: int
) -> Iterator[Row]:
    """The peer comes first. The error is the mean over targets of the RMSE."""
    errors, seconds = {}, {}
    for label, predict in each.items():
        start = time.perf_counter()
        errors[label] = np.sqrt(((predict() - np.asarray(truth)) ** 2).mean(axis=0)).mean()
        seconds[label] = time.perf_counter() - start
    times = race(each, repeats) if repeats else {}
    seconds |= {label: timing.seconds for label, timing in times.items()}
    peer = next(iter(each))
    for label in each:
        row: Row = {"work": work, "contender": label, "seconds": seconds[label]}
        row |= {"× the peer's speed": seconds[peer] / seconds[label], "RMSE": errors[label]}
        yield row | {"spread": times[label].spread if times else "–"}


def ids(run: Run) -> Iterator[Row]:
    model = KRLS(id_col="id", device=run.device)
    model.fit(*machines(3, 2, False, 100)[:2])  # to compile
    for n_features, is_even in (3, False), (8, True):
        X, y, new, truth = machines(
            *((4, n_features, is_even, 60) if run.quick else (500, n_features, is_even))
        )
        each = {
            "a loop of GridSearchCV": partial(_loop_of_searches, X, y, new),
            "KRLS(id_col=…)": partial(
                lambda *data: model.fit(*data[:2]).predict(data[2]), X, y, new
            ),
        }
        work = f"{X['id'].nunique()} ids, {len(X):,} rows, {n_features} features"
        yield from _beside(work, each, truth, 0)


def _ids_job(n_ids: int, device: str) -> Row:
    KRLS(id_col="id", device=device).fit(*machines(3, 2, False, 100)[:2])
    X, y, new, _ = machines(n_ids, 3, False)
    return {"rows": len(X)} | watch(
        lambda: KRLS(id_col="id", device=device).fit(X, y).predict(new)
    )[1]


def id_growth(run: Run) -> Iterator[Row]:
    for n_ids in (2,) if run.quick else (500, 5000):
        yield {"ids": n_ids} | in_fresh_process(_ids_job, n_ids, run.device)


def noisy_targets(n_rows: int, n_features: int, n_targets: int) -> list[Floats]:
    """X, Y, new rows and their true values. The noise is from 0.01 to 3 times the signal."""
    random = np.random.default_rng(0)
    X = random.normal(size=(n_rows + 500, n_features))
    truth = _functions(X, n_targets, 100, random)
    Y = truth + random.normal(size=truth.shape) * 10 ** random.uniform(-2, 0.5, n_targets)
    return [X[:n_rows], Y[:n_rows], X[n_rows:], truth[n_rows:]]


def _predictions(model: Any, X: Floats, Y: Floats, new: Floats) -> Floats:
    return model.fit(X, Y).predict(new)


def targets(run: Run) -> Iterator[Row]:
    penalties = np.logspace(-4, 2, 7)
    for n_features in 3, 20:
        *data, truth = noisy_targets(
            *((100, n_features, 40) if run.quick else (1000, n_features, 2000))
        )
        ours = KRLS(n_features**0.5, kernel="gaussian", device=run.device)
        models = {
            "SweepCV(per_target=True)": SweepCV(ours, {"penalty": penalties}, per_target=True),
            "KRLS()": KRLS(device=run.device),
        }
        if not run.quick:
            from himalaya.kernel_ridge import KernelRidgeCV

            options = {"fit_intercept": True, "warn": False}
            peer = KernelRidgeCV(penalties, "rbf", {"gamma": 0.5 / n_features}, **options)
            models = {"himalaya": peer} | models
        each: Any = {label: partial(_predictions, one, *data) for label, one in models.items()}
        yield from _beside(
            f"{truth.shape[1]:,} targets, {n_features} features", each, truth, run.repeats
        )


def _nystroem(X: Floats, y: Floats, new: Floats, grid: dict[str, Any], size: int) -> Floats:
    maps = (Nystroem(gamma=0.5 / w**2, n_components=size, random_state=0) for w in grid["width"])
    fits = (make_pipeline(one, RidgeCV(grid["penalty"])).fit(X, y) for one in maps)
    return max(fits, key=lambda fit: fit[-1].best_score_).predict(new)


def leave_one_out(run: Run) -> Iterator[Row]:
    for n_rows in (100,) if run.quick else (300, 10_000):
        for n_features in 3, 10:
            X, Y, new, truth = noisy_targets(n_rows, n_features, 1)
            widths, size = np.array([0.5, 1, 2, 4]) * n_features**0.5, min(n_rows, 500)
            grid, y = {"width": widths, "penalty": np.logspace(-6, 2, 9)}, Y[:, 0]
            model = KRLS(kernel="gaussian", max_dictionary=size, device=run.device)
            each: Any = {
                "Nystroem + RidgeCV": partial(_nystroem, X, y, new, grid, size),
                'cv="loo"': partial(_predictions, SweepCV(model, grid, cv="loo"), X, y, new),
            }
            work = f"{n_rows:,} rows, {n_features} features"
            yield from _beside(work, each, truth[:, 0], run.repeats)
