"""The recursion for a block of samples, in the letters of docs/algorithm.md."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu.admission import admit, extend
from gpu_krls.engines.cpu.jit import compiled, inlined
from gpu_krls.engines.cpu.products import (
    TILE_ROWS,
    Mode,
    column_norms,
    copy_rows,
    dot_rows,
    multiply_rows,
    multiply_tile,
)
from gpu_krls.engines.cpu.scratch import LONGEST_BLOCK, Scratch
from gpu_krls.engines.cpu.simd import (
    first_lanes,
    fma,
    full,
    lanes,
    lanes_from,
    load,
    load_as,
    spread,
    store,
    total,
)
from gpu_krls.engines.cpu.similarity import self_similarity
from gpu_krls.engines.cpu.steps import Step, run_step
from gpu_krls.engines.cpu.views import State
from gpu_krls.engines.table import (
    FAILED,
    NEEDS_DOUBLE,
    NEEDS_ROOM,
    PROMOTION_NORM,
    RUNNING,
    WIDE_SAMPLES,
)

_NARROW_SAMPLES_PER_OUTPUT = 5  # With fewer, Rθ costs more than a narrow A saves.


@compiled
def block_length(m: int) -> int:
    """A block costs about B·m per sample on top of m², and reads R and P once."""
    return LONGEST_BLOCK if m > 400 else LONGEST_BLOCK // 2


@inlined
def project(model: Any, inverse_width: NDArray, work: Scratch, count: int) -> None:
    """Find Z and γ for the gathered samples."""
    m = np.int64(model.size)
    run_step(Step.KERNEL, model, inverse_width, work, m, m, count)
    run_step(Step.PROJECT, model, inverse_width, work, m, m, count)
    column_norms(work.gamma, 0, work.Z, m, count)
    for t in range(count):
        work.gamma[0, t] = self_similarity(model, inverse_width, work.X, t) - work.gamma[0, t]


@inlined
def _back_project(
    model: Any,
    inverse_width: NDArray,
    state: State,
    work: Scratch,
    m: int,
    count: int,
    wants_A: bool,
) -> None:
    """Find f = Aᵀθ, and A = RᵀZ in P's type. f must never come from a narrow A."""
    R, Z, theta, n_outputs = state.R, work.Z, state.theta, state.theta.shape[0]
    is_narrow = work.A.itemsize < R.itemsize and model.samples_seen >= WIDE_SAMPLES
    if n_outputs * _NARROW_SAMPLES_PER_OUTPUT > count or (wants_A and not is_narrow):
        run_step(Step.BACK_PROJECT, model, inverse_width, work, m, m, count)
        multiply_rows(work.predictions, theta, work.K, n_outputs, m, count, Mode.ASSIGN)
        copy_rows(work.A, work.K, m, count)
        return
    if wants_A:
        copy_rows(work.narrow_Z, Z, m, count)
        run_step(Step.BACK_PROJECT_NARROW, model, inverse_width, work, m, m, count)
    else:
        for i in range(m):
            for o in range(n_outputs):
                work.coordinates[o, i] = dot_rows(R, i, theta, o, i + 1)
    multiply_rows(work.predictions, work.coordinates, Z, n_outputs, m, count, Mode.ASSIGN)


@inlined
def _factorise(work: Scratch, count: int) -> bool:
    """Turn S into Lᵀ, with 1 / L[u, u] on its diagonal, and f into ŷ. Also find w.

    LLᵀ is S + diag(1 / weight). A sample of weight 0 gets a zero column of L, so it is predicted
    but takes no part in the update.
    """
    S, predictions = work.S, work.predictions
    for u in range(count):
        # Rows above this one's tile are taken off for the whole tile at once.
        top = u - u % TILE_ROWS
        for j in range(u - u % lanes(S), count, lanes(S)):
            if u == top:
                multiply_tile(S, S.T, S, top, count, j, 0, top, Mode.SUBTRACT, 0)
            known = full(S, 0)
            for v in range(top, u):
                known = fma(spread(S, v, u), load(S, v, j), known)
            store(S, u, j, load(S, u, j) - known)
        work.spreads[0, u], pivot = S[u, u], 1 / work.weight[0, u] + S[u, u]
        if work.weight[0, u] and not 0 < pivot < math.inf:
            return False
        inverse = 1 / math.sqrt(pivot) if work.weight[0, u] else 0.0
        for j in range(u - u % lanes(S), count, lanes(S)):
            store(S, u, j, load(S, u, j) * full(S, inverse))
        S[u, u] = inverse
        for o in range(predictions.shape[0]):
            work.w[o, u] = (work.Y[o, u] - predictions[o, u]) * S[u, u]
        for j in range(u + 1 - (u + 1) % lanes(predictions), count, lanes(predictions)):
            line = lanes_from(load_as(S, u, j, predictions), u + 1 - j)
            for o in range(predictions.shape[0]):
                store(predictions, o, j, fma(line, spread(work.w, o, u), load(predictions, o, j)))
    return True


