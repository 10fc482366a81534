"""The default model and search on standard tables, beside other libraries' usual recipes."""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_diabetes
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.model_selection import KFold, ShuffleSplit, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bench.harness import Row, Run, race
from gpu_krls import KRLS, DataWarning, SweepCV
from gpu_krls.engines.interface import Floats

STANDARD = ("yacht", "energy", "concrete", "wine-quality-red", "kin8nm", "power-plant")
FURTHER = (
    *("airfoil", "autompg", "concreteslump", "forest", "machine", "pendulum", "solar", "gas"),
    *("parkinsons", "pumadyn32nm", "pol", "kin40k", "protein"),
)
FRAMES = {
    "insurance": "charges",
    "mpg": "mpg",
    "ames_train": "SalePrice",
    "life": "Life expectancy ",
}
_WIDTHS = (0.25, 0.5, 1, 2, 4, 8)  # times √d
_ALPHAS = np.logspace(-6, 2, 9)
_MOST_ROWS_FOR_HIMALAYA = 3000  # Its time grows as their cube.

Split = tuple[Floats, Floats, Floats, Floats]


def _lightgbm(X: Floats, y: Floats) -> Any:
    """Stopped early on a fifth of the rows, then fitted to all."""
    import lightgbm

    model = lightgbm.LGBMRegressor(
        n_estimators=5000, learning_rate=0.05, min_child_samples=5, n_jobs=1, verbose=-1
    )
    fit_X, stop_X, fit_y, stop_y = train_test_split(X, y, test_size=0.2, random_state=0)
    stopping = lightgbm.early_stopping(50, verbose=False)
    model.fit(fit_X, fit_y, eval_X=stop_X, eval_y=stop_y, callbacks=[stopping])
    return model.set_params(n_estimators=model.best_iteration_).fit(X, y)


def _catboost(X: Any, y: Floats) -> Any:
    """With its defaults."""
    import catboost

    text = X.select_dtypes("category").columns.tolist() if isinstance(X, pd.DataFrame) else None
    options = {"thread_count": 1, "verbose": 0, "allow_writing_files": False}
    return catboost.CatBoostRegressor(**options).fit(X, y, cat_features=text)


def _nystroem(X: Floats, y: Floats) -> Any:
    """500 components, at the width with the best leave-one-out error."""
    gammas, count = 0.5 / (np.square(_WIDTHS) * X.shape[1]), min(500, len(X))
    maps = (Nystroem(gamma=gamma, n_components=count, random_state=0) for gamma in gammas)
    fits = (make_pipeline(StandardScaler(), one, RidgeCV(_ALPHAS)).fit(X, y) for one in maps)
    return max(fits, key=lambda fit: fit[-1].best_score_)


def _himalaya(X: Floats, y: Floats) -> Any:
    """One width, √d, and five folds."""
    from himalaya.kernel_ridge import KernelRidgeCV

    rows = np.random.default_rng(0).permutation(len(X))[:_MOST_ROWS_FOR_HIMALAYA]
    options = {"kernel": "rbf", "kernel_params": {"gamma": 0.5 / X.shape[1]}, "warn": False}
    model = make_pipeline(StandardScaler(), KernelRidgeCV(_ALPHAS, cv=KFold(5), **options))
    return TransformedTargetRegressor(model, transformer=StandardScaler()).fit(X[rows], y[rows])


def contenders(device: str) -> dict[str, Callable[[Floats, Floats], Any]]:
    return {
        "LightGBM": _lightgbm,
        "CatBoost": _catboost,
        "Nystroem + RidgeCV": _nystroem,
        "himalaya KernelRidgeCV": _himalaya,
        "linear": lambda X, y: LinearRegression().fit(X, y),
        "KRLS()": lambda X, y: KRLS(device=device).fit(X, y),
        "SweepCV(KRLS())": lambda X, y: SweepCV(KRLS(device=device)).fit(X, y),
    }


def _splits(run: Run, name: str) -> list[Split]:
    if name in STANDARD:
        data = np.load(Path(run.data or "", "regression", f"{name}.npz"))
        X, y, pairs = data["X"], data["y"], zip(data["train"], data["test"], strict=True)
    else:
        noise = np.random.default_rng(0).normal(size=(1000, 9))
        X, y = load_diabetes(return_X_y=True) if name == "diabetes" else (noise[:, 1:], noise[:, 0])
        pairs = ShuffleSplit(3, test_size=0.25, random_state=0).split(X)
    used = slice(200 if run.quick else None)
    splits = [(X[train[used]], y[train[used]], X[test], y[test]) for train, test in pairs]
    return splits[: run.repeats]


def _has_tables(run: Run) -> bool:
    return run.data is not None and Path(run.data, "regression").is_dir()


