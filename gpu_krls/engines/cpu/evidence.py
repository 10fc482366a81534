"""The two terms of the evidence and their derivatives: see docs/algorithm.md."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu.jit import entry_point, inlined
from gpu_krls.engines.cpu.products import Mode, Shape, add_row, dot_rows, fill_row, multiply
from gpu_krls.engines.cpu.simd import (
    FLUSH_DENORMALS,
    first_lanes,
    fma,
    full,
    lanes,
    load,
    matrix_at,
    spread,
    store,
    swap_denormal_mode,
    total,
)
from gpu_krls.engines.cpu.similarity import Term, add_term, slope, term_of
from gpu_krls.engines.cpu.triangles import solve_kernel_system
from gpu_krls.engines.cpu.views import array_at, state_of
from gpu_krls.engines.interface import FIRST_WIDTH

_STRIP = 48  # rows of RᵀR at a time


@inlined
def _add_row(sums: NDArray, W: NDArray, term: Term, model: Any, D: NDArray, i: int) -> None:
    """Add the pairs (i, j ≤ i). Each of W's first two rows weighs ∂C for one of the terms."""
    one, twice_linear = full(D, 1), full(D, 2 * model.linear)
    for j in range(0, i + 1, lanes(D)):
        s = products = full(D, 0)
        for c in range(D.shape[0]):
            s = add_term(s, term, spread(D, c, i), load(D, c, j), one)
            products = fma(spread(D, c, i), load(D, c, j), products)
        factor = slope(model.kernel, model.degree, s)
        for k in range(2):
            weight = first_lanes(load(W, k, j), i + 1 - j)
            store(W, k, j, weight * factor)
            store(W, 2 + k, j, weight * twice_linear)
            store(sums, k, 0, fma(weight, products, load(sums, k, 0)))
    for c in range(D.shape[0]):
        x, first, second = spread(D, c, i), load(sums, 2 * c + 2, 0), load(sums, 2 * c + 3, 0)
        for j in range(0, i + 1, lanes(D)):
            own, product = add_term(full(D, 0), term, x, load(D, c, j), one), x * load(D, c, j)
            first = first + fma(load(W, 0, j), own, load(W, 2, j) * product)
            second = second + fma(load(W, 1, j), own, load(W, 3, j) * product)
        store(sums, 2 * c + 2, 0, first)
        store(sums, 2 * c + 3, 0, second)


@entry_point
def find_terms(
    table: NDArray,
    number: int,
    inverse_width: NDArray,
    scratch: NDArray,
    n_outputs: int,
    out: NDArray,
) -> None:
    """Add `Engine.evidence` of a model that holds all its rows to `out`. It spoils the model."""
    model, real = table[number], np.float64(0)
    R, _, D, theta, alpha, _ = state_of(model, n_outputs, real, real)
    m, stride, term = np.int64(model.size), model.capacity | 16, term_of(model)
    denormal_mode = swap_denormal_mode(FLUSH_DENORMALS)
    W, address = array_at(np.int64(scratch.ctypes.data), real, 4, stride)
    sums, address = array_at(address, real, 2 * model.n_inputs + 2, lanes(D))
    sums[:] = 0
    for c in range(model.n_inputs):
        for j in range(m):
            D[c, j] *= inverse_width[number, c]
    for o in range(n_outputs):
        out[1, 0] += solve_kernel_system(alpha, o, R, m, theta, o, R[:0])
        out[1, 1] -= model.ridge * dot_rows(alpha, o, alpha, o, m)
    for top in range(0, m, _STRIP):
        stop = min(top + _STRIP, int(m))
        inverse = matrix_at(address - top * W.strides[0], real, stop, stride)  # indexed as R is
        multiply(inverse, R.T, R, top, stop, m, stop, Shape.UPPER, Mode.ASSIGN)
        for i in range(top, stop):
            out[0, 0] -= 2 * math.log(R[i, i])
            out[0, 1] += model.ridge * inverse[i, i]
            # A pair stands for its mirror image too, unless it is on the diagonal.
            fill_row(W, 0, 0, i + 1)
            fill_row(W, 1, 0, i + 1)
            add_row(W, 0, 2, inverse, i, 0, i + 1)
            for o in range(n_outputs):
                add_row(W, 1, -2 * alpha[o, i], alpha, o, 0, i + 1)
            W[0, i], W[1, i] = W[0, i] / 2, W[1, i] / 2
            _add_row(sums, W, term, model, D, i)
    for k in range(2):
        out[k, 2] += model.linear * total(load(sums, k, 0))
        for c in range(model.n_inputs):
            out[k, FIRST_WIDTH + c] += total(load(sums, 2 * c + 2 + k, 0))
    swap_denormal_mode(denormal_mode)
