"""The normal equations G = ZᵀWZ and b = ZᵀWy of a group of models, a chunk of rows at a time.

Arrays have a first axis of slots, one for each model of the group. They are padded with zeros to
`stride` entries.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines.accounting import in_units
from gpu_krls.engines.base import Engine
from gpu_krls.engines.direct.algebra import Algebra
from gpu_krls.engines.interface import Array, Floats, Integers, Rows, Samples
from gpu_krls.engines.table import FAILED, divide_up
from gpu_krls.errors import NotEnoughMemoryError
from gpu_krls.text import choose_remedy

LAST_POSITION = np.iinfo(np.int64).max
"""The position of a row that comes after every admission, such as a test row."""
MIN_CHUNK_LENGTH = 64
FIRST_CHUNK_LENGTH = 512

# Of a Cholesky pivot to its diagonal element. Below it, G has lost digits.
_MIN_PIVOT_RATIO = 1e-10
_SMALLEST_SIZE_CLASS = 256
_MATRICES_PER_SOLVE = 5  # of m × m that exist at once, with the libraries' copies


@dataclass
class Chunk:
    """Arrays have the axes (slots, rows). A slot's rows beyond its count are padding."""

    counts: Integers  # per slot
    positions: Integers  # on the host
    row_indices: Array  # into X and Y
    Y: Array  # less the offset, with a last axis of outputs
    inputs: Any = None  # what the engine has gathered from X
    K: Array = None  # κ(X, D), with a last axis of entries
    Z: Array = None  # likewise
    gamma: Array = None

    @property
    def is_valid(self) -> NDArray[np.bool_]:
        return np.arange(self.positions.shape[1]) < self.counts[:, None]


class DataSource(NamedTuple):
    """What the groups of one engine share."""

    engine: Engine  # It holds D and R. Its number of outputs matters only to models that are kept.
    samples: Samples
    weights: Floats  # `samples.weights`, on the host
    offsets: Floats  # (models, outputs): what is subtracted from the targets
    column_count: int  # the predictions that the caller makes at once for a row


def count_resident_bytes(stride: Any, column_count: int) -> Any:
    """Per slot: G, b, a copy of both, R, and `column_count` columns of coefficients."""
    return 8 * stride * (3 * stride + 3 * column_count)


def count_row_bytes(stride: Any, input_count: int, column_count: int) -> Any:
    """Per slot and row of a chunk: K, Z and a copy, the inputs, and `column_count` predictions."""
    return 8 * (3 * stride + input_count + 5 * column_count + 8)


def count_solve_bytes(size: Any, output_count: int) -> Any:
    """For the factorization and the solution of one system."""
    return 8 * size * (_MATRICES_PER_SOLVE * size + 4 * output_count)


Work = Callable[["NormalEquations"], Iterator[int]]
"""Trains one group. Whenever it can be stopped, it yields the rows learned since it last did."""