def tables(run: Run) -> Iterator[Row]:
    """RMSE as the mean over splits, and the seconds to fit and predict one split of each table."""
    fits, standard = contenders(run.device), STANDARD if _has_tables(run) else ()
    errors: dict[str, dict[str, float]] = {label: {} for label in fits}
    seconds = dict.fromkeys(fits, 0.0)
    for fit in fits.values():
        fit(*_splits(run, "diabetes")[0][:2])  # to import and compile
    for name in *standard, "diabetes", "noise":
        splits = _splits(run, name)
        for X, y, new, truth in splits:
            for label, fit in fits.items():
                start = time.perf_counter()
                predictions = fit(X, y).predict(new)
                seconds[label] += (time.perf_counter() - start) * (name in standard) / len(splits)
                error = np.sqrt(np.mean((predictions - truth) ** 2)) / len(splits)
                errors[label][name] = errors[label].get(name, 0) + error
    for label, own in errors.items():
        row: Row = {"model": label, **own}
        if standard:
            ratios = [own[name] / errors["LightGBM"][name] for name in standard]
            row |= {"× LightGBM's RMSE": np.exp(np.log(ratios).mean()), "seconds": seconds[label]}
        yield row


def further_splits(path: Path) -> list[Split]:
    """Small tables pool several of their ten folds."""
    X, y, fold = (np.load(path)[name] for name in ("X", "y", "fold"))
    tests = fold == np.arange(5 if len(y) < 700 else 3 if len(y) < 2000 else 1)[:, None]
    return [(X[~test], y[~test].ravel(), X[test], y[test].ravel()) for test in tests]


def frame_splits(path: Path) -> list[Any]:
    """Five shuffled folds. Text is marked as categories, with gaps as one, for the trees' sake."""
    X = pd.read_csv(path).dropna(subset=FRAMES[path.stem])
    y, text = X.pop(FRAMES[path.stem]).to_numpy(), X.select_dtypes(exclude="number").columns
    X[text] = X[text].fillna("").astype("category")
    tests = np.random.default_rng(0).permutation(len(X)) % 5 == np.arange(5)[:, None]
    return [(X[~test], y[~test], X[test], y[test]) for test in tests]


def _scored(run: Run, labels: list[str], splits: dict[str, list[Any]]) -> Iterator[Row]:
    """RMSE over the targets' deviation. The score is the geometric mean of its ratios to the first
    contender's, each clipped to between ½ and 2.
    """
    fits, first = contenders(run.device), None
    for label in labels:
        fits[label](*_splits(run, "diabetes")[0][:2])  # to import and compile
        errors, start = {}, time.perf_counter()
        for name, own in splits.items():
            found = [fits[label](X, y).predict(new) - truth for X, y, new, truth in own]
            deviation = np.r_[own[0][1], own[0][3]].std()
            errors[name] = np.sqrt(np.mean(np.concatenate(found) ** 2)) / deviation
        seconds, first = time.perf_counter() - start, first or errors
        ratios = np.clip([errors[name] / first[name] for name in errors], 0.5, 2)
        yield {"model": label, **errors, "score": np.exp(np.log(ratios).mean()), "seconds": seconds}


def further_tables(run: Run) -> Iterator[Row]:
    paths = [
        Path(run.data or "", "uci", f"{name}.npz")
        for name in (FURTHER[2:3] if run.quick else FURTHER)
    ]
    if all(map(Path.is_file, paths)):
        labels = ["LightGBM", "CatBoost", "linear", "KRLS()", "SweepCV(KRLS())"]
        yield from _scored(run, labels, {path.stem: further_splits(path) for path in paths})


def frames(run: Run) -> Iterator[Row]:
    paths = [Path(run.data or "", "frames", f"{name}.csv") for name in FRAMES]
    if all(map(Path.is_file, paths)):
        splits = {path.stem: frame_splits(path)[: 1 if run.quick else None] for path in paths}
        warnings.simplefilter("ignore", DataWarning)  # of levels that a fold lacks
        yield from _scored(run, ["LightGBM", "CatBoost", "KRLS()", "SweepCV(KRLS())"], splits)


def ladder(run: Run) -> Iterator[Row]:
    if not _has_tables(run):
        return
    X, y, _, _ = _splits(run, "kin8nm")[0]
    model = KRLS(width=3.0, max_dictionary=500, device=run.device)
    sweeps = {
        count: SweepCV(model, {"penalty": np.logspace(-6, 0, count)}, refit=False)
        for count in (1, 7)
    }
    sweeps[7].fit(X[:500], y[:500])
    times = race({count: partial(one.fit, X, y) for count, one in sweeps.items()}, run.repeats)
    yield {
        "work": "seven penalties on kin8nm, m = 500, five folds",
        "seconds": times[7].seconds,
        "× one penalty": times[7].seconds / times[1].seconds,
        "spread": max(timing.spread for timing in times.values()),
    }