@compiled
def add_to_theta(theta: NDArray, W: NDArray, w: NDArray, m: int, count: int) -> bool:
    """θ += W w, where W is zero in its padding. Returns whether θ is still finite."""
    multiply_rows(theta, w, W, theta.shape[0], count, m, Mode.ADD)
    return _is_finite(theta, m)


@compiled
def _is_finite(values: NDArray, columns: int) -> bool:
    finite = True
    for row in range(values.shape[0]):
        zeros = full(values, 0)  # unless a value is not finite
        for j in range(0, columns, lanes(values)):
            zeros = fma(first_lanes(load(values, row, j), columns - j), full(values, 0), zeros)
        finite &= total(zeros) == 0
    return finite


@inlined
def _absorb(
    model: Any, inverse_width: NDArray, state: State, work: Scratch, m: int, depth: int, count: int
) -> bool:
    """Update P and θ with the weighted columns of A. Returns whether that was sound."""
    run_step(Step.GAIN, model, inverse_width, work, m, depth, count)
    run_step(Step.GRAM, model, inverse_width, work, m, depth, count)
    if not _factorise(work, count):
        return False
    run_step(Step.SOLVE, model, inverse_width, work, m, depth, count)
    run_step(Step.DOWNDATE, model, inverse_width, work, m, depth, count)
    for o in range(work.w.shape[0]):
        for t in range(count):
            state.energy[0, o] += work.w[o, t] ** 2
    return add_to_theta(state.theta, work.W, work.w, m, count)


@inlined
def needs_double(state: State, norm: float) -> bool:
    return norm > PROMOTION_NORM and state.P.itemsize < state.R.itemsize


@inlined
def learn_block(
    model: Any, inverse_width: NDArray, state: State, work: Scratch, count: int, wants_spreads: bool
) -> int:
    """Learn the gathered samples and return the model's status. A pause commits nothing."""
    R, m, weight = state.R, np.int64(model.size), work.weight
    project(model, inverse_width, work, count)
    n_new = admit(model, inverse_width, work, count)
    if n_new < 0:
        return NEEDS_ROOM
    if n_new:
        extend(model, inverse_width, state, work, n_new)
        m += n_new
    total_weight, total_residual, diagonal = 0.0, 0.0, model.largest_diagonal
    j, updates = 0, wants_spreads
    for t in range(count):
        if not -abs(model.threshold) <= work.gamma[0, t] < math.inf:
            return FAILED
        total_weight += weight[0, t]
        if j < n_new and work.admitted[0, j] == t:
            # The sample itself is learned, so its column is free to carry its entry's penalty.
            diagonal = max(diagonal, 1 / weight[0, t])
            weight[0, t] = model.penalty / (work.gamma[0, t] + model.ridge)
            j += 1
        else:
            total_residual += weight[0, t] * max(work.gamma[0, t], 0)
        updates |= weight[0, t] > 0
    if model.only_admits:
        model.size = m
        return RUNNING

    _back_project(model, inverse_width, state, work, m, count, updates)
    largest_norm = 0.0
    if updates:
        # An admitted sample's column is a − e, which is −s times its row of R.
        for j in range(n_new):
            row, t = model.size + j, work.admitted[0, j]
            factor = -1 / R[row, row]
            for i in range(row + 1):
                work.A[i, t] = R[row, i] * factor
        column_norms(work.norms, 0, work.A, m, count)
        for t in range(count):
            if weight[0, t]:
                largest_norm = max(largest_norm, weight[0, t] * work.norms[0, t] * diagonal)
    if needs_double(state, largest_norm):
        return NEEDS_DOUBLE
    model.size, model.largest_diagonal = m, diagonal
    model.largest_norm = max(model.largest_norm, largest_norm)
    model.total_weight += total_weight
    model.total_residual += total_residual
    if updates:
        return RUNNING if _absorb(model, inverse_width, state, work, m, m, count) else FAILED
    return RUNNING if _is_finite(work.predictions, count) else FAILED


@inlined
def climb_block(model: Any, inverse_width: NDArray, state: State, work: Scratch, count: int) -> int:
    """As `learn_block`, for the next rows of R as samples of target 0 and weight `rise`."""
    R, depth, largest_norm = state.R, model.cursor + count, 0.0
    for t in range(count):
        row = model.cursor + t
        for i in range(depth):
            work.A[i, t] = R[row, i] if i <= row else 0
        for o in range(state.theta.shape[0]):
            work.Y[o, t], work.predictions[o, t] = 0, dot_rows(R, row, state.theta, o, row + 1)
        work.weight[0, t] = model.rise
        # P's rounding adds up over the rungs, so it is the whole penalty that counts.
        largest_norm = max(largest_norm, model.penalty * dot_rows(R, row, R, row, row + 1))
    largest_norm *= model.largest_diagonal
    if needs_double(state, largest_norm):
        return NEEDS_DOUBLE
    model.largest_norm = max(model.largest_norm, largest_norm)
    is_sound = _absorb(model, inverse_width, state, work, np.int64(model.size), depth, count)
    return RUNNING if is_sound else FAILED
