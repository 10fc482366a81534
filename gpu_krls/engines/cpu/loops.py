"""The compiled loops over models that the CPU engine calls."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu.block import block_length, climb_block, learn_block
from gpu_krls.engines.cpu.jit import compiled, entry_point, inlined
from gpu_krls.engines.cpu.products import Mode, Shape, dot_rows, fill_row, multiply, multiply_rows
from gpu_krls.engines.cpu.scratch import lay_out_scratch
from gpu_krls.engines.cpu.simd import FLUSH_DENORMALS, lanes, load_as, store, swap_denormal_mode
from gpu_krls.engines.cpu.similarity import kernel_matrix
from gpu_krls.engines.cpu.single import learn_one
from gpu_krls.engines.cpu.steps import help_with_steps
from gpu_krls.engines.cpu.triangles import solve_kernel_system
from gpu_krls.engines.cpu.variance import store_detail, totals_of
from gpu_krls.engines.cpu.views import (
    WORK_PER_CALL,
    Call,
    State,
    array_at,
    gather,
    gather_weights,
    has_work,
    inverse_width_of,
    result_row,
    state_of,
    store_predictions,
    upcoming_state,
    wants_detail,
)
from gpu_krls.engines.table import FAILED, NEEDS_ROOM, RUNNING

_SHORTEST_BLOCK = 4
_PREDICTION_BLOCK = 8
_TILED_OUTPUTS = 32


@entry_point
def assign(table: NDArray, models: NDArray, spans: NDArray, needs_room: bool) -> bool:
    """Write the rows of a call into the table. A failed model gets none.

    With `needs_room`, those that have no memory yet are paused. Returns whether any is.
    """
    has_paused = False
    for place in range(len(models)):
        model, span = table[models[place]], spans[place if len(spans) > 1 else 0]
        model.cursor, model.first_row, model.destination = span[0], span[2], span[3]
        model.stop = span[0] if model.status == FAILED else span[1]
        if model.status != FAILED:  # An interrupted call may have left it paused.
            lacks_room = needs_room and span[0] < span[1] and not model.capacity
            model.status = NEEDS_ROOM if lacks_room else RUNNING
            has_paused |= lacks_room
    return has_paused


@inlined
def _store_admissions(
    call: Call, model: Any, admitted: NDArray, new_count: int, count: int
) -> None:
    """Set the results of a block's admitted samples to 1, and advance the cursor."""
    for j in range(new_count if call.results.shape[0] else 0):
        call.results[result_row(call, model, admitted[0, j]), 0] = 1
    model.cursor = model.stop if model.size == model.max_dictionary else model.cursor + count


@entry_point
def train(
    table: NDArray,
    models: NDArray,
    arrays: tuple,
    scratch: NDArray,
    board: int,
    promoted: bool,
    real: Any,
    gain: Any,
) -> bool:
    """Advance the models that take blocks, of one type, until each ends or pauses, or the call has
    done its share of work. Returns whether all have ended well.

    With no scratch, help the thread that trains the first model.
    """
    call = Call(*arrays)
    n_outputs, work_done, have_ended = call.offset.shape[1], 0, True
    denormal_mode = swap_denormal_mode(FLUSH_DENORMALS)
    in_detail = wants_detail(call)
    if not scratch.size:
        help_with_steps(board, table[models[0]], real, gain)
    for place in range(len(models) if scratch.size else 0):
        number = models[place]
        model = table[number]
        if not model.takes_blocks or model.promoted != promoted:
            continue
        state = state_of(model, n_outputs, real, gain)
        inverse_width, address = inverse_width_of(call, number, model, scratch, real)
        while has_work(model) and work_done < WORK_PER_CALL:
            length = block_length(model.size)
            count = min(length, model.stop - model.cursor)
            work = lay_out_scratch(address, model, n_outputs, length, real, gain, board)
            model.alpha_is_current, n_samples, before = False, 0, totals_of(model)
            for o in range(n_outputs * in_detail):
                work.energy[0, o] = state.energy[0, o]
            if model.rise:
                model.status = climb_block(model, inverse_width, state, work, count)
            else:
                is_block = count >= _SHORTEST_BLOCK or model.only_admits != 0
                count = count if is_block else 1
                gather(call, number, model, count, work.X, work.Y)
                n_samples = gather_weights(call, model, count, work.weight)
                spreads = in_detail and model.penalty > 0
                if not is_block:
                    upcoming = upcoming_state(table, models, place, real, gain)
                    model.status = learn_one(
                        model, inverse_width, state, work, upcoming, spreads, real, gain
                    )
                else:
                    model.status = learn_block(model, inverse_width, state, work, count, spreads)
            if model.status == RUNNING:
                if in_detail:
                    store_detail(call, model, before, work, count)
                if model.only_admits:
                    _store_admissions(call, model, work.admitted, model.size - before.size, count)
                else:
                    store_predictions(call, number, model, count, work.predictions)
                model.samples_seen += n_samples
            work_done += count * (model.size + 50) * (model.size + 50 + model.n_inputs)
        have_ended &= model.cursor >= model.stop
    swap_denormal_mode(denormal_mode)
    return have_ended


