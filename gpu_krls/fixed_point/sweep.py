"""Train many fixed-point SVMs at once, one per choice of bits, step and seed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines.choice import choose_device
from gpu_krls.engines.cost import Workload, on_all_cores
from gpu_krls.engines.cpu.threads import run_in_threads
from gpu_krls.engines.cuda.runtime import Gpu, open_gpu
from gpu_krls.engines.cuda.sources import Program
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.fixed_point.arithmetic import Bits, check_accumulator, check_bits, sum_bits
from gpu_krls.fixed_point.loops import train_integers
from gpu_krls.models.docstrings import documented
from gpu_krls.training.setting_table import check_count

DEFAULT_STEP, DEFAULT_REGULARIZATION, DEFAULT_EPOCHS = 2.0**-5, 2.0**-4, 10

PROGRAM = Program(("svm_sgd.cu",))
SVM_THREADS = 64
SECONDS_PER_LAUNCH = 0.2  # A display's watchdog ends a launch after 2 s.
_FIELDS = (
    "input_bits",
    "weight_bits",
    "update_bits",
    "step_shift",
    "decay_shift",
    "guard_bits",
    "order",
)
SVM_MODEL = np.dtype([(name, "i4") for name in _FIELDS])

Advance = Callable[[int, int], Integers]
"""Takes the steps between two counts, and returns the accumulators."""


@documented
@dataclass(frozen=True)
class Design:
    """The choices that make one fixed-point SVM, for `train_designs`.

    Parameters
    ----------
    bits : Bits
        The three widths.
    {svm_step}
    seed : int, default=0
        The seed of the order in which rows are learned.

    Examples
    --------
    >>> from gpu_krls.fixed_point import Bits, Design
    >>> design = Design(Bits(4, 6, 9), step=1 / 16)
    >>> design.bits.update, design.regularization
    (9, 0.0625)
    """

    bits: Bits
    step: float = DEFAULT_STEP
    regularization: float = DEFAULT_REGULARIZATION
    seed: int = 0


def sample_order(n_rows: int, epochs: int, seed: int) -> NDArray[np.int32]:
    """Every row once in each epoch, shuffled afresh."""
    random = np.random.default_rng(seed)
    return np.concatenate(
        [random.permutation(n_rows) for _ in range(check_count("epochs", epochs))], dtype=np.int32
    )


def _shift(name: str, value: float) -> int:
    mantissa, exponent = math.frexp(value)
    if mantissa != 0.5 or exponent > 1:
        raise ValueError(
            f"in fixed point {name} is a shift, so it must be 1, 1/2, 1/4, ..., not {value!r}"
        )
    return 1 - exponent


def _record(design: Design, n_inputs: int, order: int) -> tuple[int, ...]:
    bits = Bits(
        *(check_bits(name, value) for name, value in zip(_FIELDS, design.bits, strict=False))
    )
    step = _shift("step", design.step)
    decay = step + _shift("regularization", design.regularization) if design.regularization else -1
    guard = max(decay, step + bits.input - bits.update, 0)
    check_accumulator(
        sum_bits(bits.input, bits.weight, n_inputs + 1), f"{bits.input} × {bits.weight} bits"
    )
    check_accumulator(bits.update + guard + 2, f"an update of {bits.update} bits, at this step,")
    return *bits, step, decay, guard, order


def _on_cpu(table: NDArray, X: Floats, labels: NDArray, orders: NDArray) -> Advance:
    weights = np.zeros((len(table), X.shape[1] + 1), np.int64)

    def advance(first: int, last: int) -> Integers:
        def work(models: Integers) -> Iterator[None]:
            train_integers(table, models, X, labels, orders, weights, first, last)
            yield

        cost = np.full(len(table), 100.0 * (last - first) * weights.shape[1])
        run_in_threads(work, np.arange(len(table)), cost, lambda: None)
        return weights.copy()

    return advance


def _gpu_step_seconds(n_weights: int, n_models: int) -> float:
    """An estimate for a slow card. A model is one thread, which waits for each weight in turn."""
    return 1e-6 * n_weights * max(n_models / 20_000, 1)


def _cost(n_weights: int, n_models: int, n_steps: int) -> Workload:
    on_a_core = np.full(n_models, 1e-8 * n_weights)
    return Workload(on_all_cores(on_a_core), _gpu_step_seconds(n_weights, n_models)).times(n_steps)


def _on_gpu(gpu: Gpu, table: NDArray, X: Floats, labels: NDArray, orders: NDArray) -> Advance:
    weights = gpu.full((X.shape[1] + 1, len(table)), 0, np.int64)
    arrays = gpu.upload_records(table), *map(gpu.upload, (X, labels, orders)), weights
    sizes: tuple[Any, ...] = np.int32(len(table)), np.int32(X.shape[1]), np.int64(orders.shape[1])

    blocks = -(-len(table) // SVM_THREADS)
    per_launch = max(int(SECONDS_PER_LAUNCH / _gpu_step_seconds(*weights.shape)), 1)

    def advance(first: int, last: int) -> Integers:
        for start in range(first, last, per_launch):
            steps = np.int64(start), np.int64(min(start + per_launch, last))
            gpu.launch(PROGRAM, "svm_sgd", blocks, SVM_THREADS, *arrays, *sizes, *steps)
        return gpu.download(weights).T

    return advance


@documented
def train_designs(
    X: ArrayLike,
    labels: ArrayLike,
    designs: Sequence[Design],
    epochs: int = DEFAULT_EPOCHS,
    after: Sequence[int] | None = None,
    device: str = "auto",
) -> Integers:
    """Train many fixed-point SVMs at once on the same rows, one for each design.

    Parameters
    ----------
    X : array-like of shape (rows, inputs)
        The rows, with values from −1 to 1, as `SVMSGD.scaled` gives them.
    labels : array-like of shape (rows,)
        The class of each row, as −1 or 1.
    designs : sequence of Design
        The widths, step, decay and seed of each model.
    {epochs}
    after : sequence of int, optional
        The rising numbers of samples after which to take a snapshot. By default there is one, at
        the end.
    {device}

    Returns
    -------
    ndarray of int of shape (snapshots, designs, inputs + 1)
        The accumulators, with the bias last. Divide them by `2 ** (bits.update - 1)` for the
        weights.

    References
    ----------
    {sakr}

    Examples
    --------
    With 4 update bits every update is rounded away, and with 9 the model learns:

    >>> from gpu_krls.fixed_point import Bits, Design, train_designs
    >>> designs = [Design(Bits(4, 6, 4)), Design(Bits(4, 6, 9))]
    >>> train_designs([[-0.5], [0.5]], [-1, 1], designs).tolist()
    [[[0, 0], [80, 0]]]
    """
    X, labels = np.array(X, float, order="C"), np.asarray(labels)
    if X.ndim != 2 or not X.size or not (np.abs(X) <= 1).all():
        raise ValueError("X must be (rows, inputs), with every value from −1 to 1")
    if labels.shape != (len(X),) or not np.isin(labels, (-1, 1)).all():
        raise ValueError("labels must be −1 or 1, one per row of X")
    if not designs:
        raise ValueError("there are no designs to train")
    seeds = list(dict.fromkeys(design.seed for design in designs))
    table = np.array(
        [_record(design, X.shape[1], seeds.index(design.seed)) for design in designs], SVM_MODEL
    )
    orders = np.array([sample_order(len(X), epochs, seed) for seed in seeds])
    stops = [orders.shape[1]] if after is None else list(map(int, after))
    if (np.diff([0, *stops, orders.shape[1]]) < 0).any():
        raise ValueError(f"after must rise, and stay within the {orders.shape[1]:,} steps")

    arguments = table, X, labels.astype(np.int32), orders
    place = choose_device(device, lambda: _cost(X.shape[1] + 1, len(designs), stops[-1]))
    advance = _on_cpu(*arguments) if place == "cpu" else _on_gpu(open_gpu(place), *arguments)
    return np.array([advance(first, last) for first, last in zip([0, *stops], stops, strict=False)])
