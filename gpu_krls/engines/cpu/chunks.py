"""The direct solver's compiled steps for one model. Its matrix products are left to BLAS.

Matrices are dense and row-major, with a whole number of Vectors in a row.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu.jit import entry_point, inlined
from gpu_krls.engines.cpu.products import Mode, dot_rows, multiply_rows
from gpu_krls.engines.cpu.simd import (
    FLUSH_DENORMALS,
    first_lanes,
    full,
    lanes,
    lanes_from,
    load,
    matrix_at,
    store,
    swap_denormal_mode,
)
from gpu_krls.engines.cpu.similarity import kernel_matrix, self_similarity
from gpu_krls.engines.cpu.views import Call, array_at, gather_inputs, inverse_width_of, state_of

_BLOCK_ROWS = 4  # Their kernel values stay in the L1 cache between the passes of `kernel_matrix`.
_THIN_DEPTH = 64  # A walk down a column of `right` touches a memory page for each step.
_DENORMAL_GUARD = 1e-50


@inlined
def _flush_tiny(values: Any) -> Any:
    """Round to a multiple of about 1e-66, so that BLAS's threads compute no denormal products."""
    return (values + full(values, _DENORMAL_GUARD)) - full(values, _DENORMAL_GUARD)


@entry_point
def evaluate_rows(
    table: NDArray,
    index: int,
    arrays: tuple,
    scratch: NDArray,
    row_indices: NDArray,
    first_entry: int,
    K: NDArray,
    self_similarities: NDArray,
) -> None:
    """K[t, i] = κ(x, entry i) for i from `first_entry`, and self_similarities[t] = κ(x, x).

    x is row `row_indices[t]` of X. Earlier columns of K do not change, and its padding becomes 0.
    """
    call = Call(*arrays)
    model = table[index]
    real = np.float64(0)
    m = np.int64(model.size)
    denormal_mode = swap_denormal_mode(FLUSH_DENORMALS)
    inverse_width, address = inverse_width_of(call, index, model, scratch, real)
    X, address = array_at(address, real, model.n_inputs, _BLOCK_ROWS)
    values = array_at(address, real, _BLOCK_ROWS, model.capacity)[0]
    first_column = first_entry - first_entry % lanes(K)
    address = model.dictionary + first_column * K.itemsize
    entries = array_at(address, real, model.n_inputs, model.capacity)[0]
    for top in range(0, len(row_indices), _BLOCK_ROWS):
        count = min(_BLOCK_ROWS, len(row_indices) - top)
        for t in range(count):
            gather_inputs(call, index, model, row_indices[top + t], X, t)
            self_similarities[top + t] = self_similarity(model, inverse_width, X, t)
        kernel_matrix(
            values, model, inverse_width, X, np.int64(0), count, entries, m - first_column
        )
        for t in range(count):
            for j in range(first_column, m, lanes(K)):
                line = first_lanes(_flush_tiny(load(values, t, j - first_column)), m - j)
                if j < first_entry:
                    line = lanes_from(line, first_entry - j)
                    line = line + first_lanes(load(K, top + t, j), first_entry - j)
                store(K, top + t, j, line)
            for j in range(m + -m % lanes(K), K.shape[1], lanes(K)):
                store(K, top + t, j, full(K, 0))
    swap_denormal_mode(denormal_mode)


@entry_point
def screen_rows(
    table: NDArray,
    index: int,
    positions: NDArray,
    admitted_at: NDArray,
    R: NDArray,
    self_similarities: NDArray,
    Z: NDArray,
    gammas: NDArray,
) -> None:
    """Give each row of Z the z that it had at its position, and compute its γ.

    An invalid γ sets z to NaN, which makes G fail its check.
    """
    model = table[index]
    m = np.int64(model.size)
    for t in range(len(positions)):
        i = m - 1
        while i >= 0 and positions[t] <= admitted_at[i]:
            Z[t, i] = 1 / R[i, i] if positions[t] == admitted_at[i] else 0
            i -= 1
        gammas[t] = self_similarities[t] - dot_rows(Z, t, Z, t, m)
        # An admitted row has ‖z‖² = κ(x, x) + ε.
        if not -abs(model.threshold) <= gammas[t] + model.ridge < math.inf:
            Z[t, 0] = math.nan


@entry_point
def multiply_thin(out: NDArray, left: NDArray, right: NDArray) -> None:
    """out += left @ right, for few rows or few columns. BLAS would first copy the large operand."""
    rows, columns = out.shape
    for first in range(0, len(right), _THIN_DEPTH):
        depth = min(_THIN_DEPTH, len(right) - first)
        address = np.int64(left.ctypes.data) + first * left.itemsize
        terms = matrix_at(address, np.float64(0), rows, left.shape[1])
        multiply_rows(out, terms, right[first:], rows, depth, columns, Mode.ADD)


@entry_point
def unpack_factor(table: NDArray, index: int, first_row: int, R: NDArray) -> None:
    """Copy the rows of the model's factor from `first_row` into a dense R."""
    model = table[index]
    packed = state_of(model, 1, np.float64(0), np.float64(0)).R
    for i in range(first_row, model.size):
        for j in range(0, i + 1, lanes(R)):
            store(R, i, j, first_lanes(_flush_tiny(load(packed, i, j)), i + 1 - j))


@entry_point
def store_state(
    table: NDArray, index: int, P: NDArray, theta: NDArray, energy: NDArray, gain: Any
) -> None:
    """Write P's lower triangle, θ of shape (entries, outputs) and the energy into the model."""
    model = table[index]
    state = state_of(model, len(energy), np.float64(0), gain)
    for i in range(model.size):
        for j in range(i + 1):
            state.P[i, j] = P[i, j]
        for o in range(len(energy)):
            state.theta[o, i] = theta[i, o]
    for o in range(len(energy)):
        state.energy[0, o] = energy[o]
