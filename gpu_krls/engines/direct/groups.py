"""Divide an engine's models into groups that fit in memory, and run the direct solver on each."""

from functools import partial
from typing import Any

import numpy as np

from gpu_krls.engines.base import Engine, ProgressCallback
from gpu_krls.engines.direct.equations import DataSource, NormalEquations, Work
from gpu_krls.engines.interface import Integers


def _get_equations_class(engine: Engine) -> type[NormalEquations]:
    """Each is imported only when used, since the CPU's imports Numba."""
    if engine.device == "cpu":
        from gpu_krls.engines.direct.cpu import CpuEquations

        return CpuEquations
    from gpu_krls.engines.direct.cuda import CudaEquations

    return CudaEquations


def count_workspace_bytes(
    engine: Engine, max_sizes: Integers, column_count: int, slot_count: Any = 1
) -> Integers:
    """The least memory, beside their state, for groups whose dictionaries reach `max_sizes`."""
    equations = _get_equations_class(engine)
    strides = np.asarray(equations.get_stride(max_sizes))
    return equations.count_min_bytes(slot_count, strides, engine.specs.n_columns, column_count)


def run_groups(
    source: DataSource,
    models: Integers,
    row_counts: Integers,
    work: Work,
    progress: ProgressCallback | None = None,
) -> None:
    """Run `work` on these empty models, which are to learn `row_counts` rows each.

    If this raises, the models are not valid.
    """
    engine = source.engine
    column_count = source.column_count
    equations = _get_equations_class(engine)
    create_group = partial(equations, source)
    report = progress or (lambda row_count: None)
    max_sizes = np.minimum(engine.specs.max_dictionary[models], row_counts)
    group_bytes = int(count_workspace_bytes(engine, max_sizes, column_count).max())
    state_bytes = int(engine.worst_case_bytes(row_counts, models).sum())
    useful_bytes = state_bytes + len(models) * group_bytes + equations.MAX_WORKING_BYTES
    available = engine.available_bytes(useful_bytes)
    # Where its worst case does not fit, a lone model runs until its real dictionary does not. Its
    # state then takes less than a quarter of the memory.
    max_bytes = max(available - state_bytes, available * 3 // 4 if len(models) == 1 else 0)
    if engine.device == "cpu":
        from gpu_krls.engines.direct.cpu import run_on_cpu

        costs = row_counts * (max_sizes + 50.0) ** 2
        run_on_cpu(create_group, work, models, costs, group_bytes, max_bytes, report)
        return

    order = np.argsort(-max_sizes, kind="stable")
    with engine.gpu.make_current(), np.errstate(all="ignore"):  # type: ignore[attr-defined]
        while len(order):
            counts = np.arange(1, len(order) + 1)
            required = count_workspace_bytes(engine, max_sizes[order[0]], column_count, counts)
            count = max(int(np.searchsorted(required, max_bytes, "right")), 1)
            for row_count in work(create_group(models[order[:count]], max_bytes)):
                report(row_count)
            order = order[count:]
    engine._wait()
