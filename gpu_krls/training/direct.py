"""Score passes by the direct solver. Each stage is solved from the normal equations so far."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.arrays import find_missing
from gpu_krls.engines.base import Engine, ProgressCallback
from gpu_krls.engines.direct.equations import Chunk, DataSource, NormalEquations
from gpu_krls.engines.direct.groups import run_groups
from gpu_krls.engines.interface import STATUSES, Array, Floats, Samples
from gpu_krls.training.jobs import Data, Outcomes, Wanted
from gpu_krls.training.passes import Passes
from gpu_krls.training.spectrum import SpectrumPredictor, count_columns, requires_spectrum


class Predictor(Protocol):
    """A group's models at one stage, for every penalty."""

    is_valid: NDArray[np.bool_]  # by slot and penalty

    def predict(self) -> Iterator[tuple[Chunk, slice, Array]]:
        """Yield chunks of the test rows, each with some penalties and their predictions.

        Predictions have the shape (slots, rows, penalties, outputs), and lack the offset.
        """


class CholeskyPredictor:
    """One factorization for each penalty gives α. A prediction is kᵀα, with no projection."""

    def __init__(self, equations: NormalEquations, passes: Passes, stage: int) -> None:
        algebra = equations.algebra
        self._equations = equations
        self._test_start = passes.test_start[:, stage]
        self._test_stop = passes.test_stop[:, stage]
        is_job = passes.job[:, stage] >= 0
        self.is_valid = np.ones_like(is_job)
        slot_count, penalty_count = is_job.shape
        shape = slot_count, penalty_count, equations.stride, equations.output_count
        coordinates = algebra.xp.zeros(shape)
        slots, penalty_indices = np.nonzero(is_job)
        for batch, size in equations.split_by_size(slots):
            cells = slots[batch], penalty_indices[batch]
            _, solutions, self.is_valid[cells] = equations.solve(
                slots[batch], size, passes.penalty[cells]
            )
            coordinates[(*cells, slice(size))] = solutions
        self._alpha = coordinates.swapaxes(1, 2).reshape(slot_count, equations.stride, -1)
        for batch, size in equations.split_by_size(np.arange(slot_count)):
            transposed = equations.get_factors(batch, size).swapaxes(1, 2)
            self._alpha[batch, :size] = algebra.multiply(transposed, self._alpha[batch, :size])

    def predict(self) -> Iterator[tuple[Chunk, slice, Array]]:
        equations = self._equations
        start = self._test_start
        while (start < self._test_stop).any():
            chunk = equations.load_range(start, self._test_stop, equations.get_chunk_length())
            equations.evaluate(chunk)
            predictions = equations.algebra.multiply(chunk.K, self._alpha)
            chunk.K = None
            shape = *predictions.shape[:2], -1, equations.output_count
            yield chunk, slice(None), predictions.reshape(shape)
            start = start + chunk.counts


