"""Train models that are kept, each by the solver that suits it."""

from dataclasses import replace

import numpy as np

from gpu_krls.engines.base import Engine, ProgressCallback
from gpu_krls.engines.direct.choice import Tasks, choose_direct
from gpu_krls.engines.direct.equations import DataSource
from gpu_krls.engines.direct.groups import run_groups
from gpu_krls.engines.direct.state import StateBuilder
from gpu_krls.engines.interface import Rows, Samples, Solver


def fit_models(
    engine: Engine,
    samples: Samples,
    rows: Rows,
    solver: Solver,
    progress: ProgressCallback | None = None,
) -> None:
    """As `Engine.train` with no results. Models that are still empty may take the direct solver.

    `rows.first_row` must be 0. If this raises, the models that were empty are not valid.
    """
    models = engine._get_models(rows)
    start, stop = np.broadcast_to(rows.spans[:, :2], (len(models), 2)).T
    tasks = Tasks(models, start, stop, is_kept=True)
    is_direct = choose_direct(engine, samples, tasks, solver)
    if is_direct.any():
        builder = StateBuilder(*np.zeros((2, len(engine.specs)), np.int64))
        builder.start[models] = start
        builder.stop[models] = stop
        specs = engine.specs
        weights = engine.to_host(samples.weights) if len(samples.weights) else np.empty(0)
        source = DataSource(engine, samples, weights, specs.offset, specs.n_outputs)
        run_groups(source, models[is_direct], (stop - start)[is_direct], builder, progress)
        engine.compact()
        if builder.failed_models:
            engine.clear_models(np.array(builder.failed_models))
            is_direct &= ~np.isin(models, builder.failed_models)
        rows = replace(rows, start=start, stop=np.where(is_direct, start, stop))
    engine.train(samples, rows, None, progress)
