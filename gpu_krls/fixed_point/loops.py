"""SVM-SGD, compiled for the CPU. kernels/svm_sgd.cu is the same integer arithmetic for CUDA."""

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu.jit import entry_point, inlined


@inlined
def _saturate(value: int, bits: int) -> int:
    return max(min(value, (1 << (bits - 1)) - 1), -(1 << (bits - 1)))


@inlined
def _shift_rounding(value: int, shift: int) -> int:
    """value / 2^shift, to the nearest integer and a tie to the even one."""
    if shift <= 0:
        return value << -shift
    return (value + (1 << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift


@inlined
def _input(X: NDArray, row: int, j: int, bits: int) -> int:
    one = 1 << (bits - 1)
    return _saturate(int(np.rint(X[row, j] * one)), bits) if j < X.shape[1] else one


@entry_point
def train_integers(
    table: NDArray,
    models: NDArray,
    X: NDArray,
    labels: NDArray,
    orders: NDArray,
    weights: NDArray,
    first: int,
    last: int,
) -> None:
    """Take steps `first` up to `last`. `weights` is (models, inputs + 1)."""
    for number in models:
        model, w = table[number], weights[number]
        guard, unit = model.guard_bits, 1 << (model.input_bits + model.weight_bits - 2)
        alignment = guard + model.update_bits - model.input_bits - model.step_shift
        for row in orders[model.order, first:last]:
            total = 0
            for j in range(len(w)):
                narrow = _saturate(
                    _shift_rounding(w[j], model.update_bits - model.weight_bits), model.weight_bits
                )
                total += narrow * _input(X, row, j, model.input_bits)
            push = 0 if labels[row] * total > unit else labels[row]
            for j in range(len(w)):
                exact = (w[j] << guard) + (push * _input(X, row, j, model.input_bits) << alignment)
                if model.decay_shift >= 0:
                    exact -= w[j] << (guard - model.decay_shift)
                w[j] = _saturate(_shift_rounding(exact, guard), model.update_bits)


@inlined
def _nearest(value: float, bits: int) -> float:
    if not bits:
        return value
    one = 2.0 ** (bits - 1)
    return max(min(np.rint(value * one), one - 1), -one) / one


@entry_point
def train_floats(
    X: NDArray,
    labels: NDArray,
    order: NDArray,
    w: NDArray,
    step: float,
    regularization: float,
    weight_bits: int,
    update_bits: int,
) -> None:
    """For when some part is in floating point, which 0 bits stands for. X ends in a column of 1."""
    for row in order:
        total = 0.0
        for j in range(len(w)):
            total += _nearest(w[j], weight_bits) * X[row, j]
        push = 0.0 if labels[row] * total > 1 else step * labels[row]
        for j in range(len(w)):
            w[j] = _nearest((1 - step * regularization) * w[j] + push * X[row, j], update_bits)
