"""Products of R or P with one vector, each in one pass over the lower triangle.

Rows go four at a time. They share loads, and the sums in memory wait a quarter as often.
"""

from typing import Any

from numpy.typing import NDArray

from gpu_krls.engines.cpu.jit import compiled, inlined
from gpu_krls.engines.cpu.products import add_row, dot_rows, fill_row
from gpu_krls.engines.cpu.simd import (
    first_lanes,
    fma,
    full,
    lanes,
    load,
    prefetch,
    spread,
    store,
    total,
)
from gpu_krls.engines.table import ALIGNMENT


@inlined
def _fetch(triangle: NDArray, i: int, j: int) -> None:
    """Start Vectors of rows i and i + 1 on their way, in the order in which they lie.

    Each of two loops over four rows fetches two, so that memory is kept evenly busy.
    """
    if i < triangle.shape[0]:
        for column in range(0, 2 * lanes(triangle), ALIGNMENT // triangle.itemsize):
            prefetch(triangle, i, 2 * j + column)


@inlined
def fetch_rows(matrix: NDArray, columns: int) -> None:
    for row in range(matrix.shape[0]):
        for column in range(0, columns, ALIGNMENT // matrix.itemsize):
            prefetch(matrix, row, column)


@compiled
def solve_kernel_system(
    out: NDArray, row: int, R: NDArray, m: int, right: NDArray, k: int, next_R: NDArray
) -> float:
    """out[row] = RᵀR right[k]. Returns ‖R right[k]‖². `next_R` is fetched meanwhile."""
    fill_row(out, row, 0, m)
    norm = 0.0
    for i in range(0, m - 3, 4):
        s0 = s1 = s2 = s3 = full(R, 0)
        for j in range(0, i + 1, lanes(R)):
            _fetch(next_R, i, j)
            x = load(right, k, j)
            s0, s1 = fma(load(R, i, j), x, s0), fma(load(R, i + 1, j), x, s1)
            s2, s3 = fma(load(R, i + 2, j), x, s2), fma(load(R, i + 3, j), x, s3)
        z0, z1, z2, z3 = total(s0), total(s1), total(s2), total(s3)
        norm = norm + z0 * z0 + z1 * z1 + z2 * z2 + z3 * z3
        for j in range(0, i + 1, lanes(R)):
            _fetch(next_R, i + 2, j)
            x = fma(full(R, z0), load(R, i, j), load(out, row, j))
            x = fma(full(R, z1), load(R, i + 1, j), x)
            x = fma(full(R, z2), load(R, i + 2, j), x)
            store(out, row, j, fma(full(R, z3), load(R, i + 3, j), x))
    for i in range(m - m % 4, m):
        z = dot_rows(R, i, right, k, i + 1)
        norm += z * z
        add_row(out, row, z, R, i, 0, i + 1)
    return norm


@inlined
def _finish_row(u: NDArray, P: NDArray, a: NDArray, i: int, sums: Any, column_sums: Any) -> Any:
    """Take in the Vector of row i that holds the diagonal."""
    edge = i - i % lanes(P)
    part = first_lanes(load(P, i, edge), i - edge)
    u[1, i] = total(fma(part, load(a, 0, edge), sums)) + P[i, i] * a[0, i]
    return fma(part, spread(a, 0, i), column_sums)


@compiled
def symmetric_times(u: NDArray, P: NDArray, m: int, a: NDArray, next_P: NDArray) -> None:
    """u[0] = P a. Row 1 of u is scratch. Half of `next_P` is fetched meanwhile."""
    fill_row(u, 0, 0, m)
    for i in range(0, m - 3, 4):
        edge = i - i % lanes(P)
        s0 = s1 = s2 = s3 = full(P, 0)
        for j in range(0, edge, lanes(P)):
            _fetch(next_P, i, j)
            p0, p1 = load(P, i, j), load(P, i + 1, j)
            p2, p3, x = load(P, i + 2, j), load(P, i + 3, j), load(a, 0, j)
            s0, s1, s2, s3 = fma(p0, x, s0), fma(p1, x, s1), fma(p2, x, s2), fma(p3, x, s3)
            x = fma(p1, spread(a, 0, i + 1), fma(p0, spread(a, 0, i), load(u, 0, j)))
            store(u, 0, j, fma(p3, spread(a, 0, i + 3), fma(p2, spread(a, 0, i + 2), x)))
        _fetch(next_P, i, edge)
        x = _finish_row(u, P, a, i + 1, s1, _finish_row(u, P, a, i, s0, load(u, 0, edge)))
        store(u, 0, edge, _finish_row(u, P, a, i + 3, s3, _finish_row(u, P, a, i + 2, s2, x)))
    for i in range(m - m % 4, m):
        edge, sums = i - i % lanes(P), full(P, 0)
        for j in range(0, edge, lanes(P)):
            sums = fma(load(P, i, j), load(a, 0, j), sums)
        add_row(u, 0, a[0, i], P, i, 0, edge)
        store(u, 0, edge, _finish_row(u, P, a, i, sums, load(u, 0, edge)))
    # Kept apart until now: a scalar store stalls the Vector load that follows it.
    for j in range(0, m, lanes(u)):
        store(u, 0, j, load(u, 0, j) + first_lanes(load(u, 1, j), m - j))


@compiled
def subtract_outer(P: NDArray, m: int, u: NDArray, pivot: float, next_P: NDArray) -> None:
    """P −= u[0]ᵀ u[0] / pivot. Row 1 of u is scratch. Half of `next_P` is fetched."""
    for j in range(0, m, lanes(u)):
        store(u, 1, j, load(u, 0, j) / full(u, -pivot))
    for i in range(0, m - 3, 4):
        for j in range(0, i + 1, lanes(P)):
            _fetch(next_P, i + 2, j)
            x = load(u, 0, j)
            for row in range(i, i + 4):
                store(P, row, j, fma(spread(u, 1, row), x, load(P, row, j)))
    for i in range(m - m % 4, m):
        add_row(P, i, u[1, i], u, 0, 0, i + 1)


@compiled
def weights_and_diagonal(
    alpha: NDArray, diagonal: NDArray, R: NDArray, theta: NDArray, m: int
) -> None:
    """α = RᵀRθ, and the diagonal of RᵀR. Their ratio is an entry's error if it were left out."""
    for o in range(alpha.shape[0]):
        solve_kernel_system(alpha, o, R, m, theta, o, R[:0])
    fill_row(diagonal, 0, 0, m)
    for i in range(m):
        for j in range(0, i + 1, lanes(R)):
            store(diagonal, 0, j, fma(load(R, i, j), load(R, i, j), load(diagonal, 0, j)))
