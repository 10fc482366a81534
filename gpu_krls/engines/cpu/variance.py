"""What blocks give beside predictions: standard deviations and γ."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu.block import block_length, project
from gpu_krls.engines.cpu.jit import entry_point, inlined
from gpu_krls.engines.cpu.products import copy_rows
from gpu_krls.engines.cpu.scratch import Scratch, lay_out_scratch
from gpu_krls.engines.cpu.simd import FLUSH_DENORMALS, swap_denormal_mode
from gpu_krls.engines.cpu.steps import Step, run_step
from gpu_krls.engines.cpu.views import (
    WORK_PER_CALL,
    Call,
    gather,
    inverse_width_of,
    result_row,
    state_of,
)


class Totals(NamedTuple):
    size: Any
    n_samples: int
    weight: float
    residual: float


@inlined
def totals_of(model: Any) -> Totals:
    return Totals(
        np.int64(model.size), model.samples_seen, model.total_weight, model.total_residual
    )


@inlined
def _variance(totals: Totals, penalty: float, gamma: float, spread: float, omits: int) -> float:
    """For each unit of energy. With `omits` 1 it leaves out the noise."""
    noise = penalty + totals.residual / totals.n_samples
    floor = totals.n_samples / totals.weight * (1 - omits * penalty / noise)
    novelty = max(gamma - totals.residual / totals.weight, 0) / noise
    return (floor + max(spread, 0) + novelty) / totals.n_samples


@inlined
def store_detail(call: Call, model: Any, before: Totals, work: Scratch, count: int) -> None:
    """For a block that has been learned: each sample's, from the model as it was in its turn."""
    (size, n_samples, total_weight, residual), n_outputs = before, work.w.shape[0]
    for t in range(count):
        given, gamma = call.weights[model.cursor + t] if call.weights.size else 1, work.gamma[0, t]
        admitted = gamma > model.threshold and size < model.max_dictionary and given > 0
        # An admitted sample's column was a − e, so its spread has its own entry's part too.
        spread = work.spreads[0, t] - (1 / given if admitted else 0)
        totals = Totals(size, n_samples, total_weight, residual)
        variance, row = (
            _variance(totals, model.penalty, gamma, spread, 0),
            result_row(call, model, t),
        )
        for o in range(n_outputs):
            call.results[row, n_outputs + o] = math.sqrt(work.energy[0, o] * variance)
            work.energy[0, o] += work.w[o, t] ** 2
        call.results[row, 2 * n_outputs] = max(gamma, 0)
        size, n_samples = size + admitted, n_samples + (given >= 0)
        total_weight += max(given, 0)
        residual += 0 if admitted else max(given, 0) * max(gamma, 0)


@entry_point
def predict_std(
    table: NDArray,
    models: NDArray,
    arrays: tuple,
    scratch: NDArray,
    board: int,
    promoted: bool,
    real: Any,
    gain: Any,
) -> bool:
    """Advances as loops.train does."""
    call = Call(*arrays)
    n_outputs, work_done, have_ended = call.offset.shape[1], 0, True
    denormal_mode = swap_denormal_mode(FLUSH_DENORMALS)
    for number in models:
        model = table[number]
        if not model.takes_blocks or model.promoted != promoted:
            continue
        state, m = state_of(model, n_outputs, real, gain), np.int64(model.size)
        if not m:
            model.cursor = model.stop
        inverse_width, address = inverse_width_of(call, number, model, scratch, real)
        work = lay_out_scratch(address, model, n_outputs, block_length(m), real, gain, board)
        totals, omits = totals_of(model), np.int64(model.omits_noise)
        while model.cursor < model.stop and work_done < WORK_PER_CALL:
            count = min(block_length(m), model.stop - model.cursor)
            gather(call, number, model, count, work.X, work.Y)
            project(model, inverse_width, work, count)
            run_step(Step.BACK_PROJECT, model, inverse_width, work, m, m, count)
            copy_rows(work.A, work.K, m, count)
            run_step(Step.GAIN, model, inverse_width, work, m, m, count)
            for t in range(count):
                spread = 0.0
                for i in range(m):
                    spread += work.A[i, t] * work.U[i, t]
                variance = _variance(totals, model.penalty, work.gamma[0, t], spread, omits)
                row = result_row(call, model, t)
                for o in range(n_outputs):
                    call.results[row, o] = math.sqrt(state.energy[0, o] * variance)
            model.cursor += count
            work_done += count * (m + 50) * (m + 50 + model.n_inputs)
        have_ended &= model.cursor >= model.stop
    swap_denormal_mode(denormal_mode)
    return have_ended
