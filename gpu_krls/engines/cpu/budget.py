"""The methods with a budget: add each sample, then drop one entry. docs/methods.md has the algebra.

A tracker keeps μ in the place of θ, and C = K − Σ in the place of P.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu.jit import compiled, inlined
from gpu_krls.engines.cpu.products import dot_rows, fill_row
from gpu_krls.engines.cpu.scratch import SampleScratch
from gpu_krls.engines.cpu.simd import (
    first_lanes,
    fma,
    full,
    lanes,
    lanes_from,
    load,
    store,
)
from gpu_krls.engines.cpu.similarity import self_similarity
from gpu_krls.engines.cpu.single import append_one
from gpu_krls.engines.cpu.triangles import symmetric_times, weights_and_diagonal
from gpu_krls.engines.cpu.views import (
    State,
)
from gpu_krls.engines.interface import TRACKER_ERRORS
from gpu_krls.engines.kinds import METHOD
from gpu_krls.engines.table import FAILED, NEEDS_ROOM, RUNNING


@inlined
def _error_weight(model: Any) -> float:
    """Of the errors in a tracker's energy."""
    return 1 + model.forgetting * (min(model.samples_seen, TRACKER_ERRORS) - 1)


@inlined
def _noise_at(model: Any, m: int) -> float:
    """EX-KRLS's for the sample after m entries, in units of the prior. See docs/methods.md."""
    rate = 2 * math.log(model.transition) - math.log(model.forgetting)
    growth = math.expm1(min(m * rate, 100))
    drifted = model.drift * (growth / math.expm1(rate) if rate else m)
    return model.forgetting / ((1 + growth) / model.noise + drifted)


@inlined
def _noise(model: Any, m: int) -> float:
    """Beside the jitter, which EX-KRLS counts as part of its noise."""
    is_extended = model.method == METHOD.extended
    return max(_noise_at(model, m) - model.ridge, 0) if is_extended else model.noise


@inlined
def _forgetting(model: Any, m: int) -> float:
    if model.method == METHOD.tracker:
        return model.forgetting
    kept = 1 / (1 + model.drift * _noise_at(model, m - 1) / model.transition**2) if m else 1
    # A full dictionary's noise stays as it is, so that can no longer make old samples count less.
    return min(kept, model.forgetting) if model.samples_seen > m else kept


@inlined
def find_deviations(
    model: Any, inverse_width: NDArray, state: State, work: SampleScratch, with_noise: bool
) -> float:
    """A tracker's, for the sample whose a has been found. Returns aᵀCa, and leaves Ca in c."""
    m = np.int64(model.size)
    symmetric_times(work.c, state.P, m, work.a, state.P[:0])
    explained = dot_rows(work.a, 0, work.c, 0, m)
    prior = self_similarity(model, inverse_width, work.X, 0) + model.ridge
    variance = max(prior - explained, 0) + with_noise * _noise(model, m)
    variance = variance / _error_weight(model) if m else math.nan
    for o in range(state.theta.shape[0]):
        work.deviations[0, o] = math.sqrt(state.energy[0, o] * variance)
    return explained


@compiled
def _track(
    model: Any, inverse_width: NDArray, state: State, work: SampleScratch, explained: float
) -> bool:
    """Forget, then condition μ and C on the sample. Returns whether that was sound."""
    C, mean, c, m = state.P, state.theta, work.c, np.int64(model.size)
    forgetting, is_extended = _forgetting(model, m), model.method == METHOD.extended
    # μ fades before the sample or after it.
    fading, transition = (1.0, model.transition) if is_extended else (math.sqrt(forgetting), 1.0)
    latent = self_similarity(model, inverse_width, work.X, 0) + model.ridge - forgetting * explained
    variance = latent + _noise(model, m)
    if not 0 < variance < math.inf:
        return False

    p = work.k  # becomes the covariance of the sample with each entry, and with itself
    for i in range(m):
        p[0, i] -= forgetting * c[0, i]
        C[m, i] = c[0, i]
    p[0, m], C[m, m] = latent, explained
    for i in range(m + 1):
        ratio = full(C, p[0, i] / variance)
        for j in range(0, i + 1, lanes(C)):
            row = fma(ratio, load(p, 0, j), load(C, i, j) * full(C, forgetting))
            store(C, i, j, first_lanes(row, i + 1 - j))
    is_long = model.samples_seen >= TRACKER_ERRORS
    kept = 1 - model.forgetting / _error_weight(model) if is_long else 1
    for o in range(mean.shape[0]):
        mean[o, m] = work.predictions[o, 0]
        error = work.Y[o, 0] - fading * work.predictions[o, 0]
        for i in range(m + 1):
            mean[o, i] = transition * (fading * mean[o, i] + error / variance * p[0, i])
        state.energy[0, o] *= kept
        state.energy[0, o] += (model.forgetting if m else 1) * error**2 / variance
    return True


