"""The kernel functions κ, a Vector at a time. Points are the columns of a matrix."""

import math
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu.jit import compiled, inlined
from gpu_krls.engines.cpu.simd import (
    absolute,
    at_most,
    fma,
    full,
    lanes,
    load,
    nearest_integer,
    power_of_two,
    spread,
    sqrt,
    store,
)
from gpu_krls.engines.kinds import KERNEL

# ln 2 in two parts, so that a whole multiple of the first is exact even in float32.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4
_SERIES = tuple(1 / math.factorial(power) for power in range(14))


class Term(IntEnum):
    """What each input adds to the sum of which κ is a function."""

    SQUARE = 0
    DISTANCE = 1
    PRODUCT = 2


@inlined
def _decay(x: Any) -> Any:
    """exp(−x), to the last bit or so. The caller keeps x from 0 to where the result underflows."""
    n = nearest_integer(x * full(x, -1 / math.log(2)))
    r = fma(n, full(x, -_LN2_LOW), fma(n, full(x, -_LN2_HIGH), full(x, 0) - x))
    square = r * r
    # Two short chains of dependent operations are faster than one long one.
    even, odd = full(x, _SERIES[12]), full(x, _SERIES[13])
    for power in range(10, 0, -2):
        even = fma(even, square, full(x, _SERIES[power]))
        odd = fma(odd, square, full(x, _SERIES[power + 1]))
    return (fma(fma(odd, r, even), square, r) + full(x, 1)) * power_of_two(n)


@inlined
def _bell(squared_distance: Any, largest_exponent: Any) -> Any:
    return _decay(at_most(squared_distance * full(squared_distance, 0.5), largest_exponent))


@inlined
def _profile(kernel: int, degree: int, s: Any, largest_exponent: Any) -> Any:
    """κ from s, the sum of the inputs' terms."""
    one = full(s, 1)
    if kernel == KERNEL.manhattan:
        return _decay(at_most(s, largest_exponent))
    if kernel == KERNEL.laplace:
        return _decay(at_most(sqrt(s), largest_exponent))
    if kernel == KERNEL.matern32:
        r = at_most(sqrt(s * full(s, 3)), largest_exponent)
        return (r + one) * _decay(r)
    if kernel == KERNEL.matern52:
        r = at_most(sqrt(s * full(s, 5)), largest_exponent)
        return fma(r, fma(r, full(s, 1 / 3), one), one) * _decay(r)
    if kernel == KERNEL.polynomial:
        value = one
        for _ in range(degree):
            value = value * (s + one)
        return value
    return s if kernel == KERNEL.linear else full(s, math.nan)


@inlined
def slope(kernel: int, degree: int, s: Any) -> Any:
    """κ's derivative in the log of an input's inverse width, over that input's term."""
    one, largest_exponent = full(s, 1), full(s, 700)
    if kernel == KERNEL.polynomial:
        return _profile(kernel, degree - 1, s, largest_exponent) * full(s, 2 * degree)
    if kernel == KERNEL.linear:
        return full(s, 2)
    if kernel == KERNEL.gaussian:
        exponent, factor = s * full(s, 0.5), full(s, -1)
    elif kernel == KERNEL.manhattan:
        exponent, factor = s, full(s, -1)
    elif kernel == KERNEL.laplace:
        exponent = sqrt(s)
        factor = full(s, -1) / (exponent + full(s, 1e-100))
    elif kernel == KERNEL.matern32:
        exponent, factor = sqrt(s * full(s, 3)), full(s, -3)
    else:
        exponent = sqrt(s * full(s, 5))
        factor = (exponent + one) * full(s, -5 / 3 if kernel == KERNEL.matern52 else math.nan)
    return factor * _decay(at_most(exponent, largest_exponent))


@inlined
def term_of(model: Any) -> Term:
    if not model.is_radial:
        return Term.PRODUCT
    return Term.DISTANCE if model.kernel == KERNEL.manhattan else Term.SQUARE


@inlined
def add_term(total: Any, term: Term, a: Any, b: Any, weight: Any) -> Any:
    if term == Term.PRODUCT:
        return fma(a * weight, b * weight, total)
    delta = (a - b) * weight  # Subtract before anything else: inputs may share a huge offset.
    return total + absolute(delta) if term == Term.DISTANCE else fma(delta, delta, total)


