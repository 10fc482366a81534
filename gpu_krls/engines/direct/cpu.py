"""The direct solver on the CPU. A group is one model, and each thread takes whole groups."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from gpu_krls.engines.base import ProgressCallback
from gpu_krls.engines.cpu import chunks
from gpu_krls.engines.cpu.engine import CpuEngine
from gpu_krls.engines.cpu.store import scalars
from gpu_krls.engines.cpu.threads import run_in_threads, thread_count, using_threads
from gpu_krls.engines.direct import blas
from gpu_krls.engines.direct.equations import Chunk, NormalEquations, Work
from gpu_krls.engines.interface import Floats, Integers


class CpuEquations(NormalEquations):
    MAX_CHUNK_LENGTH = 512
    MAX_WORKING_BYTES = 2**28
    ROW_STEP = 1

    algebra = blas.CpuAlgebra()
    engine: CpuEngine
    _factor = np.empty((0, 0))  # R, dense

    @staticmethod
    def get_stride(size: Any) -> Any:
        # An odd multiple of 16, since a power of two would crowd a column into a few cache sets.
        return (size + 15) & -16 | 16

    def evaluate(self, chunk: Chunk) -> None:
        chunk.K = np.empty((1, chunk.counts[0], self.stride))
        chunk.inputs = np.empty(chunk.counts[0])  # κ(x, x)
        self._evaluate_from(0, chunk, chunk.K[0])

    def project(self, chunk: Chunk, positions: Integers) -> None:
        self.evaluate(chunk)
        chunk.Z = chunk.K
        chunk.K = None
        m = self.sizes[0]
        blas.project_in_place(chunk.Z[0], self._factor[:m, :m])
        self._screen(chunk, positions)

    def get_factors(self, slots: Integers, size: int) -> Floats:
        return self._factor[None]

    def store_states(self, slots: Integers, P: Floats, theta: Floats, energy: Floats) -> None:
        table = self.engine.table
        model = self.models[0]
        gain = scalars(self.engine.precision, bool(table["promoted"][model]))[1]
        chunks.store_state(table, model, P[0], theta[0], energy[0], gain)

    def _grow(self) -> None:
        super()._grow()
        old_stride = len(self._factor)
        if old_stride != self.stride:
            factor = np.eye(self.stride)
            factor[:old_stride, :old_stride] = self._factor
            self._factor = factor

    def _project_new_entries(self, chunk: Chunk, old_sizes: Integers, offsets: Integers) -> None:
        """With the admitted rows A of Z, the new columns are (K − ZAᵀ) R₂₂ᵀ."""
        old_size = old_sizes[0]
        new = slice(old_size, self.sizes[0])
        chunks.unpack_factor(self.engine.table, self.models[0], old_size, self._factor)
        chunk.Z = self._pad(chunk.Z, (1, chunk.counts[0], self.stride))
        Z = chunk.Z[0]
        self._evaluate_from(old_size, chunk, Z)
        later = Z[offsets[0] :]  # Earlier rows have zeros in the new columns.
        blas.add_product(later[:, new], -1.0, later[:, :old_size], Z[offsets, :old_size].T)
        blas.project_in_place(later[:, new], self._factor[new, new])
        self._screen(chunk, chunk.positions)

    def _add_gram(self, chunk: Chunk) -> None:
        blas.add_gram(self.gram[0], chunk.Z[0, :, : self.sizes[0]])

    def _evaluate_from(self, first_entry: int, chunk: Chunk, out: Floats) -> None:
        engine = self.engine
        arrays = engine._arrays(self.samples, engine.new_results(0))
        arguments = chunk.row_indices[0], first_entry, out, chunk.inputs
        chunks.evaluate_rows(engine.table, self.models[0], arrays, engine._scratch(), *arguments)

    def _screen(self, chunk: Chunk, positions: Integers) -> None:
        chunk.gamma = np.empty((1, chunk.counts[0]))
        inputs = positions[0], self.admitted_at[0], self._factor, chunk.inputs
        chunks.screen_rows(self.engine.table, self.models[0], *inputs, chunk.Z[0], chunk.gamma[0])


def run_on_cpu(
    create_group: Callable[[Integers, int], NormalEquations],
    work: Work,
    models: Integers,
    costs: Floats,
    group_bytes: int,
    max_bytes: int,
    progress: ProgressCallback,
) -> None:
    """Run `work` for each model. `costs` are their operations, and each may need `group_bytes`."""
    blas_threads = thread_count() if len(models) == 1 else 1
    worker_count = int(np.clip(max_bytes // group_bytes, 1, min(thread_count(), len(models))))
    row_counts: list[int] = []

    def run_models(limit: int, indices: Integers) -> Iterator[None]:
        for index in indices:
            steps = None
            while True:
                # A worker's admissions must not start a team of threads of their own.
                with using_threads(1), np.errstate(all="ignore"):
                    steps = steps or work(create_group(models[index : index + 1], limit))
                    row_count = next(steps, None)
                if row_count is None:
                    break
                row_counts.append(row_count)
                yield

    def report() -> None:
        progress(sum(row_counts.pop() for _ in range(len(row_counts))))

    with blas.limit_blas_threads(blas_threads), using_threads(worker_count):
        worker = partial(run_models, max_bytes // worker_count)
        run_in_threads(worker, np.arange(len(models)), costs, report)
    report()
