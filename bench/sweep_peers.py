"""Other ways to choose a model for one of the paper's cases, each as its own users would.

Each tries the case's widths and lags on the sweep's rows, fits its winner to those rows, and
returns its predictions for the test rows.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import ParameterGrid
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits

from bench import dlib_peer
from gpu_krls import KRLS, KRLSBatch, SweepCV
from gpu_krls.engines.cpu.threads import thread_count
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.paper.cases import MAX_DICTIONARY, Case, TrainAndTest

ALPHAS = np.logspace(-8, 0, 9)  # in the place of the thresholds
MOST_ROWS_FOR_HIMALAYA = 3000  # on a CPU. Its time grows as their cube.

Peer = Callable[[Case, Any, SweepCV], Floats]
"""Takes a case, its data, and our search, for the grid and the splits."""


def swept_rows(case: Case, data: Any, lags: int | None) -> TrainAndTest:
    rows = case.rows(data, lags)
    count = case.n_sweep - (lags + case.steps_ahead - 1 if lags else 0)
    return rows._replace(X=rows.X[:count], y=rows.y[:count])


def _tables(case: Case, data: Any, search: SweepCV) -> Iterator[tuple[TrainAndTest, float]]:
    """With each width, as scikit-learn's gamma."""
    for lags in search.param_grid.get("lags", [None]):
        for width in search.param_grid["width"]:
            yield swept_rows(case, data, lags), 0.5 / width**2


def ours(case: Case, data: Any, search: SweepCV) -> Floats:
    best = search.fit(*case.sweep_arguments(data)).best_params_
    rows, options = swept_rows(case, data, best.get("lags")), {"device": search.device_}
    model = KRLSBatch(best["width"], best["threshold"], 0, max_dictionary=MAX_DICTIONARY, **options)
    model.update(rows.X, rows.y)
    return model.predict(rows.test_X)[0]


def ours_with_a_penalty(case: Case, data: Any, search: SweepCV) -> Floats:
    """The peers' search: their penalties at the paper's threshold, tested on the last fifth."""
    settings = {"threshold": case.paper.best["threshold"], "scale": False, "device": search.device_}
    grid = {"width": search.param_grid["width"], "penalty": ALPHAS}

    def swept(lags: int | None) -> tuple[SweepCV, TrainAndTest]:
        rows = swept_rows(case, data, lags)
        split = np.split(np.arange(len(rows.y)), [len(rows.y) * 4 // 5])
        sweep = SweepCV(KRLS(**settings), grid, cv=[split], refit=False)
        return sweep.fit(rows.X, rows.y), rows

    sweeps = map(swept, search.param_grid.get("lags", [None]))
    sweep, rows = min(sweeps, key=lambda pair: pair[0].best_rmse_)
    return KRLS(**settings, **sweep.best_params_).fit(rows.X, rows.y).predict(rows.test_X)


def default_model(case: Case, data: Any, search: SweepCV) -> Floats:
    """With the most lags of the grid."""
    rows = swept_rows(case, data, max(search.param_grid.get("lags", [None])))
    return KRLS(device=search.device_).fit(rows.X, rows.y).predict(rows.test_X)


def nystroem(case: Case, data: Any, search: SweepCV) -> Floats:
    """As many components as the paper's dictionary, and leave-one-out errors in place of splits."""

    def fitted(rows: TrainAndTest, gamma: float) -> tuple[Any, TrainAndTest]:
        features = Nystroem(gamma=gamma, n_components=case.paper.dictionary_size, random_state=0)
        return make_pipeline(features, RidgeCV(ALPHAS)).fit(rows.X, rows.y), rows

    fits = (fitted(*table) for table in _tables(case, data, search))
    model, rows = max(fits, key=lambda fit: fit[0][-1].best_score_)
    return model.predict(rows.test_X)


def himalaya(case: Case, data: Any, search: SweepCV, backend: str = "numpy") -> Floats:
    """Exact kernel ridge regression with its five folds. On a CPU it takes only the last rows."""
    from himalaya.backend import set_backend
    from himalaya.kernel_ridge import KernelRidgeCV

    arrays = set_backend(backend)
    used = slice(-MOST_ROWS_FOR_HIMALAYA if backend == "numpy" else None, None)

    def fitted(rows: TrainAndTest, gamma: float) -> tuple[Any, TrainAndTest]:
        model = KernelRidgeCV(ALPHAS, "rbf", {"gamma": gamma}, fit_intercept=True)
        return model.fit(rows.X[used], rows.y[used]), rows

    fits = (fitted(*table) for table in _tables(case, data, search))
    model, rows = max(fits, key=lambda fit: float(fit[0].cv_scores_[0]))
    return arrays.to_numpy(model.predict(rows.test_X))


def dlib_error(
    rows: TrainAndTest, splits: list[tuple[Integers, Integers]], **setting: float
) -> float:
    """The mean squared error. A split that goes on from the last one continues its pass."""
    model, learned, errors = dlib_peer.Dlib(**setting), np.empty(0), []
    for train, test in splits:
        if not np.array_equal(train[: len(learned)], learned):
            model, learned = dlib_peer.Dlib(**setting), learned[:0]
        model.update(rows.X[train[len(learned) :]], rows.y[train[len(learned) :]])
        learned = train
        errors.append(np.mean((model.predict(rows.X[test]) - rows.y[test]) ** 2))
    return float(np.mean(errors))


def dlib(case: Case, data: Any, search: SweepCV) -> Floats:
    """Our grid and splits, with a setting on each core."""
    splits = list(search.cv.split(case.sweep_arguments(data)[0]))

    def error(point: dict[str, Any]) -> float:
        lags, own = point.get("lags"), splits
        if lags:  # From times to windows.
            reach = lags + case.steps_ahead - 1
            own = [(train[:-reach], test[case.steps_ahead - 1 :] - reach) for train, test in splits]
        rows = swept_rows(case, data, lags)
        return dlib_error(rows, own, width=point["width"], threshold=point["threshold"])

    grid = list(ParameterGrid(search.param_grid))
    with threadpool_limits(1), ThreadPoolExecutor(thread_count()) as pool:
        best = grid[np.nanargmin(list(pool.map(error, grid)))]
    rows = swept_rows(case, data, best.get("lags"))
    model = dlib_peer.Dlib(best["width"], best["threshold"]).update(rows.X, rows.y)
    return model.predict(rows.test_X)


def on_a_cpu() -> dict[str, Peer]:
    peers: dict[str, Peer] = {
        "KRLS()": default_model,
        "gpu_krls with a penalty": ours_with_a_penalty,
    }
    peers |= {"Nystroem + RidgeCV": nystroem, "himalaya": himalaya}
    return peers | ({"dlib": dlib} if dlib_peer.library() else {})
