"""The update rule of Sakr et al. (ICASSP 2017), one sample at a time, in exact fractions.

The bias is the last weight. Nothing here is shared with the compiled paths, which must give the
same integers.
"""

from collections.abc import Iterable, Sequence
from fractions import Fraction

from gpu_krls.fixed_point.arithmetic import Bits


def _nearest(value: Fraction, bits: int) -> Fraction:
    one = 2 ** (bits - 1)
    return Fraction(max(-one, min(one - 1, round(value * one))), one)  # round takes a tie to even


def train(
    samples: Iterable[tuple[Sequence[float], int]],
    n_inputs: int,
    bits: Bits,
    step: float,
    regularization: float,
) -> list[int]:
    """The accumulators after these pairs of inputs and a label of ±1."""
    gamma, decay = Fraction(step), 1 - Fraction(step) * Fraction(regularization)
    w = [Fraction(0)] * (n_inputs + 1)
    for inputs, y in samples:
        x = [*(_nearest(Fraction(value), bits.input) for value in inputs), Fraction(1)]
        score = sum(
            _nearest(weight, bits.weight) * value for weight, value in zip(w, x, strict=True)
        )
        push = 0 if y * score > 1 else gamma * y
        w = [
            _nearest(decay * weight + push * value, bits.update)
            for weight, value in zip(w, x, strict=True)
        ]
    return [int(weight * 2 ** (bits.update - 1)) for weight in w]
