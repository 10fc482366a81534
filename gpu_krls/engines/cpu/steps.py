"""The steps of a block that are worth sharing among threads, in the letters of docs/algorithm.md.

A part is a range of a result's rows or columns. Each element is summed by one thread, in an order
that does not depend on the parts, so any number of threads gives the same bits.
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu import team
from gpu_krls.engines.cpu.jit import compiled, inlined
from gpu_krls.engines.cpu.products import (
    TILE_ROWS,
    Mode,
    Shape,
    dot_rows,
    fill_row,
    multiply,
    multiply_panel,
    solve_transposed,
)
from gpu_krls.engines.cpu.scratch import Scratch, lay_out_scratch, strip_address
from gpu_krls.engines.cpu.simd import first_lanes, lanes, load_as, matrix_at, prefetch, store
from gpu_krls.engines.cpu.similarity import kernel_matrix
from gpu_krls.engines.cpu.views import State, state_of

ENTRIES_PER_THREAD = 128  # With fewer, the threads lose more in passing data than they gain.


class Step(IntEnum):
    KERNEL = 0  # K = κ(D, X)
    PROJECT = 1  # Z = RK
    BACK_PROJECT = 2  # K = RᵀZ
    BACK_PROJECT_CHOSEN = 3  # K = Rᵀ chosen
    BACK_PROJECT_NARROW = 4  # A = RᵀZ in P's type, and Rθ
    GAIN = 5  # U = PA, where A is zero from row `depth` on
    GRAM = 6  # S = AᵀU
    SOLVE = 7  # W = L⁻¹Uᵀ
    DOWNDATE = 8  # P −= WᵀW


class StepPlan(NamedTuple):
    """A step, and where its arrays lie."""

    step: int
    n_parts: int
    m: int
    depth: int
    n_samples: int
    n_outputs: int
    length: int
    inverse_width: Any  # these two are addresses
    scratch: Any


_PLAN_FIELDS = len(StepPlan._fields)


@inlined
def _edge(step: int, part: int, n_parts: int, size: int, multiple: int) -> int:
    """Where a part starts, so that all are equal work."""
    if part == 0 or part == n_parts:
        return size if part else 0
    share = part / n_parts
    if step == Step.PROJECT or step == Step.DOWNDATE:
        share = math.sqrt(share)
    elif Step.BACK_PROJECT <= step <= Step.BACK_PROJECT_NARROW or step == Step.GRAM:
        share = 1 - math.sqrt(1 - share)
    return min(int(share * size / multiple + 0.5) * multiple, size)


@inlined
def _back_project_narrow(
    state: State, work: Scratch, part: int, start: int, stop: int, m: int, count: int
) -> None:
    """R is rounded a strip at a time, and Rθ is found while each row is at hand."""
    R, strip, address = state.R, work.strip, strip_address(work, part)
    depth, stride = strip.shape
    for first in range(start - start % depth, m, depth):
        last = min(first + depth, m)
        # Indexed as R is.
        rounded = matrix_at(address - first * strip.strides[0], strip[0, 0], last, stride)
        for i in range(max(first, start), last):
            for j in range(start - start % lanes(strip), min(i + TILE_ROWS, stop), lanes(strip)):
                store(rounded, i, j, first_lanes(load_as(R, i, j, strip), i + 1 - j))
                for ahead in range(j, j + lanes(strip), lanes(R)):
                    prefetch(R, i + 1, ahead)
            for o in range(state.theta.shape[0] if i < stop else 0):
                work.coordinates[o, i] = dot_rows(R, i, state.theta, o, i + 1)
        A, Z = work.A, work.narrow_Z
        multiply_panel(A, rounded.T, Z, start, stop, first, last, count, Shape.UPPER, Mode.ASSIGN)


@compiled
def run_part(plan: StepPlan, part: int, model: Any, real: Any, gain: Any) -> None:
    step, n_parts, m, depth, count = plan.step, plan.n_parts, plan.m, plan.depth, plan.n_samples
    # Laid out again, which takes less time than to pass so many arrays.
    state = state_of(model, plan.n_outputs, real, gain)
    inverse_width = matrix_at(plan.inverse_width, real, 1, model.n_inputs)
    work = lay_out_scratch(
        plan.scratch, model, plan.n_outputs, plan.length, real, gain, np.int64(0)
    )
    R, P, A, U = state.R, state.P, work.A, work.U
    size = count if step == Step.GRAM else m
    multiple = lanes(work.W) if step == Step.SOLVE else TILE_ROWS
    start = _edge(step, part, n_parts, size, multiple)
    stop = _edge(step, part + 1, n_parts, size, multiple)
    if start == stop:
        return
    if step == Step.KERNEL:
        kernel_matrix(
            work.K[start:], model, inverse_width, state.D, start, stop - start, work.X, count
        )
    elif step == Step.PROJECT:
        multiply(work.Z, R, work.K, start, stop, stop, count, Shape.LOWER, Mode.ASSIGN)
    elif step == Step.BACK_PROJECT or step == Step.BACK_PROJECT_CHOSEN:
        right = work.Z if step == Step.BACK_PROJECT else work.chosen
        multiply(work.K, R.T, right, start, stop, m, count, Shape.UPPER, Mode.ASSIGN)
    elif step == Step.BACK_PROJECT_NARROW:
        _back_project_narrow(state, work, part, start, stop, m, count)
    elif step == Step.GAIN:
        multiply(U, P, A, start, stop, depth, count, Shape.LOWER, Mode.ASSIGN)
        multiply(U, P.T, A, start, min(stop, depth), depth, count, Shape.ABOVE_DIAGONAL, Mode.ADD)
    elif step == Step.GRAM:
        for t in range(start, stop):
            fill_row(work.S, t, 0, count)
        multiply(work.S, A.T, U, start, stop, depth, count, Shape.UPPER_RESULT, Mode.ADD)
    elif step == Step.SOLVE:
        solve_transposed(work.W, U, work.S.T, start, stop, count)
    else:
        multiply(P, work.W.T, work.W, start, stop, count, m, Shape.LOWER_RESULT, Mode.SUBTRACT)


@inlined
def run_step(
    step: Step,
    model: Any,
    inverse_width: NDArray,
    work: Scratch,
    m: int,
    depth: int,
    count: int,
) -> None:
    """For m entries and `count` samples, with whichever helpers are at the board."""
    n_parts = max(min(team.n_threads(work.board), m // ENTRIES_PER_THREAD), 1)
    n_outputs, length = work.Y.shape
    widths, scratch = np.int64(inverse_width.ctypes.data), np.int64(work.X.ctypes.data)
    plan = StepPlan(step.value, n_parts, m, depth, count, n_outputs, length, widths, scratch)
    real, gain = work.X.dtype.type(0), work.A.dtype.type(0)
    if n_parts == 1:
        run_part(plan, np.int64(0), model, real, gain)
    else:
        _share(plan, work.board, model, real, gain)


@compiled
def _share(plan: StepPlan, board: int, model: Any, real: Any, gain: Any) -> None:
    note = matrix_at(board, board, 1, len(plan))[0]
    for field in range(len(plan)):
        note[field] = plan[field]
    team.post(board, plan.n_parts)
    left = team.take_part(board)
    while left:
        run_part(plan, plan.n_parts - left, model, real, gain)
        team.finish_part(board)
        left = team.take_part(board)
    team.await_all(board)


@compiled
def help_with_steps(board: int, model: Any, real: Any, gain: Any) -> None:
    """Until the leader dismisses its helpers."""
    left, note = team.await_part(board), matrix_at(board, board, 1, _PLAN_FIELDS)[0]
    while left:
        plan = StepPlan(
            note[0], note[1], note[2], note[3], note[4], note[5], note[6], note[7], note[8]
        )
        run_part(plan, plan.n_parts - left, model, real, gain)
        team.finish_part(board)
        left = team.await_part(board)
