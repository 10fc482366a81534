"""How compiled code sees a model and the data of a call.

`real` and `gain` are scalars whose types choose the precision: see table.float_types.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cpu.jit import inlined
from gpu_krls.engines.cpu.simd import matrix_at, triangle_at
from gpu_krls.engines.table import ALIGNMENT, RUNNING

WORK_PER_CALL = 2e9  # About 0.2 s, after which Python can report progress or see Ctrl-C.


class Call(NamedTuple):
    X: NDArray
    Y: NDArray
    row_numbers: NDArray
    weights: NDArray
    places: NDArray
    results: NDArray
    inverse_width: NDArray
    inverse_spread: NDArray  # no rows if no model needs it
    center: NDArray
    squash: NDArray  # no rows if no model has any
    offset: NDArray


class State(NamedTuple):
    R: NDArray
    P: NDArray
    D: NDArray  # transposed, as are the next two
    theta: NDArray
    alpha: NDArray
    energy: NDArray


@inlined
def state_of(model: Any, n_outputs: int, real: Any, gain: Any) -> State:
    capacity = model.capacity
    return State(
        triangle_at(model.factor, real, capacity),
        triangle_at(model.covariance, gain, capacity),
        matrix_at(model.dictionary, real, model.n_inputs, capacity),
        matrix_at(model.theta, real, n_outputs, capacity),
        matrix_at(model.alpha, real, n_outputs, capacity),
        matrix_at(model.energy, real, 1, n_outputs),
    )


@inlined
def upcoming_state(table: NDArray, models: NDArray, place: int, real: Any, gain: Any) -> State:
    """That of the next model, with only the rows in use. After the last it has none."""
    model = table[models[min(place + 1, len(models) - 1)]]
    state, m = state_of(model, 1, real, gain), model.size if place + 1 < len(models) else 0
    return State(state.R[:m], state.P[:m], state.D, state.theta, state.alpha, state.energy)


@inlined
def has_work(model: Any) -> bool:
    return model.status == RUNNING and model.cursor < model.stop


@inlined
def array_at(address: int, like: Any, rows: int, columns: int) -> tuple[NDArray, int]:
    """A matrix in scratch memory, and the aligned address that follows it."""
    matrix = matrix_at(address, like, rows, columns)
    return matrix, address + -(-matrix.size * matrix.itemsize // ALIGNMENT) * ALIGNMENT


@inlined
def wants_detail(call: Call) -> bool:
    """As `Engine.learn` gives it."""
    return call.results.shape[1] > call.offset.shape[1]


@inlined
def result_row(call: Call, model: Any, t: int) -> int:
    position = model.cursor + t
    return model.destination + (call.places[position] if call.places.size else position)


@inlined
def gather_inputs(call: Call, number: int, model: Any, row: int, X: NDArray, t: int) -> None:
    """Write one row of call.X, centred and squashed, into column t of X."""
    for c in range(model.n_inputs):
        x = call.X[row, c] - call.center[number, c]
        squash = call.squash[number, c] if call.squash.size else 0
        X[c, t] = math.asinh(x * squash) / squash if squash else x


@inlined
def gather(call: Call, number: int, model: Any, count: int, X: NDArray, Y: NDArray) -> None:
    """Copy the model's next samples into the columns of X and Y."""
    for t in range(count):
        position = model.cursor + t
        row = model.first_row + (call.row_numbers[position] if call.row_numbers.size else position)
        gather_inputs(call, number, model, row, X, t)
        if call.Y.shape[0]:
            for o in range(Y.shape[0]):
                Y[o, t] = call.Y[row, o] - call.offset[number, o]


@inlined
def gather_weights(call: Call, model: Any, count: int, weight: NDArray) -> int:
    """A question gets the weight 0. Returns how many rows are no questions."""
    n_samples = 0
    for t in range(count):
        given = call.weights[model.cursor + t] if call.weights.size else 1
        weight[0, t] = max(given, 0)
        n_samples += given >= 0
    return n_samples


@inlined
def store_predictions(
    call: Call, number: int, model: Any, count: int, predictions: NDArray
) -> None:
    """Write the predictions for the gathered samples, if they are wanted, and move past them."""
    if call.results.shape[0]:
        for t in range(count):
            row = result_row(call, model, t)
            for o in range(predictions.shape[0]):
                call.results[row, o] = predictions[o, t] + call.offset[number, o]
    model.cursor += count


@inlined
def row_of(values: NDArray, row: int, length: int, address: int, real: Any) -> tuple[NDArray, int]:
    """A copy in scratch memory, in the model's type, and the address that follows it."""
    copy, address = array_at(address, real, 1, length)
    for c in range(length):
        copy[0, c] = values[row, c]
    return copy, address


@inlined
def inverse_width_of(
    call: Call, number: int, model: Any, scratch: NDArray, real: Any
) -> tuple[NDArray, int]:
    return row_of(call.inverse_width, number, model.n_inputs, np.int64(scratch.ctypes.data), real)
