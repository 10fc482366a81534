"""Which solver trains each model. A model's neighbours in the batch have no influence on that."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines.base import Engine
from gpu_krls.engines.cost import estimate_sizes
from gpu_krls.engines.direct.groups import count_workspace_bytes
from gpu_krls.engines.interface import Floats, Integers, Samples, Solver

_MIN_ROWS = 1000  # With fewer, the direct solver's fixed costs outweigh its gain on any device.
_MIN_SPEEDUP = 1.1  # The estimate is rough, and many threads contend for the solver's Python.
_ROWS_PER_PILOT_ROW = 24
_MAX_PILOT_ROWS = 512
_PILOTS_AT_ONCE = 64
_MAX_FLOAT64_SLOWDOWN = 4


class Tasks(NamedTuple):
    """What some of an engine's models are to do. Each field is one value, or one per model."""

    models: Integers
    start: Integers
    stop: Integers
    stage_count: ArrayLike = 1  # cuts in time at which it is solved
    penalty_count: ArrayLike = 1
    is_kept: bool = False  # It ends with P and θ.


def choose_direct(
    engine: Engine,
    samples: Samples,
    tasks: Tasks,
    solver: Solver,
    is_preferred: NDArray[np.bool_] | bool = False,
) -> NDArray[np.bool_]:
    """Return whether each task takes the direct solver.

    `is_preferred` marks the tasks for which the caller knows that solver to be the faster.
    """
    row_counts = tasks.stop - tasks.start
    is_direct = row_counts >= np.where(
        np.logical_or(is_preferred, solver == "direct"), 1, _MIN_ROWS
    )
    if solver == "recursive" or engine.precision == "single" or not is_direct.any():
        return np.zeros_like(is_direct)
    is_direct &= engine.specs.trait("takes_blocks")[tasks.models]
    is_direct &= engine.samples_seen[tasks.models] == 0
    if solver == "direct":
        return is_direct

    max_sizes = np.minimum(engine.specs.max_dictionary[tasks.models], row_counts)
    if engine.device == "cpu":
        is_direct &= _is_faster_on_cpu(engine, samples, tasks, is_direct) | is_preferred
    else:
        is_direct &= _is_faster_on_gpu(engine, tasks) | is_preferred
    if is_direct.any():
        column_count = engine.specs.n_outputs * int(np.max(tasks.penalty_count))
        required = count_workspace_bytes(engine, max_sizes, column_count)
        required += engine.worst_case_bytes(row_counts, tasks.models)
        is_direct &= required <= engine.available_bytes(required[is_direct].max())
    return is_direct


def _compute_cpu_speedup(tasks: Tasks, m: Floats, output_count: int) -> Floats:
    """The recursion's time over the direct solver's, by rates measured on one AVX2 core."""
    row_counts = tasks.stop - tasks.start
    solve_count = np.multiply(tasks.stage_count, tasks.penalty_count)
    raise_count = solve_count - tasks.stage_count
    recursive_row = m * (8e-11 * m + 1.5e-10 * output_count + 5e-9) + 2e-7
    recursive = (row_counts - 0.6 * m + 0.4 * m * raise_count) * recursive_row
    direct_row = m * (5.6e-11 * m + 6e-11 * output_count + 6e-9) + 6e-7
    solve = m**2 * (1e-11 * m + 1.2e-10 * output_count + 3e-9) + 3e-4
    direct = row_counts * direct_row + solve_count * solve + 5e-4 * np.add(tasks.stage_count, 3)
    if tasks.is_kept:
        direct += row_counts * (2e-9 * m + 3e-7) + 6.5e-11 * m**3
    return recursive / direct


def _is_faster_on_cpu(
    engine: Engine, samples: Samples, tasks: Tasks, is_eligible: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    specs = engine.specs
    row_counts = tasks.stop - tasks.start
    sizes = np.clip(row_counts, 1, specs.max_dictionary[tasks.models]).astype(float)
    # A task that would gain at no size up to its limit needs no pilot.
    possible_sizes = sizes * 0.7 ** np.arange(8)[:, None]
    speedups = _compute_cpu_speedup(tasks, possible_sizes, specs.n_outputs)
    is_piloted = is_eligible & (speedups > _MIN_SPEEDUP).any(axis=0)
    piloted = np.flatnonzero(is_piloted)
    for first in range(0, len(piloted), _PILOTS_AT_ONCE):
        index = piloted[first : first + _PILOTS_AT_ONCE]
        counts = np.minimum(row_counts[index] // _ROWS_PER_PILOT_ROW + 1, _MAX_PILOT_ROWS)
        # Multiples of the golden ratio, of which every prefix is spread evenly over the rows.
        steps = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        offsets = steps * (5**0.5 - 1) / 2 % 1 * row_counts[index].repeat(counts)
        positions = tasks.start[index].repeat(counts) + offsets.astype(np.int64)
        X = samples.X[samples.index[positions] if len(samples.index) else positions]
        sizes[index] = estimate_sizes(specs.take(tasks.models[index]), X, counts, row_counts[index])
    return is_piloted & (_compute_cpu_speedup(tasks, sizes, specs.n_outputs) > _MIN_SPEEDUP)


def _is_faster_on_gpu(engine: Engine, tasks: Tasks) -> NDArray[np.bool_]:
    """It does twice the recursion's float64 operations, and none of its float32 ones."""
    gpu = engine.gpu  # type: ignore[attr-defined]
    is_faster = tasks.stop - tasks.start >= _MIN_ROWS * np.asarray(tasks.stage_count)
    return is_faster & (gpu.card.float64_slowdown <= _MAX_FLOAT64_SLOWDOWN)