@compiled
def _least_useful(state: State, m: int, work: SampleScratch) -> int:
    """The first entry with the smallest ‖α_i‖ / (K⁻¹)_ii, or −1 if one is not finite."""
    R, alpha, diagonal = state.R, state.alpha, work.c
    weights_and_diagonal(alpha, diagonal, R, state.theta, m)
    best, lowest = -1, math.inf
    for i in range(m):
        size = abs(alpha[0, i])
        for o in range(1, alpha.shape[0]):
            size = math.hypot(size, alpha[o, i])
        cost = size / diagonal[0, i]
        if not cost < math.inf:
            return -1
        if cost < lowest:
            best, lowest = i, cost
    return best


@inlined
def _load_closed_up(M: NDArray, i: int, start: int, gap: int, length: int) -> Any:
    """A Vector of row i as it is without column `gap`, when it has `length` elements."""
    after = load(M, i, start + 1)
    joined = first_lanes(load(M, i, start), gap - start) + lanes_from(after, gap - start)
    return first_lanes(joined, length - start)


@compiled
def _remove_entry(model: Any, state: State, j: int, carry: NDArray) -> None:
    """Rotations gather column j of R into one row. Without it, R is the smaller K's factor."""
    R, m = state.R, np.int64(model.size)
    fill_row(carry, 0, 0, m)
    for column in range(j):
        carry[0, column] = R[j, column]
    gathered, length = R[j, j] ** 2, R[j, j]
    for i in range(j + 1, m):
        gathered += R[i, j] ** 2
        before, length = length, math.sqrt(gathered)
        cosine, sine = full(R, before / length), full(R, R[i, j] / length)
        for start in range(0, i, lanes(R)):
            row, carried = _load_closed_up(R, i, start, j, i), load(carry, 0, start)
            store(R, i - 1, start, cosine * row - sine * carried)
            store(carry, 0, start, fma(cosine, carried, sine * row))
    if model.has_covariance:
        for i in range(j + 1, m):
            for start in range(0, i, lanes(R)):
                store(state.P, i - 1, start, _load_closed_up(state.P, i, start, j, i))
    for M in state.D, state.theta:
        for i in range(M.shape[0]):
            for start in range(j - j % lanes(M), m - 1, lanes(M)):
                store(M, i, start, _load_closed_up(M, i, start, j, m - 1))
    model.size = m - 1


@compiled
def learn_within_budget(
    model: Any,
    inverse_width: NDArray,
    state: State,
    work: SampleScratch,
    gamma: float,
    is_question: bool,
) -> int:
    """For the sample whose k, a and predictions have been found. Returns the model's status."""
    m, tracks = np.int64(model.size), model.has_covariance
    explained = find_deviations(model, inverse_width, state, work, np.bool_(True)) if tracks else 0
    if is_question:
        return RUNNING
    if m == model.capacity:
        return NEEDS_ROOM
    for o in range(state.theta.shape[0]):
        state.theta[o, m] = work.Y[o, 0]
    if tracks and not _track(model, inverse_width, state, work, explained):
        return FAILED
    append_one(model, state, work.X, work.a, gamma)

    if model.size > model.max_dictionary:
        j = 0 if model.method == METHOD.sliding_window else _least_useful(state, m + 1, work)
        if j < 0:
            return FAILED
        _remove_entry(model, state, j, work.c)
    return RUNNING
