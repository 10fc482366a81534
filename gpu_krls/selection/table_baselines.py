"""Simple models of a table, to set beside a sweep's winner."""

from typing import Any

import numpy as np

from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.preprocessing.calibration import Calibrations
from gpu_krls.training.scaling import mean_and_deviation

BASELINE_NAMES = ("mean", "linear")
_MAX_LEVERAGE = 1 - 1e-6


def predict_baselines(
    calibrations: Calibrations, segment: int, test: Integers, leaves_out: bool
) -> Floats:
    """Return a segment's predictions, of shape (baselines, test rows, outputs).

    With `leaves_out`, a test row that it learns is predicted as if it did not.
    """
    first = calibrations.rows.get_slice(segment)
    later = calibrations.later.get_slice(segment)
    rows = np.r_[calibrations.rows.rows[first], calibrations.later.rows[later]]
    weights = np.r_[calibrations.weights[first], calibrations.later_weights[later]]
    is_later_test = np.isin(calibrations.later.rows[later], test)
    is_other = np.r_[np.ones(calibrations.rows.counts[segment], bool), ~is_later_test]
    table = calibrations.X[:, : calibrations.encoding.input_counts[segment]]
    Y = calibrations.get_targets(segment)
    if leaves_out:
        y_pred, max_leverage = _fit_and_predict(table, Y, rows, weights, test, True)
        # A linear model that interpolates has no such shortcut.
        if max_leverage < _MAX_LEVERAGE or is_later_test.sum() < len(test):
            return y_pred
    return _fit_and_predict(table, Y, rows[is_other], weights[is_other], test, False)[0]


def _fit_and_predict(
    table: Floats, Y: Floats, train: Integers, weights: Floats, test: Integers, leaves_out: bool
) -> tuple[Floats, float]:
    """Also returns the largest leverage of a row that is left out."""
    center, spread = mean_and_deviation(table[train], weights=weights)
    spread = np.where(spread > 0, spread, np.inf)
    X = (table[train] - center) / spread
    targets: Any = np.ma.masked_invalid(Y[train])
    mean = np.ma.filled(np.ma.average(targets, 0, weights), 0)
    roots = np.sqrt(weights)[:, None]
    inverse = np.linalg.pinv(roots * X)
    trend = (table[test] - center) / spread @ (inverse @ (roots * np.ma.filled(targets - mean, 0)))
    y_pred = np.array([np.broadcast_to(mean, trend.shape), mean + trend])
    if not leaves_out:
        return y_pred, 0
    leverages = np.tile(weights / weights.sum(), (len(BASELINE_NAMES), 1))
    leverages[1] += np.einsum("ij,ji->i", roots * X, inverse)
    order = np.argsort(train)
    index = order[np.searchsorted(train, test, sorter=order).clip(max=len(train) - 1)]
    leverages = np.minimum(leverages[:, index] * (train[index] == test), _MAX_LEVERAGE)[..., None]
    return (y_pred - leverages * Y[test]) / (1 - leverages), leverages.max()
