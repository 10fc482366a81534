"""A stage's models at any penalty, for any targets and with any row left out, from G's spectrum.

With G = V diag(σ) Vᵀ, u = Vᵀz and gain = 1 / (σ + λ), a prediction is uᵀ(gain · Vᵀb), and a row's
leverage is weight · Σ gain · u². The method is in docs/algorithm.md.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.arrays import find_missing
from gpu_krls.engines.direct.equations import LAST_POSITION, Chunk, NormalEquations
from gpu_krls.engines.interface import Array, Floats, Integers
from gpu_krls.engines.table import divide_up
from gpu_krls.training.jobs import Data, Wanted, ranges
from gpu_krls.training.passes import Passes

_MANY_OUTPUTS = 32
_COLUMNS_AT_ONCE = 256  # penalties × outputs in one product
_MIN_EIGENVALUE_RATIO = 1e-15  # to the largest
_MIN_DOWNDATED_EIGENVALUE = 1e-14
_MAX_LEVERAGE = 1 - 1e-11  # Above it, 1 − leverage has too few digits to give a row's error.


def requires_spectrum(request: Wanted) -> bool:
    return request.leaves_out or request.has_gaps


def prefers_spectrum(passes: Passes) -> NDArray[np.bool_]:
    """Where solving for each penalty would spend most of its time on the outputs."""
    output_count = passes.specs.n_outputs
    penalty_counts = (passes.job[:, 0] >= 0).sum(axis=1)
    has_many = (output_count >= _MANY_OUTPUTS) & (penalty_counts > 1)
    return has_many & (output_count * penalty_counts >= passes.n_rows)


def count_columns(passes: Passes, uses_spectrum: bool) -> int:
    """The predictions that are made at once for a test row."""
    output_count = passes.specs.n_outputs
    penalty_count = passes.penalty.shape[1]
    if uses_spectrum:
        penalty_count = min(penalty_count, max(_COLUMNS_AT_ONCE // output_count, 1))
    return penalty_count * output_count


class MissingPatterns(NamedTuple):
    """Sets of training rows that some of one slot's targets lack. All sets have one size."""

    slot: int
    rows: Integers  # (patterns, rows): indices into the slot's rows that lack any target
    outputs: Integers  # (patterns, outputs)


