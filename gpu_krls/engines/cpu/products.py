"""Register-tiled matrix products that read R and P where they lie.

BLAS first packs both operands, and with a few dozen columns it never earns that back.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu.jit import compiled, inlined
from gpu_krls.engines.cpu.simd import (
    SQUARE,
    fma,
    full,
    is_column_major,
    is_packed,
    lanes,
    load,
    load_as,
    spread,
    store,
    total,
    transpose_square,
)

TILE_ROWS = 6
# A panel of `left` stays in the L2 cache.
_PANEL_ROWS = 48
_ROW_DEPTH = 1024
_COLUMN_DEPTH = 96  # A walk down a column touches a memory page for each step.


class Shape(IntEnum):
    """Which terms of a product count. A `left` that is not packed is taken in whole tiles."""

    LOWER = 0  # of `left`
    UPPER = 1
    ABOVE_DIAGONAL = 2
    LOWER_RESULT = 3
    UPPER_RESULT = 4


class Mode(IntEnum):
    ASSIGN = 0
    ADD = 1
    SUBTRACT = 2


@inlined
def _plus(sums: Any, left: NDArray, row: int, k: int, b: Any, counts: bool) -> Any:
    return fma(spread(left, row, k), b, sums) if counts else sums


@inlined
def _put(out: NDArray, row: int, j: int, value: Any) -> None:
    if not is_packed(out) or j <= row:
        store(out, row, j, value)


@inlined
def multiply_tile(
    out: NDArray,
    left: NDArray,
    right: NDArray,
    i: int,
    rows: int,
    j: int,
    first: int,
    last: int,
    mode: Mode,
    gap: int,
) -> None:
    """Six rows from i, and a Vector from j, of left[:rows, first:last] @ right[first:last].

    A `gap` of 1 leaves out the diagonal of a packed, transposed `left`.
    """
    end = rows - 1
    i1, i2, i3 = min(i + 1, end), min(i + 2, end), min(i + 3, end)
    i4, i5 = min(i + 4, end), min(i + 5, end)
    # Rows past the last are computed and then overwritten. In a transposed matrix they are only
    # a few elements further on, and reading them there lets one pointer serve all six.
    is_transposed = is_column_major(left)
    r1, r2, r3, r4, r5 = (
        (i + 1, i + 2, i + 3, i + 4, i + 5) if is_transposed else (i1, i2, i3, i4, i5)
    )
    c0 = c1 = c2 = c3 = c4 = c5 = full(out, 0)
    if is_packed(left):
        # Of the square on the diagonal, it holds only one half.
        for d in range(TILE_ROWS):
            k, (low, high) = i + d, (0, d - gap) if is_transposed else (d, TILE_ROWS)
            if first <= k < last:
                b = load_as(right, k, j, out)
                c0 = _plus(c0, left, i, k, b, low <= 0 <= high)
                c1 = _plus(c1, left, r1, k, b, low <= 1 <= high)
                c2 = _plus(c2, left, r2, k, b, low <= 2 <= high)
                c3 = _plus(c3, left, r3, k, b, low <= 3 <= high)
                c4 = _plus(c4, left, r4, k, b, low <= 4 <= high)
                c5 = _plus(c5, left, r5, k, b, low <= 5 <= high)
        first, last = (max(first, i + TILE_ROWS), last) if is_transposed else (first, min(last, i))
    for k in range(first, last):
        b = load_as(right, k, j, out)
        c0 = fma(spread(left, i, k), b, c0)
        c1 = fma(spread(left, r1, k), b, c1)
        c2 = fma(spread(left, r2, k), b, c2)
        c3 = fma(spread(left, r3, k), b, c3)
        c4 = fma(spread(left, r4, k), b, c4)
        c5 = fma(spread(left, r5, k), b, c5)
    if mode != Mode.ASSIGN:
        sign = full(out, 1 if mode == Mode.ADD else -1)
        c0 = fma(sign, c0, load(out, i, j))
        c1 = fma(sign, c1, load(out, i1, j))
        c2 = fma(sign, c2, load(out, i2, j))
        c3 = fma(sign, c3, load(out, i3, j))
        c4 = fma(sign, c4, load(out, i4, j))
        c5 = fma(sign, c5, load(out, i5, j))
    _put(out, i5, j, c5)
    _put(out, i4, j, c4)
    _put(out, i3, j, c3)
    _put(out, i2, j, c2)
    _put(out, i1, j, c1)
    _put(out, i, j, c0)


@inlined
def multiply(
    out: NDArray,
    left: NDArray,
    right: NDArray,
    top: int,
    rows: int,
    depth: int,
    columns: int,
    shape: Shape,
    mode: Mode,
) -> None:
    """Assign, add or subtract left[top:rows, :depth] @ right[:depth, :columns].

    `top` is a multiple of TILE_ROWS.
    """
    panel_depth = _COLUMN_DEPTH if is_column_major(left) else _ROW_DEPTH
    for k0 in range(0, depth, panel_depth):
        k1 = min(k0 + panel_depth, depth)
        multiply_panel(out, left, right, top, rows, k0, k1, columns, shape, mode)


@inlined
def multiply_panel(
    out: NDArray,
    left: NDArray,
    right: NDArray,
    top: int,
    rows: int,
    k0: int,
    k1: int,
    columns: int,
    shape: Shape,
    mode: Mode,
) -> None:
    """The terms of `multiply` from k0 up to k1."""
    width, gap = lanes(out), np.int64(shape == Shape.ABOVE_DIAGONAL)
    for i0 in range(top, rows, _PANEL_ROWS):
        for j in range(0, columns, width):
            for i in range(i0, min(i0 + _PANEL_ROWS, rows), TILE_ROWS):
                first, last = 0, k1
                if shape == Shape.LOWER:
                    last = min(k1, i + TILE_ROWS)
                elif shape == Shape.UPPER or shape == Shape.ABOVE_DIAGONAL:
                    first = i
                elif j >= i + TILE_ROWS if shape == Shape.LOWER_RESULT else j + width <= i:
                    continue
                if max(first, k0) < last:
                    step = Mode.ADD if mode == Mode.ASSIGN and k0 > first else mode
                    multiply_tile(out, left, right, i, rows, j, max(first, k0), last, step, gap)


@compiled
def multiply_rows(
    out: NDArray, left: NDArray, right: NDArray, rows: int, depth: int, columns: int, mode: Mode
) -> None:
    """Assign or add a whole product of few rows."""
    tiled = rows - rows % TILE_ROWS if rows % TILE_ROWS < 3 else rows
    for j in range(0, columns, lanes(out)):
        for i in range(0, tiled, TILE_ROWS):
            multiply_tile(out, left, right, i, rows, j, 0, depth, mode, 0)
        for i in range(tiled, rows):
            even = odd = full(out, 0)
            for k in range(0, depth - 1, 2):
                even = fma(spread(left, i, k), load_as(right, k, j, out), even)
                odd = fma(spread(left, i, k + 1), load_as(right, k + 1, j, out), odd)
            if depth % 2:
                even = fma(spread(left, i, depth - 1), load_as(right, depth - 1, j, out), even)
            store(out, i, j, even + odd + load(out, i, j) if mode == Mode.ADD else even + odd)


@compiled
def solve_transposed(W: NDArray, U: NDArray, L: NDArray, start: int, m: int, count: int) -> None:
    """Columns `start` up to m of W = L⁻¹ Uᵀ. L's diagonal is inverted; W's padding becomes 0."""
    for i in range(m, m + -m % lanes(W)):
        fill_row(U, i, 0, count)
    for i in range(start, m + -m % lanes(W), SQUARE):
        for t in range(0, count, SQUARE):
            transpose_square(U, i, t, W)
    for top in range(0, count, TILE_ROWS):
        for first in range(start, m, lanes(W)):
            multiply_tile(W, L, W, top, count, first, 0, top, Mode.SUBTRACT, 0)
        # Row by row, since each Vector waits for those above it but not for those beside it.
        for t in range(top, min(top + TILE_ROWS, count)):
            for first in range(start, m, lanes(W)):
                known = full(W, 0)
                for u in range(top, t):
                    known = fma(spread(L, t, u), load(W, u, first), known)
                store(W, t, first, (load(W, t, first) - known) * spread(L, t, t))


@compiled
def copy_rows(out: NDArray, source: NDArray, rows: int, columns: int) -> None:
    """In whole Vectors, and into the type of `out`."""
    for i in range(rows):
        for j in range(0, columns, lanes(out)):
            store(out, i, j, load_as(source, i, j, out))


@inlined
def add_row(
    out: NDArray, i: int, factor: float, source: NDArray, k: int, first: int, last: int
) -> None:
    """out[i] += factor · source[k], in the Vectors that hold columns `first` up to `last`."""
    scaled = full(out, factor)
    for j in range(first - first % lanes(out), last, lanes(out)):
        store(out, i, j, fma(scaled, load(source, k, j), load(out, i, j)))


@inlined
def fill_row(out: NDArray, i: int, value: float, columns: int) -> None:
    for j in range(0, columns, lanes(out)):
        store(out, i, j, full(out, value))


@inlined
def dot_rows(a: NDArray, i: int, b: NDArray, k: int, columns: int) -> float:
    """a[i] · b[k]. The products in the padding must be zero."""
    sums = full(a, 0)
    for j in range(0, columns, lanes(a)):
        sums = fma(load(a, i, j), load(b, k, j), sums)
    return total(sums)


@compiled
def column_norms(out: NDArray, row: int, A: NDArray, m: int, columns: int) -> None:
    """out[row, t] = ‖A[:m, t]‖²"""
    for j in range(0, columns, lanes(out)):
        even = odd = full(out, 0)
        for i in range(0, m - 1, 2):
            a, b = load(A, i, j), load(A, i + 1, j)
            even, odd = fma(a, a, even), fma(b, b, odd)
        if m % 2:
            even = fma(load(A, m - 1, j), load(A, m - 1, j), even)
        store(out, row, j, even + odd)
