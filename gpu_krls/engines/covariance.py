"""The posterior correlation of one model's function between rows, for NumPy and CuPy arrays.

The letters are those of docs/algorithm.md. Kernel matrices and products come from the direct
solver, so no kernel's formula is repeated here.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
import scipy

from gpu_krls.engines.choice import create_engine
from gpu_krls.engines.cuda.runtime import open_gpu
from gpu_krls.engines.direct.algebra import Algebra
from gpu_krls.engines.direct.equations import DataSource, NormalEquations
from gpu_krls.engines.interface import TOTALS, Array, Floats, ModelSpecs, ModelState
from gpu_krls.engines.kinds import METHOD
from gpu_krls.engines.table import new_table
from gpu_krls.errors import DeviceError

_MAX_BLOCK_COLUMNS = 512  # of a kernel matrix. `NormalEquations` allocates the square of it.


class CorrelationSolver:
    """Computes in float64 on `device`, or on the CPU if that GPU lacks cuBLAS or cuSOLVER.

    Its methods must be called within `make_current`.
    """

    algebra: Algebra
    _equations_class: type[NormalEquations]

    def __init__(self, device: str) -> None:
        self.device = device if device != "cpu" and _has_libraries(device) else "cpu"
        if self.device == "cpu":
            from gpu_krls.engines.direct.cpu import CpuEquations

            self._equations_class = CpuEquations
            self.algebra = CpuEquations.algebra
        else:
            from gpu_krls.engines.direct.cuda import CudaAlgebra, CudaEquations

            self._equations_class = CudaEquations
            self.algebra = CudaAlgebra(open_gpu(device))

    def make_current(self) -> AbstractContextManager[object]:
        return nullcontext() if self.device == "cpu" else open_gpu(self.device).make_current()

    def compute_correlation(self, specs: ModelSpecs, state: ModelState, inputs: Floats) -> Array:
        """Return the (rows, rows) correlation for the one model of `specs`. All outputs share it.

        The covariance is proportional to κ(X, X) − ZZᵀ + (λ + γ̄) APAᵀ for "ald", and to
        κ(X, X) − A(K − Σ)Aᵀ for a tracker, with Z = κ(X, D)Rᵀ and A = ZR.
        """
        algebra = self.algebra
        covariance = self._compute_kernel_matrix(specs, inputs, specs.centred(0, inputs))
        if len(state.dictionary):
            R = algebra.upload(self._compute_float64_factor(specs, state))
            P = algebra.upload(np.asarray(state.covariance, np.float64))
            Z = self._multiply(self._compute_kernel_matrix(specs, inputs, state.dictionary), R.T)
            left = self._multiply(self._multiply(self._multiply(Z, R), P), R.T)  # APAᵀ = left Zᵀ
            if specs.trait("takes_blocks")[0]:
                noise = float(specs.penalty[0] + state.total_residual / state.samples_seen)
                left = noise * left - Z
            else:
                left = -left
            covariance += self._multiply(left, Z.T)
        # Rounding can make a variance that is nearly 0 negative. Such a row is left uncorrelated.
        variances = algebra.download(covariance.diagonal(0, 0, 1))
        inverse_std = algebra.upload(np.where(variances > 0, variances, np.inf) ** -0.5)
        covariance *= inverse_std[:, None]
        covariance *= inverse_std / 2
        correlation = covariance + covariance.T  # symmetric to the bit
        correlation.reshape(-1)[:: len(inputs) + 1] = 1.0
        return correlation

    def correlate_normals(self, correlation: Array, normals: Array) -> Array:
        """Return S @ `normals`, for the symmetric square root S of `correlation`.

        S exists for a singular matrix, unlike a Cholesky factor. It is unique, unlike the
        eigenvectors, so every device gives the same draws.
        """
        xp = self.algebra.xp
        values, vectors = self.algebra.decompose_symmetric(correlation[None])
        roots = xp.sqrt(xp.maximum(values[0], 0.0))
        return self._multiply(vectors[0], roots[:, None] * self._multiply(vectors[0].T, normals))

    def _compute_float64_factor(self, specs: ModelSpecs, state: ModelState) -> Array:
        """Return R. A float32 one is computed again, or κ(X, X) − ZZᵀ could be indefinite."""
        if state.factor.dtype == np.float64:
            return state.factor
        points = state.dictionary.astype(np.float64)
        uncentred = replace(specs, center=0 * specs.center, squash=0 * specs.squash)
        inputs = np.pad(points, [(0, 0), (0, specs.n_columns - points.shape[1])])
        K = self.algebra.download(self._compute_kernel_matrix(uncentred, inputs, points))
        identity = np.eye(len(K))
        try:
            L = np.linalg.cholesky(K + new_table(specs)["ridge"] * identity)
        except np.linalg.LinAlgError:
            return state.factor.astype(np.float64)
        return scipy.linalg.solve_triangular(L, identity, lower=True)

    def _multiply(self, left: Array, right: Array) -> Array:
        return self.algebra.multiply(left[None], right[None])[0]

    def _compute_kernel_matrix(self, specs: ModelSpecs, inputs: Floats, points: Array) -> Array:
        """Return κ(`inputs`, `points`). `points` are centred, as a dictionary's entries are."""
        matrix = self.algebra.xp.empty((len(inputs), len(points)))
        for first_column in range(0, len(points), _MAX_BLOCK_COLUMNS):
            block = points[first_column : first_column + _MAX_BLOCK_COLUMNS]
            columns = slice(first_column, first_column + len(block))
            equations = self._create_equations(specs, inputs, block)
            length = equations.get_chunk_length()
            for start in range(0, len(inputs), length):
                stop = min(start + length, len(inputs))
                chunk = equations.load_range(np.array([start]), np.array([stop]), length)
                equations.evaluate(chunk)
                matrix[start:stop, columns] = chunk.K[0, : stop - start, : len(block)]
        return matrix

    def _create_equations(
        self, specs: ModelSpecs, inputs: Floats, points: Array
    ) -> NormalEquations:
        """For a temporary model whose dictionary is `points`. As "knlms" it needs no R or P."""
        offsets = np.zeros((1, 1))
        specs = replace(specs, method=np.array([METHOD.knlms]), offset=offsets)
        state = ModelState(
            dictionary=points,
            factor=np.empty((0, 0)),
            covariance=np.empty((0, 0)),
            theta=np.zeros((len(points), 1)),
            counts=np.empty(0),
            energy=np.zeros(1),
            promoted=False,
            failed=False,
            **dict.fromkeys(TOTALS, 0),
        )
        engine = create_engine(specs, self.device, "double")
        engine.restore([state])
        samples = engine.load(inputs, np.zeros((len(inputs), 1)))
        source = DataSource(engine, samples, np.empty(0), offsets, column_count=1)
        return self._equations_class(source, np.array([0]), max_bytes=sys.maxsize)


def _has_libraries(device: str) -> bool:
    try:
        open_gpu(device).load_libraries()
    except DeviceError:
        return False
    return True
