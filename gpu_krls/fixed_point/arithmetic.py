"""Two's complement on [−1, 1) in steps of 2^−(B−1). It rounds ties to even, and saturates."""

import math
import numbers
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpu_krls.engines.interface import Floats, Integers

ACCUMULATOR_BITS = 64
FEWEST_BITS, MOST_BITS = 2, 48


class Bits(NamedTuple):
    """The three widths of a fixed-point SVM, each from 2 to 48 bits.

    A number of B bits is two's complement on [−1, 1), in steps of 2^−(B−1).

    Attributes
    ----------
    input : int
        B_X, the width of the inputs.
    weight : int
        B_F, the width of the weights that classify.
    update : int
        B_W, the width of the accumulators that training updates.

    Examples
    --------
    >>> from gpu_krls.fixed_point import Bits
    >>> Bits(4, 6, 9)
    Bits(input=4, weight=6, update=9)
    """

    input: int
    weight: int
    update: int


def check_bits(name: str, bits: object) -> int:
    if not isinstance(bits, numbers.Integral) or not FEWEST_BITS <= int(bits) <= MOST_BITS:
        raise ValueError(
            f"{name} must be a whole number from {FEWEST_BITS} to {MOST_BITS}, not {bits!r}"
        )
    return int(bits)


def to_integers(values: ArrayLike, bits: int) -> Integers:
    one = 2.0 ** (bits - 1)
    return np.clip(np.rint(np.asarray(values, float) * one), -one, one - 1).astype(np.int64)


def quantised(values: ArrayLike, bits: int | None) -> Floats:
    """The nearest values that this many bits hold. None means floating point."""
    return (
        np.asarray(values, float) if bits is None else to_integers(values, bits) / 2.0 ** (bits - 1)
    )


def sum_bits(left_bits: int, right_bits: int, n_terms: int) -> int:
    """The width of an accumulator that no dot product of this length can overflow."""
    return left_bits + right_bits + math.ceil(math.log2(max(n_terms, 1)))


def check_accumulator(needed: int, what: str) -> None:
    if needed > ACCUMULATOR_BITS:
        raise ValueError(
            f"{what} would overflow the accumulator: it needs {needed} bits, and has "
            f"{ACCUMULATOR_BITS}"
        )


def integer_scores(X: Floats, weights: Floats, input_bits: int, weight_bits: int) -> Integers:
    """wᵀx + b in units of 2^−(B_X + B_F − 2). The bias is the last of the weights."""
    check_accumulator(
        sum_bits(input_bits, weight_bits, X.shape[1] + 1), f"{input_bits} × {weight_bits} bits"
    )
    fixed = to_integers(weights, weight_bits)
    return to_integers(X, input_bits) @ fixed[:-1] + fixed[-1] * 2 ** (input_bits - 1)