class PassScorer:
    """The `Work` that runs passes. Its arrays have the axes of `Passes.job`."""

    def __init__(self, data: Data, passes: Passes, request: Wanted, uses_spectrum: bool) -> None:
        self._data = data
        self._passes = passes
        self._request = request
        self._uses_spectrum = uses_spectrum
        output_count = passes.specs.n_outputs
        self._is_job = passes.job >= 0
        self._sums = np.zeros((2, *self._is_job.shape, output_count))  # squared, absolute
        self._scored_counts = np.zeros((*self._is_job.shape, output_count))
        self._sizes = np.zeros(self._is_job.shape, np.int64)
        self.is_valid = np.ones_like(self._is_job)
        test_counts = (passes.test_stop - passes.test_start)[:, :, None]
        self._counts = test_counts * self._is_job * (request.kind == "predictions")
        self._offsets = self._counts.cumsum().reshape(self._counts.shape) - self._counts
        self._predictions = np.empty((self._counts.sum(), output_count))

    def __call__(self, equations: NormalEquations) -> Iterator[int]:
        models = equations.models
        passes = self._passes.take(models)
        start = passes.start
        for stage in range(passes.stop.shape[1]):
            stop = passes.stop[:, stage]
            for chunk in equations.accumulate(start, stop, self._request.has_gaps):
                yield int(chunk.counts.sum())
            start = stop
            if not self._is_job[models, stage].any():
                break
            predictor: Predictor
            if self._uses_spectrum:
                predictor = SpectrumPredictor(equations, self._data, passes, stage, self._request)
            else:
                predictor = CholeskyPredictor(equations, passes, stage)
            self._sizes[models, stage] = equations.sizes[:, None]
            self.is_valid[models, stage] = predictor.is_valid
            done_counts = np.zeros(passes.penalty.shape, np.int64)
            for chunk, penalties, predictions in predictor.predict():
                cells = models, stage, penalties
                self._add_errors(equations, cells, chunk, predictions)
                if len(self._predictions):
                    host_predictions = equations.algebra.download(predictions)
                    self._store(cells, done_counts[:, penalties], chunk, host_predictions)
                done_counts[:, penalties] += chunk.counts[:, None]
                yield 0

    def get_outcomes(self, is_included: NDArray[np.bool_]) -> Outcomes:
        """For the jobs of the passes that `is_included` marks."""
        is_job = self._is_job & is_included[:, None, None]
        is_valid = self.is_valid[is_job]
        if self._request.leaves_out:  # A row whose leverage is too near 1 has no error.
            is_valid &= ~np.isnan(self._sums[0, is_job]).any(axis=1)
        scored_counts = self._scored_counts[is_job] * is_valid[:, None]
        squared, absolute = self._sums[:, is_job] / np.where(scored_counts, scored_counts, np.nan)
        status = np.where(is_valid, STATUSES.index("ok"), STATUSES.index("failed"))
        counts = self._counts.ravel()
        self._predictions[~self.is_valid.ravel().repeat(counts)] = np.nan
        predictions = self._predictions
        if not is_included.all():
            predictions = predictions[is_job.ravel().repeat(counts)]
        per_job = self._passes.job[is_job], squared, absolute, self._sizes[is_job], status
        return Outcomes(*per_job, self._counts[is_job], predictions)

    def _add_errors(
        self, equations: NormalEquations, cells: tuple, chunk: Chunk, predictions: Array
    ) -> None:
        algebra = equations.algebra
        xp = algebra.xp
        errors = abs(chunk.Y[:, :, None] - predictions)
        scored_counts = chunk.counts[:, None, None]
        if self._request.has_gaps or not chunk.is_valid.all():
            is_scored = algebra.upload(chunk.is_valid[:, :, None]) & ~xp.isnan(chunk.Y)
            errors = xp.where(is_scored[:, :, None], errors, 0.0)
            scored_counts = algebra.download(is_scored.sum(axis=1))[:, None]
        self._scored_counts[cells] += scored_counts
        self._sums[1][cells] += algebra.download(errors.sum(axis=1))
        errors *= errors
        self._sums[0][cells] += algebra.download(errors.sum(axis=1))

    def _store(self, cells: tuple, done_counts: NDArray, chunk: Chunk, predictions: Floats) -> None:
        is_stored = chunk.is_valid[:, :, None] & self._is_job[cells][:, None]
        row_offsets = np.arange(predictions.shape[1])[:, None]
        destinations = (self._offsets[cells] + done_counts)[:, None] + row_offsets
        predictions = predictions + self._passes.specs.offset[cells[0], None, None]
        self._predictions[destinations[is_stored]] = predictions[is_stored]


def run_direct(
    data: Data,
    samples: Samples,
    passes: Passes,
    engine: Engine,
    request: Wanted,
    progress: ProgressCallback | None,
    uses_spectrum: bool,
) -> Outcomes:
    """`engine` needs only one output. A pass whose equations cannot be solved is left out, if the
    recursion can run it.
    """
    has_missing = request.has_gaps and bool(find_missing(data.Y).any())
    scorer = PassScorer(data, passes, request._replace(has_gaps=has_missing), uses_spectrum)
    column_count = count_columns(passes, uses_spectrum)
    source = DataSource(engine, samples, data.weights, passes.specs.offset, column_count)
    run_groups(source, np.arange(len(passes)), passes.n_rows, scorer, progress)
    is_solved = np.asarray(scorer.is_valid.all(axis=(1, 2)))
    return scorer.get_outcomes(is_solved | requires_spectrum(request))
