"""Leave-one-out errors of rows that trained models have learned, from their leverages."""

import numpy as np

from gpu_krls.engines.base import Engine
from gpu_krls.engines.interface import QUESTION, Array, Floats, Integers, Rows

_MAX_LEVERAGE = 0.999  # Above it, a float32 P leaves 1 − leverage too few digits.


def compute_left_out_errors(
    engine: Engine, X: Array, Y: Floats, weights: Floats, models: Integers
) -> tuple[Floats, Floats]:
    """Return each row's prediction without that row, and its error over that prediction's std.

    `models` has each row's model, in ascending order. They must have the method "ald" and a
    penalty, and do not change. A score that cannot be computed is NaN.
    """
    present, first_rows, counts = np.unique(models, return_index=True, return_counts=True)
    samples = engine.load(X, Y, None, np.full(len(Y), QUESTION))
    results = engine.new_results(len(Y), in_detail=True)
    engine.train(samples, Rows(first_rows, first_rows + counts, models=present), results)
    y_pred, std, gamma = np.hsplit(engine.to_host(results), [Y.shape[1], 2 * Y.shape[1]])
    results = engine.new_results(len(Y))
    engine.predict_std(samples, Rows(first_rows, first_rows + 1, models=present), results, False)
    function_std = engine.to_host(results)[first_rows]

    # The variance is σ² (floor + aᵀPa + novelty), as in docs/algorithm.md.
    sample_counts = engine.samples_seen[models, None]
    total_weight = engine.table["total_weight"][models, None]
    total_residual = engine.table["total_residual"][models, None]
    penalty = engine.specs.penalty[models, None]
    noise = penalty + total_residual / sample_counts
    floor = sample_counts / total_weight
    novelty = np.maximum(gamma - total_residual / total_weight, 0) / noise
    weights = weights[:, None]
    with np.errstate(all="ignore"):
        noise_fraction = (1 - (function_std / std[first_rows]) ** 2).repeat(counts, axis=0)
        sigma = std[first_rows].repeat(counts, axis=0) * np.sqrt(
            noise_fraction * noise / (floor * penalty)
        )
        leverage = weights * ((std / sigma) ** 2 - floor - novelty).clip(0)
        remainder = np.where(leverage < _MAX_LEVERAGE, 1 - leverage, np.nan)
        errors = (Y - y_pred) / remainder
        return Y - errors, errors / (sigma * np.sqrt(1 / (weights * remainder) + novelty))
