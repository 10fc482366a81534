"""Quantized KRLS (Chen, Zhao, Zhu and Príncipe, 2013). docs/methods.md has the algebra.

RᵀR is (K + λΛ⁻¹)⁻¹, and θ holds each entry's mean target. So it needs no P.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu.jit import compiled, inlined
from gpu_krls.engines.cpu.products import fill_row
from gpu_krls.engines.cpu.scratch import SampleScratch
from gpu_krls.engines.cpu.simd import fma, full, lanes, load, matrix_at, store
from gpu_krls.engines.cpu.similarity import squared_distances
from gpu_krls.engines.cpu.single import append_one
from gpu_krls.engines.cpu.views import State
from gpu_krls.engines.table import FAILED, NEEDS_ROOM, RUNNING


@inlined
def _lower_ridge(R: NDArray, m: int, j: int, room: float, carry: NDArray) -> bool:
    """Take 1 / `room` off entry j's diagonal element of (RᵀR)⁻¹. Returns whether that was sound."""
    fill_row(carry, 0, 0, m)
    for i in range(j, m):
        z, before = R[i, j], room
        room -= z * z
        if not room > 0:
            return False
        scale, share = full(R, math.sqrt(before / room)), full(R, z / before)
        for start in range(0, i + 1, lanes(R)):
            row, carried = load(R, i, start), load(carry, 0, start)
            store(R, i, start, scale * fma(share, carried, row))
            store(carry, 0, start, fma(full(R, z), row, carried))
    return True


@compiled
def learn_quantized(
    model: Any, inverse_spread: NDArray, state: State, work: SampleScratch, gamma: float
) -> int:
    """For the sample whose a has been found. Returns the model's status."""
    theta, m, real = state.theta, np.int64(model.size), state.theta.dtype.type(0)
    counts = matrix_at(model.theta + theta.size * theta.itemsize, real, 1, model.capacity)[0]
    squared_distances(work.k, inverse_spread, work.X, state.D, m)
    j = np.int64(0)
    for i in range(m):
        j = np.int64(i) if work.k[0, i] < work.k[0, j] else j
    if not m or (math.sqrt(work.k[0, j]) > model.radius and m < model.max_dictionary):
        if m == model.capacity:
            return NEEDS_ROOM
        append_one(model, state, work.X, work.a, gamma)
        j = m
    elif not _lower_ridge(state.R, m, j, counts[j] * (counts[j] + 1) / model.ridge, work.c):
        return FAILED
    counts[j] += 1
    for o in range(theta.shape[0]):
        theta[o, j] += (work.Y[o, 0] - theta[o, j]) / counts[j]
    return RUNNING
