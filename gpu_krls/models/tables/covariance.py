"""The joint distribution of a KRLS's predictions: their covariance, and draws from it.

The mean and the standard deviations come from `predict`. The function's variance has the engine's
correlation between rows, and the noise is independent. So the diagonal is the square of
`return_std`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpu_krls.data.ids import Ids
from gpu_krls.engines.accounting import in_units
from gpu_krls.engines.base import Engine
from gpu_krls.engines.choice import create_engine
from gpu_krls.engines.covariance import CorrelationSolver
from gpu_krls.engines.cuda.runtime import open_gpu
from gpu_krls.engines.interface import Array, Floats, Integers
from gpu_krls.errors import NotEnoughMemoryError
from gpu_krls.models.tables.parts import Parts
from gpu_krls.training.arrays import on_host

# How many float64 arrays of each shape exist at once, with the libraries' copies.
_COVARIANCE_MATRICES = 3  # (block rows, block rows), beside the result
_SAMPLING_MATRICES = 6  # the same, with the eigensolver's workspace
_PROJECTION_MATRICES = 4  # (block rows, entries)
_STATE_MATRICES = 5  # (entries, entries)
_DRAW_ARRAYS = 7  # (rows, outputs, n_samples)


class _Block(NamedTuple):
    """Rows that are correlated with one another, and with no other row."""

    engine: Engine
    model: int
    outputs: Integers
    rows: Integers
    inputs: Floats  # (rows, columns), encoded for the model


class JointPrediction:
    """For `features` on the host. The results go to the GPU `gpu`, or to the host if it is None.

    `prediction` is the mean and the standard deviation that `predict` returned for those rows,
    and `function_std` is that without the noise.
    """

    def __init__(
        self,
        parts: Parts,
        features: Floats,
        ids: Ids | None,
        prediction: tuple[Array, Array],
        function_std: Floats,
        gpu: str | None,
    ) -> None:
        self.mean, std = prediction
        self._std = on_host(std).reshape(len(features), -1)
        self._function_std = np.fmin(function_std, self._std)
        self._gpu = gpu
        self._engines = [model.engine for model in parts.models]
        self._solver = CorrelationSolver(self._engines[0].device)
        self._blocks = list(_generate_blocks(parts, features, ids))

    def compute_covariance(self) -> Array:
        """Return an array of shape (rows, rows), with the mean's axis of outputs if it has one."""
        row_count, output_count = self._std.shape
        result_size = row_count**2 * output_count
        self._check_memory("return_cov", result_size, _COVARIANCE_MATRICES)
        algebra = self._solver.algebra
        with self._solver.make_current():
            covariance = algebra.xp.zeros((row_count, row_count, output_count))
            for block in self._blocks:
                self._write_block(block, covariance)
            diagonal = covariance.reshape(row_count**2, output_count)[:: row_count + 1]
            diagonal[...] = algebra.upload(self._std**2)
            return self._move_result(covariance.reshape(row_count, *self.mean.shape))

    def draw_samples(self, sample_count: int, generator: Any) -> Array:
        """Return an array of the mean's shape, with a last axis of `sample_count` draws."""
        draw_size = self._std.size * sample_count
        self._check_memory("sample_y", _DRAW_ARRAYS * draw_size, _SAMPLING_MATRICES)
        algebra = self._solver.algebra
        # From the host's generator, so that a seed gives the same draws on every device.
        normals = generator.standard_normal((sample_count, 2, *self._std.shape))
        shared_normals, independent_normals = np.moveaxis(normals, 0, -1)
        independent_std = self._std.copy()
        draws = np.zeros(shared_normals.shape)
        for block in self._blocks:
            cells = np.ix_(block.rows, block.outputs)
            shared_std = self._get_shared_std(block)
            independent_std[cells] = np.sqrt(self._std[cells] ** 2 - shared_std**2)
            with self._solver.make_current():
                columns = algebra.upload(shared_normals[cells].reshape(len(block.rows), -1))
                columns = self._solver.correlate_normals(self._compute_correlation(block), columns)
            correlated = algebra.download(columns).reshape(*shared_std.shape, sample_count)
            draws[cells] = shared_std[:, :, None] * correlated
        draws += independent_std[:, :, None] * independent_normals
        draws += on_host(self.mean).reshape(*self._std.shape, 1)
        return self._move_result(draws.reshape(*self.mean.shape, sample_count))

    def _write_block(self, block: _Block, covariance: Array) -> None:
        algebra = self._solver.algebra
        correlation = self._compute_correlation(block)
        shared_std = algebra.upload(self._get_shared_std(block).T)
        cells: tuple[Any, ...] = slice(None), slice(None)
        if len(block.rows) < len(covariance):
            rows = algebra.upload(block.rows)
            cells = rows[:, None], rows[None, :]
        for index, output in enumerate(block.outputs.tolist()):
            values = shared_std[index][:, None] * shared_std[index]
            values *= correlation
            covariance[:, :, output][cells] = values

    def _compute_correlation(self, block: _Block) -> Array:
        specs = block.engine.specs.take([block.model])
        state = block.engine.export(block.model)
        return self._solver.compute_correlation(specs, state, block.inputs)

    def _get_shared_std(self, block: _Block) -> Floats:
        return self._function_std[np.ix_(block.rows, block.outputs)]

    def _move_result(self, result: Array) -> Array:
        if self._gpu == self._solver.device:
            return open_gpu(self._gpu).upload(result)
        result = on_host(result)
        return result if self._gpu is None else open_gpu(self._gpu).upload(result)

    def _check_memory(self, request: str, result_size: int, matrix_count: int) -> None:
        """`result_size` is a number of float64 values."""
        block_rows = max((len(block.rows) for block in self._blocks), default=0)
        entry_count = max(int(engine.dictionary_size.max()) for engine in self._engines)
        working_size = (
            matrix_count * block_rows**2
            + _PROJECTION_MATRICES * block_rows * entry_count
            + _STATE_MATRICES * entry_count**2
        )
        sizes = {self._gpu or "cpu": result_size, self._solver.device: result_size + working_size}
        for device, size in sizes.items():
            required = 8 * size
            # An empty engine, since `memory_limit` is for the models and not for results.
            empty_engine = create_engine(self._engines[0].specs.take([0]), device)
            available = empty_engine.available_bytes(required)
            if required > available:
                raise NotEnoughMemoryError(
                    f"{request} needs {in_units(required)} for the {len(self._std):,} rows of X, "
                    f"and {in_units(available)} are available on {device}. Pass fewer rows, or "
                    "use return_std, which needs no matrix of rows by rows."
                )


def create_generator(random_state: Any) -> Any:
    """Return a NumPy Generator, or `random_state` itself if it is a RandomState."""
    if isinstance(random_state, np.random.RandomState):
        return random_state
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError):
        raise ValueError(
            "random_state must be None, an integer of at least 0, a Generator or a RandomState, "
            f"not {random_state!r}"
        ) from None


def _generate_blocks(parts: Parts, features: Floats, ids: Ids | None) -> Iterator[_Block]:
    """Yield each part's blocks of two or more rows: one for each model that predicts the mean."""
    for (outputs, _), part in zip(parts.groups, parts.models, strict=True):
        if ids is None:
            mean_models = std_models = np.zeros(len(features), np.int64)
            inputs = part.encoding.encode(features)
        else:
            mean_models = part.get_models(ids.indices)
            std_models = part.get_std_models(mean_models)
            inputs = part.encode(features, std_models)
        order = np.argsort(mean_models, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(mean_models[order])) + 1):
            if len(rows) > 1:
                model = int(std_models[rows[0]])
                yield _Block(part.engine, model, outputs, rows, inputs[rows])
