"""Give each row of a table to its own model of an engine."""

from functools import lru_cache

import numpy as np

from gpu_krls.engines.base import Engine
from gpu_krls.engines.interface import Array, Integers, Rows


def group_rows(models: Integers) -> tuple[Integers | None, Rows]:
    """Return an order in which each model's rows are together, and each model's span of it."""
    if len(models) == 1:
        return None, _get_single_row(int(models[0]))
    present, counts = np.unique(models, return_counts=True)
    stops = counts.cumsum()
    return np.argsort(models, kind="stable"), Rows(stops - counts, stops, models=present)


@lru_cache(4096)
def _get_single_row(model: int) -> Rows:
    return Rows(0, 1, models=np.array([model]))


def predict_by_model(
    engine: Engine, inputs: Array, models: Integers, noise: bool | None = None
) -> Array:
    """Each row is predicted by its model. Unless `noise` is None, this returns the std."""
    order, rows = group_rows(models)
    samples = engine.load(inputs, None, order, None, order)
    results = engine.new_results(len(inputs))
    if noise is None:
        engine.predict(samples, rows, results)
    else:
        engine.predict_std(samples, rows, results, noise)
    is_on_device = engine.device != "cpu" and not isinstance(inputs, np.ndarray)
    return results if is_on_device else engine.to_host(results)
