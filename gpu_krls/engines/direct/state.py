"""Fit models that are kept: from the normal equations to the state that the recursion continues."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.direct.equations import Chunk, NormalEquations
from gpu_krls.engines.interface import Array, Floats, Integers

PROBE_COUNT = 8  # random directions, from which each row's ‖a‖² is estimated
_EXACT_NORM_ROWS = 64  # with the largest estimates
# Of the energy to the terms of which it is the difference. Below it, the energy has cancelled.
_MIN_ENERGY_RATIO = 1e-8


class RowStatistics:
    """Per slot, the sums and maxima over rows that a model's state holds beside P and θ."""

    def __init__(self, equations: NormalEquations) -> None:
        count = len(equations.models)
        self.equations = equations
        self.total_weight = np.zeros(count)
        self.total_residual = np.zeros(count)
        self.squared_targets = equations.algebra.xp.zeros((count, equations.output_count))
        self._estimates = np.empty((count, 0))
        self._positions = np.empty((count, 0), np.int64)
        self._probes: Array = None
        self._probed_entry_count = -1

    def add_chunk(self, chunk: Chunk) -> None:
        algebra = self.equations.algebra
        projections = algebra.multiply(chunk.Z, self._get_probes())
        self.squared_targets += (chunk.Y * chunk.Y).sum(axis=1)
        weights = self.equations.get_weights(chunk)
        self.total_weight += weights.sum(axis=1)
        self.total_residual += (weights * np.maximum(algebra.download(chunk.gamma), 0)).sum(axis=1)
        projections = algebra.download(projections)
        estimates = np.einsum("srp,srp->sr", projections, projections)
        estimates[weights == 0] = -1
        # An admitted row does not update P.
        offsets = self.equations.admitted_at - chunk.positions[:, :1]
        is_admitted = self.equations.is_entry & (offsets >= 0) & (offsets < chunk.counts[:, None])
        estimates[np.nonzero(is_admitted)[0], offsets[is_admitted]] = -1
        self._estimates = np.hstack([self._estimates, estimates])
        self._positions = np.hstack([self._positions, chunk.positions])
        if self._positions.shape[1] > _EXACT_NORM_ROWS * 64:
            self._keep_largest()

    def compute_largest_norms(self) -> Floats:
        """The largest weight · ‖a‖² of the rows, and of the samples that carry the penalty.

        ‖a‖² of every row would cost m² operations more for each, so it is computed only for the
        rows with the largest estimates.
        """
        equations = self.equations
        algebra = equations.algebra
        self._keep_largest()
        chunk = equations.load_positions(self._positions, (self._estimates >= 0).sum(axis=1))
        R = equations.get_factors(np.arange(len(equations.models)), equations.stride)
        factor_norms = algebra.download((R * R).sum(axis=2))
        factor_norms *= equations.is_entry
        largest = equations.engine.specs.penalty[equations.models] * factor_norms.max(axis=1)
        if not chunk.counts.any():
            return largest
        equations.project(chunk, chunk.positions)
        A = algebra.multiply(chunk.Z, R)
        norms = algebra.download((A * A).sum(axis=2))
        return np.maximum(largest, (norms * equations.get_weights(chunk)).max(axis=1))

    def _get_probes(self) -> Array:
        """RΞ for a fixed normal matrix Ξ, so that zᵀRΞ = aᵀΞ."""
        equations = self.equations
        if self._probed_entry_count != equations.sizes.sum():
            self._probed_entry_count = equations.sizes.sum()
            count = len(equations.models)
            directions = np.random.default_rng(0).normal(size=(1, equations.stride, PROBE_COUNT))
            factors = equations.get_factors(np.arange(count), equations.stride)
            on_device = equations.algebra.upload(directions.repeat(count, axis=0))
            self._probes = equations.algebra.multiply(factors, on_device)
        return self._probes

    def _keep_largest(self) -> None:
        order = np.argsort(-self._estimates, axis=1)[:, :_EXACT_NORM_ROWS]
        self._estimates = np.take_along_axis(self._estimates, order, axis=1)
        self._positions = np.take_along_axis(self._positions, order, axis=1)