@inlined
def _put(out: NDArray, i: int, j: int, s: Any, factor: float) -> None:
    store(out, i, j, fma(s, full(out, factor), load(out, i, j)) if factor else s)


@inlined
def _sums(out: NDArray, term: Term, factor: float, points: tuple) -> None:
    """Assign each pair's s, or with a factor add that many times s."""
    inverse_width, left, first, rows, right, columns = points
    # Four rows at a time share each load, and hide one another's latency.
    for i in range(0, rows - 3, 4):
        for j in range(0, columns, lanes(out)):
            s0 = s1 = s2 = s3 = full(out, 0)
            for c in range(inverse_width.shape[1]):
                x, weight = load(right, c, j), spread(inverse_width, 0, c)
                s0 = add_term(s0, term, spread(left, c, first + i), x, weight)
                s1 = add_term(s1, term, spread(left, c, first + i + 1), x, weight)
                s2 = add_term(s2, term, spread(left, c, first + i + 2), x, weight)
                s3 = add_term(s3, term, spread(left, c, first + i + 3), x, weight)
            _put(out, i, j, s0, factor)
            _put(out, i + 1, j, s1, factor)
            _put(out, i + 2, j, s2, factor)
            _put(out, i + 3, j, s3, factor)
    for i in range(rows - rows % 4, rows):
        for j in range(0, columns, lanes(out)):
            s = full(out, 0)
            for c in range(inverse_width.shape[1]):
                x, weight = load(right, c, j), spread(inverse_width, 0, c)
                s = add_term(s, term, spread(left, c, first + i), x, weight)
            _put(out, i, j, s, factor)


@compiled
def kernel_matrix(
    out: NDArray,
    model: Any,
    inverse_width: NDArray,
    left: NDArray,
    first: int,
    rows: int,
    right: NDArray,
    columns: int,
) -> None:
    """out[i, j] = κ(left[:, first + i], right[:, j])"""
    kernel, term, width = model.kernel, term_of(model), lanes(out)
    points = inverse_width, left, first, rows, right, columns
    # A constant term leaves no branch in the loops.
    if term == Term.SQUARE:
        _sums(out, Term.SQUARE, 0.0, points)
    elif term == Term.DISTANCE:
        _sums(out, Term.DISTANCE, 0.0, points)
    else:
        _sums(out, Term.PRODUCT, 0.0, points)

    largest_exponent = full(out, 700 if out.itemsize == 8 else 80)
    if kernel != KERNEL.gaussian:
        for i in range(rows):
            for j in range(0, columns, width):
                store(out, i, j, _profile(kernel, model.degree, load(out, i, j), largest_exponent))
    else:
        for i in range(0, rows - 1, 2):
            for j in range(0, columns, width):
                upper, lower = (
                    _bell(load(out, i, j), largest_exponent),
                    _bell(load(out, i + 1, j), largest_exponent),
                )
                store(out, i, j, upper)
                store(out, i + 1, j, lower)
        if rows % 2:
            for j in range(0, columns, width):
                store(out, rows - 1, j, _bell(load(out, rows - 1, j), largest_exponent))

    if model.linear:
        _sums(out, Term.PRODUCT, model.linear, points)


@inlined
def squared_distances(out: NDArray, scale: NDArray, X: NDArray, D: NDArray, m: int) -> None:
    """From column 0 of X to each of D's, with each input times its scale."""
    _sums(out, Term.SQUARE, 0.0, (scale, X, np.int64(0), np.int64(1), D, m))


@compiled
def self_similarity(model: Any, inverse_width: NDArray, points: NDArray, t: int) -> float:
    """κ(x, x) for the point in column t."""
    if model.is_radial and not model.linear:
        return 1.0
    norm = 0.0
    for c in range(model.n_inputs):
        norm += (points[c, t] * inverse_width[0, c]) ** 2
    if model.is_radial:
        return 1 + model.linear * norm
    value = norm if model.kernel == KERNEL.linear else math.nan
    value = (1 + norm) ** model.degree if model.kernel == KERNEL.polynomial else value
    return value + model.linear * norm