class SpectrumPredictor:
    """A `Predictor`. A training row that is tested has the z of its own turn."""

    def __init__(
        self, equations: NormalEquations, data: Data, passes: Passes, stage: int, request: Wanted
    ) -> None:
        self._equations = equations
        self._data = data
        self._passes = passes
        self._stage = stage
        self._request = request
        algebra = equations.algebra
        xp = algebra.xp
        slot_count = len(passes)
        diagonals = algebra.download(equations.gram.diagonal(0, 1, 2))
        is_valid = np.isfinite(diagonals).all(axis=1) & ~equations.has_failed
        self.is_valid = is_valid[:, None].repeat(passes.penalty.shape[1], axis=1)
        self._values = np.ones((slot_count, equations.stride))
        self._vectors = xp.zeros(equations.gram.shape)
        valid_slots = np.flatnonzero(is_valid)
        for batch, _ in equations.split_by_size(valid_slots):
            slots = valid_slots[batch]
            size = max(equations.sizes[slots].max(), 1)
            values, vectors = algebra.decompose_symmetric(equations.gram[slots, :size, :size])
            values = algebra.download(values)
            floors = np.maximum(_MIN_EIGENVALUE_RATIO * values[:, -1:], np.finfo(float).tiny)
            self._values[slots, :size] = np.maximum(values, floors)
            self._vectors[slots, :size, :size] = vectors
        self._moments = algebra.multiply(self._vectors.swapaxes(1, 2), equations.moments)  # Vᵀb
        self._patterns: list[MissingPatterns] = []
        self._incomplete_rows: Array = None  # √weight · u of the rows that lack any target
        if request.has_gaps:
            self._find_missing_patterns()

    def predict(self) -> Iterator[tuple[Chunk, slice, Array]]:
        equations = self._equations
        algebra = equations.algebra
        positions, turns, counts = self._get_test_positions()
        penalty_count = self._passes.penalty.shape[1]
        step = equations.column_count // equations.output_count
        length = equations.get_chunk_length()
        if self._patterns:  # The corrections are computed again for each chunk.
            length = max(length, equations.get_longest_chunk())
        for first in range(0, positions.shape[1], length):
            columns = slice(first, first + length)
            chunk_counts = np.clip(counts - first, 0, length)
            chunk = equations.load_positions(positions[:, columns], chunk_counts)
            chunk_turns = np.full(chunk.positions.shape, LAST_POSITION)
            chunk_turns[:, : turns[:, columns].shape[1]] = turns[:, columns]
            U = self._project(chunk, chunk_turns)
            weights = equations.get_weights(chunk) * (chunk_turns != LAST_POSITION)
            for first_penalty in range(0, penalty_count, step):
                penalties = slice(first_penalty, first_penalty + step)
                gains = 1 / (self._values[:, :, None] + self._passes.penalty[:, None, penalties])
                yield chunk, penalties, self._predict_rows(chunk, U, algebra.upload(gains), weights)

    def _predict_rows(self, chunk: Chunk, U: Array, gains: Array, weights: Floats) -> Array:
        """`gains` is (slots, entries, penalties). A row whose weight is not 0 is left out."""
        algebra = self._equations.algebra
        xp = algebra.xp
        slot_count, stride, penalty_count = gains.shape
        leverages = None
        if self._request.leaves_out:
            leverages = algebra.multiply(U * U, gains)[:, :, :, None]
        if penalty_count == 1 and not self._patterns:  # With many outputs U is the smaller factor.
            predictions = self._multiply_moments(U * gains.swapaxes(1, 2))
        else:
            coefficients = gains[:, :, :, None] * self._moments[:, :, None]
            if self._patterns:
                if leverages is not None:
                    leverages = leverages.repeat(self._equations.output_count, axis=3)
                self._correct_for_missing(U, gains, coefficients, leverages)
            predictions = algebra.multiply(U, coefficients.reshape(slot_count, stride, -1))
        predictions = predictions.reshape(slot_count, U.shape[1], penalty_count, -1)
        if leverages is None:
            return predictions
        leverages *= algebra.upload(weights[:, :, None, None])
        # The error with the row left out is the error over 1 − leverage.
        shifts = chunk.Y[:, :, None] - predictions
        shifts *= leverages / xp.where(leverages > _MAX_LEVERAGE, np.nan, 1 - leverages)
        if self._request.has_gaps:
            shifts = xp.where(xp.isnan(chunk.Y)[:, :, None], 0.0, shifts)
        predictions -= shifts
        return predictions

    def _multiply_moments(self, left: Array) -> Array:
        """Return left · Vᵀb. In mixed precision a CPU computes it in float32, at twice the speed.

        In the basis V its terms do not cancel, but a left-out row's error would lose digits.
        """
        engine = self._equations.engine
        if engine.device != "cpu" or engine.precision != "mixed" or self._request.leaves_out:
            return self._equations.algebra.multiply(left, self._moments)
        moments, units = self._float32_moments
        left_unit = max(np.abs(left).max(), np.finfo(float).tiny)
        return ((left / left_unit).astype(np.float32) @ moments) * (left_unit * units)

    @cached_property
    def _float32_moments(self) -> tuple[Array, Array]:
        """Vᵀb with each output divided by its unit, for float32's range, and those units."""
        units = np.maximum(np.abs(self._moments).max(axis=1, keepdims=True), np.finfo(float).tiny)
        return (self._moments / units).astype(np.float32), units

    def _correct_for_missing(
        self, U: Array, gains: Array, coefficients: Array, leverages: Array | None
    ) -> None:
        """Without the rows A, (G + λI)⁻¹ is diag(gain) + FFᵀ in the basis V. Works in place."""
        algebra = self._equations.algebra
        xp = algebra.xp
        for slot, rows, outputs in self._patterns:
            A = self._incomplete_rows[slot][rows]
            moments = self._moments[slot].T[outputs]  # (patterns, outputs, entries)
            for penalty_index in range(gains.shape[2]):
                scaled = A * gains[slot, :, penalty_index]
                downdate = xp.eye(rows.shape[1]) - scaled @ A.swapaxes(1, 2)
                values, vectors = algebra.decompose_symmetric(downdate)
                vectors /= xp.sqrt(xp.maximum(values, _MIN_DOWNDATED_EIGENVALUE))[:, None]
                F = vectors.swapaxes(1, 2) @ scaled  # transposed
                changes = (moments @ F.swapaxes(1, 2)) @ F
                by_output = coefficients[slot, :, penalty_index].T
                by_output[outputs] += changes
                if leverages is not None:
                    products = F.reshape(-1, F.shape[2]) @ U[slot].T
                    increases = (products * products).reshape(*rows.shape, -1).sum(axis=1)
                    by_output = leverages[slot, :, penalty_index].T
                    by_output[outputs] += increases[:, None]

    def _project(self, chunk: Chunk, turns: Integers) -> Array:
        self._equations.project(chunk, turns)
        U = self._equations.algebra.multiply(chunk.Z, self._vectors)
        chunk.K = chunk.Z = None
        return U

    def _get_test_positions(self) -> tuple[Integers, Integers, Integers]:
        """Return the test rows' positions and turns, of shape (slots, rows), and their counts.

        A row that is left out has its training position as both.
        """
        passes = self._passes
        start = passes.test_start[:, self._stage]
        stop = passes.test_stop[:, self._stage]
        positions = np.minimum(start[:, None] + np.arange((stop - start).max()), stop[:, None] - 1)
        turns = np.full(positions.shape, LAST_POSITION)
        if not self._request.leaves_out:
            return positions, turns, stop - start
        slots, learned = self._get_learned_positions()
        if not len(learned):
            return positions, turns, stop - start
        row_count = len(self._data.X)
        keys = slots * row_count + self._data.rows[learned]
        order = np.argsort(keys, kind="stable")
        test_keys = np.arange(len(passes))[:, None] * row_count + self._data.rows[positions]
        matches = order[np.searchsorted(keys[order], test_keys, "right") - 1]
        is_learned = keys[matches] == test_keys
        turns[is_learned] = positions[is_learned] = learned[matches[is_learned]]
        return positions, turns, stop - start

    def _get_learned_positions(self) -> tuple[Integers, Integers]:
        """The slot and the position of each training row whose weight is above 0."""
        counts = self._passes.stop[:, self._stage] - self._passes.start
        slots = np.repeat(np.arange(len(counts)), counts)
        positions = ranges(self._passes.start, counts)
        if not len(self._data.weights):
            return slots, positions
        is_learned = self._data.weights[positions] > 0
        return slots[is_learned], positions[is_learned]

    def _find_missing_patterns(self) -> None:
        equations = self._equations
        slots, positions = self._get_learned_positions()
        is_missing = find_missing(self._data.Y)
        is_incomplete = is_missing.sum(axis=1)[self._data.rows[positions]] > 0
        is_incomplete &= self.is_valid[slots, 0]
        counts = np.bincount(slots[is_incomplete], minlength=len(self._passes))
        if not counts.any():
            return
        padded = np.zeros((len(counts), counts.max()), np.int64)
        padded[np.arange(counts.max()) < counts[:, None]] = positions[is_incomplete]
        chunk = equations.load_positions(padded, counts)
        self._incomplete_rows = self._project(chunk, chunk.positions)
        roots = np.sqrt(equations.get_weights(chunk))
        self._incomplete_rows *= equations.algebra.upload(roots[:, :, None])
        row_bytes = 8 * (4 * equations.stride + 2 * equations.get_longest_chunk())
        for slot in np.flatnonzero(counts).tolist():
            rows = self._data.rows[padded[slot, : counts[slot]]]
            max_rows = max(equations.working_bytes // row_bytes, 1)
            self._patterns += _group_patterns(slot, is_missing[rows], max_rows)


def _group_patterns(
    slot: int, is_missing: NDArray[np.bool_], max_rows: int
) -> Iterator[MissingPatterns]:
    """Batch the distinct columns of `is_missing`, with about `max_rows` missing rows a batch."""
    outputs_by_pattern = defaultdict[bytes, list[int]](list)
    for output in np.flatnonzero(is_missing.any(axis=0)).tolist():
        outputs_by_pattern[is_missing[:, output].tobytes()].append(output)
    patterns_by_shape = defaultdict[tuple[int, int], list[tuple[Integers, list[int]]]](list)
    for outputs in outputs_by_pattern.values():
        rows = np.flatnonzero(is_missing[:, outputs[0]])
        patterns_by_shape[len(rows), len(outputs)].append((rows, outputs))
    for patterns in patterns_by_shape.values():
        all_rows, all_outputs = map(np.array, zip(*patterns, strict=True))
        batch_count = min(int(divide_up(all_rows.size, max_rows)), len(patterns))
        for batch in np.array_split(np.arange(len(patterns)), batch_count):
            yield MissingPatterns(slot, all_rows[batch], all_outputs[batch])
