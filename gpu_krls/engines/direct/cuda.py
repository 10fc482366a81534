"""The direct solver on a GPU: the launches of kernels/chunk.cu, and cuSOLVER through CuPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cuda import programs
from gpu_krls.engines.cuda.engine import OPERATIONS_PER_LAUNCH, CudaEngine
from gpu_krls.engines.cuda.programs import TENSOR_GEOMETRY, Geometry, program
from gpu_krls.engines.cuda.runtime import Gpu
from gpu_krls.engines.cuda.tensor_cores import get_checked_geometry
from gpu_krls.engines.direct.algebra import Algebra
from gpu_krls.engines.direct.equations import Chunk, DataSource, NormalEquations
from gpu_krls.engines.interface import Array, Integers
from gpu_krls.engines.table import round_up

_TILE = Geometry().tile
# The batched routines give a matrix few thread blocks. They are faster only with a matrix in the
# batch for each so many rows.
_ROWS_PER_BATCHED_MATRIX = 256
_MAX_BATCHED_EIGH_SIZE = _TILE
_SLOW_CARD_RATE = 0.5  # multiprocessors over the float64 slowdown, for OPERATIONS_PER_LAUNCH


class CudaAlgebra(Algebra):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.xp = gpu.array_module
        self._cupyx = gpu.load_libraries()
        self._solve_triangular = self._cupyx.scipy.linalg.solve_triangular

    def upload(self, array: NDArray) -> Array:
        return self.gpu.upload(array)

    def download(self, array: Array) -> NDArray:
        return self.gpu.download(array)

    def multiply(self, left: Array, right: Array) -> Array:
        # CuPy copies a batch that is not C-contiguous, but passes cuBLAS a matrix as it lies.
        if len(left) == 1:
            return (left[0] @ right[0])[None]
        if left.size > right.size and left.swapaxes(1, 2).flags.c_contiguous:
            return (right.swapaxes(1, 2) @ left.swapaxes(1, 2)).swapaxes(1, 2)
        return left @ right

    def multiply_by_transpose(self, matrices: Array) -> Array:
        return self.multiply(matrices, matrices.swapaxes(1, 2))

    def factorize(self, matrices: Array) -> Array:
        try:
            # By default CuPy ignores cuSOLVER's status, and returns a factor that is half done.
            with self._cupyx.errstate(linalg="raise"):
                return self._apply(self.xp.linalg.cholesky, matrices)
        except np.linalg.LinAlgError:
            if len(matrices) == 1:
                return self.xp.full(matrices.shape, np.nan, np.float64)
        middle = len(matrices) // 2  # The error does not say which matrix failed.
        halves = self.factorize(matrices[:middle]), self.factorize(matrices[middle:])
        return self.xp.concatenate(halves)

    def solve_triangular(self, factors: Array, right: Array, transposed: bool = False) -> Array:
        def solve(factor: Array, columns: Array) -> Array:
            if factor.ndim == 2:  # CuPy copies a single matrix unless it is column-major.
                return self._solve_triangular(factor.T, columns, "N" if transposed else "T", False)
            return self._solve_triangular(factor, columns, "T" if transposed else "N", True)

        return self._apply(solve, factors, right)

    def invert_triangular(self, factors: Array) -> Array:
        identity = self.xp.broadcast_to(self.xp.eye(factors.shape[1]), factors.shape)
        return self.solve_triangular(factors, identity)

    def decompose_symmetric(self, matrices: Array) -> tuple[Array, Array]:
        if len(matrices) > 1 and matrices.shape[1] <= _MAX_BATCHED_EIGH_SIZE:
            return self.xp.linalg.eigh(matrices)
        pairs = [self.xp.linalg.eigh(matrices[index]) for index in range(len(matrices))]
        values, vectors = zip(*pairs, strict=True)
        return self.xp.stack(values), self.xp.stack(vectors)

    def _apply(self, routine: Callable[..., Array], *batches: Array) -> Array:
        count, size, _ = batches[0].shape
        if count == 1:
            return routine(*(batch[0] for batch in batches))[None]
        if count * _ROWS_PER_BATCHED_MATRIX > size:
            return routine(*batches)
        return self.xp.stack([routine(*(batch[i] for batch in batches)) for i in range(count)])


class CudaEquations(NormalEquations):
    MAX_CHUNK_LENGTH = 2**15
    MAX_WORKING_BYTES = 2**33
    ROW_STEP = _TILE

    engine: CudaEngine

    def __init__(self, source: DataSource, models: Integers, max_bytes: int) -> None:
        assert isinstance(source.engine, CudaEngine)
        self.gpu = source.engine.gpu
        self.algebra = CudaAlgebra(self.gpu)
        super().__init__(source, models, max_bytes)
        fastest = TENSOR_GEOMETRY if self.gpu.card.has_tensor_cores else Geometry()
        geometry = get_checked_geometry(self.gpu, "chunk", "double", False, fastest)
        self._program = program("chunk", "double", False, geometry)
        self._product_threads = geometry.float64_threads
        self._call = self.engine._call(self.samples, self.engine.new_results(0))

    @staticmethod
    def get_stride(size: Any) -> Any:
        return round_up(np.maximum(size, 1), _TILE).tolist()

    def evaluate(self, chunk: Chunk) -> None:
        count, length = chunk.positions.shape
        chunk.inputs = self.algebra.xp.empty((count, self.engine.specs.n_columns, length))
        chunk.K = self.algebra.xp.empty((count, length, self.stride))
        self._set_spans(chunk, 0)
        self._launch("gather_chunk", count * length // _TILE, chunk.row_indices, chunk.inputs)
        self._launch("evaluate_chunk", chunk.K.size // _TILE**2, chunk.inputs, chunk.K)

    def project(self, chunk: Chunk, positions: Integers) -> None:
        self.evaluate(chunk)
        chunk.Z = self.algebra.xp.empty(chunk.K.shape)
        chunk.gamma = self.algebra.xp.empty(chunk.positions.shape)
        self._project_and_screen(chunk, positions)

    def get_factors(self, slots: Integers, size: int) -> Array:
        factors = self.algebra.xp.empty((len(slots), size, size))
        self._launch_dense("unpack_factor", slots, size, factors)
        return factors

    def store_states(self, slots: Integers, P: Array, theta: Array, energy: Array) -> None:
        arrays = map(self.algebra.xp.ascontiguousarray, (P, theta, energy))
        self._launch_dense("store_state", slots, P.shape[1], np.int32(self.output_count), *arrays)

    def _project_new_entries(self, chunk: Chunk, old_sizes: Integers, offsets: Integers) -> None:
        shape = *chunk.positions.shape, self.stride
        chunk.K = self._pad(chunk.K, shape)
        chunk.Z = self._pad(chunk.Z, shape)
        self._set_spans(chunk, old_sizes)
        self._launch("evaluate_chunk", chunk.K.size // _TILE**2, chunk.inputs, chunk.K)
        self._project_and_screen(chunk, chunk.positions)

    def _project_and_screen(self, chunk: Chunk, positions: Integers) -> None:
        self._launch("project_chunk", chunk.Z.size // _TILE**2, chunk.K, chunk.Z)
        turns = map(self.gpu.upload, (positions, self.admitted_at))
        block_count = chunk.gamma.size * programs.WARP // programs.CHUNK_THREADS
        self._launch("screen_chunk", block_count, chunk.inputs, *turns, chunk.Z, chunk.gamma)

    def _add_gram(self, chunk: Chunk) -> None:
        side = self.stride // _TILE
        tile_count = len(self.models) * side * (side + 1) // 2
        self._launch("accumulate_chunk", tile_count, chunk.Z, self.gram)

    def _get_max_rows(self, stride: int) -> float:
        card = self.gpu.card
        speedup = card.multiprocessors / card.float64_slowdown / _SLOW_CARD_RATE
        return OPERATIONS_PER_LAUNCH * max(speedup, 1) / (len(self.models) * stride**2)

    def _set_spans(self, chunk: Chunk, first_entries: Any) -> None:
        spans = np.empty(len(self.models), programs.CHUNK_SPAN)
        spans["model"] = self.models
        spans["count"] = chunk.counts
        spans["first_entry"] = first_entries
        self._spans = self.gpu.upload_records(spans)
        self._length = np.int32(chunk.positions.shape[1])

    def _launch(self, kernel: str, block_count: int, *arrays: Array) -> None:
        is_product = kernel in ("project_chunk", "accumulate_chunk")
        threads = self._product_threads if is_product else programs.CHUNK_THREADS
        batch = self._spans, self.engine._device_table, self._call
        sizes = self._length, np.int32(self.stride)
        self.gpu.launch(self._program, kernel, block_count, threads, *batch, *sizes, *arrays)

    def _launch_dense(self, kernel: str, slots: Integers, size: int, *arguments: Array) -> None:
        code = program("table", self.engine.precision)
        threads = programs.DENSE_THREADS
        block_count = len(slots) * size * programs.WARP // threads
        models = self.gpu.upload(self.models[slots], np.int64)
        batch = models, self.engine._device_table, np.int32(size)
        self.gpu.launch(code, kernel, block_count, threads, *batch, *arguments)
