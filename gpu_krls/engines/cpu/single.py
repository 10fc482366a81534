"""The recursion for one sample, which a block would pad to a whole Vector of them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu.block import add_to_theta, needs_double
from gpu_krls.engines.cpu.jit import inlined
from gpu_krls.engines.cpu.products import dot_rows
from gpu_krls.engines.cpu.scratch import Scratch
from gpu_krls.engines.cpu.simd import first_lanes, lanes, load_as, matrix_at, store
from gpu_krls.engines.cpu.similarity import kernel_matrix, self_similarity
from gpu_krls.engines.cpu.triangles import (
    fetch_rows,
    solve_kernel_system,
    subtract_outer,
    symmetric_times,
)
from gpu_krls.engines.cpu.views import State
from gpu_krls.engines.table import FAILED, NEEDS_DOUBLE, NEEDS_ROOM, RUNNING


@inlined
def project_one(
    model: Any,
    inverse_width: NDArray,
    state: State,
    X: NDArray,
    k: NDArray,
    a: NDArray,
    next_R: NDArray,
) -> float:
    """Find k and a for the sample in column 0 of X, and return γ."""
    m = np.int64(model.size)
    kernel_matrix(k, model, inverse_width, X, 0, 1, state.D, m)
    explained = solve_kernel_system(a, 0, state.R, m, k, 0, next_R)
    return self_similarity(model, inverse_width, X, 0) - explained


@inlined
def append_one(model: Any, state: State, X: NDArray, a: NDArray, gamma: float) -> None:
    """Add the sample in column 0 of X to D and R."""
    m, inverse = np.int64(model.size), 1 / math.sqrt(gamma + model.ridge)
    for i in range(m):
        state.R[m, i] = -a[0, i] * inverse
    state.R[m, m] = inverse
    for c in range(model.n_inputs):
        state.D[c, m] = X[c, 0]
    model.size = m + 1


@inlined
def learn_one(
    model: Any,
    inverse_width: NDArray,
    state: State,
    work: Scratch,
    upcoming: State,
    wants_spreads: bool,
    real: Any,
    gain: Any,
) -> int:
    """Learn the first gathered sample and return the model's status. A pause commits nothing.

    The upcoming model is fetched meanwhile.
    """
    P, theta, m = state.P, state.theta, np.int64(model.size)
    k = matrix_at(work.Z.ctypes.data, real, 1, model.capacity)
    a = matrix_at(work.coordinates.ctypes.data, real, 1, model.capacity)
    gamma = project_one(model, inverse_width, state, work.X, k, a, upcoming.R)
    work.gamma[0, 0] = gamma
    if not -abs(model.threshold) <= gamma < math.inf:
        return FAILED
    for o in range(theta.shape[0]):
        work.predictions[o, 0] = dot_rows(a, 0, theta, o, m)

    weight, diagonal = work.weight[0, 0], model.largest_diagonal
    admitted = gamma > model.threshold and m < model.max_dictionary and weight > 0
    if admitted and m == model.capacity:
        return NEEDS_ROOM
    if admitted:
        # It then updates P and θ as its entry's penalty, with a − e in the place of a.
        diagonal, weight = max(diagonal, 1 / weight), model.penalty / (gamma + model.ridge)
    norm = weight * (dot_rows(a, 0, a, 0, m) + admitted) * diagonal
    if needs_double(state, norm):
        return NEEDS_DOUBLE
    model.largest_norm, model.largest_diagonal = max(model.largest_norm, norm), diagonal
    model.total_weight += work.weight[0, 0]
    if admitted:
        append_one(model, state, work.X, a, gamma)
        P[m, m], a[0, m] = 1 / work.weight[0, 0], -1
        for o in range(theta.shape[0]):
            theta[o, m] = work.Y[o, 0]
        m += 1
    else:
        model.total_residual += weight * max(gamma, 0)
    if not (weight or wants_spreads):
        return RUNNING

    narrow_a = matrix_at(work.A.ctypes.data, gain, 1, model.capacity)
    u = matrix_at(work.U.ctypes.data, gain, 2, model.capacity)
    for j in range(0, m, lanes(narrow_a)):
        store(narrow_a, 0, j, first_lanes(load_as(a, 0, j, narrow_a), m - j))
    symmetric_times(u, P, m, narrow_a, upcoming.P)
    work.spreads[0, 0] = dot_rows(narrow_a, 0, u, 0, m)
    if not weight:
        return RUNNING
    pivot = 1 / weight + work.spreads[0, 0]
    if not 0 < pivot < math.inf:
        return FAILED
    fetch_rows(upcoming.D, len(upcoming.R))
    fetch_rows(upcoming.theta, len(upcoming.R))
    fetch_rows(upcoming.energy, 1)
    subtract_outer(P, m, u, pivot, upcoming.P)
    for o in range(theta.shape[0]):
        error = work.Y[o, 0] - work.predictions[o, 0]
        work.w[o, 0] = error / pivot
        state.energy[0, o] += error * error / pivot
    return RUNNING if add_to_theta(theta, u, work.w, m, 1) else FAILED