@dataclass
class StateBuilder:
    """The `Work` that fits models. Its arrays are by index in the engine's table."""

    start: Integers
    stop: Integers
    failed_models: list[int] = field(default_factory=list)  # whose equations cannot be solved

    def __call__(self, equations: NormalEquations) -> Iterator[int]:
        models = equations.models
        start = self.start[models]
        stop = self.stop[models]
        statistics = RowStatistics(equations)
        for chunk in equations.accumulate(start, stop):
            statistics.add_chunk(chunk)
            yield int(chunk.counts.sum())

        largest_diagonal = _compute_largest_diagonal(equations)
        totals = {
            "samples_seen": stop - start,
            "total_weight": statistics.total_weight,
            "total_residual": statistics.total_residual,
            "largest_diagonal": largest_diagonal,
            "largest_norm": statistics.compute_largest_norms() * largest_diagonal,
        }
        equations.engine.set_totals(models, totals)
        for slots, size in equations.split_by_size(np.arange(len(models))):
            self._store_states(equations, slots, size, statistics.squared_targets[slots])
            yield 0

    def _store_states(
        self, equations: NormalEquations, slots: Integers, size: int, squared_targets: Array
    ) -> None:
        """With CCᵀ = G + λI and V = R⁻¹C⁻ᵀ, P = VVᵀ and θ = R⁻¹β."""
        algebra = equations.algebra
        models = equations.models[slots]
        penalties = equations.engine.specs.penalty[models]
        C, coordinates, is_valid = equations.solve(slots, size, penalties)
        host_coordinates = algebra.download(coordinates)
        is_valid &= np.isfinite(host_coordinates).all(axis=(1, 2))
        self.failed_models.extend(models[~is_valid].tolist())

        squared_targets = algebra.download(squared_targets)
        moments = algebra.download(equations.moments[slots, :size])
        diagonals = algebra.download(equations.gram.diagonal(0, 1, 2))[slots, :size]
        energy = squared_targets - (moments * host_coordinates).sum(axis=1)
        magnitude = squared_targets + np.einsum("si,sio->so", diagonals, host_coordinates**2)
        has_cancelled = (energy < _MIN_ENERGY_RATIO * magnitude).any(axis=1) & is_valid
        if has_cancelled.any():
            errors = self._sum_squared_errors(equations, slots, host_coordinates, has_cancelled)
            summed = errors + penalties[:, None] * (host_coordinates**2).sum(axis=1)
            energy[has_cancelled] = summed[has_cancelled]

        V = algebra.invert_triangular(C).swapaxes(1, 2)
        del C
        R = equations.get_factors(slots, size)
        V = algebra.solve_triangular(R, V)
        theta = algebra.solve_triangular(R, coordinates)
        del R
        P = algebra.multiply_by_transpose(V)
        equations.store_states(slots, P, theta, algebra.upload(energy))

    def _sum_squared_errors(
        self,
        equations: NormalEquations,
        slots: Integers,
        coordinates: Floats,
        is_required: NDArray[np.bool_],
    ) -> Floats:
        """Σ weight · (y − zᵀβ)² by slot and output, from a second pass over the rows."""
        algebra = equations.algebra
        count = len(equations.models)
        padded = np.zeros((count, equations.stride, equations.output_count))
        padded[slots, : coordinates.shape[1]] = coordinates
        on_device = algebra.upload(padded)
        stop = self.stop[equations.models]
        start = stop.copy()
        start[slots[is_required]] = self.start[equations.models[slots[is_required]]]
        sums = np.zeros((count, equations.output_count))
        while (start < stop).any():
            chunk = equations.load_range(start, stop, equations.get_chunk_length())
            equations.project(chunk, chunk.positions)
            errors = algebra.download(chunk.Y - algebra.multiply(chunk.Z, on_device))
            sums += np.einsum("sr,sro->so", equations.get_weights(chunk), errors**2)
            start += chunk.counts
        return sums[slots]


def _compute_largest_diagonal(equations: NormalEquations) -> Floats:
    """1 / the weight of each slot's lightest entry, or 0 if it has none."""
    weights = equations.weights[equations.admitted_at] if len(equations.weights) else 1.0
    return np.where(equations.is_entry, 1 / weights, 0).max(axis=1)
