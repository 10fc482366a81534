"""The compiled loops over the models that take no blocks, and learn a sample at a time."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu.budget import find_deviations, learn_within_budget
from gpu_krls.engines.cpu.jit import entry_point, inlined
from gpu_krls.engines.cpu.knlms import learn_by_gradient, project_on_closest
from gpu_krls.engines.cpu.products import dot_rows
from gpu_krls.engines.cpu.quantized import learn_quantized
from gpu_krls.engines.cpu.scratch import SampleScratch, lay_out_sample
from gpu_krls.engines.cpu.simd import FLUSH_DENORMALS, swap_denormal_mode
from gpu_krls.engines.cpu.single import project_one
from gpu_krls.engines.cpu.triangles import fetch_rows
from gpu_krls.engines.cpu.views import (
    WORK_PER_CALL,
    Call,
    State,
    gather,
    has_work,
    result_row,
    row_of,
    state_of,
    store_predictions,
    upcoming_state,
    wants_detail,
)
from gpu_krls.engines.table import FAILED, RUNNING


@inlined
def _learn_sample(
    call: Call, model: Any, scales: tuple, state: State, work: SampleScratch, next_R: NDArray
) -> int:
    """Returns the model's status. A pause commits nothing."""
    (inverse_width, inverse_spread), n_outputs = scales, state.theta.shape[0]
    if model.has_factor:
        gamma = project_one(model, inverse_width, state, work.X, work.k, work.a, next_R)
    else:
        gamma = project_on_closest(model, inverse_width, state, work)
    if not -model.threshold <= gamma < math.inf:
        return FAILED
    for o in range(n_outputs):
        work.predictions[o, 0] = dot_rows(work.a, 0, state.theta, o, np.int64(model.size))
    status, is_question = RUNNING, call.weights.size > 0 and call.weights[model.cursor] < 0
    if model.has_budget:
        status = learn_within_budget(model, inverse_width, state, work, gamma, is_question)
    elif model.has_counts and not is_question:
        status = learn_quantized(model, inverse_spread, state, work, gamma)
    elif not is_question:
        status = learn_by_gradient(model, inverse_width, state, work, gamma)
    if status == RUNNING:
        model.samples_seen += not is_question
        if wants_detail(call):
            row = result_row(call, model, 0)
            for o in range(n_outputs * model.has_covariance):
                call.results[row, n_outputs + o] = work.deviations[0, o]
            call.results[row, 2 * n_outputs] = max(gamma, 0)
    return status


@entry_point
def train(table: NDArray, models: NDArray, arrays: tuple, scratch: NDArray, real: Any) -> bool:
    """As loops.train."""
    call = Call(*arrays)
    n_outputs, work_done, have_ended = call.offset.shape[1], 0, True
    denormal_mode, start = swap_denormal_mode(FLUSH_DENORMALS), np.int64(scratch.ctypes.data)
    for place, number in enumerate(models):
        model = table[number]
        if model.takes_blocks:
            continue
        state = state_of(model, n_outputs, real, real)
        upcoming = upcoming_state(table, models, place, real, real)
        fetch_rows(upcoming.D, len(upcoming.R))
        fetch_rows(upcoming.theta, len(upcoming.R))
        inverse_width, address = row_of(call.inverse_width, number, model.n_inputs, start, real)
        n_spreads = model.n_inputs * model.has_counts
        inverse_spread, address = row_of(call.inverse_spread, number, n_spreads, address, real)
        scales, work = (
            (inverse_width, inverse_spread),
            lay_out_sample(address, model, n_outputs, real),
        )
        model.alpha_is_current = False
        while has_work(model) and work_done < WORK_PER_CALL:
            gather(call, number, model, 1, work.X, work.Y)
            next_R = upcoming.R[: len(upcoming.R) * (model.cursor + 1 == model.stop)]
            model.status = _learn_sample(call, model, scales, state, work, next_R)
            if model.status == RUNNING:
                store_predictions(call, number, model, 1, work.predictions)
            work_done += 8 * (model.size + 20) * (model.size * model.has_factor + model.n_inputs)
        have_ended &= model.cursor >= model.stop
    swap_denormal_mode(denormal_mode)
    return have_ended


@entry_point
def predict_std(
    table: NDArray, models: NDArray, arrays: tuple, scratch: NDArray, real: Any
) -> bool:
    """The standard deviation of a tracker's next observation at each row."""
    call, start = Call(*arrays), np.int64(scratch.ctypes.data)
    n_outputs, work_done, have_ended = call.offset.shape[1], 0, True
    for number in models:
        model = table[number]
        if model.takes_blocks:
            continue
        state, m = state_of(model, n_outputs, real, real), np.int64(model.size)
        if not m:
            model.cursor = model.stop
        inverse_width, address = row_of(call.inverse_width, number, model.n_inputs, start, real)
        work = lay_out_sample(address, model, n_outputs, real)
        while model.cursor < model.stop and work_done < WORK_PER_CALL:
            gather(call, number, model, 1, work.X, work.Y)
            project_one(model, inverse_width, state, work.X, work.k, work.a, state.R[:0])
            find_deviations(model, inverse_width, state, work, not model.omits_noise)
            for o in range(n_outputs):
                call.results[result_row(call, model, 0), o] = work.deviations[0, o]
            model.cursor += 1
            work_done += 4 * (m + 20) * (m + model.n_inputs)
        have_ended &= model.cursor >= model.stop
    return have_ended
