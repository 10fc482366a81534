"""The memory in which one thread works on a block, or on a filter's sample."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu.jit import inlined
from gpu_krls.engines.cpu.simd import matrix_at
from gpu_krls.engines.cpu.views import array_at
from gpu_krls.engines.table import ALIGNMENT

LONGEST_BLOCK = 64


class Scratch(NamedTuple):
    """A column per sample, except where a row is said. Those up to `narrow_Z` have R's type."""

    X: NDArray
    Y: NDArray
    predictions: NDArray
    w: NDArray
    gamma: NDArray
    weight: NDArray  # in the update of P and θ
    admitted: NDArray  # the positions of the samples that join the dictionary
    L: NDArray  # L₂₂ᵀ, with its diagonal inverted
    K: NDArray  # κ(D, X)
    Z: NDArray
    chosen: NDArray  # some columns of −Z
    new_rows: NDArray  # of R: a row per admitted sample
    coordinates: NDArray  # Rθ: a row per output
    energy: NDArray  # the model's, before the block
    narrow_Z: NDArray
    strip: NDArray  # some rows of R
    norms: NDArray  # ‖a‖²
    spreads: NDArray  # aᵀPa, with P as it is in each sample's turn
    A: NDArray
    U: NDArray
    S: NDArray  # becomes Lᵀ
    W: NDArray  # a row per sample
    end: int  # the address after these
    board: int  # see team.py


@functools.lru_cache(16)
def scratch_bytes(capacity: int, n_inputs: int, n_outputs: int, n_threads: int) -> int:
    """Enough for `lay_out_scratch` in any precision, and so for the other loops too."""
    rows = 4 * capacity + 2 * n_inputs + 3 * n_outputs + 5 * LONGEST_BLOCK
    rows += (n_threads - 1) * (capacity + 16)
    return 8 * (LONGEST_BLOCK * rows + n_outputs * (capacity + 1))


@inlined
def lay_out_scratch(
    address: int, model: Any, n_outputs: int, length: int, real: Any, gain: Any, board: int
) -> Scratch:
    capacity = model.capacity
    X, address = array_at(address, real, model.n_inputs, length)
    Y, address = array_at(address, real, n_outputs, length)
    predictions, address = array_at(address, real, n_outputs, length)
    w, address = array_at(address, real, n_outputs, length)
    gamma, address = array_at(address, real, 1, length)
    weight, address = array_at(address, real, 1, length)
    admitted, address = array_at(address, np.int64(0), 1, length)
    L, address = array_at(address, real, length, length)
    coordinates, address = array_at(address, real, n_outputs, capacity)
    energy, address = array_at(address, real, 1, n_outputs)
    norms, address = array_at(address, gain, 1, length)
    spreads, address = array_at(address, gain, 1, length)
    S, address = array_at(address, gain, length, length)
    # Strides that are powers of two would crowd a column into a few of the cache's sets.
    stride, narrow_stride = length + ALIGNMENT // X.itemsize, length + ALIGNMENT // S.itemsize
    long_stride = capacity | 16
    # Arrays that are never needed together share memory, which keeps more in the cache.
    U = narrow_Z = matrix_at(address, gain, capacity, narrow_stride)
    strip = matrix_at(address + capacity * U.strides[0], gain, length, long_stride)
    K, address = array_at(address, real, capacity + length, stride)
    W = matrix_at(address, gain, length, long_stride)
    Z, address = array_at(address, real, capacity + length, stride)
    A = matrix_at(address, gain, capacity, narrow_stride)
    chosen = matrix_at(address, real, capacity, stride)
    new_rows = matrix_at(address, real, length, long_stride)
    end = address + max(capacity * chosen.strides[0], length * new_rows.strides[0])
    return Scratch(
        X,
        Y,
        predictions,
        w,
        gamma,
        weight,
        admitted,
        L,
        K,
        Z,
        chosen,
        new_rows,
        coordinates,
        energy,
        narrow_Z,
        strip,
        norms,
        spreads,
        A,
        U,
        S,
        W,
        end,
        board,
    )


@inlined
def strip_address(work: Scratch, part: int) -> Any:
    """Each part of a step has a strip of its own."""
    if part:
        return work.end + (part - 1) * work.strip.size * work.strip.itemsize
    return np.int64(work.strip.ctypes.data)


class SampleScratch(NamedTuple):
    X: NDArray  # these three have one column
    Y: NDArray
    predictions: NDArray
    deviations: NDArray  # one row
    k: NDArray
    a: NDArray
    c: NDArray  # two rows


@inlined
def lay_out_sample(address: int, model: Any, n_outputs: int, real: Any) -> SampleScratch:
    X, address = array_at(address, real, model.n_inputs, 1)
    Y, address = array_at(address, real, n_outputs, 1)
    predictions, address = array_at(address, real, n_outputs, 1)
    deviations, address = array_at(address, real, 1, n_outputs)
    k, address = array_at(address, real, 1, model.capacity)
    a, address = array_at(address, real, 1, model.capacity)
    c = array_at(address, real, 2, model.capacity)[0]
    return SampleScratch(X, Y, predictions, deviations, k, a, c)