class NormalEquations(ABC):
    """The models must be empty and take blocks. They get their D and R here."""

    MAX_CHUNK_LENGTH: ClassVar[int]
    MAX_WORKING_BYTES: ClassVar[int]  # for a chunk, or for one batch of factorizations
    ROW_STEP: ClassVar[int]  # A chunk's length is a multiple of this.

    algebra: Algebra

    def __init__(self, source: DataSource, models: Integers, max_bytes: int) -> None:
        self.engine = source.engine
        self.samples = source.samples
        self.weights = source.weights
        self.column_count = source.column_count
        self.models = models
        self.max_bytes = max_bytes
        self.stride = 0
        self.output_count = source.offsets.shape[1]
        self.gram = self.algebra.xp.empty((len(models), 0, 0))  # Only one triangle is valid.
        self.moments = self.algebra.xp.empty((len(models), 0, self.output_count))
        self.admitted_at = np.empty((len(models), 0), np.int64)  # each entry's position
        self._offsets = self.algebra.upload(source.offsets[models, None])
        self._max_sizes = self.engine.specs.max_dictionary[models]
        self._rows_seen = 0
        self._grow()

    @property
    def sizes(self) -> Integers:
        return self.engine.table["size"][self.models].astype(np.int64)

    @property
    def is_entry(self) -> NDArray[np.bool_]:
        """Per slot and column, whether that is an entry and not padding."""
        return np.arange(self.stride) < self.sizes[:, None]

    @property
    def has_failed(self) -> NDArray[np.bool_]:
        """Per slot, whether admission broke down."""
        return self.engine.table["status"][self.models] == FAILED

    @property
    def working_bytes(self) -> int:
        return self._count_working_bytes(self.stride)

    def accumulate(
        self, start: Integers, stop: Integers, has_missing: bool = False
    ) -> Iterator[Chunk]:
        """Learn each slot's positions from `start` up to `stop`, and yield each chunk afterwards.

        The chunk's Z and Y are then multiplied by the roots of the weights. With `has_missing`, a
        target that is NaN adds nothing to b.
        """
        while (start < stop).any():
            is_growing = (self.sizes < self._max_sizes) & (start < stop) & ~self.has_failed
            length = self.get_chunk_length(bool(is_growing.any()))
            chunk = self.load_range(start, stop, length)
            weights = self.get_weights(chunk)
            self.project(chunk, chunk.positions)
            if is_growing.any():
                self._admit_candidates(chunk, (weights > 0) & is_growing[:, None])
            roots = self.algebra.upload(np.sqrt(weights)[:, :, None])
            if len(self.weights):
                chunk.Z *= roots
            chunk.Y *= roots
            if has_missing:
                chunk.Y = self.algebra.xp.where(self.algebra.xp.isnan(chunk.Y), 0.0, chunk.Y)
            self._add_gram(chunk)
            self.moments += self.algebra.multiply(chunk.Z.swapaxes(1, 2), chunk.Y)
            self._rows_seen += length
            start = start + chunk.counts
            yield chunk
            chunk.K = chunk.Z = None  # before the next are allocated

    def get_chunk_length(self, is_growing: bool = False) -> int:
        """For the next chunk. `is_growing` says whether it may add entries to a dictionary."""
        if not is_growing:
            return min(self.MAX_CHUNK_LENGTH, self.get_longest_chunk())
        # Rows are screened against the dictionary at the start of their chunk. A chunk that is
        # long relative to the rows seen would pass many false candidates.
        length = min(self.MAX_CHUNK_LENGTH, max(FIRST_CHUNK_LENGTH, 2 * self._rows_seen))
        return min(length, self.get_longest_chunk(length))

    def get_longest_chunk(self, new_entry_count: int = 0) -> int:
        """The most rows that fit, if each dictionary may gain `new_entry_count` entries."""
        stride = self.get_stride(np.minimum(self.sizes + new_entry_count, self._max_sizes).max())
        row_bytes = count_row_bytes(stride, self.engine.specs.n_columns, self.column_count)
        fitting = self._count_working_bytes(stride) // (len(self.models) * row_bytes)
        length = min(fitting, self._get_max_rows(stride))
        return max(int(length) // MIN_CHUNK_LENGTH, 1) * MIN_CHUNK_LENGTH

    def get_weights(self, chunk: Chunk) -> Floats:
        """Per slot and row. Padding and predict-only rows have 0."""
        if not len(self.weights):
            return chunk.is_valid.astype(float)
        return np.maximum(self.weights[chunk.positions], 0) * chunk.is_valid

    def load_range(self, start: Integers, stop: Integers, max_length: int) -> Chunk:
        """Load the first `max_length` of each slot's positions from `start` up to `stop`."""
        counts = np.clip(stop - start, 0, max_length)
        offsets = np.arange(counts.max())
        return self.load_positions(np.minimum(start[:, None] + offsets, stop[:, None] - 1), counts)

    def load_positions(self, positions: Integers, counts: Integers) -> Chunk:
        """`positions` is of shape (slots, rows), and need only be in range beyond `counts`."""
        length = max(counts.max(), 1)
        positions = np.maximum(positions[:, :length], 0)
        if padding := -length % self.ROW_STEP:
            positions = np.pad(positions, [(0, 0), (0, padding)])
        row_indices = self._get_row_indices(positions)
        Y = self.samples.Y[row_indices]
        Y -= self._offsets
        return Chunk(counts, positions, row_indices, Y)

    def split_by_size(self, slots: Integers) -> Iterator[tuple[Integers, int]]:
        """Yield batches for the m × m algebra: indices into `slots`, and their padded size."""
        sizes = self.sizes[slots]
        size_classes = np.ceil(np.log2(np.maximum(sizes, _SMALLEST_SIZE_CLASS)))
        for size_class in np.unique(size_classes):
            indices = np.flatnonzero(size_classes == size_class)
            size = self.get_stride(sizes[indices].max())
            batch_length = max(self.working_bytes // count_solve_bytes(size, self.output_count), 1)
            for batch in np.array_split(indices, int(divide_up(len(indices), batch_length))):
                yield batch, size

    def get_shifted_gram(self, slots: Integers, size: int, penalties: ArrayLike) -> Array:
        """Return a copy of G + λI for each of `slots`. Its padding is the identity."""
        matrices = self.algebra.xp.ascontiguousarray(self.gram[slots, :size, :size])
        shifts = np.where(self.is_entry[slots, :size], np.reshape(penalties, (-1, 1)), 1.0)
        diagonals = matrices.reshape(len(slots), -1)[:, :: size + 1]
        diagonals += self.algebra.upload(shifts)
        return matrices

    def solve(self, slots: Integers, size: int, penalties: Floats) -> tuple[Array, Array, NDArray]:
        """Return C with CCᵀ = G + λI, β = (G + λI)⁻¹b, and whether each system is valid."""
        algebra = self.algebra
        matrices = self.get_shifted_gram(slots, size, penalties)
        diagonals = algebra.download(matrices.diagonal(0, 1, 2)).copy()
        factors = algebra.factorize(matrices)
        whitened = algebra.solve_triangular(factors, self.moments[slots, :size])
        coordinates = algebra.solve_triangular(factors, whitened, transposed=True)
        roots = algebra.download(factors.diagonal(0, 1, 2))
        is_valid = (roots > np.sqrt(_MIN_PIVOT_RATIO * diagonals)).all(axis=1)
        return factors, coordinates, is_valid & ~self.has_failed[slots]

    def _count_working_bytes(self, stride: int) -> int:
        resident = len(self.models) * count_resident_bytes(stride, self.column_count)
        return min(self.max_bytes - resident, self.MAX_WORKING_BYTES)

    def _get_row_indices(self, positions: Integers) -> Array:
        on_device = self.algebra.upload(positions)
        return self.samples.index[on_device] if len(self.samples.index) else on_device

    def _admit_candidates(self, chunk: Chunk, may_join: NDArray[np.bool_]) -> None:
        """γ only falls, so rows below the threshold need not go through the serial steps."""
        thresholds = self.engine.specs.threshold[self.models, None]
        slots, offsets = np.nonzero(may_join & (self.algebra.download(chunk.gamma) > thresholds))
        if not len(slots):
            return
        old_sizes = self.sizes
        positions = chunk.positions[slots, offsets]
        index = self._get_row_indices(positions)
        candidates = self.engine.load(self.samples.X, None, index)
        counts = np.bincount(slots, minlength=len(self.models))
        stops = counts.cumsum()
        rows = Rows(stops - counts, stops, models=self.models)
        is_admitted = self.engine.admit_rows(candidates, rows, len(slots))
        self._grow()
        is_new = self.is_entry & (np.arange(self.stride) >= old_sizes[:, None])
        self.admitted_at[is_new] = positions[is_admitted]
        if is_admitted.any():
            self._project_new_entries(chunk, old_sizes, offsets[is_admitted])

    def _grow(self) -> None:
        stride = self.get_stride(self.sizes.max())
        if stride == self.stride:
            return
        input_count = self.engine.specs.n_columns
        required = self.count_min_bytes(len(self.models), stride, input_count, self.column_count)
        if required > self.max_bytes:
            remedy = choose_remedy(
                "Lower max_dictionary, raise threshold, or raise memory_limit if it is set. "
                "cv='loo' and missing targets always take this solver; for other work, "
                "solver='recursive' needs less memory.",
                "Lower --max-dictionary or raise --threshold. Unless targets are missing, "
                "--solver recursive needs less memory.",
            )
            raise NotEnoughMemoryError(
                f"The direct solver needs {in_units(required)} for a dictionary of "
                f"up to {stride:,} entries, and {in_units(self.max_bytes)} are available on "
                f"{self.engine.device}. {remedy}"
            )
        count = len(self.models)
        self.gram = self._pad(self.gram, (count, stride, stride))
        self.moments = self._pad(self.moments, (count, stride, self.output_count))
        self.admitted_at = np.pad(self.admitted_at, [(0, 0), (0, stride - self.stride)])
        self.stride = stride

    def _pad(self, array: Array, shape: tuple[int, ...]) -> Array:
        if array.shape == shape:
            return array
        padded = self.algebra.xp.zeros(shape)
        if array.size:
            padded[:, : array.shape[1], : array.shape[2]] = array
        return padded

    def _get_max_rows(self, stride: int) -> float:
        """The device's own limit on the length of a chunk."""
        return np.inf

    @staticmethod
    def count_min_bytes(slot_count: Any, stride: Any, input_count: int, column_count: int) -> Any:
        """The least memory with which a group can work."""
        chunk = slot_count * MIN_CHUNK_LENGTH * count_row_bytes(stride, input_count, column_count)
        working = np.maximum(chunk, count_solve_bytes(stride, column_count))
        return slot_count * count_resident_bytes(stride, column_count) + working

    @staticmethod
    @abstractmethod
    def get_stride(size: Any) -> Any:
        """The padded length of a row, for dictionaries of this size."""

    @abstractmethod
    def evaluate(self, chunk: Chunk) -> None:
        """Set `chunk.K`. Its rows of padding are undefined."""

    @abstractmethod
    def project(self, chunk: Chunk, positions: Integers) -> None:
        """Set `chunk.Z` and `chunk.gamma`, as they were for rows at these training positions."""

    @abstractmethod
    def get_factors(self, slots: Integers, size: int) -> Array:
        """Return R for each of `slots`, padded with the identity. The caller must not change it."""

    @abstractmethod
    def store_states(self, slots: Integers, P: Array, theta: Array, energy: Array) -> None:
        """Write P's lower triangle, θ of (slots, size, outputs) and the energy into the models."""

    @abstractmethod
    def _project_new_entries(self, chunk: Chunk, old_sizes: Integers, offsets: Integers) -> None:
        """Update Z and γ after the chunk's rows at `offsets` have been admitted."""

    @abstractmethod
    def _add_gram(self, chunk: Chunk) -> None:
        """G += ZᵀZ"""
