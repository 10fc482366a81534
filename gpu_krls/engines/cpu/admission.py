"""Which samples of a block join the dictionary, and the rows that they add to R and Z."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu.jit import compiled, inlined
from gpu_krls.engines.cpu.products import (
    Mode,
    add_row,
    fill_row,
    multiply_rows,
    solve_transposed,
)
from gpu_krls.engines.cpu.scratch import Scratch
from gpu_krls.engines.cpu.simd import first_lanes, full, lanes, lanes_from, load, store
from gpu_krls.engines.cpu.similarity import kernel_matrix
from gpu_krls.engines.cpu.steps import Step, run_step
from gpu_krls.engines.cpu.views import State


@compiled
def _choose(chosen: NDArray, Z: NDArray, samples: NDArray, m: int, n: int) -> None:
    """−Z's columns for the first n of these samples."""
    for first in range(0, m, 32):  # few enough rows to stay in the L1 cache
        for j in range(n):
            t = samples[0, j]
            for i in range(first, min(first + 32, m)):
                chosen[i, j] = -Z[i, t]


@inlined
def admit(model: Any, inverse_width: NDArray, work: Scratch, count: int) -> int:
    """Factorise κ(X, X) − ZᵀZ in order, passing over pivots up to ν, and add those rows to Z.

    Returns how many samples were admitted, or −1 if they need more room.
    """
    Z, gamma, C, m = work.Z, work.gamma, work.L, np.int64(model.size)
    n_candidates = n_new = 0
    for t in range(count):
        # γ only falls, so the matrix needs no other rows than these.
        if gamma[0, t] > model.threshold and m < model.max_dictionary and work.weight[0, t]:
            work.admitted[0, n_candidates] = t
            kernel_matrix(C[n_candidates:], model, inverse_width, work.X, t, 1, work.X, count)
            n_candidates += 1
    if not n_candidates:
        return 0
    _choose(work.chosen, Z, work.admitted, m, n_candidates)
    multiply_rows(C, work.chosen.T, Z, n_candidates, m, count, Mode.ADD)

    added = Z[m:]
    for row in range(n_candidates):
        t = work.admitted[0, row]
        if not (gamma[0, t] > model.threshold and m + n_new < model.max_dictionary):
            continue
        if m + n_new == model.capacity:
            return -1
        inverse = 1 / math.sqrt(gamma[0, t] + model.ridge)
        for earlier in range(n_new):
            add_row(C, row, -added[earlier, t], added, earlier, t, count)
        for u in range(0, count, lanes(Z)):
            r = lanes_from(load(C, row, u) * full(Z, inverse), t + 1 - u)
            store(added, n_new, u, r)
            store(gamma, 0, u, load(gamma, 0, u) - r * r)
        work.admitted[0, n_new] = t
        n_new += 1
    return n_new


@inlined
def extend(model: Any, inverse_width: NDArray, state: State, work: Scratch, n_new: int) -> None:
    """Write the admitted samples just beyond model.size. R gains L₂₂⁻¹ [−Zᵀ R, I]."""
    R, Z, L, m = state.R, work.Z, work.L, np.int64(model.size)
    _choose(work.chosen, Z, work.admitted, m, n_new)
    run_step(Step.BACK_PROJECT_CHOSEN, model, inverse_width, work, m, m, n_new)
    for j in range(n_new):
        t = work.admitted[0, j]
        fill_row(work.K, m + j, 0, n_new)
        work.K[m + j, j] = 1
        L[j, j] = 1 / math.sqrt(work.gamma[0, t] + model.ridge)
        for earlier in range(j):
            L[earlier, j] = Z[m + earlier, t]
        state.P[m + j, m + j] = 1 / work.weight[0, t]
        for c in range(model.n_inputs):
            state.D[c, m + j] = work.X[c, t]
        for o in range(work.Y.shape[0]):
            state.theta[o, m + j] = work.Y[o, t]
    solve_transposed(work.new_rows, work.K, L.T, np.int64(0), m + n_new, n_new)
    for j in range(n_new):
        for i in range(0, m + j + 1, lanes(R)):
            store(R, m + j, i, first_lanes(load(work.new_rows, j, i), m + j + 1 - i))
