"""KRLSClassifier beside a tuned SVC and LightGBM, on three stratified folds."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from bench.harness import Row, Run
from gpu_krls import KRLSClassifier
from gpu_krls.engines.interface import Floats, Integers


def load_tables(run: Run) -> Iterator[tuple[str, Floats, Integers]]:
    for name in "iris", "wine", "breast_cancer", "digits":
        yield name, *getattr(datasets, f"load_{name}")(return_X_y=True)
        if run.quick:
            return
    if (path := Path(run.data or "", "breast-cancer-wisconsin.data")).is_file():
        table = pd.read_csv(path, header=None, na_values="?").to_numpy()
        yield "wisconsin", table[:, 1:10], table[:, 10].astype(np.int64)
    generate = datasets.make_classification
    yield "2 classes", *generate(2000, 20, n_informative=6, random_state=0)
    yield "5 classes", *generate(2000, 20, n_informative=8, n_classes=5, random_state=1)
    options = {"n_informative": 4, "weights": [0.93], "flip_y": 0.03, "class_sep": 0.7}
    yield "imbalanced", *generate(1500, 10, random_state=2, **options)
    yield "wide", *generate(150, 40, n_informative=15, random_state=3)
    yield "moons", *datasets.make_moons(600, noise=0.3, random_state=0)
    yield "shells", *datasets.make_gaussian_quantiles(n_samples=900, n_features=6, random_state=0)


def _fit_svc(X: Floats, y: Integers) -> Any:
    grid = {"svc__C": [0.1, 1, 10, 100], "svc__gamma": np.array([0.1, 0.3, 1, 3]) / X.shape[1]}
    return GridSearchCV(make_pipeline(SimpleImputer(), StandardScaler(), SVC()), grid).fit(X, y)


def _fit_lightgbm(X: Floats, y: Integers) -> Any:
    import lightgbm

    return lightgbm.LGBMClassifier(n_jobs=1, verbose=-1).fit(X, y)


def score_contender(fit: Callable[..., Any], X: Floats, y: Integers) -> tuple[float, float, float]:
    """Return the mean accuracy, the mean log loss or NaN, and the seconds for all folds."""
    scores = []
    start = time.perf_counter()
    for train, test in StratifiedKFold(3, shuffle=True, random_state=0).split(X, y):
        model = fit(X[train], y[train])
        has_probabilities = hasattr(model, "predict_proba")
        loss = log_loss(y[test], model.predict_proba(X[test])) if has_probabilities else np.nan
        scores.append((model.score(X[test], y[test]), loss))
    accuracy, loss = np.mean(scores, axis=0)
    return accuracy, loss, time.perf_counter() - start


def classifiers(run: Run) -> Iterator[Row]:
    fits = {
        "KRLS": lambda X, y: KRLSClassifier(device=run.device).fit(X, y),
        "SVC": _fit_svc,
        "LightGBM": _fit_lightgbm,
    }
    for fit in fits.values():
        fit(*datasets.load_iris(return_X_y=True))  # to import and compile
    results = []
    for name, X, y in load_tables(run):
        results.append([score_contender(fit, X, y) for fit in fits.values()])
        yield _create_row(name, [*fits], np.array(results[-1]))
    accuracies, losses, seconds = np.transpose(results, (2, 0, 1))
    summary = accuracies.mean(axis=0), np.exp(np.log(losses).mean(axis=0)), seconds.sum(axis=0)
    yield _create_row("mean, geometric mean, sum", [*fits], np.column_stack(summary))


def _create_row(table_name: str, contenders: list[str], results: Floats) -> Row:
    row: Row = {"table": table_name}
    for measure, values in zip(("accuracy", "log loss", "seconds"), results.T, strict=True):
        pairs = zip(contenders, values, strict=True)
        row |= {f"{name} {measure}": value for name, value in pairs if not np.isnan(value)}
    return row