@inlined
def _weights_by_tiles(state: State, m: int, address: int) -> int:
    """α = RᵀRθ with one pass over R for many outputs. Returns for how many it was found."""
    R, theta, real = state.R, state.theta, state.theta.dtype.type(0)
    A, address = array_at(address, real, m, _TILED_OUTPUTS + 8)
    Z, n_tiled = array_at(address, real, m, _TILED_OUTPUTS + 8)[0], len(theta) & -_TILED_OUTPUTS
    for first in range(0, n_tiled, _TILED_OUTPUTS):
        for i in range(m):
            for o in range(_TILED_OUTPUTS):
                A[i, o] = theta[first + o, i]
        multiply(Z, R, A, 0, m, m, _TILED_OUTPUTS, Shape.LOWER, Mode.ASSIGN)
        multiply(A, R.T, Z, 0, m, m, _TILED_OUTPUTS, Shape.UPPER, Mode.ASSIGN)
        for o in range(_TILED_OUTPUTS):
            fill_row(state.alpha, first + o, 0, m)
            for i in range(m):
                state.alpha[first + o, i] = A[i, o]
    return n_tiled


@entry_point
def predict(
    table: NDArray, models: NDArray, arrays: tuple, scratch: NDArray, real: Any, sums: NDArray
) -> bool:
    """Predict as `train` advances. If `sums` has rows, add squared and absolute errors to it."""
    call = Call(*arrays)
    n_outputs, work_done, have_ended = call.offset.shape[1], 0, True
    denormal_mode = swap_denormal_mode(FLUSH_DENORMALS)
    for place in range(len(models)):
        number = models[place]
        model = table[number]
        if model.cursor >= model.stop:
            continue
        state, m = state_of(model, n_outputs, real, real), np.int64(model.size)
        next_R = upcoming_state(table, models, place, real, real).R
        inverse_width, address = inverse_width_of(call, number, model, scratch, real)
        is_tiled = n_outputs >= _TILED_OUTPUTS and model.stop - model.cursor > _PREDICTION_BLOCK
        length = _TILED_OUTPUTS if is_tiled else _PREDICTION_BLOCK
        X, address = array_at(address, real, model.n_inputs, length)
        Y, address = array_at(address, real, n_outputs, length)
        predictions, address = array_at(address, real, n_outputs, length)
        by_entry = array_at(address, real, model.capacity, length)[0]
        K, address = array_at(address, real, length, model.capacity)
        a, address = array_at(address, real, 1, model.capacity)
        # kᵀRᵀRθ from the left takes one pass over R for all outputs, and α takes one for each.
        from_left = model.stop - model.cursor == 1 and n_outputs > 1 and model.has_factor != 0
        if model.has_factor and not (from_left or model.alpha_is_current):
            n_tiled = _weights_by_tiles(state, m, address) if n_outputs >= _TILED_OUTPUTS else 0
            for o in range(n_tiled, n_outputs):
                solve_kernel_system(
                    state.alpha, o, state.R, m, state.theta, o, next_R[: 0 if o else len(next_R)]
                )
            model.alpha_is_current = True
        while model.cursor < model.stop and work_done < WORK_PER_CALL:
            count = min(length, model.stop - model.cursor)
            gather(call, number, model, count, X, Y)
            if is_tiled:
                kernel_matrix(by_entry, model, inverse_width, state.D, 0, m, X, count)
                multiply_rows(predictions, state.alpha, by_entry, n_outputs, m, count, Mode.ASSIGN)
            else:
                kernel_matrix(K, model, inverse_width, X, 0, count, state.D, m)
            if from_left:
                solve_kernel_system(a, 0, state.R, m, K, 0, next_R)
            left, right = (a, state.theta) if from_left else (K, state.alpha)
            for o in range(0 if is_tiled else n_outputs):
                for t in range(count):
                    predictions[o, t] = dot_rows(left, t, right, o, m)
            for o in range(n_outputs if sums.shape[0] else 0):
                for t in range(count):
                    error = Y[o, t] - predictions[o, t]
                    sums[number, 0, o] += error * error
                    sums[number, 1, o] += abs(error)
            store_predictions(call, number, model, count, predictions)
            work_done += count * (m + 10) * (20 + model.n_inputs + n_outputs)
        have_ended &= model.cursor >= model.stop
    swap_denormal_mode(denormal_mode)
    return have_ended


@compiled
def _copy_rows(new: NDArray, old: NDArray, m: int) -> None:
    for i in range(len(old)):
        for j in range(m):
            new[i, j] = old[i, j]


@compiled
def _copy_triangle(new: NDArray, old: NDArray, m: int) -> None:
    for i in range(m):
        for j in range(0, i + 1, lanes(new)):
            store(new, i, j, load_as(old, i, j, new))


@entry_point
def copy_models(
    old: NDArray, new: NDArray, n_outputs: int, real: Any, old_gain: Any, new_gain: Any
) -> None:
    """Copy into zeroed memory."""
    for number in range(len(old)):
        model, m = old[number], np.int64(old[number].size)
        source = state_of(model, n_outputs + model.has_counts, real, old_gain)
        target = state_of(new[number], n_outputs + model.has_counts, real, new_gain)
        _copy_triangle(target.R, source.R, m * model.has_factor)
        _copy_triangle(target.P, source.P, m * model.has_covariance)
        _copy_rows(target.energy, source.energy, n_outputs)
        _copy_rows(target.D, source.D, m)
        _copy_rows(target.theta, source.theta, m)
