"""How long work would take on the CPU and on a GPU, closely enough to choose between them.

The CPU's rates were measured with AVX2. The GPU's, and the host's time around it, were measured on
an H200, and are scaled to other cards by their multiprocessors and their float64 rate.
"""

from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from gpu_krls.engines.arrays import download_rows
from gpu_krls.engines.cuda.programs import STREAM_CAPACITY, STREAM_ROWS
from gpu_krls.engines.cuda.runtime import Card
from gpu_krls.engines.interface import Array, Floats, Integers, ModelSpecs, Rows

InputsOf = Callable[[int], Array]
"""Some or all of the rows of X that a model will learn, on the host or on a GPU."""

STREAM_CALLS = 1000
"""A model that is loaded, or whose first call is short, is expected to take this many more."""
SHORT_CALL = 32  # rows

_STREAM_SIZE = 100  # m, where nothing shows it yet
_PILOT_MODELS, _MOST_PILOT_MODELS, _PILOT_ROWS = 12, 256, 256
_TOO_SHORT_FOR_A_PILOT = 0.003  # seconds

# Per multiprocessor and second: about half of the peak of recent cards.
_FLOAT32_OPERATIONS, _BYTES = 1.9e11, 8e9
_SLOW_FLOAT64_OPERATIONS = 8e9  # Such a card has two units for them, and keeps both busy.


@dataclass(frozen=True)
class Workload:
    cpu_seconds: float  # on all cores
    gpu_seconds: float  # of launches, waits and serial steps, on any card
    float64: float = 0  # operations
    float32: float = 0
    n_bytes: float = 0  # read or written in device memory
    held_bytes: float = 0  # that must fit on a GPU at once

    def seconds_on(self, card: Card) -> float:
        float64_rate = max(_FLOAT32_OPERATIONS / card.float64_slowdown, _SLOW_FLOAT64_OPERATIONS)
        arithmetic = self.float32 / _FLOAT32_OPERATIONS + self.float64 / float64_rate
        return self.gpu_seconds + max(arithmetic, self.n_bytes / _BYTES) / card.multiprocessors

    def plus(self, other: Self) -> Self:
        """For this work after the other."""
        total = type(self)(*np.add(astuple(self), astuple(other)).tolist())
        return replace(total, held_bytes=self.held_bytes)

    def times(self, count: float) -> Self:
        """For this work done again and again."""
        repeated = type(self)(*(count * value for value in astuple(self)))
        return replace(repeated, held_bytes=self.held_bytes)


def on_all_cores(seconds: Floats) -> float:
    """For models that take these times each, on a core each."""
    from gpu_krls.engines.cpu.threads import thread_count

    return float(max(seconds.max(), seconds.sum() / thread_count()))


