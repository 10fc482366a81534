"""Kernel normalised least mean squares (Richard, Bermudez and Honeine, 2009). θ holds α."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu.jit import inlined
from gpu_krls.engines.cpu.products import add_row, dot_rows
from gpu_krls.engines.cpu.scratch import SampleScratch
from gpu_krls.engines.cpu.simd import first_lanes, full, lanes, load, store
from gpu_krls.engines.cpu.similarity import kernel_matrix, self_similarity
from gpu_krls.engines.cpu.views import State
from gpu_krls.engines.table import FAILED, NEEDS_ROOM, RUNNING


@inlined
def project_on_closest(
    model: Any, inverse_width: NDArray, state: State, work: SampleScratch
) -> float:
    """Find k, in the place of a. Returns the γ that the most coherent entry alone would leave."""
    k, m, explained = work.a, np.int64(model.size), np.float64(0)
    kernel_matrix(k, model, inverse_width, work.X, 0, 1, state.D, m)
    edge = m % lanes(k)
    if edge:
        store(k, 0, m - edge, first_lanes(load(k, 0, m - edge), edge))
    if model.is_radial and not model.linear:
        for i in range(m):
            explained = max(explained, k[0, i])
        return 1 - explained**2
    for i in range(m):
        explained = max(explained, k[0, i] ** 2 / self_similarity(model, inverse_width, state.D, i))
    return self_similarity(model, inverse_width, work.X, 0) - explained


@inlined
def learn_by_gradient(
    model: Any, inverse_width: NDArray, state: State, work: SampleScratch, gamma: float
) -> int:
    """For the sample whose k and predictions have been found. Returns the model's status."""
    k, m, own = work.a, np.int64(model.size), self_similarity(model, inverse_width, work.X, 0)
    if own > 0 and gamma >= own * (1 - model.coherence**2) and m < model.max_dictionary:
        if m == model.capacity:
            return NEEDS_ROOM
        for c in range(model.n_inputs):
            state.D[c, m] = work.X[c, 0]
        if not m % lanes(k):
            store(k, 0, m, full(k, 0))
        k[0, m], m = own, m + 1
        model.size = m
    rate = model.step / (model.ridge + dot_rows(k, 0, k, 0, m))
    for o in range(state.theta.shape[0]):
        change = rate * (work.Y[o, 0] - work.predictions[o, 0])
        if not abs(change) < math.inf:
            return FAILED
        add_row(state.theta, o, change, k, 0, 0, m)
    return RUNNING