def _team_gain(m: float) -> float:
    """Of a lone model that threads share. It is 1.5 for two threads, and 4 to 6 for eight."""
    from gpu_krls.engines.cpu.threads import thread_count

    return max(min(thread_count(), m // 128, 8), 1) ** 0.75


def training_cost(
    specs: ModelSpecs, n_rows: ArrayLike, inputs_of: InputsOf, n_scored: ArrayLike = 0
) -> Workload:
    """For new models that each learn `n_rows`, and predict `n_scored`."""
    rows = np.broadcast_to(n_rows, len(specs))
    largest = np.minimum(specs.max_dictionary, rows)
    cost = _call_cost(specs, rows, largest, n_scored)
    if cost.cpu_seconds >= _TOO_SHORT_FOR_A_PILOT:
        cost = _call_cost(specs, rows, expected_sizes(specs, rows, inputs_of), n_scored)
    return cost.plus(_compute_setup_cost(len(specs)))


def _compute_setup_cost(model_count: int) -> Workload:
    """The host's time to create an engine and to allocate its models, which no core shares."""
    return Workload(3e-4 + 1e-5 * model_count, 2e-3 + 3e-5 * model_count)


def compute_evidence_cost(specs: ModelSpecs, row_counts: Integers) -> Workload:
    """For `Engine.evidence`. On the CPU the threads and each model also take Python's time."""
    cost = _call_cost(specs, row_counts, row_counts, 0).plus(_compute_setup_cost(len(specs)))
    return replace(cost, cpu_seconds=cost.cpu_seconds + 1e-3 + 1e-4 * len(specs))


def streaming_cost(specs: ModelSpecs, sizes: Integers | None = None) -> Workload:
    """For models that are fed a row at a time from now on."""
    if sizes is None:
        sizes = np.where(specs.trait("has_budget"), specs.max_dictionary, _STREAM_SIZE)
    sizes = np.minimum(sizes, specs.max_dictionary)
    return _call_cost(specs, np.ones(len(specs)), sizes, 0).times(STREAM_CALLS)


def online_cost(specs: ModelSpecs, n_rows: ArrayLike, inputs_of: InputsOf) -> Workload:
    """For models whose first call has these rows."""
    is_stream = np.max(n_rows) <= SHORT_CALL
    return streaming_cost(specs) if is_stream else training_cost(specs, n_rows, inputs_of)


def shares_of_work(specs: ModelSpecs, n_rows: Integers, inputs_of: InputsOf) -> Floats:
    """Each model's seconds on a core. It tries as many models as costs a fiftieth of the rows."""
    sizes = expected_sizes(specs, n_rows, inputs_of, int(n_rows.sum()) // (50 * _PILOT_ROWS))
    return _on_a_core(specs, n_rows, sizes, 0)[0]


def expected_sizes(
    specs: ModelSpecs, n_rows: Integers, inputs_of: InputsOf, n_tried: int = _PILOT_MODELS
) -> Floats:
    """Each model's final m. A few are tried on a few rows, and the rest taken to be alike."""
    largest, random = np.minimum(specs.max_dictionary, n_rows), np.random.default_rng(0)
    is_growing = ~specs.trait("has_budget") & (n_rows > 0)
    growing = random.permutation(np.flatnonzero(is_growing))
    if not len(tried := growing[: min(n_tried, _MOST_PILOT_MODELS)]):
        return largest
    parts = [
        download_rows(X, random.choice(len(X), min(len(X), _PILOT_ROWS), replace=False))
        for X in map(inputs_of, tried.tolist())
    ]
    pilot_counts = np.array([len(X) for X in parts])
    estimates = estimate_sizes(specs.take(tried), np.vstack(parts), pilot_counts, n_rows[tried])
    sizes = largest.astype(float)
    sizes[growing] = np.minimum(np.resize(estimates, len(growing)), largest[growing])
    return sizes


def estimate_sizes(
    specs: ModelSpecs, X: Floats, pilot_counts: Integers, row_counts: Integers
) -> Floats:
    """Each model's m after `row_counts` rows. X has `pilot_counts` of them, model after model."""
    from gpu_krls.engines.cpu.engine import CpuEngine

    engine = CpuEngine(replace(specs, offset=specs.offset[:, :1]), "mixed", None)
    samples = engine.load(X, np.zeros((len(X), 1)))
    stop = pilot_counts.cumsum()
    middle = stop - pilot_counts // 2
    sizes = []
    for rows in Rows(stop - pilot_counts, middle), Rows(middle, stop):
        if engine._has_filters:
            engine.train(samples, rows)
        else:
            engine.admit_rows(samples, rows, len(X))
        sizes.append(engine.dictionary_size)
    halfway, size = sizes
    # A dictionary gains about as much with each doubling of the rows, to a factor of two or so.
    estimates = size + (size - halfway) * np.log2(row_counts / pilot_counts.clip(1))
    return np.minimum(estimates, np.minimum(specs.max_dictionary, row_counts))


def _on_a_core(
    specs: ModelSpecs, rows: ArrayLike, m: Any, n_scored: ArrayLike
) -> tuple[Floats, Floats]:
    """Each model's seconds, and the operations of its similarities."""
    similarities = np.add(rows, n_scored) * m * (specs.n_inputs + specs.n_outputs + 10)
    # A call reads R and P at least once, which takes as long as eight rows of a block.
    passes = np.multiply(rows, np.where(specs.trait("takes_blocks"), 1, 4)) + 8
    return 6.5e-11 * (
        m * specs.trait("has_factor") + 35
    ) ** 2 * passes + 1e-10 * similarities, similarities


def _call_cost(specs: ModelSpecs, rows: ArrayLike, m: ArrayLike, n_scored: ArrayLike) -> Workload:
    rows, m = np.asarray(rows, float), np.asarray(m, float)
    is_filter, square = ~specs.trait("takes_blocks"), (m * specs.trait("has_factor") + 35) ** 2
    on_a_core, similarities = _on_a_core(specs, rows, m, n_scored)
    if len(specs) == 1 and not is_filter.any() and rows.max() >= 64:
        on_a_core = on_a_core / _team_gain(float(m.max()))

    by_samples = is_filter | ((rows <= STREAM_ROWS) & (m <= STREAM_CAPACITY))
    passes = np.where(by_samples, rows, np.ceil(rows / 64))  # over R and P
    per_pass = np.where(by_samples, 2e-5 + 1e-9 * square, 1.2e-4 + 1.5e-7 * m)
    computed = square * np.where(by_samples, rows, 64 * passes)
    return Workload(
        cpu_seconds=1e-4 + on_all_cores(on_a_core),
        gpu_seconds=3e-4 + float((passes * per_pass).max()),
        float64=float((computed + 4 * similarities).sum()),
        float32=float(4 * computed.sum()),
        n_bytes=float(16 * (passes * square).sum()),
        # With spare room, and a block's workspace.
        held_bytes=float((16 * square + np.where(by_samples, 0, 1e5 + 2e3 * m)).sum()),
    )
